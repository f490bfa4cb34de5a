"""The examples on a page. CONTRIBUTING.md says how they are written."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@dataclass
class Block:
    language: str
    text: str

    @property
    def file(self):
        """The file that a first line such as `# train.py` names."""
        match = re.match(r"# (\S+\.(?:py|yaml))\n", self.text)
        return match and Path(match[1])

    @property
    def commands(self):
        text = self.text.replace("\\\n", "")
        if self.language == "console":
            parts = (part.partition("\n") for part in re.split(r"^\$ ", text, flags=re.M)[1:])
            return [Command(line, shown) for line, _, shown in parts]
        if self.language != "sh":
            return []
        first, *rest = text.splitlines()
        if first.startswith("# needs "):
            return [Command(f"{line}  {first}") for line in rest]
        return [Command(line) for line in (first, *rest)]


@dataclass
class Command:
    line: str
    shown: str | None = None  # its output

    @property
    def words(self):
        return shlex.split(self.line, comments=True)

    @property
    def is_run(self):
        """CI runs make and pip. Sweeps, and checks of ranks, have slow tests of their own."""
        program, *rest = self.words
        starts_many = {"sweep", "--ranks", "torchrun"} & {*rest} and "--dry-run" not in rest
        return not ("# needs " in self.line or program in ("make", "pip") or starts_many)


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [Block(*found) for found in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)]


def commands(page):
    return [command for block in blocks(page) for command in block.commands]
