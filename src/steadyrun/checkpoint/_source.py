"""From what a caller passes as `source`, `at` and `name` to one model's weights, still unread."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from steadyrun import dist
from steadyrun._folder import refuse_address
from steadyrun._format import MANIFEST, Manifest, interpreting, is_our_checkpoint, read_manifest
from steadyrun.checkpoint import _find
from steadyrun.checkpoint._choice import saving, use_checkpoint
from steadyrun.checkpoint._foreign._averages import averages_within, holders, without_holder
from steadyrun.checkpoint._foreign._choose import Nameless, choose
from steadyrun.checkpoint._foreign._layout import SHARD, is_ema
from steadyrun.checkpoint._foreign._nameless import Hints, name_averages
from steadyrun.checkpoint._foreign._open import model_file, open_foreign
from steadyrun.checkpoint._foreign._outline import Weights, outline_of, under
from steadyrun.checkpoint._names import is_checkpoint
from steadyrun.checkpoint._parts import joined, note, weights_at
from steadyrun.checkpoint._peft import PeftAdapter, adapter_beside
from steadyrun.checkpoint._reader import Reader
from steadyrun.checkpoint._strip import clean_keys
from steadyrun.errors import CheckpointError, ChoiceError, DamagedCheckpointError

T = TypeVar("T")
_NO_HINTS = Hints()


@dataclass(frozen=True)
class Source:
    """One model in one checkpoint."""

    path: Path
    weights: Weights
    averages: Weights | Nameless | None = None  # to be laid over `weights`
    is_clean: bool = False  # a run stores keys without wrappers, so any `module` in them is real
    is_partial: bool = False  # frozen parameters were left out on purpose
    adapter: PeftAdapter | None = None
    is_adapter: bool = False  # PEFT's own file, and not the model that holds `adapter`

    def outline(self, prefix: str, keys: Collection[str] = (), hints: Hints = _NO_HINTS) -> Weights:
        """The weights under clean keys. `keys` and `hints` are the model's, if there is one."""
        wanted = {prefix + key for key in keys}
        weights = self._clean(self.weights, wanted)
        if isinstance(self.averages, Nameless):
            weights |= name_averages(self.averages, weights, hints, self.path)
        elif self.averages is not None:
            averages = self._clean(self.averages, wanted)
            if not averages.keys() <= wanted or not holders(averages):  # or else the model is one
                averages = self._clean(without_holder(self.averages, self.path), wanted)
                prefix = prefix.removeprefix("ema_model.")
            weights = _overlaid(weights, averages, hints)
        if not (chosen := under(prefix, weights)):
            starts = ", ".join(dict.fromkeys(repr(key.split(".")[0]) for key in weights))
            raise ChoiceError(
                f"No key in {self.path} starts with {prefix!r}. They start with: {starts}."
            )
        return self._clean(chosen, set(keys)) if prefix else chosen

    def _clean(self, weights: Weights, wanted: set[str]) -> Weights:
        if self.is_clean:
            return dict(weights)
        try:
            return {clean: weights[key] for key, clean in clean_keys(weights, wanted).items()}
        except ValueError as error:
            raise CheckpointError(f"{self.path}: {error}") from None


def _overlaid(live: Weights, averages: Weights, hints: Hints) -> Weights:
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
    source: str | os.PathLike[str],
    at: str | int,
    name: str | None,
    use: Callable[[Source], T],
    keys: Collection[str] = (),
) -> T:
    """Call `use` on the model meant; again, if a live run prunes it meanwhile.

    `keys` are those of the model that is to take the weights, if there is one.
    """
    at = _find.checked_choice(at)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name is text, such as 'ema', or None; not {name!r}")
    layer = Manifest.as_scored if at == "best" else Manifest.as_final

    def use_ours(manifest: Manifest) -> T:
        return use(_ours(layer(manifest), name, keys))

    if _is_address(source):
        from steadyrun.checkpoint._mirror._reading import use_remote

        return use_remote(str(source), at, use_ours)
    refuse_address(source, "Pass it as text, and not as a Path.")
    path = _resolve(Path(source).expanduser(), at)
    if not _find.is_series(path, at):
        return use(_open(path, name, keys))
    try:
        return use_checkpoint(path, at, use_ours)
    except (DamagedCheckpointError, FileNotFoundError) as lack:
        from steadyrun.checkpoint._mirror._reading import use_own_mirror

        writer = saving.get(path.resolve())
        return use_own_mirror(path, writer.before_reading(at) if writer else at, use_ours, lack)


