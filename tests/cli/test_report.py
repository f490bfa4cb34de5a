"""The HTML report, in the real Chromium."""

import math
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains

from steadyrun.metrics._history import lines
from tests.cli.runs import MARKUP, train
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


class Page:
    def __init__(self, browser):
        self.browser = browser

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def press(self, label):
        next(button for button in self.all("button") if button.text == label).click()

    def rows(self):
        cells = "[...row.cells].slice(1).map(cell => cell.textContent)"
        rows = "[...document.querySelectorAll('tbody tr')]"
        return self.browser.execute_script(f"return {rows}.map(row => {cells})")

    def charts(self, expression):
        charts = "[...document.querySelectorAll('.chart')]"
        return self.browser.execute_script(f"return {charts}.map(chart => {expression})")

    def curves(self):
        return self.charts("chart.querySelectorAll('.scatterlayer .trace').length")


def test_sorting(page, grid):
    report = page(grid)
    report.press("width")
    assert [row[4] for row in report.rows()] == ["8"] * 6 + ["16"] * 6
    report.press("best acc")
    report.press("best acc")
    assert report.rows()[0][0] == "lr=0.1/w16-s2"


def test_the_curves_follow_the_table(page, grid):
    report = page(grid)
    assert report.curves() == [12, 12]
    report.all("#filter")[0].send_keys("lr>0.05 finished w8")
    assert [row[0] for row in report.rows()] == ["lr=0.1/w8-s0", "lr=0.1/w8-s1"]
    assert report.curves() == [2, 2]
    ActionChains(report.browser).move_to_element(report.all("tbody tr")[1]).perform()
    assert report.charts("chart.data.map(trace => trace.opacity)") == [[0.15, 1]] * 2
    report.all("tbody input")[0].click()
    assert report.curves() == [1, 1]
    ActionChains(report.browser).move_to_element(report.all(".point")[0]).perform()
    wait_until(lambda: report.all(".readout")[0].text == "0.69 at step 4 · lr=0.1/w8-s1", 10)


def test_zooming_one_chart_zooms_all(page, grid):
    report = page(grid)
    drag = ActionChains(report.browser).click_and_hold(report.all(".nsewdrag")[1])
    drag.move_by_offset(50, 0).move_by_offset(50, 0).release().perform()
    wait_until(lambda: report.charts("chart.layout.xaxis.range")[1][0] > 4, 10)
    first, second = report.charts("chart.layout.xaxis.range")
    assert first == second
    ActionChains(report.browser).pause(0.5).double_click(report.all(".nsewdrag")[0]).perform()
    wait_until(lambda: report.charts("chart.layout.xaxis.range")[1][0] < 2, 10)


def test_it_groups_as_summary_does(page, grid):
    report = page(grid)
    report.press("Over seed")
    assert report.rows()[-1] == ["0.1", "16", "0.2750", "0.007071", "2", "1 diverged"]
    low, high, mean = report.charts("chart.data.slice(-3).map(trace => trace.y.at(-1))")[0]
    assert (low, mean, high) == pytest.approx((0.275 - 0.00707, 0.275, 0.275 + 0.00707), abs=1e-5)


def test_a_long_run_keeps_its_spike_and_smooths_to_its_mean(page, tmp_path):
    run = train(tmp_path / "run", best=None)
    rows = [{"step": step, "loss": 1 + 9 * (step % 10 == 0)} for step in range(20_000)]
    rows[777]["loss"], rows[999]["loss"] = 50, math.nan
    (run / "metrics.jsonl").write_bytes(lines(rows))
    report = page(run)
    [values] = report.charts("chart.data[0].y")
    assert len(values) < 2100 and 50 in values and None in values
    report.all("#smooth")[0].send_keys("\ue010")  # End
    report.all("#log")[0].click()
    assert report.charts("chart.data[1].y.at(-1)") == [pytest.approx(1.9, abs=0.01)]
    assert report.charts("chart.layout.yaxis.type") == ["log"]


def test_markup_stays_text(page, marked_up):
    report = page(marked_up)
    assert {row[3] for row in report.rows()} == set(MARKUP)
    assert {row[0] for row in report.rows()} == {path.name for path in marked_up.iterdir()}
    assert MARKUP[0] in [heading.text for heading in report.all("h2")]
    ActionChains(report.browser).move_to_element(report.all(".point")[0]).perform()
    wait_until(lambda: report.all(".readout")[0].text, 10)
    assert report.all("img, b") == [] and report.browser.title.endswith("steadyrun")


def test_a_run_without_metrics(page, tmp_path):
    assert page(train(tmp_path / "run", fail_at=1)).rows() == [["run", "failed", "0"]]


def test_a_negative_constant_stays_visible_and_level(page, tmp_path):
    run = train(tmp_path / "run", best=None)
    (run / "metrics.jsonl").write_bytes(lines([{"step": s, "elbo": -3e-4} for s in range(200)]))
    report = page(run)
    report.all("#smooth")[0].send_keys("\ue010")  # End
    report.all("#log")[0].click()
    assert report.charts("chart.layout.yaxis.type") == ["linear"]
    assert report.charts("[...new Set(chart.data[1].y)]") == [[-3e-4]]


def test_columns_of_one_name_can_each_be_filtered(page, tmp_path):
    for name in ("mse", "huber"):
        train(tmp_path / "runs" / name, {"loss": name, "step": name})
    report = page("runs")
    report.all("#filter")[0].send_keys("step=10 metrics.loss<1 loss=mse config.step=mse")
    assert [row[0] for row in report.rows()] == ["mse"]
