"""The real Chromium, headless and driven by Selenium, with no way out to a network."""

import contextlib
import os
import tempfile

from selenium import webdriver

from tests.support.require import program

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@contextlib.contextmanager
def chromium(*flags):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # it then refuses to start sandboxed
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        for flag in [*_FLAGS, *flags, f"--user-data-dir={profile}", *["--no-sandbox"] * as_root]:
            options.add_argument(flag)
        with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as browser:
            yield browser


def wait_for_charts(browser):
    """Until the report has drawn every chart, and the screen shows them."""
    browser.execute_async_script("""
        const done = arguments[0];
        const look = () => charts.some((chart) => chart.isStale && !chart.figure.hidden)
            ? setTimeout(look, 25) : requestAnimationFrame(() => setTimeout(done));
        requestAnimationFrame(() => setTimeout(look));
    """)
