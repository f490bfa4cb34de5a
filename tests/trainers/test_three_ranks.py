"""Both trainers with DDP on three ranks, where the order of a sum shows in the bits."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

import steadyrun as sr
from tests.support import processes
from tests.support.bits import outcome
from tests.support.srun import task_variables
from tests.trainers import language, modules
from tests.trainers.resuming import Noisy, NoisyStream, cut_back

pytestmark = pytest.mark.slow


class Grouped(modules.Rich):
    def setup(self, stage):
        self.group, _ = torch.distributed.new_subgroups_by_enumeration([[0, 1], [2]])

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        for key in ("always", "early")[: 1 + (batch_idx == 0)]:
            options = {"on_step": False, "on_epoch": True, "sync_dist": True}
            self.log(key, loss, reduce_fx="sum", sync_dist_group=self.group, **options)
        return loss


def lightning(module, options, run):
    trainer = modules.trainer_for(max_epochs=2, devices=3, **options)
    sr.lightning.fit(run, trainer, module(), modules.loader(18), modules.loader(6, shuffle=False))
    return modules.summary(trainer)


def hugging_face(data, run):
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "max_steps": 6}
    trainer = language.trainer_for(data=data, **options)
    return language.summary(trainer, sr.transformers.train(run, trainer))


JOBS = {
    "rich": partial(lightning, Grouped, {"strategy": "ddp", "accumulate_grad_batches": 2}),
    "mapped": partial(hugging_face, Noisy(34, language.sentence)),
    "stream": partial(hugging_face, NoisyStream(36, language.sentence)),
    "manual": partial(
        lightning, modules.Adversarial, {"strategy": "ddp_find_unused_parameters_true"}
    ),
}


def as_under_srun():
    rank = sr.dist.get_rank()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    variables = task_variables(1, rank, 3) | {"SLURM_NTASKS_PER_NODE": 3, "SLURM_NODEID": 0}
    os.environ.update({name: str(value) for name, value in variables.items()})
    assert SLURMEnvironment.detect()


def resume_each_job():
    sr.dist.init()
    differences = {}
    for name, job in JOBS.items():
        if name == "manual":  # last, since the variables of torchrun are then gone
            as_under_srun()
        seen = {}
        for step in (0, 1, 3, 5):
            folder = Path(f"{name}-{step}")
            if step and sr.dist.is_main_process():
                cut_back(Path(f"{name}-0"), folder, step)
            torch.distributed.barrier()
            best = "min:val" if job.func is lightning else "min:eval_loss"
            with sr.Run(folder, save_every=1, keep=99, best=best) as run:
                result = job(run)
            seen[step] = result | outcome(folder) | {"steps": run.step}
        assert run.step == 6
        differences[name] = [(s, k) for s in seen for k in seen[0] if seen[s][k] != seen[0][k]]
    return differences


def test_they_resume_exactly():
    torchrun = {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0}
    assert processes.run_ranks(3, resume_each_job, env=torchrun) == [{n: [] for n in JOBS}] * 3
