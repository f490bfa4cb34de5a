"""The HTML report as a reader uses it, with a mouse or with fingers."""

from tests.support.browser import wait_for_charts

_PLACE = """
    const [metric, step, value] = arguments;
    const { plot, frame } = charts.find((chart) => chart.metric === metric);
    const { left, top } = plot.getBoundingClientRect();
    const [x, y] = [frame.toX(step), value === null ? NAN_LANE / 2 - 1 : frame.toY(value)];
"""


class Page:
    def __init__(self, browser):
        self.browser = browser

    def run(self, script, *arguments):
        wait_for_charts(self.browser)
        return self.browser.execute_script(script, *arguments)

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        """Of the elements that are shown."""
        shown = "[...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.run(f"return {shown}.map(e => e.textContent)", selector)

    def press(self, label):
        found = "[...document.querySelectorAll('button, a, option')]"
        self.run(f"return {found}.find(e => e.textContent === arguments[0])", label).click()

    def rows(self, table="#table tbody"):
        rows = "[...document.querySelectorAll(arguments[0] + ' tr')]"
        return self.run(f"return {rows}.map(row => [...row.cells].map(c => c.textContent))", table)

    def chart(self, metric, expression):
        chart = "const chart = charts.find((each) => each.metric === arguments[0])"
        return self.run(f"{chart}; return {expression}", metric)

    def place(self, metric, step, value):
        """Where a value is on the screen. None is in the strip of the NaNs."""
        return self.run(_PLACE + "return {x: left + x, y: top + y}", metric, step, value)

    def has_ink(self, metric, step, value):
        """Whether something coloured, so not the grid, is drawn within two pixels of a value."""
        read = """
            const copy = new OffscreenCanvas(5, 5).getContext("2d");
            copy.drawImage(plot.firstChild, 2 - Math.round(x), 2 - Math.round(y));
            return [...copy.getImageData(0, 0, 5, 5).data];
        """
        levels = self.run(_PLACE + read, metric, step, value)
        pixels = (levels[start : start + 4] for start in range(0, len(levels), 4))
        return any(alpha > 128 and max(rgb) - min(rgb) > 60 for *rgb, alpha in pixels)

    def mouse(self, kind, place, **details):
        self.browser.execute_cdp_cmd(
            "Input.dispatchMouseEvent", {"type": f"mouse{kind}", **place, **details}
        )

    def drag(self, start, end):
        for kind, place in (("Pressed", start), ("Moved", end), ("Released", end)):
            self.mouse(kind, place, button="left", clickCount=1)

    def touch(self, *moments):
        """Each moment is a list of the fingers' places."""
        kinds = ["Start", *["Move"] * (len(moments) - 1), "End"]
        for kind, places in zip(kinds, [*moments, []], strict=True):
            points = [place | {"id": finger} for finger, place in enumerate(places)]
            self.browser.execute_cdp_cmd(
                "Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points}
            )

    def is_on_top(self, selector):
        """Whether the element is wholly on the screen, with nothing over it."""
        script = """
            const element = document.querySelector(arguments[0]);
            const { left, right, top, bottom } = element.getBoundingClientRect();
            element.style.pointerEvents = "auto";
            const corners = [left + 5, right - 5].flatMap((x) =>
                [top + 5, bottom - 5].map((y) => document.elementFromPoint(x, y)));
            element.style.pointerEvents = "";
            return corners.every((corner) => element.contains(corner));
        """
        return self.run(script, selector)
