import json
from typing import NamedTuple

import pytest

from steadyrun.cli import main
from tests.cli.runs import MARKUP, train


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("COLUMNS", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def call(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(arg) for arg in args])
        return Result(exit.value.code, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def grid(tmp_path_factory):
    """Two rates by two widths by three seeds. One run has failed, and one has diverged."""
    root = tmp_path_factory.mktemp("grid")
    for lr in (0.1, 0.01):
        for width in (8, 16):
            for seed in range(3):
                accuracy = lr + width / 100 + seed / 100
                train(
                    root / f"lr={lr}" / f"w{width}-s{seed}",
                    {"optim": {"lr": lr}, "width": width, "seed": seed, "data": "digits"},
                    seed=seed,
                    acc=(accuracy + 0.5, accuracy),
                    fail_at=7 if (lr, width, seed) == (0.1, 8, 2) else None,
                    nan_from=6 if (lr, width, seed) == (0.1, 16, 0) else None,
                )
    return root


@pytest.fixture(scope="session")
def marked_up(tmp_path_factory):
    """Runs whose names, keys, values and errors would all be markup somewhere."""
    root = tmp_path_factory.mktemp("marked_up")
    for index, words in enumerate(MARKUP):
        folder = root / f"{words.replace('/', '')}{index}"
        train(folder, {"note": words, MARKUP[0]: index}, extra=MARKUP[0], fail_at=7, error=words)
    return root
