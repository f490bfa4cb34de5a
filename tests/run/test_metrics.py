"""Promise 4: one history."""

import errno
import json
import math
import os
import pty
import re
import signal
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import steadyrun as sr
from steadyrun._session import _progress
from steadyrun.errors import FolderError
from steadyrun.metrics import _history, _journal
from tests.run.training import At, Crash, column, crash, kill_at, record, saved_steps, train
from tests.support import processes
from tests.support.bits import bits, contents, flip_bit, outcome


def logged(folder, body, steps=1, **options):
    with sr.Run(folder, **options) as run:
        for _ in run.steps(steps=steps):
            body(run)
    return sr.read_metrics(folder)


def test_values_keep_their_kind_and_lines_are_strict_json(tmp_path):
    values = {"a/b": 2**70, "nan": math.nan, "inf": torch.tensor(-math.inf), "yes": True}
    values |= {
        "np": np.float32(0.5),
        "one": torch.tensor([3]),
        "half": torch.tensor(0.5).bfloat16(),
    }
    rows = logged(tmp_path, lambda run: run.log(values, é=1.0))
    expected = {"a/b": 2**70, "nan": math.nan, "inf": -math.inf, "yes": 1, "np": 0.5, "one": 3}
    assert bits(rows) == bits([{"step": 1, **expected, "half": 0.5, "é": 1.0}])
    json.loads((tmp_path / "metrics.jsonl").read_text(), parse_constant=pytest.fail)


def test_a_key_logged_twice_is_averaged_and_a_tensor_is_taken_as_it_was(tmp_path):
    def body(run):
        value = torch.tensor(1.0)
        run.log(x=value)
        run.log(x=value.add_(1))
        value.zero_()

    assert logged(tmp_path, body) == [{"step": 1, "x": 1.5}]


def test_logging_outside_the_loop_updates_a_row_also_on_a_rerun(tmp_path):
    def job(**after):
        with sr.Run(tmp_path) as run:
            run.log(baseline=1)
            for step in run.steps(steps=2):
                run.log(loss=step)
            run.log(after)
            return sr.read_metrics(tmp_path)

    job(test=1, other=5)
    rows = [{"step": 0, "baseline": 1}, {"step": 1, "loss": 1}]
    assert job(test=3) == [*rows, {"step": 2, "loss": 2, "test": 3, "other": 5}]
    with sr.Run(tmp_path) as run:
        run.log(test=4)
    assert sr.read_metrics(tmp_path) == [*rows, {"step": 2, "loss": 2, "test": 4, "other": 5}]
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 3
    assert record(tmp_path)["status"] == "finished"


def scored(folder, *, steps=2, fail=False, quiet_end=False, **after):
    with sr.Run(folder) as run:
        for step in run.steps(steps=steps):
            if step == 1 or not quiet_end:
                run.log(loss=step)
        run.log(after)
        if fail:
            raise Crash
    return (folder / "metrics.jsonl").read_bytes()


@pytest.mark.parametrize("quiet_end", [False, True])
def test_values_from_after_the_loop_outlast_reruns_that_do_not_log_them(tmp_path, quiet_end):
    first = scored(tmp_path, quiet_end=quiet_end, loss=7, test=3)
    assert sr.read_metrics(tmp_path)[-1] == {"step": 2, "loss": 7, "test": 3}
    assert scored(tmp_path) == first
    assert scored(tmp_path, steps=3) == first + b'{"step": 3, "loss": 3}\n'


@pytest.mark.parametrize("quiet_end", [False, True])
def test_damage_to_values_from_after_the_loop_is_mended(tmp_path, quiet_end, capsys):
    path, whole = tmp_path / "metrics.jsonl", scored(tmp_path, quiet_end=quiet_end, test=3)
    for position in (whole.index(b"test"), -3, -2):  # the name, the value, the brace
        flip_bit(path, position)
        assert scored(tmp_path) == whole
    assert capsys.readouterr().err.count("The row of step 2") == 2
    os.truncate(path, whole.rindex(b"{"))
    assert scored(tmp_path) == whole


