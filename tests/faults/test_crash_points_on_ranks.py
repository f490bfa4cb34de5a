"""Each of three ranks dies or fails at each file operation of a save, and of the run's end."""

import contextlib
import errno
import itertools
import os
import shutil
import signal

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import steadyrun as sr
from steadyrun.errors import SteadyrunError
from tests.faults.operations import intercept
from tests.faults.trials import make_quick_and_repeatable
from tests.run.training import Crash
from tests.support import processes
from tests.support.bits import bits

RANKS = 3


def join():
    make_quick_and_repeatable()
    sr.dist.init()
    return init_device_mesh("cpu", (RANKS,))


def train(folder, mesh, in_last_step=lambda: None):
    """Two steps, of which the second's checkpoint replaces the first's. Returns where it began."""
    with sr.Run(folder, save_every=1, keep=1) as run:
        shards = distribute_tensor(torch.zeros(4), mesh, [Shard(0)], src_data_rank=None)
        run.track(shards=shards, replica=(replica := torch.zeros(2)))
        steps = run.steps(steps=2)
        first = run.step
        for step in steps:
            shards.to_local().add_(torch.rand(()))
            run.log(total=replica.add_(step).sum())
            if step == 2:
                in_last_step()
    return first


class Striker:
    """Calls `strike` before the n-th operation that `counts`, once the last step has begun."""

    def __init__(self, root, counts, strike):
        self._counts, self._strike, self._left, self.has_struck = counts, strike, None, False
        intercept(root, self._before)

    def aim(self, nth):
        self._left, self.has_struck = nth, False

    def _before(self, operation):
        if self._left is not None and self._counts(operation):
            self._left -= 1
            if self._left < 0:
                self._left, self.has_struck = None, True
                self._strike(operation)


def crash():
    raise Crash


def fail(operation):
    raise OSError(errno.EIO, os.strerror(errno.EIO), operation.path)


def prepare_and_fail(root):
    mesh, rank = join(), sr.dist.get_rank()
    train(root / "straight", mesh)
    with contextlib.suppress(Crash):
        train(root / "start", mesh, crash)
    striker = Striker(root, lambda operation: True, fail)
    for victim in range(RANKS):
        for nth in itertools.count():
            folder = root / f"trial-eio-{victim}-{nth}"
            if rank == 0:
                shutil.copytree(root / "start", folder)
            striker.aim(None)
            with contextlib.suppress(SteadyrunError):
                train(folder, mesh, lambda: striker.aim(nth if rank == victim else None))  # noqa: B023
            has_struck = torch.tensor(int(striker.has_struck))
            striker.aim(None)
            torch.distributed.all_reduce(has_struck)
            if not has_struck:
                break


def die(folder, victim, nth):
    mesh, kill = join(), lambda _: os.kill(os.getpid(), signal.SIGKILL)
    striker = Striker(folder, lambda operation: operation.changes_something, kill)
    train(folder, mesh, lambda: striker.aim(nth if sr.dist.get_rank() == victim else None))


def recover(folders):
    mesh = join()
    return [train(folder, mesh) for folder in folders]


def outcome(run):
    state = sr.checkpoint.load(last := sr.checkpoint.find(run))
    kept = [path.name for path in last.parent.iterdir()]
    return bits([state["shards"], state["replica"]]), sr.read_metrics(run), kept


@pytest.mark.slow
def test_each_rank_dies_or_fails_at_each_operation(tmp_path):
    processes.run_ranks(RANKS, prepare_and_fail, tmp_path)
    for victim in range(RANKS):
        for nth in itertools.count():
            folder = shutil.copytree(tmp_path / "start", tmp_path / f"trial-kill-{victim}-{nth}")
            ranks = processes.start_ranks(RANKS, die, folder, victim, nth)
            codes = [child.wait() for child in ranks]  # so nobody hangs
            if codes[victim] != -signal.SIGKILL:
                assert (codes, nth >= 4) == ([0] * RANKS, True), ranks[victim].output
                break
    folders, expected = sorted(tmp_path.glob("trial-*")), outcome(tmp_path / "straight")
    firsts, *_ = processes.run_ranks(RANKS, recover, folders)
    assert set(firsts) == {1, 2}
    assert [folder.name for folder in folders if outcome(folder) != expected] == []
    print(len(folders), "trials")
