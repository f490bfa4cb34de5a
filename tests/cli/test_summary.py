import io
import shutil
from pathlib import Path

import pandas
import pytest

import steadyrun as sr
from steadyrun._sweep._state import CLAIM
from tests.cli.runs import damage, train


def test_it_agrees_with_pandas(cli, grid):
    frame = pandas.DataFrame(sr.read_runs(grid)).query("status == 'finished'").dropna()
    expected = frame.groupby(["optim.lr", "width"])["acc"].agg(["mean", "std", "count"])
    out = cli("summary", grid, "--metric", "acc", "--over", "seed", "--csv").out
    found = pandas.read_csv(io.StringIO(out), index_col=["optim.lr", "width"])
    assert found.pop("left_out").dropna().to_dict() == {
        (0.1, 8): "1 failed",
        (0.1, 16): "1 diverged",  # by its loss; its accuracy is still a number
    }
    pandas.testing.assert_frame_equal(found, expected)


def test_the_table_marks_the_winner_and_what_is_left_out(cli, grid):
    assert cli("summary", grid).out.splitlines()[-1].split() == [
        *("0.1", "16", "0.2750", "0.0071", "2", "★", "1", "diverged")
    ]


@pytest.mark.parametrize(
    ("flags", "mean"),
    [
        ([], 0.1),
        (["--at", "best"], 0.6),
        (["--at", "best", "-m", "min:acc"], 0.1),
        (["--at", "best", "-m", "max:loss"], 1.0),
    ],
)
def test_last_or_best(cli, grid, flags, mean):
    first = cli("summary", grid, "--json", *flags).json[0]
    assert first["settings"] == {"optim.lr": 0.01, "width": 8}
    assert first["mean"] == pytest.approx(mean)


def test_over_several_settings(cli, grid):
    groups = cli("summary", grid, "--json", "--over", "seed", "--over", "lr").json
    assert [(g["settings"], g["count"]) for g in groups] == [({"width": 8}, 5), ({"width": 16}, 5)]


@pytest.mark.parametrize(
    "config",
    [
        lambda seed, folder: {},
        lambda seed, folder: {"engine": {"seed": seed + 10}},
        lambda seed, folder: {"out": str(folder), "lr": [1, 1.0][seed]},
    ],
)
def test_what_differs_only_by_seed_is_one_setting(cli, tmp_path, config):
    for seed in range(2):
        folder = tmp_path / f"s{seed}"
        train(folder, config(seed, folder), seed=seed, acc=(0, seed))
    [group] = cli("summary", "--json").json
    assert (group["settings"], group["mean"], group["count"]) == ({}, 0.5, 2)


@pytest.mark.parametrize("values", [(1, True), (1, "1"), ("/data/a", "/data/b"), ("a", "b")])
def test_different_settings_are_never_averaged(cli, tmp_path, values):
    for seed, (name, value) in enumerate(zip("ab", values, strict=True)):
        train(tmp_path / name, {"data": value}, seed=seed)
    assert [(g["count"], g["std"]) for g in cli("summary", "--json").json] == [(1, None)] * 2


def test_a_run_without_the_metric_is_marked(cli, tmp_path):
    train(tmp_path / "a", extra="test_acc")
    train(tmp_path / "b", seed=1)
    [group] = cli("summary", "-m", "test_acc", "--json").json
    assert [run["left_out"] for run in group["runs"]] == [None, "no value"]


@pytest.mark.parametrize("at", ["last", "best"])
@pytest.mark.parametrize("lines", [[0], [5], range(10)])
def test_a_run_with_damaged_metrics_is_left_out_of_its_own_setting(cli, grid, at, lines):
    shutil.copytree(grid / "lr=0.01", "runs")
    damage(Path("runs/w8-s1"), lines)
    result = cli("summary", "runs", "--at", at, "--json")
    assert [(group["settings"], group["count"]) for group in result.json] == [
        ({"width": 8}, 2),
        ({"width": 16}, 3),
    ]
    assert [run["left_out"] for run in result.json[0]["runs"]] == [None, "damaged", None]
    assert "w8-s1/metrics.jsonl is damaged" in result.err


def test_a_sweep_point_that_failed_before_its_run_is_named(cli, tmp_path):
    for name in ("seed=0", "seed=1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / CLAIM).touch()
    train(tmp_path / "seed=0")
    result = cli("summary")
    assert result.status == 0 and "1 point" in result.err and result.err.endswith(": seed=1\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-m", "ac"], "Did you mean 'acc'?"),
        (["-m", "loss", "--at", "best"], "--metric min:loss"),
        (["--at", "first"], "'last' or 'best'"),
        (["--over", "widht"], "Did you mean 'width'?"),
        (["--where", "width=3"], "no run with width=3"),
    ],
)
def test_wrong_calls(cli, grid, flags, message):
    result = cli("summary", grid, *flags)
    assert result.status == 2 and message in result.err
