"""Planted faults, each found in real processes."""

import sys

import pytest

from steadyrun._check._trace import Trace
from tests.check.conftest import TRAIN, call, check

slow = pytest.mark.slow


@slow
def test_an_untracked_scheduler_is_named_with_the_first_step_and_key():
    done = call("--steps", 14, *TRAIN, "-sched")
    assert done.returncode == 1
    assert "INEXACT. Some state is not tracked" in done.stdout
    assert "Step 8: opt['param_groups'][0]['lr'] is 0.005, not 0.0025." in done.stdout
    assert "The scheduler `sched` is not tracked" in done.stdout
    assert "run.track(sched=sched)" in done.stdout


@slow
@pytest.mark.parametrize(
    ("faults", "kind", "name", "cause"),
    [
        (["-ema", "ema-metric"], "metric", "ema_norm", "The EMA `ema`"),
        (["-rng"], "metric", "loss", "The generator `rng`"),
        (["counter"], "metric", "loss", "The variable `seen`"),
        (["-opt"], "tracked", "model", "The optimizer `opt`"),
        (["counting-data"], "batch", "batch", "The variable `data.reads`"),
        (["forgetful"], "tracked", "odd", "just after the restore, odd['total'] is 0, not 7"),
    ],
)
def test_lost_state_shows_in_the_first_resumed_step(forked, faults, kind, name, cause):
    report = forked(*faults)
    assert report["verdict"] == "inexact"
    first = report["difference"]
    assert (first["kind"], first["name"]) == (kind, name)
    assert first["step"] == report["covered"]["kills"][0]["checkpoint"] + 1
    assert cause in " ".join(report["causes"])


def test_state_that_would_show_only_much_later_is_found_by_its_own_value(forked):
    report = forked("late", "-sched", "-scaler", "-ema", "target", "-target")
    assert report["verdict"] == "inexact"
    assert "still agree up to step 14" in report["summary"]
    assert report["difference"] == {
        "step": 7,
        "rank": 0,
        "kind": "untracked",
        "name": "sched",
        "key": "['last_epoch']",
        "expected": "7",
        "found": "0",
    }
    assert report["also"] == ["scaler", "ema", "target"]
    assert "scaler['_growth_tracker'] is 0, not 7" in report["causes"][1]


@slow
def test_untracked_objects_that_never_change_are_a_warning_and_not_a_verdict(forked):
    report = forked("idle-sched", "-sched", "-target")
    assert report["verdict"] == "exact"
    assert "unchanged in these steps: sched (scheduler), target (module)." in report["warnings"][1]


@slow
def test_a_global_is_named_once_and_a_helper_modules_generator_with_its_module(forked, folder):
    (folder / "augment.py").write_text("import random\nrng = random.Random(0)")
    source = """
        import sys, steadyrun as sr
        sys.path.insert(0, ".")
        import augment
        with sr.Run("run") as run:
            count = 0
            for _ in run.steps():
                count += 1
                augment.rng.random()
        """
    (warning,) = forked(source=source)["warnings"]
    assert warning.startswith("Not restored by a resume: augment.rng, count. ")


GROUPS = """
    import torch, steadyrun as sr
    with sr.Run("run") as run:
        model = torch.nn.Linear(1, 1)
        groups = [{"params": [model.weight]}, {"params": [model.bias]}]
        by_name = dict(zip("wb", groups))
        first = groups[0]
        opt = torch.optim.SGD(groups, lr=0.1)
        run.track(model=model, opt=opt)
        for step in run.steps():
            groups[0]["lr"] = 1 / step
    """


def test_the_groups_that_an_optimizer_was_built_from_stay_its_own(forked):
    report = forked(source=GROUPS)
    assert (report["verdict"], report["warnings"]) == ("exact", [])


@pytest.mark.parametrize(("key", "verdict"), [("gpu/mem_gb", "exact"), ("memory_loss", "inexact")])
def test_peak_memory_repeats_when_left_alone_but_not_when_resumed(forked, key, verdict):
    source = f"""
        import itertools, steadyrun as sr
        peak = itertools.count().__next__  # as torch.cuda.max_memory_allocated: since the start
        with sr.Run("run") as run:
            for step in run.steps():
                run.log({{{key!r}: peak()}})
        """
    report = forked(source=source)
    assert report["verdict"] == verdict
    assert (f"{key} (time or memory)" in report["not_covered"]) == (verdict == "exact")


