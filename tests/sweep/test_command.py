"""A sweep's command must stay the same, and its secrets reach only the script."""

import json
import os
import sys

import pytest

from steadyrun._sweep._command import same_script
from steadyrun._sweep._file import read_points
from steadyrun._sweep._state import Note
from steadyrun.errors import ConfigError
from tests.run.training import train
from tests.support.bits import contents, leaks
from tests.sweep.conftest import SCRIPT


def test_another_command_is_refused_once_there_is_work(desk):
    desk.write("grid: {seed: [0]}")
    Note("failed", command=[*SCRIPT, "optim.lr=typo"]).write(desk.root / "seed=0")
    assert desk.statuses() == ["failed"]
    train(desk.root / "seed=7")  # of another sweep file
    Note("finished", command=[*SCRIPT, "optim.lr=8"]).write(desk.root / "seed=7")
    before = contents(desk.root)
    desk.run(expect=2)
    assert "optim.lr=8" in desk.errors and "--allow-new-command" in desk.errors
    assert contents(desk.root) == before
    desk.run("--allow-new-command")
    assert desk.statuses() == ["finished"]


def test_the_same_command_has_many_spellings():
    command = ["python", __file__, "--api-key", "dummy1", "width=8"]
    other = [sys.executable, os.path.relpath(__file__), "--api-key", "dummy2", "width=8"]
    assert same_script(command, other) and same_script(["srun", "--mem=1G", *command], other)
    assert not same_script(command, [*command[:-1], "width=16"])
    assert not same_script(command, ["env", "WIDTH=16", *command])


def test_secrets_reach_the_script_and_can_be_rotated(desk):
    echo = "import sys; open('got', 'a').write(repr(sys.argv[1:])); sys.exit(str(sys.argv[1:]))"
    for age in ("Old", "New"):
        desk.write({"grid": {"hub.token": f"dummy{age}1", "note": f"with dummy{age}1"}})
        command = [sys.executable, "-c", echo, "--api-key", f"dummy{age}2"]
        said = desk.run(command=command, expect=1) + desk.errors
        said += desk.run("--dry-run", "--json", command=command)
        assert "dummy" not in said and leaks(desk.root, "dummy") == []
        got = (desk.folder / "got").read_text()
        assert f"'dummy{age}2', 'hub.token=dummy{age}1'" in got
    [point] = desk.root.iterdir()
    assert (point / "output.log").read_text().count("hub.token=***") == 2


def test_a_secret_does_not_tell_points_apart(desk):
    desk.write("grid: {api_key: [dummy1, dummy2]}")
    with pytest.raises(ConfigError, match=r"api_key='\*\*\*'.*label"):
        read_points(desk.folder / "sweep.yaml")


def test_a_point_that_was_named_after_its_secret_is_found_and_cleaned(desk):
    desk.write("grid: {+api_key: dummy1, seed: 0}")
    old = desk.root / "api_key=dummy1,seed=0"
    command = [*SCRIPT, "+hub.token=dummy2"]
    (old / ".sweep").mkdir(parents=True)
    (old / ".sweep/note.json").write_text(json.dumps({"status": "finished", "command": command}))
    (old / "output.log").write_text("logged in with dummy1 and dummy2\n")
    assert "1 finished" in desk.run(command=command)
    assert desk.starts() == [] and leaks(desk.root, "dummy") == []
