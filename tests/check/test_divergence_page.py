"""The commands of docs/divergence.md print what the page shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_page_is_true(tmp_path):
    (tmp_path / "examples").mkdir()
    shutil.copy(ROOT / "examples/bad_sample.py", tmp_path / "examples")
    page = (ROOT / "docs/divergence.md").read_text()
    transcript = "".join(re.findall(r"^```console\n(.*?)^```", page, re.M | re.S))
    variables = os.environ | {"PATH": str(Path(sys.executable).parent), "COLUMNS": "200"}
    statuses = []
    for command, *shown in (part.splitlines() for part in transcript.split("$ ")[1:]):
        done = subprocess.run(
            command.split(), cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        statuses.append(done.returncode)
        for line in shown:
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(f"^{pattern} *$", done.stdout + done.stderr, re.M), done
    assert statuses == [1, 0, 0, 0]