def _is_address(source: object) -> bool:
    if not isinstance(source, str) or ":" not in source:  # so that a folder costs no import
        return False
    from steadyrun._store import is_remote

    return is_remote(source)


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


def _open(path: Path, name: str | None, keys: Collection[str]) -> Source:
    if is_our_checkpoint(path):
        return _ours(read_manifest(path).as_final(), name, keys)
    file, inner_name = model_file(path, name)
    try:
        weights, averages = choose(open_foreign(file), inner_name, path)
    except RecursionError:
        raise CheckpointError(f"{path} is nested too deeply to be a checkpoint.") from None
    if averages is None and is_ema(name):  # the name has picked a file
        weights, averages = {}, weights
    adapter = adapter_beside(file, list(weights))
    return Source(path, weights, averages, adapter=adapter, is_adapter=adapter is not None)


def _ours(manifest: Manifest, name: str | None, keys: Collection[str]) -> Source:
    name, rank = _rank_in(name, manifest)
    reader, path = Reader(manifest, rank or 0), manifest.folder
    kinds = manifest.meta.kinds if manifest.meta else {}
    places = {
        key: (key, "weights") if kind == "ema" else (key,)
        for key, kind in kinds.items()
        if kind in ("module", "trainable", "ema")
    }
    states = {key: weights_at(reader, *place) for key, place in places.items()}
    averaged = [key for key, state in states.items() if kinds[key] == "ema" or "" in holders(state)]
    live = [key for key in states if key not in averaged]
    live = [key for key in live if states[key]] or live  # a loss is a module too
    is_other_state = kinds.get(name or "", "optimizer") != "optimizer"  # another library's EMA, say
    if name in states:
        matches = [name]
    elif name == "ema" and not is_other_state:  # or else a copy that its owner averages
        matches = averaged or [key for key in live if is_ema(key)]
    else:
        matches = (live or averaged) if name is None else []
    found = [(key, states[key]) for key in matches]
    if not found and name == "ema" and not is_other_state:
        found = [(key, part) for key in live for part in averages_within(states[key]).values()]
    if not found and (is_other_state or not live):
        return Source(path, *choose(outline_of(reader.outline(), reader.read), name, path))
    if len(found) != 1:
        problem = "holds several models" if found else f"has no weights called {name!r}"
        raise ChoiceError(f"{path} {problem}. Pass name= one of {', '.join(map(repr, states))}.")

    [(key, state)] = found
    # An average has the keys of the model, and so its adapter.
    model = live[0] if key not in live and len(live) == 1 else key
    if rank is None and manifest.ranks:
        if (rank := _own_rank(manifest, places[key], keys)) is None:
            whole = joined(manifest, places[key], model)
        else:
            whole = weights_at(Reader(manifest, rank), *places[key])
        state = whole if matches else next(iter(averages_within(whole).values()))
    is_average = is_ema(name) and kinds[key] != "ema"
    weights, averages = ({}, state) if is_average else (state, None)
    with interpreting(path):
        adapter = msgspec.convert(note(reader, model, "peft"), PeftAdapter | None)
    partial = kinds[key] == "trainable"
    return Source(path, weights, averages, is_clean=True, is_partial=partial, adapter=adapter)


def _rank_in(name: str | None, manifest: Manifest) -> tuple[str | None, int | None]:
    """`"model@2"` is the model as rank 2 held it."""
    start, at, rank = (name or "").rpartition("@")
    if not (at and rank.isdecimal() and manifest.meta) or name in manifest.meta.kinds:
        return name, None
    if int(rank) >= (ranks := manifest.meta.world_size):
        raise ChoiceError(f"{manifest.folder} has no rank {rank}. Its ranks are 0 to {ranks - 1}.")
    return start or None, int(rank)


def _own_rank(manifest: Manifest, place: tuple[str, ...], keys: Collection[str]) -> int | None:
    """This process's, if it loads into a model that is its own part of the stored one."""
    if not keys or manifest.run.world_size != dist.get_world_size() or not manifest.ranks:
        return None
    own = Reader(manifest, dist.get_rank())
    if own.outline(*place).keys() != set(keys):
        return None
    if manifest.folder.resolve().parents[1] in saving:  # the run that is open here
        return dist.get_rank()
    others = (r for r in (0, *manifest.ranks) if not r or place[0] in manifest.ranks[r].state)
    differs = any(Reader(manifest, r).outline(*place).keys() != set(keys) for r in others)
    return dist.get_rank() if differs else None
