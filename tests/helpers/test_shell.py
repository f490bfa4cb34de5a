import pickle
import subprocess

import pytest

from steadyrun import shell
from steadyrun.errors import CommandError


def test_arguments_are_plain_text(tmp_path):
    name = "a b; touch $(x) 'q' *"
    shell.run(["touch", tmp_path / name, 7], cwd=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {name, "7"}


def test_a_failure_carries_the_command_its_status_and_its_stderr():
    argv = ["sh", "-c", r"printf '%s\377' $WHY >&2; exit 3"]
    with pytest.raises(CommandError, match=r"`sh -c .*` failed with status 3:\nbroken") as caught:
        shell.run(argv, env={"WHY": "broken"})
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, subprocess.CalledProcessError)
    assert (error.cmd, error.returncode, error.stderr) == (argv, 3, "broken\ufffd")
    assert shell.run(argv, check=False).returncode == 3


@pytest.mark.parametrize(
    ("argv", "error", "message"),
    [
        ("ls -l", TypeError, "must be a list"),
        (["ls", None], TypeError, "has None"),
        ([], ValueError, "empty"),
        (["/no/such/program"], CommandError, "could not be started"),
        (["sleep", 99], CommandError, "killed after 0.1 s"),
    ],
)
def test_commands_that_cannot_run(argv, error, message):
    with pytest.raises(error, match=message):
        shell.run(argv, check=False, timeout=0.1)
