"""What holds for every command."""

import json
import os
import re
import subprocess
import sys

import pytest

from steadyrun.cli._app import _COMMANDS
from tests.cli.runs import snapshot

HEAVY = {"torch", "omegaconf", "tensorboard", "fsspec", "matplotlib", "numpy"}
LIST_MODULES = """
import json, sys
import steadyrun
from steadyrun.cli import main
for args in json.loads(sys.argv[1]):
    try:
        main(args)
    except SystemExit as exit:
        assert exit.code == 0, args
print(json.dumps(list(sys.modules)))
"""


def python(*args, **env):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env, check=True)


def heavy_modules(*calls):
    out = python("-c", LIST_MODULES, json.dumps(calls, default=str)).stdout
    return HEAVY & set(json.loads(out.splitlines()[-1]))


def test_help_and_tables_import_nothing_heavy(grid):
    run = grid / "lr=0.1" / "w8-s0"
    calls = [["--help"], ["ls", grid], ["summary", grid], ["diff", run, run], ["verify", run]]
    assert heavy_modules(*calls) == set()


def test_reading_needs_no_torch_and_changes_nothing(grid, tmp_path):
    run, before = grid / "lr=0.1" / "w8-s0", snapshot(grid)
    pictures = [
        ["plot", run, "-o", tmp_path / "a.svg"],
        ["report", grid, "-o", tmp_path / "a.html"],
    ]
    assert heavy_modules(["show", run], *pictures) == {"numpy", "matplotlib"}
    assert snapshot(grid) == before


def test_read_runs_needs_no_torch(grid):
    script = "import sys, steadyrun as sr; print(len(sr.read_runs(sys.argv[1])), *sys.modules)"
    count, *modules = python("-c", script, grid).stdout.split()
    assert count == "12" and not HEAVY & set(modules)


@pytest.mark.parametrize("name", _COMMANDS)
def test_help_has_examples(cli, name):
    result = cli(name, "--help")
    assert result.status == 0 and len(re.findall(rf"steadyrun {name} ", result.out)) > 1


@pytest.mark.parametrize("name", ["ls", "show", "summary", "plot", "report", "verify"])
def test_a_missing_path_is_a_sentence(cli, name):
    result = cli(name, "[typo]")
    assert (result.status, result.out) == (2, "")
    assert "[typo]" in result.err and result.err.count("\n") == 1


def test_an_unwritable_file_is_a_sentence(cli, grid, tmp_path):
    (tmp_path / "taken.html").mkdir()
    assert cli("report", grid, "-o", "taken.html")[::2] == (
        1,
        "Error: taken.html: Is a directory.\n",
    )


def test_wrong_calls(cli):
    assert [cli(*args).status for args in (["lss"], ["ls", "--nope"], ["show"])] == [2, 2, 2]


def test_no_color(cli, grid, monkeypatch):
    colour = re.compile(r"\x1b\[(\d+;)*3\d")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert colour.search(cli("ls", grid).out)
    monkeypatch.setenv("NO_COLOR", "1")
    assert not colour.search(cli("ls", grid).out)


def test_shell_completion():
    asked = {"_STEADYRUN_COMPLETE": "complete_bash", "COMP_CWORD": "2"}
    assert python("-m", "steadyrun", COMP_WORDS="steadyrun ls --wh", **asked).stdout == "--where\n"


def test_a_terminal_that_is_not_utf8(marked_up):
    for flags in ([], ["--csv"]):
        out = python("-m", "steadyrun", "ls", marked_up, *flags, PYTHONIOENCODING="ascii").stdout
        assert r"\xfcn\xef" in out


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_is_quiet(grid, flags):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "steadyrun", "ls", grid, *flags]
    ended = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert ended.stderr == b""


@pytest.mark.parametrize(
    ("command", "repair"),
    [
        (["train.py", "name=a b"], "Try: steadyrun check -- python train.py 'name=a b'"),
        (["env python train.py"], "Leave out the quotes: steadyrun check -- env python train.py"),
        (["CUDA_VISIBLE_DEVICES=0", "python"], "Put CUDA_VISIBLE_DEVICES=0 before `steadyrun`."),
    ],
)
def test_check_says_how_to_write_a_command_that_is_no_program(cli, command, repair):
    error = f"Error: {command[0]!r} is not a program. {repair}\n"
    assert cli("check", "--", *command) == (2, "", error)
