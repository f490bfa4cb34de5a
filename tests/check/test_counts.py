"""`steadyrun check --ranks`."""

import os
import sys
from pathlib import Path

import pytest

from steadyrun import cli
from tests.check import conftest
from tests.support import processes

EXAMPLE = (Path(__file__).parents[2] / "examples/any_count.py").read_text()


def launch(argv, log):
    """In place of torchrun, whose every start would take ten seconds: forked ranks."""
    (count,) = (word.partition("=")[2] for word in argv if word.startswith("--nproc-per-node="))
    os.environ.update(WORLD_SIZE=count, MASTER_ADDR="127.0.0.1")
    os.environ["MASTER_PORT"] = str(processes.free_port())
    for rank in map(str, range(int(count))):
        if not os.fork():
            os.environ.update(RANK=rank, LOCAL_RANK=rank)
            conftest.run_script(argv[argv.index(sys.executable) + 1 :], log)
            os._exit(0)
    os.wait()


class Launched(conftest.Forked):
    def __init__(self, command, *, env, stdout, **_):
        self._child = processes.start(launch, command[1:], stdout.name, env=env)
        self.pid, self.wait = self._child.pid, self._child.wait


@pytest.fixture
def on_counts(forked, monkeypatch):
    monkeypatch.setattr(conftest._family, "Popen", Launched)
    return lambda source: forked(options=("--ranks", "1,3", "--steps", 4), source=source)


@pytest.mark.slow
def test_the_example_is_exact_between_counts(on_counts):
    report = on_counts(EXAMPLE)
    assert report["summary"].startswith("On 1 and 3 processes, and across resumes between them")
    assert (report["covered"]["metrics"], len(report["covered"]["kills"])) == (["loss", "norm"], 2)


@pytest.mark.slow
def test_a_rate_that_follows_the_count_is_found(on_counts):
    report = on_counts(EXAMPLE.replace("lr=1e-2", "lr=1e-2 * sr.dist.get_world_size()"))
    assert report["summary"] == "This script gives other bits on 1 and on 3 processes."
    assert (report["difference"]["step"], report["difference"]["name"]) == (1, "model")


@pytest.mark.parametrize(
    ("words", "message"),
    [("3 python", "two or more"), ("1,x python", "two or more"), ("1,2 env torchrun", "itself")],
)
def test_a_wrong_call_is_explained(words, message, capsys):
    counts, *command = words.replace("python", sys.executable).split()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["check", "--ranks", counts, "--", *command])
    assert message in capsys.readouterr().err
