"""Promise 1 on several ranks, and what becomes of it on another number of them."""

import json
import signal
from functools import partial

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.data import DataLoader, DistributedSampler

import steadyrun as sr
from steadyrun._tracking import _ddp
from tests.ranks import jobs
from tests.run.training import At, NoisyStream, saved_steps
from tests.support.bits import bits, outcome
from tests.support.processes import run_ranks, start_ranks

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("ranks", "kind", "accumulate"),
    [
        (2, "ddp", None),
        (3, "ddp", 2),
        slow(4, "ddp", None),
        (3, "ddp, inner model tracked", None),
        slow(3, "ddp, own buffers", None),
        slow(3, "ddp, static graph", None),
        slow(3, "ddp, find unused", None),
        slow(3, "ddp, sparse", None),
        (2, "fsdp", 2),
        slow(3, "fsdp", None),
        slow(4, "hsdp", None),
    ],
)
def test_a_resume_from_every_step_is_exact(tmp_path, ranks, kind, accumulate):
    results = run_ranks(ranks, jobs.straight_and_stumbling, tmp_path, kind, accumulate=accumulate)
    assert all(straight == resumed for straight, resumed in results)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def without_the_bucket_cure(root):
    load = _ddp.Wrapper.load
    _ddp.Wrapper.load = lambda self, state: load(self, state | {"passes": []})
    return jobs.straight_and_stumbling(root, "ddp")


@pytest.mark.slow
def test_the_test_above_would_notice_other_buckets(tmp_path):
    straight, resumed = run_ranks(3, without_the_bucket_cure, tmp_path)[0]
    assert straight != resumed


def test_after_real_kills(tmp_path):
    straight = run_ranks(3, jobs.train, tmp_path / "a")
    for child in start_ranks(3, jobs.train, tmp_path / "b", hook=At(4, signal.SIGKILL)):
        assert child.wait() != 0
    assert saved_steps(tmp_path / "b")
    assert run_ranks(3, jobs.train, tmp_path / "b") == straight


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_each_rank_writes_a_share_and_nothing_is_written_twice(tmp_path, kind):
    jobs.train(tmp_path / "one", "plain", steps=1)
    run_ranks(2, jobs.train, tmp_path / "two", kind, steps=1)

    def size(folder, rank):
        return sum(f.stat().st_size for f in folder.glob(f"checkpoints/*/*-rank{rank}-*"))

    whole, shares = size(tmp_path / "one", 0), [size(tmp_path / "two", rank) for rank in (0, 1)]
    assert sum(shares) < 1.05 * whole and min(shares) > 0.3 * whole


def restore_whole(folder, kind):
    def whole(value):
        if isinstance(value, dict):
            return {key: whole(item) for key, item in value.items()}
        return value.full_tensor() if hasattr(value, "full_tensor") else value

    with sr.Run(folder) as run:
        model = jobs.MODELS[kind]()
        opt, ema = torch.optim.AdamW(model.parameters(), lr=0.01), sr.optim.EMA(model, 0.9)
        run.track(model=model, opt=opt, ema=ema)
        run.restore()
        found = [dict(getattr(model, "module", model).state_dict()), opt.state_dict()]
        found = bits([whole(state) for state in (*found, ema.state_dict())])
        model(torch.rand(4, 3)).sum().backward()
        opt.step()
    return found


def test_shards_fit_any_number_of_ranks(tmp_path):
    run_ranks(3, jobs.train, tmp_path, "fsdp", steps=2)
    stored = sr.checkpoint.load(sr.checkpoint.find(tmp_path))
    expected = bits([stored["model"], stored["opt"], stored["ema"]])
    assert stored["opt"]["state"][4]["exp_avg"].shape == (151, 151)
    assert run_ranks(2, restore_whole, tmp_path, "fsdp")[0] == expected
    assert restore_whole(tmp_path, "plain") == expected


def test_a_plain_checkpoint_can_be_sharded(tmp_path):
    jobs.train(tmp_path, "plain", steps=2)
    assert run_ranks(2, restore_whole, tmp_path, "fsdp") == 2 * [restore_whole(tmp_path, "plain")]


def dealt(size, length=64, **options):
    return DataLoader(range(length), size, shuffle=True, **options)


def with_sampler(size, length=64, **options):
    ranks, rank = sr.dist.get_world_size(), sr.dist.get_rank()
    return DataLoader(range(length), size, sampler=DistributedSampler(range(length), ranks, rank))


def flat(by_rank):
    return sorted(index for batches in by_rank for batch in batches for index in batch)


