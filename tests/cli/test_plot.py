import sys
from pathlib import Path

import matplotlib
import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import steadyrun._report
from steadyrun._report import _curves, _figures
from steadyrun._report._curves import Curve
from steadyrun._report._figures import render_figure
from steadyrun.cli._chart import draw_braille
from tests.cli.runs import MARKUP, train


def curve(values, steps=None):
    return Curve(np.array(steps or range(len(values)), float), np.array(values, float))


@pytest.fixture
def drawn(cli, monkeypatch):
    """Runs `plot`, and returns the figure that it wrote."""
    figures, render = [], render_figure
    monkeypatch.setattr(
        "steadyrun._report.render_figure", lambda f, kind: figures.append(f) or render(f, kind)
    )

    def plot(*args):
        assert cli("plot", *args, "--out", "plot.svg") == (0, "Wrote plot.svg\n", "")
        return figures.pop()

    return plot


@pytest.mark.parametrize(("kind", "magic"), [("png", b"PNG"), ("svg", b"<svg"), ("PDF", b"%PDF")])
def test_formats(cli, grid, kind, magic):
    assert cli("plot", grid / "lr=0.1" / "w8-s0", "-m", "loss", "-o", f"new/a.{kind}").status == 0
    assert magic in Path(f"new/a.{kind}").read_bytes()[:300]


def test_smoothing_log_scale_and_resumes(drawn, tmp_path):
    run = train(tmp_path / "run", fail_at=7)
    train(train(run))  # a resume, and a rerun that is none
    [axes] = drawn(run, "-m", "loss", "--smooth", "0.5", "--log").axes
    raw, smooth, resume = axes.lines
    losses = pandas.Series([1 / step for step in range(1, 11)])
    np.testing.assert_allclose(raw.get_ydata(), losses)
    np.testing.assert_allclose(smooth.get_ydata(), losses.ewm(alpha=0.5).mean())
    assert (list(resume.get_xdata()), axes.get_yscale()) == ([5, 5], "log")


def test_smoothing_steps_over_nan_and_spares_a_rare_metric():
    curves = {"loss": curve([1, np.nan] + [1] * 98), "acc": curve([0, 1], [50, 100])}
    smooth = _curves.smoothed(curves, 0.9)
    np.testing.assert_allclose(smooth["loss"].values, curves["loss"].values)
    assert smooth["acc"].values[-1] > 0.99


@given(st.integers(0, 19_999), st.sampled_from([1e3, -1e3, np.nan, np.inf]))
def test_thinning_keeps_a_spike(place, spike):
    long = curve(np.sin(np.arange(20_000)))
    long.values[place] = spike
    thin = _curves.thinned(long, 100)
    assert len(thin.steps) <= 103 and {0, place, 19_999} <= set(thin.steps)


def test_a_terminal_curve_keeps_a_spike():
    flat = curve(np.zeros(100_000))
    flat.values[50_001] = 1
    top, _, bottom = draw_braille(flat, 21, 3, (0, 99_999))
    assert len(top.strip()) == 1 and top[10] != " " and " " not in bottom


def test_a_band_spans_only_the_steps_that_all_runs_have():
    band = _curves.band([curve([0, 1, 2, 3]), curve([2, 4], [0, 2])], 100)
    np.testing.assert_allclose(band, [[0, 1, 2], [1, 2, 3], [2**0.5] * 3])


def test_mean_curves_leave_out_the_diverged(drawn, grid):
    figure = drawn(grid, "-m", "acc", "--over", "seed")
    np.testing.assert_allclose(figure.axes[0].lines[-1].get_ydata(), [0.775, 0.275])
    assert len(figure.axes[0].collections) == 4
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert "optim.lr=0.1  width=16  (n=2; left out: 1 diverged)" in labels


def test_heatmap(drawn, grid):
    axes = drawn(grid, "--heatmap", "lr", "width").axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0.01", "0.1"]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["8", "16"]
    cells = {}
    for text in axes.texts:
        cells.setdefault(tuple(map(round, text.get_position())), []).append(text.get_text())
    assert cells[0, 1] == ["0.1800", "± 0.010  n=3"]
    assert cells[1, 1] == ["0.2750 ★", "± 0.0071  n=2\n1 diverged"]


def test_a_third_setting_gets_panels(drawn, grid):
    panels = drawn(grid, "--heatmap", "lr", "seed", "--over", "data").axes[:-1]
    titles = [axes.get_title("left") for axes in panels]
    assert titles == ["last acc  width=8", "last acc  width=16"]


def test_markup_stays_text(drawn, marked_up):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        drawn(marked_up, "-m", MARKUP[0], "--log")
    picture = Path("plot.svg").read_text()
    assert "[red]$x^$" in picture and r"_\x1b[31m" in picture and "<img" not in picture


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "plot.gif"], ".png, .svg or .pdf"),
        (["--smooth", "1"], "below 1"),
        (["--smooth", "nan"], "below 1"),
        (["-m", "los"], "Did you mean 'loss'?"),
        (["--heatmap", "lr", "data"], "no varying setting 'data'"),
        (["--heatmap", "lr", "optim.lr"], "two settings"),
        (["--heatmap", "lr", "width", "--log"], "neither"),
        (["--at", "best"], "--heatmap"),
    ],
)
def test_wrong_calls_write_nothing(cli, grid, tmp_path, flags, message):
    result = cli("plot", grid, *flags)
    assert result.status == 2 and message in result.err and not list(tmp_path.iterdir())


def test_a_missing_extra_says_what_to_install(cli, grid, monkeypatch):
    monkeypatch.delitem(sys.modules, _figures.__name__)
    for name, value in list(vars(steadyrun._report).items()):
        if getattr(value, "__module__", None) == _figures.__name__ or value is _figures:
            monkeypatch.delattr(steadyrun._report, name)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = cli("plot", grid)
    assert result.status == 1 and "pip install matplotlib" in result.err


@pytest.mark.parametrize("value", [1, 3e-4, -0.7])
def test_a_constant_stays_level_when_smoothed(value):
    assert set(_curves.smoothed({"lr": curve([value] * 200)}, 0.9)["lr"].values) == {value}


@pytest.mark.parametrize("flags", [[], ["--over", "seed"]])
def test_a_metric_with_no_positive_value_keeps_a_linear_axis(cli, monkeypatch, tmp_path, flags):
    figures, render = [], render_figure
    monkeypatch.setattr(
        "steadyrun._report.render_figure", lambda f, kind: figures.append(f) or render(f, kind)
    )
    run = train(train(tmp_path / "run", acc=(-2, 0), fail_at=7), acc=(-2, 0))  # with a resume
    result = cli("plot", run, "--log", *flags)
    assert result.err == "Warning: acc has no positive value, so its axis is linear.\n"
    assert [axes.get_yscale() for axes in figures[0].axes] == ["linear", "log"]
    assert figures[0].axes[1].get_ylim() == pytest.approx((0.1, 1), rel=0.15)
