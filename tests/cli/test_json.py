"""The keys of `--json` are public. Add to these lists, and take nothing away."""

from pathlib import Path

import pytest

from steadyrun._check._compare import Difference
from steadyrun._check._result import Covered, Kill, Result
from tests.cli.runs import train

LS = """dir status step total_steps checkpoint seed forked_from best(mode key value step) config(lr)
    updated problem"""
CHECKPOINTS = "checkpoints(dir step status bytes kept problem)"
MOVED = "source dest bytes copied present checkpoint problems warnings"
KEYS = {
    "ls runs -m loss": f"{LS} metrics(loss)",
    "show runs/failed -m loss": f"""{LS} attempts {CHECKPOINTS} mirror rollbacks metrics(loss)
        error(rank type message traceback)""",
    "diff runs/done runs/failed": "a b config(lr(a b)) code results",
    "summary runs": "settings(lr) metric at mean std count runs(dir value left_out)",
    "verify runs/done": f"dir ok {CHECKPOINTS} problems",
    "export runs/done model.safetensors": "source target",
    "pull runs/done copy": MOVED,
    "push runs/done copy": MOVED,
    "sweep grid.yaml --dir grid --dry-run": "dir status settings(lr) arguments error job",
    "check true": """verdict summary difference(step rank kind name key expected found) also causes
        covered(first_step last_step whole_loop ranks metrics tracked
        kills(checkpoint killed_after epoch_end)) not_covered warnings output""",
}
OPAQUE = ("attempts", "results")  # as in run.json, and named after the metrics


def outline(value):
    """The keys, with those of a nested object in brackets. A list is known by its first item."""
    if isinstance(value, list) and value:
        return outline(value[0])
    items = value.items() if isinstance(value, dict) else ()
    nested = {key: key not in OPAQUE and outline(item) for key, item in items}
    return " ".join(f"{key}({inner})" if inner else key for key, inner in nested.items())


@pytest.mark.parametrize("call", KEYS)
def test_keys(cli, monkeypatch, call):
    train("runs/done", {"lr": 0.1})
    train("runs/failed", {"lr": 0.2}, fail_at=7)
    Path("grid.yaml").write_text("grid: {lr: [0.1]}")
    first = Difference(2, 0, "metric", "loss", "", "1.0", "2.0")
    covered = Covered(1, 4, False, 1, ["loss"], [], [Kill(1, 2, False)])
    monkeypatch.setattr(
        "steadyrun._check.check_script", lambda *_: Result("inexact", "", first, covered=covered)
    )
    command, *rest = call.split()
    assert outline(cli(command, "--json", *rest).json).split() == KEYS[call].split()
