import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steadyrun.timing import Timer, _timer, eta, format_duration, parse_duration, timed


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("01:02:03", 3723),
        ("100:00:00", 360000),
        ("1-00:00:00", 86400),
        ("2-12", 216000),
        ("1-01:30", 91800),
        ("30:00", 1800),
        ("90:00", 5400),
        ("90s", 90),
        ("10m", 600),
        ("1h30m", 5400),
        (" 1d 2h 0.5s ", 93600.5),
        ("90", 90),
        (0.25, 0.25),
        (np.int64(7), 7),
        (timedelta(hours=2), 7200),
        ("00:90:00", 5400),
        ("1:75", 135),
        ("0-36:100:100", 135700),
    ],
)
def test_parse_duration(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize(
    "value",
    ["", "h", "10ms", "30m1h", "1:2:3:4", "-5", "nan", "9" * 400, -1, True, None, [1]],
)
def test_anything_else_shows_the_accepted_forms(value):
    with pytest.raises(ValueError, match=r"is not a duration.*'1h30m'.*'D-HH:MM:SS'"):
        parse_duration(value)


@given(st.integers(0, 10**9))
def test_durations_round_trip_and_agree_with_timedelta(seconds):
    delta = timedelta(seconds=seconds)
    assert parse_duration(format_duration(seconds)) == seconds
    assert parse_duration(f"{delta.days}-{format_duration(delta.seconds)}") == seconds
    assert parse_duration(f"{seconds // 3600}h{seconds % 3600}s") == seconds
    assert format_duration(seconds, days=True) == str(delta)


@given(st.text("0123456789:-.dhms ", max_size=10))
def test_any_text_is_a_duration_or_our_error(text):
    try:
        assert parse_duration(text) >= 0
    except ValueError as error:
        assert "is not a duration" in str(error)


def test_format_duration():
    texts = [format_duration(value) for value in (3723, 90061, 59.6, -3723, -0.2)]
    assert texts == ["01:02:03", "25:01:01", "00:01:00", "-01:02:03", "00:00:00"]
    assert format_duration(3723, sep="-") == "01-02-03"
    assert format_duration(-90061, days=True) == "-1 day, 1:01:01"
    with pytest.raises(ValueError, match="finite"):
        format_duration(float("nan"))


def test_eta_is_never_negative():
    assert eta(49, 100, 2.5) == "0:02:05"
    assert eta(99, 100, 2.5) == eta(500, 100, 2.5) == eta(500, 100, -1) == "0:00:00"


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

    monkeypatch.setattr(_timer, "time", clock := Clock())
    Timer.totals(reset=True)
    return clock


def test_timers_nest_also_after_an_exception(clock, capsys):
    with Timer("outer") as outer:
        with pytest.raises(KeyError), Timer("fails"):
            clock.now += 1
            raise KeyError
        with Timer("hidden", enabled=False) as hidden, Timer("next"):
            clock.now += 2
        assert outer.elapsed == 3
    clock.now += 10
    assert capsys.readouterr().out == "  fails: 1.0000 s\n  next: 2.0000 s\nouter: 3.0000 s\n"
    assert (outer.elapsed, hidden.elapsed) == (3, 2)
    assert Timer.totals() == {"fails": 1, "next": 2, "outer": 3}


def test_each_thread_indents_on_its_own(clock, capsys):
    with Timer("main"):
        thread = threading.Thread(target=Timer("thread")(lambda: None))
        thread.start()
        thread.join()
    assert capsys.readouterr().out == "thread: 0.0000 s\nmain: 0.0000 s\n"


def test_a_generator_may_end_on_another_thread(clock, capsys):
    def batches():
        with Timer("reading"):
            yield from range(3)

    next(started := batches())
    with ThreadPoolExecutor(1) as prefetcher:
        assert prefetcher.submit(list, started).result() == [1, 2]
    with Timer("later"):
        pass
    assert capsys.readouterr().out == "reading: 0.0000 s\nlater: 0.0000 s\n"


def test_a_decorated_function_may_recurse(clock, capsys):
    @Timer("down")
    def down(n):
        clock.now += 1
        return n and down(n - 1) + 1

    assert down(1) == 1
    assert capsys.readouterr().out == "  down: 1.0000 s\ndown: 2.0000 s\n"


def test_one_nameless_timer_tells_its_functions_apart(clock, capsys):
    timer = Timer()
    timer(abs)(1)
    timer(len)([])
    with timer:
        pass
    assert capsys.readouterr().out == "abs: 0.0000 s\nlen: 0.0000 s\nelapsed: 0.0000 s\n"


def test_decorating_wrongly_is_refused():
    async def stream():
        yield

    with pytest.raises(TypeError, match="before its body runs"):
        Timer()(stream)
    with pytest.raises(TypeError, match=r"@Timer\(\)"):
        Timer(print)
    with pytest.raises(TypeError, match="before its body runs"):
        Timer()(lambda: (yield))


def test_timer_uses_the_global_rank(clock, capsys, monkeypatch):
    for name, value in {"RANK": "4", "LOCAL_RANK": "0", "WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    with Timer("quiet"), Timer("loud", show_rank=True, rank_zero_only=False):
        pass
    assert capsys.readouterr().out == "[rank 4]   loud: 0.0000 s\n"


def test_sync_counts_the_kernels_of_the_block_and_no_others(clock, monkeypatch):
    queued = [5]

    def synchronize():
        clock.now += queued.pop()

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    with Timer(sync=True) as timer:
        queued.append(2)
    assert timer.elapsed == 2


def test_timed_passes_any_keyword_on(clock):
    def work(func):
        clock.now += 3
        return func

    assert timed(work, func="x") == ("x", 3)


def script(body):
    code = f"import ctypes, os, time\nfrom steadyrun.timing import exit_after\n{body}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("show_threads", [False, True])
def test_exit_after_ends_a_hang(show_threads):
    done = script(f"def hang(): time.sleep(99)\nprint('a')\nexit_after(.2, {show_threads})\nhang()")
    assert (done.returncode, done.stdout) == (1, "a\n")
    assert re.match(r"Timeout: process \d+ ends after 0.2 s", done.stderr)
    assert ("in hang" in done.stderr) == show_threads


def test_exit_after_ends_c_code_that_holds_the_gil_whatever_else_is_cancelled():
    done = script(
        "def hang(): ctypes.PyDLL(None).sleep(99)\n"
        "exit_after(0.3); exit_after(500); exit_after(0.2).cancel(); hang()"
    )
    assert done.returncode == 1
    assert "Timeout" in done.stderr
    assert "in hang" in done.stderr


def test_a_cancelled_exit_never_comes():
    done = script("d = exit_after(0.3); d.cancel(); d.cancel(); time.sleep(1.5)")
    assert (done.returncode, done.stderr) == (0, "")


def test_a_pending_exit_holds_up_neither_the_process_nor_a_forked_child():
    done = script("exit_after(500)\nif os.fork(): print(os.wait()[1])")
    assert (done.returncode, done.stdout) == (0, "0\n")