def test_what_an_interrupted_attempt_logs_on_its_way_out_is_dropped(tmp_path):
    def job(folder, hook):
        with sr.Run(folder) as run:
            try:
                for step in run.steps(steps=4):
                    run.log(loss=step)
                    hook(run)
            finally:
                run.log(reached=run.step)
        return (folder / "metrics.jsonl").read_text()

    with pytest.raises(sr.Stopped):
        job(tmp_path / "b", At(2, signal.SIGTERM))
    assert job(tmp_path / "b", lambda run: None) == job(tmp_path / "a", lambda run: None)


def test_a_failure_after_the_loop_leaves_the_checkpoint_and_the_rerun_ends_alike(tmp_path):
    scored(tmp_path / "b")
    before = contents(tmp_path / "b/checkpoints")
    with pytest.raises(Crash):
        scored(tmp_path / "b", fail=True, test=3)
    assert column(tmp_path / "b", "test") == [3]
    assert contents(tmp_path / "b/checkpoints") == before
    assert scored(tmp_path / "b", test=3) == scored(tmp_path / "a", test=3)


def test_a_score_that_the_checkpoint_cannot_take_is_reported(tmp_path, monkeypatch, capsys):
    def full(manifest):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    scored(tmp_path)
    monkeypatch.setattr("steadyrun.checkpoint._checkpoints.write_manifest", full)
    scored(tmp_path, test=3)
    assert re.search("step 2 .*No space left.*rerun drops", capsys.readouterr().err)
    assert column(tmp_path, "test") == [3] and record(tmp_path)["status"] == "finished"


ROW = b'{"step": 1, "loss": 0.5}\n'


@pytest.mark.parametrize(
    ("data", "line", "cause"),
    [
        (b"step,loss\n1,0.5\n", 1, "not one JSON object"),
        (b"not metrics", 1, "not one JSON object"),
        (b'{"step": 1\n', 1, "not one JSON object"),
        (ROW.replace(b"\n", b"\r") * 2, 1, "carriage returns"),
        (ROW + b'{"step": 2\n{"step": 3\n', 2, "not one JSON object"),
        (ROW + b'{"step": 2}\x0b{"step": 3}\n', 2, "not one JSON object"),
        (ROW + ROW, 2, '"step" is not an integer above 1'),
        (ROW + b'{"step": 2.0}\n', 2, '"step" is not an integer'),
        (ROW + b'{"step": 2, "acc": "NaN", "loss": null}\n', 2, '"loss" is not a number'),
    ],
)
def test_what_no_kill_leaves_is_not_read_as_a_shorter_history(tmp_path, data, line, cause):
    (tmp_path / "metrics.jsonl").write_bytes(data)
    message = rf"Line {line} of .*metrics\.jsonl is damaged: .*{cause}"
    with pytest.raises(FolderError, match=message):
        sr.read_metrics(tmp_path)


@pytest.mark.parametrize("data", [b"", b'{"st', ROW[:-3], b"\0" * 30])
def test_a_torn_first_line_is_no_history_yet(tmp_path, data):
    (tmp_path / "metrics.jsonl").write_bytes(data)
    assert sr.read_metrics(tmp_path) == []


