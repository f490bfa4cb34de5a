import csv
import io
from pathlib import Path

import pytest

from tests.cli.runs import MARKUP, edit_record, train


def names(result):
    return [str(Path(*Path(run["dir"]).parts[-2:])) for run in result.json]


def test_the_table_has_only_the_settings_that_differ(cli, grid):
    heading, _, *rows = cli("ls", grid).out.splitlines()
    assert " ".join(heading.split()) == "run status step progress best acc age optim.lr width seed"
    [failed] = [row.split() for row in rows if "failed" in row]
    assert failed[:3] + failed[4:6] + failed[7:] == [
        "lr=0.1/w8-s2",
        "failed",
        "6",
        "60%",
        "0.7000",
        "0.1",
        "8",
        "2",
    ]


def test_a_narrow_terminal_says_what_it_left_out(cli, grid, monkeypatch):
    monkeypatch.setenv("COLUMNS", "64")
    out = cli("ls", grid).out
    assert "No room for" in out and "lr=0.01/w16-s0" in out and "…" not in out


@pytest.mark.parametrize(
    ("tests", "count"),
    [
        (["status=failed"], 1),
        (["status!=failed"], 11),
        (["lr<0.05"], 6),
        (["optim.lr=1e-2", "width >= 16"], 3),
        (["lr=0.1 width >= 16 and seed!=0"], 2),
        (["dir=*w8-s?"], 6),
        (["acc>0.275"], 2),
        (["loss=nan"], 1),
        (["loss<inf"], 11),
        (["progress<1"], 1),
        (["data=mnist"], 0),
    ],
)
def test_where(cli, grid, tests, count):
    assert len(cli("ls", grid, "--json", *(f"--where={test}" for test in tests)).json) == count


def test_sort(cli, grid):
    assert names(cli("ls", grid, "--json", "--sort", "best"))[0] == "lr=0.1/w16-s2"
    assert names(cli("ls", grid, "--json", "--sort", "best", "-r"))[0] == "lr=0.01/w8-s0"
    widths = [run["config"]["width"] for run in cli("ls", grid, "--json", "-s", "width").json]
    assert widths == [8] * 6 + [16] * 6
    for order in ([], ["-r"]):
        assert names(cli("ls", grid, "--json", "-s", "loss", *order))[-1] == "lr=0.1/w16-s0"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--where", "widht=8"], "Did you mean 'width'?"),
        (["--where", "status=finishd"], "Did you mean 'finished'?"),
        (["--where", "width"], "KEY=VALUE"),
        (["--where", "width<wide"], "needs a number"),
        (["--sort", "los"], "Did you mean 'loss'?"),
        (["--metric", "ac"], "Did you mean 'acc'?"),
        (["--json", "--csv"], "not both"),
    ],
)
def test_wrong_calls(cli, grid, flags, message):
    result = cli("ls", grid, *flags)
    assert (result.status, result.out) == (2, "") and message in result.err


def test_an_empty_folder(cli):
    assert cli("ls", "--json").json == []
    assert cli("ls") == (0, f"No run in {Path.cwd()}.\n", "")


def test_text_never_becomes_a_formula(cli, tmp_path):
    formulas = ["=1+1", "+1", "-1", "@A1", "\t=1", "\r=1", " =1"]
    train(tmp_path / "=run", {"=key": -1.5, "status": "a;=1", **dict(enumerate(formulas))})
    [row] = csv.DictReader(io.StringIO(cli("ls", "--csv", "-m", "loss").out, newline=""))
    assert [row[str(index)] for index in range(len(formulas))] == [f"'{f}" for f in formulas]
    assert (row["dir"], row["'=key"], row["loss"]) == ("'=run", "-1.5", "0.1")
    assert (row["status"], row["config.status"]) == ("finished", "a;=1")


def test_markup_stays_text(cli, marked_up):
    folders = sorted(marked_up.iterdir())
    shown = "".join(cli("show", folder).out for folder in folders)
    compared = cli("diff", *folders[:2]).out + cli("diff", *folders[2:]).out
    for out in (cli("ls", marked_up).out, cli("summary", marked_up).out, shown, compared):
        assert all(words.replace("\x1b", r"\x1b") in out for words in MARKUP)
        assert "\x1b" not in out


DAMAGE = {
    "cut": lambda run: (run / "run.json").write_text('{"format": 1, "sta'),
    "gone": lambda run: (run / "run.json").unlink(),
    "a list": lambda run: (run / "run.json").write_text("[]"),
    "newer": lambda run: edit_record(run, format=99),
    "status": lambda run: edit_record(run, status="[/]"),
    "metrics": lambda run: (run / "metrics.jsonl").write_text('{"step": "1", "loss": "0.5"}\n'),
    "config": lambda run: (run / "config.yaml").write_text("a: [1"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_one_damaged_run_does_not_hide_the_others(cli, tmp_path, damage):
    DAMAGE[damage](train(tmp_path / "bad"))
    train(tmp_path / "good")
    bad, good = cli("ls", "--json").json
    assert bad["status"] == ("finished" if damage in ("config", "metrics") else "damaged")
    assert (good["status"], good["problem"]) == ("finished", None)
    for command in (["ls"], ["ls", "--csv"], ["ls", "-s", "age"], ["summary"], ["report"]):
        result = cli(*command)
        assert result.status == 0 and bad["problem"] in result.err


@pytest.mark.parametrize("odd", [None, 5, "text", [None], {"a": []}])
def test_nonsense_in_an_attempt_is_no_traceback(cli, tmp_path, odd):
    run = train(tmp_path / "run")
    keys = cli("show", run, "--json").json["attempts"][0]
    edit_record(run, dict.fromkeys([*keys, "error"], odd), status="running", best={"mode": odd})
    for command in (["ls"], ["show", run], ["diff", run, run], ["summary", "-m", "acc"]):
        assert cli(*command).status == 0


def test_settings_that_json_cannot_hold_hide_no_run(cli, tmp_path):
    train(tmp_path / "runs" / "a", {"classes": [{1: "cat", "1": "dog"}]})
    edited = train(tmp_path / "runs" / "b")
    (edited / "config.yaml").write_text("salt: !!binary aGk=\nclasses: [{!!binary aGk=: 1}]\n")
    assert cli("ls", "runs", "--json").json[1]["config"] == {
        "salt": "b'hi'",
        "classes": [{"b'hi'": 1}],
    }
    for call in (["ls", "runs"], ["summary", "runs"], ["diff", "runs/a", "runs/b"]):
        assert "b'hi'" in cli(*call).out


def test_no_two_headings_are_the_same(cli, tmp_path):
    for name in ("mse", "huber"):
        train(tmp_path / "runs" / name, {"loss": name, "step": name}, best=None)
    heading = cli("ls", "runs", "--metric", "loss").out.splitlines()[0]
    assert " ".join(heading.split()) == "run status step progress metrics.loss age loss config.step"
