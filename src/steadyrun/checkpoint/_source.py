"""From what a caller passes as `source`, `at` and `name` to one model's weights, still unread."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from steadyrun._format import MANIFEST, Manifest, interpreting, is_our_checkpoint, read_manifest
from steadyrun.checkpoint import _find
from steadyrun.checkpoint._choice import use_checkpoint
from steadyrun.checkpoint._foreign._choose import Nameless, choose, under
from steadyrun.checkpoint._foreign._layout import SHARD, is_ema
from steadyrun.checkpoint._foreign._nameless import Hints, name_averages
from steadyrun.checkpoint._foreign._open import open_foreign
from steadyrun.checkpoint._foreign._outline import outline_of
from steadyrun.checkpoint._names import is_checkpoint
from steadyrun.checkpoint._reader import Reader
from steadyrun.checkpoint._strip import clean_keys
from steadyrun.errors import CheckpointError, ChoiceError, DamagedCheckpointError

T = TypeVar("T")
_NO_HINTS = Hints()


@dataclass(frozen=True)
class Source:
    """One model in one checkpoint."""

    path: Path
    weights: dict[str, Any]
    averages: dict[str, Any] | Nameless | None = None  # to be laid over `weights`
    is_clean: bool = False  # a run stores keys without wrappers, so any `module` in them is real
    is_partial: bool = False  # frozen parameters were left out on purpose

    def outline(
        self, prefix: str, keys: Collection[str] = (), hints: Hints = _NO_HINTS
    ) -> dict[str, Any]:
        """The weights under clean keys. `keys` and `hints` are the model's, if there is one."""
        wanted = {prefix + key for key in keys}
        weights = self._clean(self.weights, wanted)
        if isinstance(self.averages, Nameless):
            weights |= name_averages(self.averages, weights, hints, self.path)
        elif self.averages is not None:
            weights = _overlaid(weights, self._clean(self.averages, wanted), hints)
        if not (chosen := under(prefix, weights)):
            starts = ", ".join(dict.fromkeys(repr(key.split(".")[0]) for key in weights))
            raise ChoiceError(
                f"No key in {self.path} starts with {prefix!r}. They start with: {starts}."
            )
        return self._clean(chosen, set(keys)) if prefix else chosen

    def _clean(self, weights: dict[str, Any], wanted: set[str]) -> dict[str, Any]:
        if self.is_clean:
            return dict(weights)
        try:
            return {clean: weights[key] for key, clean in clean_keys(weights, wanted).items()}
        except ValueError as error:
            raise CheckpointError(f"{self.path}: {error}") from None


def _overlaid(live: dict[str, Any], averages: dict[str, Any], hints: Hints) -> dict[str, Any]:
    """Many averages leave out the buffers and what is frozen; those come from the live weights."""
    if not averages.keys() <= live.keys():
        return averages
    # A tied parameter is averaged under one key, and its live value must not linger under another.
    ties = {key: live.get(hints.ties.get(key, key), value) for key, value in live.items()}
    by_tensor = {id(ties[key]): value for key, value in averages.items()}
    return {key: averages.get(key, by_tensor.get(id(ties[key]), v)) for key, v in live.items()}


def checked_prefix(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is text, such as 'backbone.', not {prefix!r}")
    return prefix and prefix.removesuffix(".") + "."


def use_source(
    source: str | os.PathLike[str], at: str | int, name: str | None, use: Callable[[Source], T]
) -> T:
    """Call `use` on the model meant; again, if a live run prunes it meanwhile."""
    at = _find.checked_choice(at)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name is text, such as 'ema', or None; not {name!r}")
    path = _resolve(Path(source).expanduser(), at)
    if not _find.is_series(path, at):
        return use(_open(path, name))
    return use_checkpoint(path, at, lambda manifest: use(_ours(manifest, name)))


def _resolve(path: Path, at: str | int) -> Path:
    """The checkpoint that is meant, or the run that can tell."""
    if path.name == MANIFEST and path.is_file():
        path = path.parent
    if _find.is_series(path, at) or (at == "last" and path.exists() and is_checkpoint(path)):
        return path
    if path.is_dir() and not is_checkpoint(path):
        _refuse_loose_shards(path)
    found = _find.locate(path, at)
    return found if _find.is_series(found, at) else _resolve(found, "last")


def _refuse_loose_shards(folder: Path) -> None:
    """One of them must not pass for a whole checkpoint."""
    for file in sorted(folder.iterdir()):
        if SHARD.search(file.name):
            raise DamagedCheckpointError(
                f"{folder} has shards, such as {file.name}, but not their index (manifest.json, "
                ".index.json or the hidden .metadata). Its save or its copy did not finish."
            )


def _open(path: Path, name: str | None) -> Source:
    if is_our_checkpoint(path):
        return _ours(read_manifest(path), name)
    try:
        return Source(path, *choose(*open_foreign(path, name), path))
    except RecursionError:
        raise CheckpointError(f"{path} is nested too deeply to be a checkpoint.") from None


def _ours(manifest: Manifest, name: str | None) -> Source:
    reader, path = Reader(manifest, lenient=True), manifest.folder
    kinds = manifest.meta.kinds if manifest.meta else {}
    modules = [key for key, kind in kinds.items() if kind in ("module", "trainable")]
    averaged = [key for key, kind in kinds.items() if kind == "ema"]
    matches = [key for key in modules + averaged if key == name]
    matches = matches or {None: modules or averaged, "ema": averaged}.get(name, [])
    if name == "ema":  # a tracked copy of the model that its owner averages
        matches = matches or [key for key in modules if is_ema(key)]
    is_other_state = name in kinds and kinds[name] != "optimizer"  # another library's EMA, say
    if not matches and (is_other_state or not modules):
        return Source(path, *choose(outline_of(reader.outline(), reader.read), name, path))
    if len(matches) != 1:
        names = ", ".join(map(repr, modules + averaged))
        problem = "holds several models" if matches else f"has no weights called {name!r}"
        raise ChoiceError(f"{path} {problem}. Pass name= one of {names}.")

    place = (matches[0], "weights") if matches[0] in averaged else (matches[0],)
    with interpreting(path):
        outline = outline_of(reader.outline(*place), lambda *rest: reader.read(*place, *rest))
        weights = dict(outline.items())
        if not all(type(key) is str for key in weights):
            raise ValueError(f"the keys of {matches[0]} are not names")
    if "n_averaged" in weights and is_ema(name):
        weights = under("module.", weights)
    return Source(path, weights, is_clean=True, is_partial=kinds[matches[0]] == "trainable")
