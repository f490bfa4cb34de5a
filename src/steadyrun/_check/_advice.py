"""Likely causes and their repairs, in words. No verdict rests on these."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence

from steadyrun._check import _compare, _untracked
from steadyrun._check._compare import Difference
from steadyrun._check._script import ScriptError
from steadyrun._check._trace import Trace
from steadyrun._check._untracked import Loss
from steadyrun._wording import abridged

_MOST_CAUSES, _MOST_NAMES = 3, 6
_COMPILED = (
    "torch.compile is in use. By default it compiles anew as shapes vary, so a resumed process "
    "may run other kernels. Pass dynamic=True or dynamic=False."
)
_KERNELS = (
    "Many GPU kernels add in no fixed order, and cudnn.benchmark picks them anew in each process. "
    "Call sr.seeding.set_seed(0, deterministic=True) first thing, at least for the check."
)


def listing(names: Iterable[str]) -> str:
    return abridged(dict.fromkeys(names), _MOST_NAMES)


def for_losses(losses: Sequence[Loss]) -> list[str]:
    """Plain variables are named only when nothing likelier was lost."""
    likely = [loss for loss in losses if loss.kind != "variable"] or losses
    return [_for_loss(loss) for loss in likely[:_MOST_CAUSES]]


def _for_loss(loss: Loss) -> str:
    name, seen = loss.name, loss.difference
    label = re.findall(r"[^\W\d]\w*", name)[-1]
    repair = f"Add run.track({label}={name}) before the loop."
    if loss.kind == "variable":
        repair = "Keep it in a tracked dict or use sr.state(get, set); for a count, use run.step."
        repair += " For a sum over the epoch, log each value and use run.epoch_means()."
    return (
        f"The {loss.kind} `{name}` is not tracked: resumed from step {seen.step}, {seen}. {repair}"
    )


def for_resume(
    reference: Trace, resumed: Trace, first: Difference, losses: list[Loss], ignore: Sequence[str]
) -> list[str]:
    """Why a script that repeats itself when left alone does not when resumed."""
    restored = _compare.at_start(reference, resumed, "tracked", ignore)
    causes = [_for_bad_restore(restored[0])] if restored else []
    causes += [
        f"`{name}` is tracked, but the loop binds that name to a new object, so the checkpoint "
        f"holds the old one. Change it in place, as with {name}.copy_(...), or keep it in a "
        "tracked dict."
        for name in list(reference.rebound)[:_MOST_CAUSES]
    ]
    causes += for_losses([loss for loss in losses if loss.name not in reference.rebound])
    is_explained = bool(reference.rebound) or any(loss.kind != "variable" for loss in losses)
    if first.kind == "batch":
        causes.append(
            "The dataset, sampler or collate_fn may remember earlier batches, as with a counter "
            "or a generator of its own. Draw from the global generators, which the run seeds for "
            "each batch, also in workers. If a stream is tracked, its state may omit a shuffle "
            "buffer: leave it untracked, and it is replayed."
        )
    elif reference.halts[0]["compiled"] and not is_explained:
        causes.append(_COMPILED)
    causes = causes or [
        "Something that earlier steps changed is not in the checkpoint, and the script's "
        "variables do not show what. Look for closures, class attributes, caches and files."
    ]
    return causes if restored or is_explained else causes + _for_device(resumed, first)


def _for_device(trace: Trace, first: Difference) -> list[str]:
    return [_KERNELS] if trace.is_on_gpu and first.kind != "batch" else []


def _for_bad_restore(seen: Difference) -> str:
    return (
        f"`{seen.name}` is tracked, but just after the restore, {seen}. Its load_state_dict must "
        "put back all that its state_dict gave, and nothing may change it between run.restore() "
        "and the loop."
    )


def for_chance(
    reference: Trace, other: Trace, differences: list[Difference], ignore: Sequence[str]
) -> list[str]:
    """Why two starts differ although neither was interrupted."""
    before = _compare.at_start(reference, other, "tracked", ignore)
    before += _compare.at_start(reference, other, "untracked", ignore)
    unseeded = [d.name for d in before if _untracked.kind_of(other, d) == "generator"]
    kernels = _for_device(other, differences[0])
    if unseeded:
        return [
            f"The generator `{name}` is not seeded. Give it a fixed seed, and track it; or draw "
            "from the global generators, which the run seeds."
            for name in list(dict.fromkeys(unseeded))[:_MOST_CAUSES]
        ] + kernels
    return [*kernels, _where_to_look(before, differences)]


def _where_to_look(before: list[Difference], differences: list[Difference]) -> str:
    """`before` is what differed ahead of the first step."""
    if all(difference.kind == "metric" for difference in differences):
        flag = shlex.join(["--ignore", differences[0].name])
        return (
            "Only metrics differ in that step. Look for unseeded data or generators in what "
            f"computes them. If one measures time or memory, pass {flag}."
        )
    # A lone number that differs is most likely a timer.
    if early := [d.name for d in before if d.kind == "tracked" or d.expected is None]:
        return (
            f"Already different before the first step: {listing(early)}. The run seeds the global "
            "generators on entry, so build models and data inside `with sr.Run(...)`. Seed any "
            "other generator, and sort what comes from a set or a folder's listing."
        )
    if differences[0].kind == "batch":
        return (
            "The data is not the same twice. Look in the dataset, sampler and collate_fn for an "
            "unseeded generator, as from np.random.default_rng(), or an order from a set."
        )
    return (
        "Look for a generator made without a seed, as by np.random.default_rng(), or for a "
        "choice that depends on the clock, on threads or on the order of a set."
    )


def for_failure(error: ScriptError, loop: int, *, resumed: bool) -> tuple[str, list[str]]:
    """A sentence on how the script failed, and what to try."""
    trace = error.trace
    patience = ["If it only needs longer, raise --timeout."] if error.hung else []
    if trace.start:
        done = max(trace.steps, default=next(iter(trace.start.values()))["step"])
        where = f"in step {done + 1}"
    else:
        where = "before its loop" if trace.opened else "before it opened a Run"
    if resumed:
        cause = (
            "The uninterrupted run got through, so a resume lacks something that earlier steps "
            "set up, such as a variable that is first set when run.epoch_start is true."
        )
        causes = patience or ([cause] if trace.start else [])
        return f"After a kill and a resume, the script {error} {where}.", causes
    if not (error.crashed or trace.opened):
        cause = "Wrap the training in `with sr.Run(...) as run:`, and loop over run.steps(...)."
        return f"The script never opened a Run: it {error}.", [cause, *patience]
    if not (error.crashed or error.hung or trace.start):
        which = "its loop over run.steps(...)" if loop == 1 else f"loop {loop}"
        return f"The script opened a Run, but {error} without reaching {which}.", []
    return f"The script {error} {where}.", patience