@pytest.mark.parametrize(
    ("fault", "verdict", "hinted"),
    [
        ("run.log(loss=time.time())", "nondeterministic", True),
        ("run.log(loss=calls())", "inexact", True),
        ("run.log(loss=rng.random())", "inexact", False),
    ],
)
def test_on_a_gpu_its_kernels_are_suspected(forked, monkeypatch, fault, verdict, hinted):
    monkeypatch.setattr(Trace, "is_on_gpu", True)
    source = f"""
        import itertools, random, time, steadyrun as sr
        calls, rng = itertools.count().__next__, random.Random(0)
        with sr.Run("run") as run:
            for step in run.steps():
                {fault}
        """
    report = forked(source=source)
    assert report["verdict"] == verdict
    assert ("deterministic=True" in " ".join(report["causes"])) == hinted


@slow
def test_kernels_that_depend_on_earlier_shapes_are_blamed_on_torch_compile(forked):
    source = """
        import torch, steadyrun as sr

        def backend(graph, inputs):  # as Inductor, it may round otherwise once shapes are symbolic
            error = 1e-3 * any(isinstance(value, torch.SymInt) for value in inputs)
            return lambda *values: [output + error for output in graph(*values)]

        total = torch.compile(lambda x: x.sum(), backend=backend)
        with sr.Run("run") as run:
            for step in run.steps():
                run.log(total=total(torch.ones(2 + step)))
        """
    report = forked(source=source)
    assert report["verdict"] == "inexact"
    assert "dynamic=True" in report["causes"][0]


@slow
def test_early_stopping_that_a_resume_misses(forked):
    report = forked("patience")
    assert (report["verdict"], report["difference"]["kind"]) == ("inexact", "end")
    assert report["difference"]["step"] == 9
    assert "`seen`" in report["causes"][0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("unseeded", "The generator `rng` is not seeded"),
        ("early-data", "before the first step: early"),
        ("jitter", "--ignore jitter"),
    ],
)
def test_a_script_that_differs_from_itself(forked, fault, cause, folder):
    report = forked(fault)
    assert (report["verdict"], report["difference"]["step"]) == ("nondeterministic", 1)
    assert cause in report["causes"][0]
    assert len(list(folder.glob("pid-*"))) == 2


@slow
def test_timings_and_ignored_names_are_left_out_and_listed(forked):
    report = forked(
        "clock", "jitter", "-scaler", options=["--steps=14", "--ignore=jit*", "--ignore=scaler"]
    )
    assert (report["verdict"], report["covered"]["metrics"]) == ("exact", ["loss"])
    assert report["not_covered"][-2:] == ["jit*, scaler (ignored)", "step_time (time or memory)"]


@slow
def test_a_crash_shows_the_scripts_own_words():
    done = call(*TRAIN, "crash")
    assert done.returncode == 1
    assert "FAILED. The script exited with status 1 in step 8." in done.stdout
    assert "RuntimeError: [red]planted[/red]" in done.stdout


@slow
def test_a_script_that_someone_else_kills(forked):
    assert forked("oom")["summary"] == "The script was killed by SIGKILL in step 8."


def test_a_crash_that_only_a_resume_brings_out(forked):
    report = forked("epoch-total")
    assert report["verdict"] == "failed"
    assert report["summary"].startswith("After a kill and a resume")
    assert "UnboundLocalError" in report["output"]


@slow
def test_a_hang_shows_where_the_script_stands(forked):
    report = forked("hang", "workers", options=["--timeout", "15s"])
    assert report["summary"] == "The script was given up after 15 s without progress in step 8."
    assert "train.py" in report["output"]


@pytest.mark.parametrize("source", ["print('hello')", "import time; time.sleep(1000)"])
def test_a_script_that_never_opens_a_run(source):
    report = check("--timeout", "1s", "--", sys.executable, "-c", source)
    assert report["verdict"] == "failed"
    assert "never opened a Run" in report["summary"]


@slow
@pytest.mark.parametrize(
    ("body", "words"),
    [("pass", "without reaching its loop"), ("list(run.steps(steps=1))", "needs at least 2")],
)
def test_a_run_with_nothing_to_resume(forked, body, words):
    source = f"import steadyrun as sr\nwith sr.Run('run') as run: {body}"
    report = forked(source=source)
    assert report["verdict"] == "failed"
    assert words in report["summary"]


@slow
def test_a_script_that_deletes_its_checkpoints(forked):
    source = (
        "import shutil, steadyrun as sr\n"
        "with sr.Run('run') as run: pass\n"
        "shutil.rmtree(run.dir)\n"
        "with sr.Run('run') as run: list(run.steps(steps=6))"
    )
    report = forked(source=source)
    assert report["verdict"] == "inexact"
    assert "went on from step 0" in report["summary"]
