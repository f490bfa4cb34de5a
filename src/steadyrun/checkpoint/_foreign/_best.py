"""The checkpoint that Lightning or transformers' Trainer recorded as its best. Needs no torch."""

import contextlib
import io
import json
import zipfile
from pathlib import Path, PureWindowsPath

from steadyrun.checkpoint._foreign._pickle import MALFORMED, unpickle


def recorded_best(checkpoints: list[Path]) -> list[Path]:
    """Those of `checkpoints` that the ones from the latest step call the best."""
    claims: list[tuple[int, str]] = []
    for path in checkpoints:
        with contextlib.suppress(OSError, *MALFORMED):  # most tools record nothing
            step, best = _trainer_claim(path) if path.is_dir() else _lightning_claim(path)
            claims.append((int(step), PureWindowsPath(best).name))  # the folder may have moved
    newest = max((step for step, _ in claims), default=None)
    names = {name for step, name in claims if step == newest}
    return [path for path in checkpoints if path.name in names]


def _trainer_claim(folder: Path) -> tuple[int, str]:
    state = json.loads((folder / "trainer_state.json").read_bytes())
    return state["global_step"], state["best_model_checkpoint"]


def _lightning_claim(path: Path) -> tuple[int, str]:
    with zipfile.ZipFile(path) as zipped:
        (name,) = (name for name in zipped.namelist() if name.endswith("/data.pkl"))
        state = unpickle(io.BytesIO(zipped.read(name)), {}, persistent=lambda _: None)
    # With several monitored values there is no one best, and this raises.
    (best,) = (c["best_model_path"] for c in state["callbacks"].values() if c.get("monitor"))
    return state["global_step"], best
