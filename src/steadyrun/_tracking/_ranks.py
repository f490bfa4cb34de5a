"""Ranks are not assumed equal: what differs between them resumes exactly, or is refused."""

from __future__ import annotations

from collections.abc import Iterable

from steadyrun._changes import is_allowed
from steadyrun._format import Manifest
from steadyrun._tracking._adapter import Adapter
from steadyrun._tracking._modules import ModuleAdapter
from steadyrun._tracking._stored import EXTRAS, NOTES
from steadyrun._wording import abridged
from steadyrun.dist import Team
from steadyrun.errors import ChangeError, UsageError

_PERMISSION = "run.world_size"


def check_same_names(team: Team, adapters: Iterable[Adapter]) -> None:
    """On all ranks together."""
    tracked = team.exchange(sorted((a.name, a.kind, a.scope == "rank") for a in adapters))
    for rank, theirs in enumerate(tracked):
        if names := sorted({name for name, *_ in set(theirs) ^ set(tracked[0])}):
            raise UsageError(
                f"Ranks 0 and {rank} do not track {', '.join(names)} alike. Track the same names "
                "and kinds on every rank, with sr.per_rank(...) around what is each rank's own. "
                "The stages of a pipeline go under one name."
            )


def check_new_count(
    manifest: Manifest, ranks: int, adapters: Iterable[Adapter], allowed: list[str]
) -> str | None:
    """Refuse what cannot go on with another process count. Returns a warning, if one is due."""
    then = manifest.run.world_size
    keys = {key for view in manifest.ranks.values() for key in view.tensors}
    trees = {name for view in manifest.ranks.values() for name in view.state}

    def differs(*start: str) -> bool:
        return any(f"{key}/".startswith("/".join((*start, ""))) for key in keys)

    weights, unequal, own = list[str](), list[str](), list[str]()
    for adapter in adapters:
        name = adapter.name
        if adapter.scope == "rank":
            own.append(name)
        elif isinstance(adapter, ModuleAdapter):
            weights += [f"{name}.{key}" for key in adapter.parameters() if f"{name}/{key}" in keys]
            own += [f"{name}'s metrics"] * differs(NOTES, name, "notes", "metrics")
        elif adapter.scope == "shared" and (name in trees or differs(name)):
            (weights if adapter.role == "optimizer" else unequal).append(name)
        if adapter.scope == "shared" and differs(EXTRAS, name):
            weights.append(f"the parameters of {name}")
    if weights:
        raise ChangeError(
            f"{abridged(weights, 3)} differed between the {then} ranks of "
            f"{manifest.folder}, so {ranks} cannot go on from it. Resume with {then} processes."
        )
    if not (own or unequal):
        return None
    names = ", ".join(own + unequal)
    if ranks < then and not is_allowed(_PERMISSION, allowed):
        raise ChangeError(
            f"Each of the {then} ranks of {manifest.folder} has its own state of {names}. "
            f"With {ranks}, that of the others would be lost. Resume with {then} "
            f"processes, or go on with Run(..., allow_change={[*allowed, _PERMISSION]!r})."
        )
    others = "the rest is dropped" if ranks < then else "new ones start afresh"
    others += f" or, for {', '.join(unequal)}, with rank 0's" if unequal and ranks > then else ""
    return f"{names} cannot be resharded: ranks that existed get their own back, and {others}."
