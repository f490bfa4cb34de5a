"""Many tests trust the process helpers, so the helpers are tested too."""

import os
import signal
import sys
import time

import pytest
import torch

from tests.support.processes import reaping, run_ranks, start, wait_until


def describe_surroundings():
    print("out")
    print("err", file=sys.stderr)
    batches = list(torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=lambda x: x))
    return os.getcwd(), os.environ["INHERITED"], os.environ["GIVEN"], batches


def test_a_child_runs_like_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INHERITED", "a")
    child = start(describe_surroundings, env={"GIVEN": 1})
    assert child.result == (str(tmp_path), "a", "1", [[0], [1]])
    assert child.output == "out\nerr\n"


def test_exit_codes():
    assert start(sys.exit, 75).wait() == 75
    child = start(time.sleep, 100)
    child.signal(signal.SIGTERM, group=True)
    assert child.wait() == -signal.SIGTERM


def fail_on_rank_one():
    if os.environ["RANK"] == "1":
        raise RuntimeError("the reason")
    time.sleep(1000)


def test_one_failed_rank_fails_at_once_with_its_output():
    with pytest.raises(AssertionError, match="the reason"):
        run_ranks(2, fail_on_rank_one)


def test_children_are_reaped():
    with reaping():
        child = start(time.sleep, 100)
    assert wait_until(lambda: child.exit_code) == -signal.SIGKILL