@pytest.mark.parametrize("loader", [dealt, slow(with_sampler)])
@pytest.mark.parametrize("ranks", [1, slow(2), slow(8)])
def test_each_remaining_sample_is_seen_once_on_other_ranks(tmp_path, loader, ranks):
    before = run_ranks(4, jobs.ids, tmp_path, partial(loader, 2), stop_at=3)
    loader = partial(loader, 8 // ranks)
    children = start_ranks(ranks, jobs.ids, tmp_path, loader, allow_change="run.batch_size")
    assert flat(before + [child.result for child in children]) == list(range(64))
    assert "bits will differ" in children[0].output
    assert "global batch size stays 8" in children[0].output
    changes = json.loads((tmp_path / "run.json").read_text())["attempts"][-1]["changes"]
    assert changes["run.world_size"] == {"from": 4, "to": ranks}


def test_a_stream_cannot_be_resharded(tmp_path):
    run_ranks(2, jobs.ids, tmp_path, NoisyStream, stop_at=3)
    with pytest.raises(sr.errors.ChangeError, match=r"stream .* on 2 rank.*Resume as before"):
        jobs.ids(tmp_path, NoisyStream)


def several_loaders(root):
    loaders = {
        "padded": partial(dealt, 4, 19),
        "tiny": partial(dealt, 4, 1),
        "dropped": partial(dealt, 4, 19, drop_last=True),
        "sampler": partial(with_sampler, 4, 19),
        "batches": lambda: DataLoader(range(9), batch_sampler=[[0, 1], [2], [3, 4, 5], [6, 7, 8]]),
    }
    found = {name: jobs.ids(root / name, loader) for name, loader in loaders.items()}
    own = partial(DataLoader, [sr.dist.get_rank()] * 2)
    found["sharded"] = jobs.ids(root / "sharded", own, loop={"sharded": True})
    return found | {"sampler alone": [batch.tolist() for batch in with_sampler(4, 19)]}


def test_how_batches_are_dealt(tmp_path):
    by_rank = run_ranks(3, several_loaders, tmp_path)
    found = {name: [one[name] for one in by_rank] for name in by_rank[0]}
    assert [list(map(len, batches)) for batches in found["padded"]] == 3 * [[4, 3]]
    assert set(flat(found["padded"])) == set(range(19))
    assert found["tiny"] == 3 * [[[0]]]
    assert len(set(flat(found["dropped"]))) == 12
    assert found["sampler"] == found["sampler alone"]
    assert found["batches"] == [[[0, 1], [6, 7, 8]], [[2], [0, 1]], [[3, 4, 5], [2]]]
    assert found["sharded"] == [[[rank], [rank]] for rank in range(3)]
    assert len(found["padded"][0]) == sr.schedule.calculate_steps(1, 19, 3, 4)


def restart_at_every_epoch(folder):
    loader = partial(with_sampler, 4, 16)

    def with_workers():
        return DataLoader(range(16), 4, sampler=loader().sampler, num_workers=2)

    return [jobs.ids(folder, with_workers, loop={"epochs": epochs}) for epochs in (1, 2, 3, 4)]


def test_each_epoch_has_its_own_permutation_across_restarts(tmp_path):
    for rank, epochs in enumerate(run_ranks(2, restart_at_every_epoch, tmp_path)):
        sampler = DistributedSampler(range(16), 2, rank)
        for epoch, batches in enumerate(epochs):
            sampler.set_epoch(epoch)
            assert batches[0] + batches[1] == list(sampler)


def own_state(folder, steps):
    with sr.Run(folder) as run:
        rank = sr.dist.get_rank()
        marked, small, large = [], {"draws": torch.zeros(2)}, torch.zeros(50_000)
        run.track(marked=sr.per_rank(marked), small=small, large=large)
        for _ in run.steps(steps=steps):
            marked += [rank] * (rank + 1)
            small["draws"] += torch.rand(2)
            large += torch.rand(50_000)
    return marked, bits(small), bits(large)


def test_state_that_differs_between_ranks(tmp_path):
    straight = run_ranks(2, own_state, tmp_path / "a", 2)
    assert all(a != b for a, b in zip(*straight, strict=True))
    run_ranks(2, own_state, tmp_path / "b", 1)
    children = start_ranks(2, own_state, tmp_path / "b", 2)
    assert [child.result for child in children] == straight
    assert "large differs between ranks" in children[0].output
    grown = run_ranks(3, own_state, tmp_path / "b", 2)
    assert [marked for marked, _, _ in grown] == [[0, 0], [1, 1, 1, 1], []]


def with_a_counting_hook(folder):
    def hook(calls, bucket):
        calls[0] += bucket.is_last()
        return default_hooks.allreduce_hook(None, bucket)

    for steps in (3, 5):
        with sr.Run(folder) as run:
            model = jobs.MODELS["ddp"]()
            model.register_comm_hook(calls := [0], hook)
            run.track(model=model, calls=calls)
            for _ in run.steps(steps=steps):
                model(torch.rand(4, 3)).sum().backward()
    return calls


def test_a_tracked_communication_hook_sees_no_extra_pass(tmp_path):
    assert run_ranks(2, with_a_counting_hook, tmp_path) == [[5], [5]]
