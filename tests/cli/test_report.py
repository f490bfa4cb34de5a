"""The HTML report, in the real Chromium."""

import itertools
import math
import shutil
from pathlib import Path

import pytest
from selenium.webdriver import Keys

from steadyrun._report import format_number, select_runs
from steadyrun._report._select import _condition
from steadyrun.metrics._history import lines
from tests.cli import conditions
from tests.cli.page import Page
from tests.cli.runs import MARKUP, damage, edit_record, train
from tests.support.browser import chromium
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with chromium("--window-size=1400,1200") as browser:
        yield browser


@pytest.fixture
def page(cli, browser):
    def load(*args):
        assert cli("report", *args).status == 0
        browser.get(Path("report.html").absolute().as_uri())
        return Page(browser)

    yield load
    assert browser.get_log("browser") == []  # a blocked request would be logged too
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


@pytest.fixture
def phone(browser):
    screen = {"width": 390, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": True})
    yield
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": False})
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def with_history(folder, rows):
    (train(folder, best=None) / "metrics.jsonl").write_bytes(lines(rows))
    return folder


def test_the_filter_agrees_with_where(page):
    root = conditions.make_runs(Path("runs"))
    runs, report = select_runs([root]), page(root)

    def where(text):
        try:
            return "".join(run.dir.name for run in filter(_condition(text, runs), runs))
        except ValueError:
            return None

    assert {text: where(text) for text in conditions.CASES} == conditions.CASES
    texts = [*conditions.CASES, *conditions.random_conditions(4000)]
    passing = """return arguments[0].map((text) => {
        try { return select(text).map((run) => run.name).join("") }
        catch (error) { if (error instanceof Complaint) return null; throw error }
    })"""
    assert dict(zip(texts, report.run(passing, texts), strict=True)) == {t: where(t) for t in texts}

    for typed, names, complaint in [
        ("best > 0.9", "cd", None),
        ("vit lr<1", "c", None),
        ("FAIL*", "d", None),
        ("epohcs=8", "abcd", "Did you mean “epochs”?"),
        ("lr<fast", "abcd", "needs a number after <"),
        ("data=mnist", "", "No run passes"),
        ("lr:1", "", "A test looks like lr<0.01"),
    ]:
        report.one("#filter").send_keys(Keys.CONTROL, "a", Keys.NULL, typed)
        assert "".join(row[0] for row in report.rows()) == names
        assert [complaint in said for said in report.texts("#complaint")] == [True] * bool(
            complaint
        )


def test_the_curves_follow_the_table(page, grid):
    report = page(grid)
    report.press("width")
    assert [row[4] for row in report.rows()] == ["8"] * 6 + ["16"] * 6
    for _ in range(2):
        report.one("th:last-child button").click()
        assert report.rows()[-1][0] == "lr=0.1/w16-s0"  # NaN, in either direction
    report.one("#filter").send_keys("w8 lr>0.05 status=finished")
    assert report.texts("#legend > button") == ["lr=0.1/w8-s0", "lr=0.1/w8-s1"]
    assert report.has_ink("acc", 4, 0.68)
    report.one("#table tbody input").click()
    assert report.texts("#legend > button") == ["lr=0.1/w8-s1"]
    assert report.chart("acc", "chart.series.map(({ y }) => [...y])") == [[0.69, 0.19]]


def test_the_readout(page, grid):
    report = page(grid, "--where", "lr=0.1 width=16")
    report.mouse("Moved", report.place("acc", 4, 0.77))
    assert report.rows("#readout") == [
        ["", "value", "step"],
        *([f"w16-s{seed}", f"0.7{6 + seed}000", "4"] for seed in (2, 1, 0)),
    ]
    assert report.texts(".nearest td")[0] == "w16-s1" and report.is_on_top("#readout")
    report.one("#smooth").send_keys(Keys.END)
    report.mouse("Moved", report.place("loss", 2, 0.7))
    assert report.rows("#readout")[1][1:] == ["0.74987", "0.50000", "2"]
    assert report.texts("#readout p") == ["smoothed with weight 0.999"]


def test_many_runs_can_be_told_apart_and_picked(page, grid):
    for index in range(60):
        folder = Path("runs", f"imagenet21k_vit_base_patch16_ablation_{index:02}_with_augmentation")
        shutil.copytree(grid / "lr=0.1/w8-s0", folder, ignore=shutil.ignore_patterns("checkpoints"))
    report = page("runs")
    assert report.texts("#legend > button") == [f"…ablation_{index:02}…" for index in range(24)]
    report.one("#filter").send_keys("vit")
    report.run("$('#rows').scrollTop = 99")  # rows out of sight are laid out only now
    wait_until(lambda: len(report.rows()) == 60, 10)
    report.one("#table tbody tr:last-child input").click()
    assert report.texts("#legend > button")[-2:] == ["…ablation_23…", "…ablation_59…"]
    report.press("Draw all")
    assert len(set(report.chart("loss", "chart.series.map(({ row }) => row.color)"))) == 60
    report.press("…ablation_59…")  # in the table, a name opens the run
    wait_until(lambda: "patch16_ablation_59_with" in report.texts("h1")[0], 10)


def test_zooming_one_chart_zooms_all_and_fits_their_values(page, grid):
    report = page(grid / "lr=0.1/w8-s0")
    report.drag(report.place("loss", 5, 0.5), report.place("loss", 8, 0.5))
    for metric, values in {"loss": (1 / 8, 1 / 5), "acc": (0.18, 0.555)}.items():
        steps, axis = report.chart(metric, "[chart.frame.range, chart.frame.axis]")
        assert steps == pytest.approx([5, 8], abs=0.03)
        assert (axis["low"], axis["high"]) == pytest.approx(values, rel=0.15)
    report.press("Reset zoom")
    assert report.chart("loss", "chart.frame.range") == [1, 10]


def test_points_between_nans_are_drawn_and_the_nans_marked(page):
    values = [1, math.nan, 2, math.inf, 3] + [1.5] * 60
    report = page(with_history(Path("run"), [{"step": s, "y": y} for s, y in enumerate(values)]))
    assert report.has_ink("y", 2, 2) and not report.has_ink("y", 1, 1.5)
    assert [report.has_ink("y", step, None) for step in (1, 3, 30)] == [True, True, False]
    report.mouse("Moved", report.place("y", 3, None))
    assert report.rows("#readout")[1] == ["run", "inf", "3"]


def test_a_long_run_keeps_its_spike_and_smooths_to_its_mean(page):
    rows = [{"step": s, "loss": 1 + 9 * (s % 10 == 0), "elbo": -3e-4} for s in range(30_000)]
    rows[777]["loss"], rows[9999]["loss"] = 50, math.nan
    report = page(with_history(Path("run"), rows))
    assert report.chart("loss", "chart.series[0].x.length") < 10_100
    assert report.has_ink("loss", 777, 45) and report.has_ink("loss", 9999, None)
    report.one("#outliers").click()
    assert report.chart("loss", "chart.frame.axis.high") < 11
    report.one("#smooth").send_keys(Keys.END)
    report.one("#log").click()
    assert report.chart("loss", "chart.series[0].y.at(-1)") == pytest.approx(1.9, abs=0.01)
    assert report.chart("loss", "chart.frame.axis.isLog")
    assert not report.chart("elbo", "chart.frame.axis.isLog")
    assert report.chart("elbo", "[...new Set(chart.series[0].y)]") == [-3e-4]


def test_it_groups_as_summary_does(page, cli, grid):
    shutil.copytree(grid, "runs")
    damage(Path("runs/lr=0.01/w8-s1"), [5])
    report = page("runs")
    assert "w8-s1/metrics.jsonl is damaged" in report.texts("#problems li")[0]
    report.press("Over seed")
    assert report.rows()[0] == ["0.01", "8", "0.1000", "0.01414", "2", "1 damaged"]
    assert report.texts(".wins .mean") == ["0.2750"]
    band = report.chart("acc", "[chart.series[3].y.at(-1), chart.series[3].std.at(-1)]")
    assert band == pytest.approx([0.275, 0.00707], abs=1e-5)
    ways = {"last": ("", "last"), "highest": ("max:", "best"), "lowest": ("min:", "best")}
    report.one("#filter").send_keys("seed!=2")
    for (way, (mode, at)), metric in itertools.product(ways.items(), ("acc", "loss")):
        report.press(way)
        report.one(f"#metric option:nth-child({1 + (metric == 'loss')})").click()
        groups = cli("summary", "runs", "-m", mode + metric, "--at", at, "-w", "seed!=2", "--json")
        figures = [[format_number(g[key]) for key in ("mean", "std", "count")] for g in groups.json]
        assert [row[2:5] for row in report.rows()] == figures


def test_a_runs_story(page):
    train(Path("runs/other"), {"lr": 1})
    for fail_at in (7, 9):
        run = train(Path("runs/a b#1"), {"lr": 0.1}, fail_at=fail_at, error=f"at {fail_at}")
    back = {"time": "2020-01-01T00:00:00+00:00", "by": "command", "from_step": 4, "to_step": 2}
    edit_record(run, rollbacks=[back | {"skipped": [[3, 3]], "abandoned": "abandoned/1"}])
    report = page("runs")
    report.press("a b#1")
    wait_until(lambda: report.texts("h1") == ["a b#1"], 10)
    kind, message, traceback = report.texts(".error > *")
    assert (kind, message) == ("Planted", "at 9") and "raise Planted(error)" in traceback
    first, second, rollback = report.rows(".plain tbody")
    assert (first[:3], second[:3]) == (["1", "failed", "0 → 6"], ["2", "failed", "5 → 8"])
    assert first[-1].startswith("Planted: at 7") and rollback[2::2] == ["4 → 2", "step 3"]
    assert report.texts(".pairs div")[0] == "lr0.1"
    for step, note in {2: "rolled back from step 4 to 2", 5: "resumed at step 5"}.items():
        report.mouse("Moved", report.place("loss", step, 1 / step))
        assert report.texts("#readout p") == [note]
    assert report.has_ink("acc", 2, 0.5) and not report.has_ink("acc", 1, 0.5)  # without a curve
    report.browser.back()
    wait_until(lambda: report.texts("#legend > button") == ["a b#1", "other"], 10)


def test_a_metric_is_found_among_many(page):
    for name in "ab":
        with_history(Path("runs", name), [{"step": 1, **{f"m{i}": i + 1234560 for i in range(20)}}])
    report = page("runs")
    assert report.texts("#table th")[-1] == "m15"
    report.one("#find").send_keys("M19")
    assert report.texts("figure h2") == ["m19"] and report.rows()[0][-1] == "1,234,579"
    report.mouse("Moved", report.place("m19", 1, 1234579))
    assert report.rows("#readout")[1] == ["a", "1,234,579", "1"]


def test_a_lone_run_without_metrics_opens_with_its_config_and_error(page):
    report = page(train(Path("run"), {"lr": 0.1}, fail_at=1))
    assert report.texts(".error p") == ["planted"] and report.texts(".pairs div")[0] == "lr0.1"
    assert report.texts("#table, #back, #curves") == []


def test_markup_stays_text(page, marked_up):
    report = page(marked_up)
    assert {row[3] for row in report.rows()} == set(MARKUP)
    assert MARKUP[0] in report.texts("h2")
    report.one("#filter").send_keys(MARKUP[0])
    report.mouse("Moved", report.place("loss", 2, 0.5))
    assert len(report.rows("#readout")) == 5 and report.texts("img, b") == []
    for name, link in report.run("return runs.map(({ name, link }) => [name, link])"):
        words = MARKUP[int(name[-1])]
        report.run("location.hash = arguments[0]", link)
        assert report.texts("h1, .error p") == [name, words]
        assert words in report.texts(".pairs dd") and report.texts("img, b") == []


def test_on_a_phone(page, grid, phone):
    report = page(grid)
    assert report.run("return document.documentElement.scrollWidth") == 390
    assert report.run("$('#rows').scrollLeft = 999; return $('#rows').scrollLeft") > 200
    assert report.is_on_top("#table td.name")
    report.run("charts[1].plot.scrollIntoView({ block: 'center' })")
    report.touch([report.place("loss", 2, 0.5)])
    assert report.rows("#readout")[1][1:] == ["0.50000", "2"] and report.is_on_top("#readout")
    assert report.texts("#readout h3") == ["loss"]  # it stays when the finger has gone
    report.touch(
        *([report.place("loss", 5 + side * by, 0.5) for side in (-1, 1)] for by in (1, 2, 3))
    )
    zoomed = report.chart("loss", "chart.frame.range")
    assert zoomed == pytest.approx([5 - 4 / 3, 5 + 5 / 3], abs=0.1)
    start, scrolled = report.place("loss", 5, 0.2), report.run("return scrollY")
    report.touch(*([start | {"y": start["y"] + by}] for by in range(0, 120, 20)))
    wait_until(lambda: report.run("return scrollY") < scrolled - 50, 10)
    assert report.chart("loss", "chart.frame.range") == zoomed