def test_a_row_that_grows_under_a_reader_is_not_damage(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(ROW)
    reading = _history.rows(path)
    assert next(reading) == {"step": 1, "loss": 0.5}
    path.write_bytes(ROW[:-2] + b', "test": 1}\n{"step": 2}\n')
    assert list(reading) == []


def test_steps_after_the_checkpoint_are_superseded(tmp_path):
    def job(folder, attempt, hook):
        logged(folder, lambda run: (run.log(attempt=attempt), hook(run)), 200, save_every=100)

    crash(job, tmp_path, 151, 1)
    assert len(sr.read_metrics(tmp_path)) == 150
    job(tmp_path, 2, lambda run: None)
    assert column(tmp_path, "step") == list(range(1, 201))
    assert column(tmp_path, "attempt") == 100 * [1] + 100 * [2]


@pytest.mark.parametrize("torn", ['{"step": 9, "lo', "\0\0\0\0", '{"step": 9\n'])
def test_a_torn_last_line_is_skipped_and_mended(tmp_path, torn, uninterrupted):
    crash(train, tmp_path, 5)
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write(torn)
    assert column(tmp_path, "step") == [1, 2, 3, 4]
    train(tmp_path)
    assert outcome(tmp_path) == uninterrupted


@pytest.mark.parametrize("damage", [os.unlink, lambda path: flip_bit(path, 22)])
def test_a_damaged_history_is_refused_until_that_is_allowed(tmp_path, damage, uninterrupted):
    crash(train, tmp_path, 5)
    damage(tmp_path / "metrics.jsonl")
    with pytest.raises(FolderError, match=r"metrics.jsonl is missing or damaged.*run\.metrics"):
        train(tmp_path)
    train(tmp_path, allow_change=["run.metrics"])
    assert outcome(tmp_path)["model"] == uninterrupted["model"]
    assert column(tmp_path, "step")[-9:] == list(range(4, 13))


def test_a_logging_fault_stops_nothing_and_loses_nothing(
    tmp_path, monkeypatch, capsys, uninterrupted
):
    def full(self):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    crash(train, tmp_path, 4)
    with monkeypatch.context() as patch:
        patch.setattr(_journal.Journal, "_write", full)
        crash(train, tmp_path, 9)
    assert capsys.readouterr().err.count("metrics.jsonl: No space left") == 1
    train(tmp_path)
    assert outcome(tmp_path) == uninterrupted


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"loss": torch.ones(3)}, ValueError, r"loss=.*shape \(3,\).*\.mean\(\)"),
        ({"loss": np.ones((1, 2))}, ValueError, r"shape \(1, 2\)"),
        ({"loss": [1, 2]}, TypeError, "got a list"),
        ({"loss": "0.5"}, TypeError, "got a str"),
        ({"loss": torch.tensor(1j)}, TypeError, "a real number"),
        ({"step": 1}, ValueError, "other than 'step'"),
        (0.5, TypeError, "a dict or keywords"),
    ],
)
def test_bad_values_are_explained(tmp_path, values, error, message):
    with pytest.raises(error, match=message):
        logged(tmp_path, lambda run: run.log(values))


def test_tensors_reach_the_host_in_batches(tmp_path):
    transfers = []

    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("item", "tolist", "cpu", "numpy", "__float__", "__bool__"):
                transfers.append(args[0].numel())
            return func(*args, **(kwargs or {}))

    values = {str(i): torch.ones((), requires_grad=True) * i for i in range(10)}
    with Counting():
        logged(tmp_path, lambda run: run.log(values), 300, save_every=100)
    assert sum(transfers) == 3000 and len(transfers) < 20


def test_a_file_gets_occasional_plain_lines(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_progress, "_FIRST_LINE", 0.001)
    logged(tmp_path, lambda run: run.log({"lo\x1bss": 0.5}), 10_000)
    lines = capsys.readouterr().err.splitlines()
    assert 2 <= len(lines) < 20 and all(line.isprintable() for line in lines)
    assert re.search(r"step \d+/10000 .*=0.5", lines[0])


def on_a_terminal(folder, terminal):
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(terminal, os.O_WRONLY), stream.fileno())

    def body(run):
        run.log({"[red]loss": 0.25})
        time.sleep(0.1)
        print("line", run.step, "[bold]")

    logged(folder, body, 8)


def test_a_terminal_gets_a_bar_that_print_does_not_garble(tmp_path):
    import pyte

    master, slave = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": 100}
    child = processes.start(on_a_terminal, tmp_path, os.ttyname(slave), env=env)
    processes.wait_until(lambda: (tmp_path / "run.json").exists())
    os.close(slave)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(master, 4096):
            shown += chunk
    os.close(master)
    assert child.wait() == 0
    assert re.search(r"step \d/8 .* steps/s .* left", shown.decode())
    screen = pyte.Screen(100, 24)
    pyte.ByteStream(screen).feed(shown)
    *printed, last = filter(None, map(str.rstrip, screen.display))
    assert printed == [f"line {step} [bold]" for step in range(1, 9)]
    assert last.endswith("Finished at step 8. [red]loss=0.25")


def test_a_killed_run_has_one_history(tmp_path, uninterrupted):
    assert processes.start(train, tmp_path, hook=kill_at(8), save_every=3).wait() == -9
    assert saved_steps(tmp_path)[-1] in (3, 6)
    child = processes.start(train, tmp_path)
    assert child.result == 12
    assert re.search("Resumed .* from step [36]", child.output)
    assert outcome(tmp_path) == uninterrupted
