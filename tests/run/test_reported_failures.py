"""What goes wrong in other tools where several parts meet: each scenario, end to end."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun._format._manifest import write_manifest
from steadyrun._session import _progress
from steadyrun.checkpoint import _checkpoints, _writer
from steadyrun.errors import ChangeError, SaveError
from tests.run.training import column, crash, record, saved_steps
from tests.support import processes
from tests.support.bits import bits, contents, outcome


def count(folder, steps, body=lambda run: None, **options):
    with sr.Run(folder, **options) as run:
        run.track(model=nn.Linear(1, 1))
        for _ in run.steps(steps=steps):
            body(run)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_order_after_step_50_000_is_the_same_with_any_workers(tmp_path):
    def order(folder, workers=0, steps=50_020):
        loader = DataLoader(range(50_020), shuffle=True, collate_fn=sum, num_workers=workers)
        with sr.Run(tmp_path / folder, save_every=50_000) as run:
            return list(run.steps(loader, steps=steps))

    straight = order("straight")
    for workers in (0, 4):
        checkpoint = tmp_path / "straight/checkpoints/step-00050000"
        shutil.copytree(checkpoint, tmp_path / f"{workers}/checkpoints" / checkpoint.name)
        assert order(str(workers), workers) == straight[50_000:]


@pytest.mark.parametrize("number", [errno.EDQUOT, errno.EIO])
def test_a_lasting_fault_of_any_kind_is_named_and_leaves_no_debris(tmp_path, monkeypatch, number):
    def fsync(descriptor, real=os.fsync):
        if "/step-00000002" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(number, os.strerror(number))
        real(descriptor)

    count(tmp_path, 1)
    before = contents(tmp_path / "checkpoints")
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(_checkpoints, "_RETRY_AFTER", (0, 0))
    with pytest.raises(SaveError, match=f"step-00000002: {os.strerror(number)}"):
        count(tmp_path, 2)
    assert contents(tmp_path / "checkpoints") == before
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000001"]


def test_saving_and_exporting_need_no_temp_folder(tmp_path, monkeypatch):
    (unusable := tmp_path / "temp").touch()
    monkeypatch.setenv("TMPDIR", str(unusable))
    monkeypatch.setattr(tempfile, "tempdir", str(unusable))
    count(tmp_path / "run", 2, save_every=1)
    exported = sr.checkpoint.export(tmp_path / "run", tmp_path / "weights")
    assert saved_steps(tmp_path / "run") == [1, 2]
    assert torch.equal(*(sr.load_weights(path)["bias"] for path in (exported, tmp_path / "run")))


def manifests_written(folder):
    written, write = [], write_manifest
    _writer.write_manifest = lambda manifest: (
        written.append(manifest.meta.step),
        write(manifest),
    )
    count(folder, 2, save_every=1)
    return written


def test_one_rank_of_four_publishes(tmp_path):
    assert processes.run_ranks(4, manifests_written, tmp_path) == [[1, 2], [], [], []]


def overflowing(folder, hook=lambda run: None):
    with sr.Run(folder, save_every=6) as run:
        model = nn.Linear(2, 1)
        opt = torch.optim.SGD(model.parameters(), lr=1.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda done: 0.5**done)
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=3)
        ema = sr.optim.EMA(model, 0.5)
        run.track(model=model, opt=opt, schedule=schedule, scaler=scaler, ema=ema)
        for step in run.steps(steps=9):
            before = model.bias.item()
            loss = model(torch.randn(2)).sum() * (torch.inf if step in (1, 6) else 1)
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
            run.log(lr=sr.optim.get_lr(opt), moved=model.bias.item() != before)
            schedule.step()
            ema.update()
            run.log(scale=scaler.get_scale(), averaged=ema.updates)
            hook(run)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_schedule_and_ema_go_on_through_steps_that_the_scaler_skips(tmp_path):
    overflowing(tmp_path / "a")
    crash(overflowing, tmp_path / "b", 7)
    overflowing(tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")
    assert column(tmp_path / "b", "moved") == [0, 1, 1, 1, 1, 0, 1, 1, 1]
    assert column(tmp_path / "b", "scale") == [4, 4, 4, 8, 8, 4, 4, 4, 8]
    assert column(tmp_path / "b", "lr") == [0.5**done for done in range(9)]
    assert column(tmp_path / "b", "averaged") == list(range(1, 10))


def signalled_on_rank_1(folder, moment=None, number=None):
    """The final weights. Once, at `moment` in step 2 or in its save, rank 1 gets the signal."""
    waiting = [number]

    def at(now):
        if now == moment and sr.dist.get_rank() == 1 and run.step >= 2 and waiting:
            os.kill(os.getpid(), waiting.pop())

    def evaluate(x):
        at("evaluation")
        return model.module(x)

    commit = _checkpoints.commit
    _checkpoints.commit = lambda *args, **more: (at("save"), commit(*args, **more))
    with sr.Run(folder, save_every=2) as run:
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model, opt=opt)
        for _ in run.steps(steps=8):
            loss = model(torch.randn(4, 2)).square().mean()
            loss.register_hook(lambda _: at("backward"))
            loss.backward()
            opt.step()
            opt.zero_grad()
            run.log(val=sr.predict(evaluate, DataLoader(torch.ones(4, 2), 2)).mean())
    return bits(model.state_dict())


@pytest.mark.parametrize(
    ("moment", "number"),
    [("backward", signal.SIGUSR1), ("evaluation", signal.SIGTERM), ("save", signal.SIGUSR1)],
)
def test_a_signal_to_one_rank_at_any_moment_saves_and_requeues_once(tmp_path, moment, number):
    scontrol, calls = tmp_path / "bin/scontrol", tmp_path / "calls"
    script = f"[ $1 = show ] && echo JobState=RUNNING || echo \"$@\" >> '{calls}'"
    sr.paths.write_lines(scontrol, ["#!/bin/sh", script])
    scontrol.chmod(0o755)
    env = {"PATH": scontrol.parent, "SLURM_JOB_ID": 7, "STEADYRUN_NO_REQUEUE": None}

    ranks = processes.start_ranks(2, signalled_on_rank_1, tmp_path / "b", moment, number, env=env)
    assert [rank.wait() for rank in ranks] == [75, 75], ranks[0].output
    assert calls.read_text() == "requeue Incomplete 7\n"
    assert saved_steps(tmp_path / "b")[-1] == column(tmp_path / "b", "step")[-1] < 8
    resumed, straight = (processes.run_ranks(2, signalled_on_rank_1, tmp_path / n) for n in "ba")
    assert resumed == straight


def configured(folder, config, **options):
    with sr.Run(folder, config, **options) as run:
        model = nn.Linear(config["width"], 1)
        opt = torch.optim.SGD(model.parameters(), lr=config["lr"])
        run.track(model=model, opt=opt)
        for _ in run.steps(steps=config["steps"]):
            if run.every(config["log_every"]):
                run.log(lr=sr.optim.get_lr(opt))


def test_four_changes_at_once_are_each_applied_and_recorded_or_refused(tmp_path):
    old = {"lr": 0.1, "steps": 2, "log_every": 1, "width": 2}
    new = {"lr": 0.2, "steps": 6, "log_every": 2, "width": 3}
    configured(tmp_path, old)
    with pytest.raises(ChangeError) as caught:
        configured(tmp_path, new)
    assert all(f"{key}: {old[key]} -> {new[key]}" in str(caught.value) for key in old)
    with pytest.raises(ChangeError, match=r"weight had shape \[1, 2\], and now has \[1, 3\]"):
        configured(tmp_path, new, allow_change="*")

    configured(tmp_path, new | {"width": 2}, allow_change=["lr", "steps", "log_every"])
    rates = {row["step"]: row["lr"] for row in sr.read_metrics(tmp_path)}
    assert rates == {1: 0.1, 2: 0.1, 4: 0.2, 6: 0.2}
    changes = record(tmp_path)["attempts"][-1]["changes"]
    for key in ("lr", "steps", "log_every"):
        assert changes[key] == {"from": old[key], "to": new[key]}


A_PLAIN_RUN = """
import sys, steadyrun as sr
with sr.Run("run") as run:
    for step in run.steps(steps=1):
        run.log(loss=step)
