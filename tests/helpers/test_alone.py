"""The helpers work without a Run: without torch, and inside real Lightning and Hydra programs."""

import json
import re
import subprocess
import sys

import pytest

from steadyrun import device
from tests.support import processes


def run_script(folder, source, *arguments):
    (folder / "script.py").write_text(source)
    done = subprocess.run(
        [sys.executable, "script.py", *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


WITHOUT_TORCH = """
import logging, sys
import steadyrun as sr

with sr.timing.Timer("all", sync=True):
    sr.console.get_logger(file="a.log").info(sr.console.color(sr.timing.eta(0, 2, 1), "cyan"))
    sr.paths.write_json(sr.metrics.log_memory(), sr.paths.new_version("runs") / "memory.json")
    sr.metrics.AverageMeter(1).reduced()
    sr.optim.cosine_lr(1, 0, 5, 10)
    sr.schedule.FrequencyScheduler(10, 2)(4)
    sr.sequences.equal([1], [1])
    sr.shell.run(["true"])
    sr.device.trainer_strategy("0,1")
    sr.device.precision_with_fallback(32)
print("torch" in sys.modules, logging.root.handlers, logging.root.level)
"""


def test_helpers_that_need_no_torch_do_not_import_it_or_touch_the_root_logger(tmp_path):
    assert "False [] 30\n" in run_script(tmp_path, WITHOUT_TORCH)


HYDRA = """
import hydra
import steadyrun as sr

log = sr.console.get_logger("train", "own.log")  # before Hydra configures logging

@hydra.main(version_base=None)
def main(cfg):
    with sr.timing.Timer("job"):
        log.info("early %s", cfg.limit)
        sr.console.info("late %s", sr.timing.parse_duration(cfg.limit))
    sr.paths.write_json(cfg, f"{cfg.limit}.json")

main()
"""


def test_under_hydra_each_line_is_shown_once_and_reaches_its_jobs_log(tmp_path):
    output = run_script(tmp_path, HYDRA, "--multirun", "+limit=1m,2m", "hydra.sweep.dir=out")
    lines = ["early 1m", "late 60.0", "early 2m", "late 120.0"]

    def logged(text):
        return re.findall(r"(?:early|late) \S+", text)

    assert logged(output) == lines
    assert logged((tmp_path / "out/0/script.log").read_text()) == lines[:2]
    assert logged((tmp_path / "out/1/script.log").read_text()) == lines[2:]
    assert logged((tmp_path / "own.log").read_text()) == lines[::2]
    assert output.count("job: ") == 2
    assert json.loads((tmp_path / "2m.json").read_text()) == {"limit": "2m"}


LIGHTNING = """
import os, sys
import lightning, torch
import steadyrun as sr

os.environ["MASTER_PORT"] = sys.argv[1]
log = sr.console.get_logger("train", "train.log", format="%(message)s")
log.info("said before the group exists")
rank_at_start = sr.dist.get_rank()

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.meter = sr.metrics.AverageMeter()

    def setup(self, stage):
        self.folder = sr.paths.new_version("runs")

    def configure_optimizers(self):
        return torch.optim.AdamW(sr.optim.build_param_groups(self, 0.1))

    @sr.timing.Timer("forward")
    def training_step(self, batch):
        log.info("said in a step")
        self.meter.update(self.global_rank)
        return self.layer(batch).mean()

    def on_train_end(self):
        log.error("said by all")
        facts = {
            "ranks": [rank_at_start, sr.dist.get_rank(), self.global_rank],
            "main": [sr.dist.is_main_process(), self.trainer.is_global_zero],
            "world": [sr.dist.get_world_size(), self.trainer.world_size],
            "steps": [sr.schedule.calculate_steps(1, 10, 2, 4), self.global_step],
            "precision": self.trainer.precision,
            "mean rank": self.meter.reduced().avg,
        }
        sr.paths.write_json(facts, self.folder / f"{self.global_rank}.json")

lightning.Trainer(
    accelerator="cpu",
    devices="2",
    strategy=sr.device.trainer_strategy("2"),
    precision=sr.device.precision_with_fallback("bf16"),
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
).fit(Module(), torch.utils.data.DataLoader(torch.ones(10, 2), 4))
"""


@pytest.mark.slow
def test_on_two_ranks_that_lightning_launches(tmp_path):
    output = run_script(tmp_path, LIGHTNING, str(processes.free_port()))
    for rank in (0, 1):
        assert json.loads((tmp_path / f"runs/version_0/{rank}.json").read_text()) == {
            "ranks": [rank] * 3,
            "main": [rank == 0] * 2,
            "world": [2, 2],
            "steps": [2, 2],
            "precision": "bf16-mixed",
            "mean rank": 0.5,
        }
    said = ["said before the group exists", "said in a step", "said in a step"]
    said += ["[rank 0] said by all", "[rank 1] said by all"]
    assert sorted((tmp_path / "train.log").read_text().splitlines()) == sorted(said)
    assert (output.count("said "), output.count("forward: ")) == (5, 2)


@pytest.mark.slow
def test_our_precisions_are_lightnings():
    expected = processes.start(lightnings_precisions).result
    assert {name: device.precision_with_fallback(name) for name in expected} == expected


def lightnings_precisions():
    from typing import get_args

    from lightning.fabric.plugins.precision import precision

    names = {name: name for name in get_args(precision._PRECISION_INPUT_STR)}
    return names | precision._PRECISION_INPUT_STR_ALIAS_CONVERSION
