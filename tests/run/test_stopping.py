"""Promise 6, with real processes and signals."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

import steadyrun as sr
from steadyrun._folder._process import process_identity
from steadyrun._format._manifest import write_manifest
from steadyrun.checkpoint import _writer
from tests.run.training import At, Crash, column, record, saved_steps, shuffled, train
from tests.support import processes
from tests.support.bits import outcome

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
STOP_SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT]
START_METHODS = [
    "fork",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("spawn", "forkserver")),
]


@pytest.mark.parametrize("number", STOP_SIGNALS[:3])
def test_a_signal_finishes_the_step_saves_and_exits_with_75(tmp_path, number, uninterrupted):
    child = processes.start(train, tmp_path, hook=At(5, number), save_every="1h")
    assert child.wait() == 75
    assert saved_steps(tmp_path) == [5] and "Traceback" not in child.output
    attempt = record(tmp_path)["attempts"][0]
    assert (record(tmp_path)["status"], attempt["reason"]) == ("stopped", number.name)
    train(tmp_path)
    assert outcome(tmp_path) == uninterrupted


def test_one_ctrl_c_saves_and_handlers_are_put_back(tmp_path, uninterrupted):
    before = [signal.getsignal(number) for number in STOP_SIGNALS]
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, hook=At(5, signal.SIGINT), save_every="1h")
    assert [signal.getsignal(number) for number in STOP_SIGNALS] == before
    assert saved_steps(tmp_path) == [5]
    train(tmp_path)
    assert outcome(tmp_path) == uninterrupted


def stuck_in_a_save(folder, at_step, **options):
    """The save of one step stops short of its manifest, until the file `go` appears."""

    def write(manifest, real=write_manifest):
        if manifest.meta.step == at_step:
            (folder.parent / "stuck").touch()
            processes.wait_until((folder.parent / "go").exists)
        real(manifest)

    _writer.write_manifest = write
    train(folder, **options)


def start_stuck(tmp_path, step, **options):
    child = processes.start(stuck_in_a_save, tmp_path / "run", step, **options)
    processes.wait_until((tmp_path / "stuck").exists, explain=lambda: child.output)
    return child


def test_sigkill_during_a_save(tmp_path, uninterrupted):
    child = start_stuck(tmp_path, 6, keep=1)
    child.signal(signal.SIGKILL)
    child.wait()
    assert saved_steps(tmp_path / "run") == [5]
    train(tmp_path / "run")
    assert outcome(tmp_path / "run") == uninterrupted
    assert [a["status"] for a in record(tmp_path / "run")["attempts"]] == ["killed", "finished"]


def test_sigterm_during_a_save(tmp_path, uninterrupted):
    child = start_stuck(tmp_path, 6)
    child.signal(signal.SIGTERM)
    (tmp_path / "go").touch()
    assert child.wait() == 75
    train(tmp_path / "run")
    assert outcome(tmp_path / "run") == uninterrupted


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    child = start_stuck(tmp_path, 6, hook=At(6, signal.SIGINT))
    child.signal(signal.SIGINT)
    assert child.wait(30) != 0 and "KeyboardInterrupt" in child.output
    assert saved_steps(tmp_path / "run") == [4, 5]
    assert record(tmp_path / "run")["status"] == "stopped"


def wait_for_the_signal(run, evaluate):
    """In step 2, with workers of the loop's loader, and perhaps of the user's own, alive."""
    if run.step == 2:
        batches = iter(shuffled(num_workers=2 * evaluate, prefetch_factor=evaluate or None))
        next(batches), next(batches)
        (run.dir / ".ready").touch()
        processes.wait_until((run.dir / ".sent").exists)
        time.sleep(0.3)  # a worker that the signal killed would be noticed by now
        assert len(list(batches)) == 2


def group_members(group):
    def state_and_group(stat):
        try:
            fields = stat.read_text().rpartition(")")[2].split()
        except OSError:
            return None
        return fields[0] != "Z" and int(fields[2])

    return [path for path in Path("/proc").glob("[0-9]*/stat") if state_and_group(path) == group]


@pytest.mark.parametrize(
    ("number", "context", "evaluate"),
    [
        (signal.SIGTERM, "fork", True),
        (signal.SIGUSR1, "fork", False),
        (signal.SIGINT, "fork", True),
        pytest.param(signal.SIGTERM, "spawn", False, marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_the_whole_group_spares_the_workers(
    tmp_path, number, context, evaluate, uninterrupted
):
    loader = partial(shuffled, num_workers=2, multiprocessing_context=context)
    hook = partial(wait_for_the_signal, evaluate=int(evaluate))
    child = processes.start(train, tmp_path, loader, hook=hook, save_every="1h")
    processes.wait_until((tmp_path / ".ready").exists, explain=lambda: child.output)
    child.signal(number, group=True)
    (tmp_path / ".sent").touch()
    assert child.wait() == (1 if number == signal.SIGINT else 75), child.output
    assert saved_steps(tmp_path) == [2]
    processes.wait_until(lambda: not group_members(child.pid), 10)
    train(tmp_path)
    assert outcome(tmp_path) == uninterrupted


@pytest.mark.parametrize("context", START_METHODS)
def test_after_a_kill_the_rerun_starts_at_once_and_no_worker_lingers(
    tmp_path, context, uninterrupted
):
    options = {"persistent_workers": True, "multiprocessing_context": context}
    loader = partial(shuffled, num_workers=2, **options)
    child = processes.start(train, tmp_path, loader, hook=At(3, signal.SIGKILL))
    assert processes.wait_until(lambda: child.exit_code) == -signal.SIGKILL, child.output
    train(tmp_path)
    processes.wait_until(lambda: not group_members(child.pid), 10)
    assert outcome(tmp_path) == uninterrupted


def kill_once_both_workers_exist(pid, folder):
    (folder / f"worker-{os.getpid()}").touch()
    processes.wait_until(lambda: len(list(folder.glob("worker-*"))) == 2)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    processes.wait_until(lambda: not psutil.pid_exists(pid))
    return abs  # as the worker's init function


def killed_as_its_workers_start(folder, context):
    class KillsWhenUnpickled:
        def __reduce__(self):
            return kill_once_both_workers_exist, arguments

    arguments, options = (os.getpid(), folder), {"multiprocessing_context": context}
    if context == "fork":
        os.register_at_fork(after_in_child=partial(kill_once_both_workers_exist, *arguments))
    else:
        options["worker_init_fn"] = KillsWhenUnpickled()
    train(folder / "run", partial(shuffled, num_workers=2, **options))


@pytest.mark.parametrize("context", START_METHODS)
def test_no_worker_lingers_whose_parent_died_before_it_looked(tmp_path, context):
    child = processes.start(killed_as_its_workers_start, tmp_path, context)
    assert child.wait() == -signal.SIGKILL, child.output
    processes.wait_until(lambda: not group_members(child.pid), 10, explain=lambda: child.output)


def test_the_time_limit_counts_from_the_start_of_the_process(tmp_path, uninterrupted):
    for step in (1, 2):  # each attempt makes a step, so a job that is requeued gets somewhere
        with pytest.raises(sr.Stopped, match="time limit") as caught:
            train(tmp_path, time_limit="0.5s", save_every="1h")
        assert caught.value.code == 75 and saved_steps(tmp_path)[-1] == step
    train(tmp_path, time_limit="1-00:00:00")
    assert outcome(tmp_path) == uninterrupted


def test_a_signal_outside_the_loop_is_not_swallowed(tmp_path):
    with pytest.raises(sr.Stopped), sr.Run(tmp_path) as run:
        signal.raise_signal(signal.SIGTERM)
        list(run.steps(steps=2))
    assert run.step == 0
    with pytest.raises(sr.Stopped), sr.Run(tmp_path) as run:
        list(run.steps(steps=2))
        signal.raise_signal(signal.SIGTERM)
        run.log(test=1)
    assert record(tmp_path)["status"] == "finished" and column(tmp_path, "test") == [1]


def test_an_exception_saves_nothing_and_is_recorded(tmp_path):
    with pytest.raises(Crash):
        train(tmp_path, hook=At(6), save_every=4)
    assert saved_steps(tmp_path) == [4] and record(tmp_path)["status"] == "failed"
    error = record(tmp_path)["attempts"][0]["error"]
    assert error["type"] == "Crash" and "raise Crash" in error["traceback"]
    assert "raise Crash" in (tmp_path / "log.txt").read_text()


def test_finish_ends_the_run_until_it_is_given_more_steps(tmp_path):
    def job(steps):
        seen = []
        with sr.Run(tmp_path) as run:
            run.track(state=(state := {}))
            for state["step"] in run.steps(steps=steps):
                if run.step == 3:
                    run.finish()
                seen.append(run.every(2, last=True))
        return seen, state["step"]

    assert job(5) == ([False, True, True], 3)
    assert job(5) == ([], 3)
    assert record(tmp_path)["status"] == "finished"
    assert job(7) == ([True, False, True, True], 7)


def test_fresh_then_killed_then_finished(tmp_path, capsys, uninterrupted):
    processes.start(train, tmp_path, hook=At(5, signal.SIGKILL)).wait()
    train(tmp_path)
    assert train(tmp_path, hook=lambda run: pytest.fail("a step too many")) == 12
    assert "from step 12. The run is finished already" in capsys.readouterr().err
    assert outcome(tmp_path) == uninterrupted


def hang_in_step_3(run):
    if run.step == 3:
        threading.Event().wait()


def test_the_watchdog_shows_where_a_run_hangs(tmp_path):
    child = processes.start(train, tmp_path, hook=hang_in_step_3, watchdog="2s")
    assert child.wait() == 1
    assert "in hang_in_step_3" in child.output and "in _beat" in child.output


def test_a_run_works_outside_the_main_thread(tmp_path, uninterrupted):
    thread = threading.Thread(target=train, args=(tmp_path,))
    thread.start()
    thread.join()
    assert outcome(tmp_path) == uninterrupted


def with_workers(folder, temp, hook=None):
    tempfile.tempdir = temp
    multiprocessing.current_process()._config.pop("tempdir", None)  # the fork server's
    train(folder, partial(shuffled, num_workers=2), hook=hook)


def pause(marker, run):
    if run.step == 2:  # both workers have sent a batch
        marker.touch()
        processes.wait_until(lambda: not marker.exists())


def test_a_rerun_deletes_the_folders_of_killed_workers_and_no_others(tmp_path):
    with tempfile.TemporaryDirectory() as temp:  # short enough for a socket's name
        children = {}
        for name in ("live", "killed"):
            spared = {*os.listdir(temp), "pymp-another"}
            hook = partial(pause, tmp_path / f"{name}.paused")
            children[name] = processes.start(with_workers, tmp_path / name, temp, hook)
            processes.wait_until((tmp_path / f"{name}.paused").exists)
        os.mkdir(f"{temp}/pymp-another")
        workers = psutil.Process(children["killed"].pid).children()
        children["killed"].signal(signal.SIGKILL, group=True)
        processes.wait_until(
            lambda: not any(process_identity(w.pid)["pid_started"] for w in workers)
        )
        assert len(os.listdir(temp)) == 5
        assert processes.start(with_workers, tmp_path / "killed", temp).wait() == 0
        assert set(os.listdir(temp)) == spared
        (tmp_path / "live.paused").unlink()
        assert children["live"].wait() == 0
        assert os.listdir(temp) == ["pymp-another"]
