"""Resume a job from each of its steps, within this process."""

import shutil

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import steadyrun as sr
from tests.support.bits import outcome


class Noisy(Dataset):
    """With random augmentation, which no stock resume repeats."""

    def __init__(self, length, item):
        self.length, self.item = length, item

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)


class NoisyStream(IterableDataset):
    def __init__(self, length, item, shares=False):
        self.length, self.item, self.shares = length, item, shares

    def __iter__(self):
        indices, worker = range(self.length), get_worker_info()
        if self.shares:
            indices = indices[sr.dist.get_rank() :: sr.dist.get_world_size()]
        return map(self.item, indices[worker.id :: worker.num_workers] if worker else indices)


def cut_back(whole, folder, step):
    """The run in `whole`, as if it had been killed after its checkpoint of `step`."""
    shutil.copytree(whole, folder)
    for checkpoint in (folder / "checkpoints").glob("step-*"):
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)
    (folder / "run.json").unlink()
    return folder


def assert_resumes(job, tmp_path, steps=None, **options):
    """`job(run)` returns what must be the same. Returns that, and the number of steps."""

    def start(folder, **cadence):
        torch.default_generator.seed()
        with sr.Run(folder, **cadence, **options) as run:
            seen = job(run)
        return seen, outcome(folder), run.step

    whole = tmp_path / "whole"
    expected = start(whole, save_every=1, keep=1000)
    for step in steps or range(1, expected[2] + 1):
        got = start(cut_back(whole, tmp_path / f"from-{step}", step))
        for mine, theirs in zip(got[:2], expected[:2], strict=True):
            assert [key for key in theirs if mine[key] != theirs[key]] == [], f"from step {step}"
        assert got[2] == expected[2]
    return expected[0], expected[2]
