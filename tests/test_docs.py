"""The docs' examples run, and their links lead somewhere."""

import functools
import re
import shutil
import sys
from pathlib import Path

import pytest

from steadyrun import cli
from steadyrun._check import _family
from steadyrun.cli import _app
from tests.check.conftest import Forked
from tests.docs import train
from tests.docs.pages import PAGES, ROOT, blocks, commands
from tests.docs.shell import type_in
from tests.support import processes

TUTORIAL = ROOT / "docs/tutorial.md"
DIVERGENCE = ROOT / "docs/divergence.md"  # tests/check/test_divergence_page.py types its commands


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_family, "Popen", Forked)


def save_files(page):
    for block in blocks(page):
        if block.file:
            block.file.parent.mkdir(exist_ok=True)
            block.file.write_text(block.text, encoding="utf-8")


def python_blocks(page):
    return [block.text for block in blocks(page) if block.language == "python" and not block.file]


def run_python_blocks(page):
    sys.argv[1:] = []
    namespace = {"__name__": "__main__"}
    for number, code in enumerate(python_blocks(page), 1):
        exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)
    return number


@each(filter(python_blocks, PAGES))
def test_python_blocks_run(page):
    save_files(page)
    assert processes.start(run_python_blocks, page).result == len(python_blocks(page))


def runnable(page):
    return [command for command in commands(page) if command.is_run]


@each(page for page in PAGES if runnable(page) and page not in (TUTORIAL, DIVERGENCE))
def test_commands_run(page, capsys):
    save_files(page)
    if not Path("train.py").exists():
        shutil.copy(train.__file__, "train.py")
        assert processes.start(train.leave_runs).wait() == 0
    for command in runnable(page):
        type_in(command, capsys)


def test_every_call_of_steadyrun_is_understood(monkeypatch):
    """Also those that need a cluster."""
    parsed = []

    def only_parsed(command):
        return functools.wraps(command)(lambda **_: parsed.append(command.__name__))

    monkeypatch.setattr(_app, "_without_traceback", only_parsed)
    calls = [one.words for page in PAGES for one in commands(page) if one.words[0] == "steadyrun"]
    for words in calls:
        with pytest.raises(SystemExit):
            cli.main(words[1:])
    assert parsed == [words[1] for words in calls]
    assert {*parsed} == {*_app._COMMANDS}


def edit(script, diff):
    text = script.read_text(encoding="utf-8")
    for hunk in diff.split("@@\n"):
        before, after = (re.sub(rf"(?m)^\{sign}.*\n|^.", "", hunk) for sign in "+-")
        assert text.count(before) == 1, hunk
        text = text.replace(before, after)
    script.write_text(text, encoding="utf-8")


@pytest.mark.slow
def test_the_tutorial(capsys):
    save_files(TUTORIAL)
    for block in blocks(TUTORIAL):
        if block.language == "diff":
            edit(Path("train.py"), block.text)
        for command in block.commands:
            type_in(command, capsys)


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), f"{name} is missing"
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"
