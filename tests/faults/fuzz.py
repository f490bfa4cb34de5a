"""python -m tests.faults.fuzz [-max_total_time=60] [libFuzzer's other options]

Runs the parsers under atheris, which is no dependency: `pip install atheris` first. An input that
gets anything but our own errors out, or takes 10 s or 2 GB, is left in the current folder.
"""

import json
import logging
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

SWEEP = Path(__file__).parents[2] / "examples/sweep.yaml"


def main(root):
    import atheris

    os.fsync = lambda descriptor: None
    logging.disable()
    with atheris.instrument_imports(include=["steadyrun"], enable_loader_override=False):
        targets = _targets(root)
        for target, seed in targets:
            target(seed)  # imports what it needs, while that is instrumented
    (corpus := root / "corpus").mkdir()
    for index, (_, seed) in enumerate(targets):
        (corpus / str(index)).write_bytes(bytes([index]) + seed)

    def one_input(data):
        if data:
            targets[data[0] % len(targets)][0](data[1:])

    limits = ["-max_total_time=60", "-timeout=10", "-rss_limit_mb=2048"]
    atheris.Setup([sys.argv[0], str(corpus), *limits, *sys.argv[1:]], one_input)
    atheris.Fuzz()


def _targets(root):
    """Each parser, and an input that it accepts. Only what is imported in here is instrumented."""
    import steadyrun as sr
    from steadyrun._session import _provenance
    from steadyrun._sweep._file import read_points
    from steadyrun.config._overrides import apply_overrides
    from steadyrun.errors import ConfigError
    from tests.faults.parsers import Specimen

    _provenance._git = lambda: None
    specimen = Specimen(root / "run")

    def manifest(data):
        try:
            document = dict(json.loads(data))
        except (ValueError, TypeError, RecursionError):
            return
        specimen.sealed_manifest(document)

    def of_text(parse, error):
        def target(data):
            with suppress(error):
                parse(data.decode(errors="replace"))

        return target

    def override(text):
        apply_overrides({"optim": {"lr": 0.1}, "tags": ["a"]}, text.split(" "))

    def sweep(text):
        (root / "sweep.yaml").write_text(text, encoding="utf-8")
        read_points(root / "sweep.yaml")

    return [
        (manifest, specimen.originals["manifest.json"]),
        (specimen.metrics, specimen.originals["metrics.jsonl"]),
        (specimen.record, specimen.originals["run.json"]),
        (of_text(sr.timing.parse_duration, ValueError), b"1-02:03:04"),
        (of_text(sr.dist.first_host, ValueError), b"gpu[01-03,7],cpu1"),
        (of_text(override, ConfigError), b"optim.lr=1e-3 tags=[b,c]"),
        (of_text(sweep, ConfigError), SWEEP.read_bytes()),
    ]


if __name__ == "__main__":
    main(Path(tempfile.mkdtemp(prefix="steadyrun-fuzz-")))
