"""Typing a page's commands. Scripts are real processes, forked so that they start quickly."""

import itertools
import os
import re
import runpy
import signal
import subprocess
import sys
from unittest import mock

import pytest

from steadyrun import cli
from tests.support import processes


def type_in(command, capsys):
    """It must succeed, or else print what the page shows."""
    assert not re.search(r"://|\b(pull|push) .*:", command.line), "Mark it with `# needs ...`."
    status, output = _run(command, capsys)
    if command.shown is None:
        assert status == 0, f"{command.line}\n{output}"
        return
    assert command.shown.strip() or (status, output) == (0, ""), f"{command.line}\n{output}"
    for line in command.shown.splitlines():
        assert all(_gist(part) in _gist(output) for part in line.split("...")), f"{line}\n{output}"


def _gist(text):
    """Without what differs between machines: figures, the layout, and the folder."""
    text = re.sub(r"\S*/(?=runs/)", "", text)
    return re.sub(r"\s|─|\d[\d.,:e-]*", "", text)


def _run(command, capsys):
    settings = list(itertools.takewhile(lambda word: "=" in word, command.words))
    env = dict(setting.split("=", 1) for setting in settings)
    program, *words = command.words[len(settings) :]
    if program == "steadyrun":
        activated = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
        with mock.patch.dict(os.environ, PATH=activated), pytest.raises(SystemExit) as leaving:
            cli.main(words)
        return leaving.value.code, "".join(capsys.readouterr())
    if program == "python":
        is_killed = (command.shown or "").endswith("Killed\n")
        child = processes.start(_script, words, is_killed, env=env)
        status = child.wait()
        return status, child.output + "Killed" * (status == -signal.SIGKILL)
    if program == "torchrun":
        count = int(words[0].removeprefix("--nproc-per-node="))
        return any(processes.run_ranks(count, _script, words[1:], False)), ""
    done = subprocess.run([program, *words], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def _script(argv, is_killed):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = itertools.count(1)

    def kill_half_way(*_):
        if next(steps) == 190:
            os.kill(os.getpid(), signal.SIGKILL)

    if is_killed:
        register_optimizer_step_post_hook(kill_half_way)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
