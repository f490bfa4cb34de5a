"""Make docs/images/command.png and report.png from real runs: `python -m tools.command_pictures`.

It trains examples/digits.py a few times, kills and stops some of the runs, and has Chromium
photograph what the command then shows.
"""

import io
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from steadyrun.metrics._tail import last_row
from tests.support.browser import chromium, wait_for_charts
from tests.support.processes import wait_until

REPOSITORY = Path(__file__).resolve().parent.parent
IMAGES = REPOSITORY / "docs" / "images"
COLUMNS = 92
PALETTE = ["282c34", "f0707c", "8fd18a", "e8c370", "7aa9f7", "cf8ee6", "62c9d6", "dfe3ea"]
WINDOW = """<!doctype html><meta charset="utf-8"><style>
body {{ margin: 0; background: #171a21 }}
pre {{ width: {columns}ch; margin: 0; padding: 22px 26px; color: #dfe3ea;
       font: 14px/17px "DejaVu Sans Mono", monospace }}
i {{ display: inline-block; width: 1ch; font-style: normal }}
</style><pre>{code}</pre>"""


def train(name, *overrides, until=None, sig=signal.SIGKILL):
    script = ["python", "digits.py", "epochs=8", *overrides]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"STEADYRUN_DIR": f"runs/{name}", "PATH": path}
    with subprocess.Popen(script, env=variables) as process:
        if until is not None:
            history = Path("runs", name, "metrics.jsonl")
            wait_until(lambda: (last_row(history) or {"step": 0})["step"] >= until)
            process.send_signal(sig)


def steadyrun(line):
    terminal = {"FORCE_COLOR": "1", "COLUMNS": str(COLUMNS), "TERM": "xterm", "NO_COLOR": ""}
    command = [sys.executable, "-m", "steadyrun", *line.split()]
    out = subprocess.check_output(command, env=os.environ | terminal, text=True)
    return Text.assemble(("$ ", "green"), (f"steadyrun {line}\n", "bold"), Text.from_ansi(out))


def terminal_page(*outputs):
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text("\n").join(outputs), end="")
    colors = [tuple(bytes.fromhex(color)) for color in PALETTE]
    theme = TerminalTheme((23, 26, 33), colors[-1], colors)
    code = console.export_html(theme=theme, code_format="{code}", inline_styles=True)
    # A terminal gives every character one cell; a browser does not, if the font lacks it.
    code = "".join(f"<i>{char}</i>" if "⠀" <= char <= "⣿" else char for char in code)
    return WINDOW.format(columns=COLUMNS, code=code.rstrip())


def photograph():
    listing, run = (
        steadyrun("ls runs --sort best"),
        steadyrun("show runs/baseline -m val_acc -m loss"),
    )
    Path("terminal.html").write_text(terminal_page(listing, run), "utf-8")
    steadyrun("report runs")
    IMAGES.mkdir(exist_ok=True)
    with chromium("--window-size=1340,1300", "--force-device-scale-factor=1.5") as browser:
        for page, part, picture in (("terminal", "pre", "command"), ("report", "body", "report")):
            browser.get(Path(f"{page}.html").absolute().as_uri())
            if page == "report":
                browser.execute_script("$('#smooth').value = 0.7; drawCharts()")
                wait_for_charts(browser)
            browser.find_element("tag name", part).screenshot(str(IMAGES / f"{picture}.png"))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        shutil.copy(REPOSITORY / "examples" / "digits.py", ".")
        train("baseline", until=150)
        train("baseline")
        train("slow", "optim.lr=3e-4")
        train("fast", "optim.lr=0.1", until=200)
        train("small-batch", "batch_size=16", until=250, sig=signal.SIGTERM)
        photograph()


if __name__ == "__main__":
    main()