print(*sorted({"fsspec", "matplotlib", "tensorboard", "torch"} & set(sys.modules)))
"""


def test_a_run_imports_no_extra_that_it_does_not_use(tmp_path):
    command = [sys.executable, "-c", A_PLAIN_RUN]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["torch"], done.stderr


def test_a_logged_loss_does_not_keep_its_graph(tmp_path):
    def body(run):
        leaf = torch.ones(3, requires_grad=True)
        run.log(loss=leaf.sum())
        alive = weakref.ref(leaf)
        del leaf
        assert alive() is None

    count(tmp_path, 3, body)
    assert column(tmp_path, "loss") == [3, 3, 3]


def test_progress_reaches_a_buffered_file_while_the_loop_runs(tmp_path, monkeypatch):
    def body(run):
        if "step" in (tmp_path / "output").read_text():
            run.finish()
        time.sleep(0.01)

    monkeypatch.setattr(_progress, "_FIRST_LINE", 0.001)
    with open(tmp_path / "output", "w") as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", output)
        count(tmp_path / "run", 3000, body)
    assert saved_steps(tmp_path / "run")[-1] < 3000


def test_logging_makes_no_float64_tensor(tmp_path):
    made = set()

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            made.add(getattr(result, "dtype", None))
            return result

    def body(run):
        run.log(loss=torch.tensor(1.0), half=torch.tensor(0.5).bfloat16(), items=torch.tensor(3))
        run.log(loss=torch.tensor(2.0))

    with Noting():
        count(tmp_path, 2, body, best="min:loss")
    assert torch.bfloat16 in made and torch.float64 not in made
    assert column(tmp_path, "loss") == [1.5, 1.5]
