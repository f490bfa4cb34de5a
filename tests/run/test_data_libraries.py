"""The loaders of Accelerate, WebDataset and Hugging Face train as they did, and resume exactly."""

import contextlib

import pytest
import torch
from torch.utils.data import DataLoader

import steadyrun as sr
from tests.run.test_data import batches
from tests.run.test_data_state import Relaying, job
from tests.run.training import crash, stumble
from tests.support.processes import run_ranks, start

ROWS = torch.linspace(-1, 1, 36).reshape(18, 2)


def accelerated(folder, make, hook=lambda run: None):
    """Which batches ended a group, how many rows were gathered for each, and the weights."""
    import accelerate

    with sr.Run(folder, seed=0, save_every=1) if folder else contextlib.nullcontext() as run:
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
        torch.manual_seed(1)
        model, seen = torch.nn.Linear(2, 1), []
        opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model, opt, loader, held_out = accelerator.prepare(model, opt, make(), DataLoader(ROWS, 4))
        if run:
            run.track(model=model, opt=opt, accelerator=accelerator, seen=seen)
        for x in run.steps(loader, epochs=2) if run else (x for _ in "ab" for x in loader):
            assert sum(len(accelerator.gather_for_metrics(rows)) for rows in held_out) == 18
            with accelerator.accumulate(model):
                accelerator.backward((model(x) - 1).square().mean())
                opt.step()
                opt.zero_grad()
            seen.append((accelerator.sync_gradients, len(accelerator.gather_for_metrics(x))))
            hook(run)
    assert not accelerator.gradient_state.in_dataloader
    return seen, accelerator.unwrap_model(model).weight.tolist()


def compare(folder):
    loaders = {
        "in order": lambda: DataLoader(ROWS, 2),
        "shuffled": lambda: DataLoader(ROWS, 2, shuffle=True),
        "dispatched": lambda: DataLoader(Relaying(ROWS), 2),
    }
    for name, make in loaders.items():
        plain, whole = accelerated(None, make), accelerated(folder / name / "a", make)
        assert whole[0] == plain[0] and (name == "shuffled" or whole == plain)
        for step in (2, 6, 10):
            crash(accelerated, folder / name / "b", step, make)
        assert accelerated(folder / name / "b", make) == whole

    for step in (3, 6):  # on two ranks, an epoch ends after 5
        crash(accelerated, folder / str(step), step, loaders["shuffled"])
        with pytest.raises(sr.errors.ChangeError, match="stream begins otherwise"):
            accelerated(folder / str(step), lambda: DataLoader(ROWS + 1, 2, shuffle=True))

    import accelerate

    prepared = accelerate.Accelerator(cpu=True).prepare(loaders["shuffled"]())
    assert sr.predict(lambda x: x, prepared).equal(ROWS)
    return [ends for ends, _ in plain[0]]


def test_accelerate_steps_where_it_did_and_resumes_within_a_group(tmp_path):
    pytest.importorskip("accelerate")
    assert start(compare, tmp_path).result == 6 * [False, False, True]


@pytest.mark.slow
def test_accelerate_on_two_ranks(tmp_path):
    pytest.importorskip("accelerate")
    assert run_ranks(2, compare, tmp_path) == 2 * [2 * [False, False, True, False, True]]


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # WebDataset never closes its shards
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrapped", [False, True], ids=["DataLoader", "WebLoader"])
def test_detshuffle_has_an_order_for_each_epoch_and_resumes(tmp_path, workers, wrapped):
    wds = pytest.importorskip("webdataset")
    with wds.TarWriter(str(tmp_path / "0.tar")) as shard:
        for index in range(12):
            shard.write({"__key__": str(index), "cls": index})

    def loader(**options):
        stream = wds.WebDataset(str(tmp_path / "0.tar"), shardshuffle=False)
        stream = stream.compose(wds.detshuffle(8, 8)).decode().map(lambda sample: sample["cls"])
        return (wds.WebLoader if wrapped else DataLoader)(stream, batch_size=6, **options)

    plain = loader()
    expected = [batch.tolist() for _ in range(3) for batch in plain]
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    parts = [batches(tmp_path / "run", loader(**options), steps=steps) for steps in (3, 4, 6)]
    assert [batch for part in parts for batch in part] == expected
    assert expected[:2] != expected[2:4]


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_tracked_hugging_face_stream_loses_nothing_from_its_buffer(tmp_path, shuffles):
    datasets = pytest.importorskip("datasets")

    def build():
        stream = datasets.Dataset.from_dict({"x": list(range(12))}).to_iterable_dataset(2)
        stream = stream.shuffle(seed=0, buffer_size=4) if shuffles else stream
        loader = DataLoader(stream, 4, collate_fn=lambda rows: torch.tensor([r["x"] for r in rows]))
        return loader, {"stream": stream}

    loop = {"epochs": 2}
    assert stumble(job, tmp_path / "b", build, loop=loop) == job(tmp_path / "a", build, loop=loop)


def in_one_go_and_in_two(folder, build):
    """`build` returns a loader of two batches, and what to make of each."""

    def seen(name, steps):
        with sr.Run(folder / name) as run:
            loader, look = build(run)
            return [look(batch) for batch in run.steps(loader, steps=steps)]

    return seen("whole", 5), seen("cut", 3) + seen("cut", 5)


@pytest.mark.filterwarnings("ignore:.set_vital")
def test_accelerates_stateful_loader_resumes_in_a_later_epoch(tmp_path):
    pytest.importorskip("torchdata")
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader

    def build(run):
        loader = DataLoader(range(12), 6, shuffle=True)
        options = {"num_processes": 1, "process_index": 0, "dispatch_batches": False}
        return prepare(loader, use_stateful_dataloader=True, **options), torch.Tensor.tolist

    whole, resumed = in_one_go_and_in_two(tmp_path, build)
    assert resumed == whole


def test_an_evaluation_that_draws_from_the_datasets_generator(tmp_path):
    class Data(torch.utils.data.Dataset):
        def __init__(self):
            self.generator = torch.Generator().manual_seed(1)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index + torch.rand((), generator=self.generator).item()

    def build(run):
        data = Data()
        return DataLoader(data, 2), lambda batch: (batch.tolist(), data[0])

    whole, resumed = in_one_go_and_in_two(tmp_path, build)
    assert resumed == whole


def test_an_environment_that_is_first_reset_within_the_loop(tmp_path):
    gym = pytest.importorskip("gymnasium")

    def build(run):
        run.track(env=(env := gym.make("CartPole-v1")))

        def look(batch):
            return (env.reset(seed=0) if run.step == 1 else env.step(run.step % 2))[0].tolist()

        return DataLoader(range(2)), look

    whole, resumed = in_one_go_and_in_two(tmp_path, build)
    assert resumed == whole
