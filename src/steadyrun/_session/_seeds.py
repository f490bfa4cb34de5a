"""Which seed decides a run, and how each stretch of the script is seeded from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count

import torch

from steadyrun import _torch_private, console, seeding
from steadyrun._changes import Change
from steadyrun._data import in_bursts
from steadyrun._format import Phase, Seeding
from steadyrun.dist import Team

_BITS = 2**63 - 1
IsAllowed = Callable[[Change], bool]


def wanted_seeding(given: int | None) -> Seeding:
    """What the script asks for, as it enters the block."""
    before = seeding.scripts_seed()
    seed = given if given is not None else before or 0
    # What was built before the block must not get the same numbers as what is built inside it.
    fresh = torch.Generator().manual_seed(seed).get_state()
    has_drawn = given is None and before is not None and not fresh.equal(torch.get_rng_state())
    return Seeding(seed, given, seeding.derive(seed, "entry") & _BITS if has_drawn else seed)


def resumed_seeding(
    stored: Seeding, wanted: Seeding, is_allowed: IsAllowed
) -> tuple[Seeding, list[Change]]:
    """A script may seed from the clock, so only `seed=` or a permission changes a run's seed."""
    change = Change("run.seed", stored.seed, wanted.seed)
    if stored.seed == wanted.seed:
        return Seeding(stored.seed, wanted.given, stored.entry), []
    if stored.given != wanted.given or is_allowed(change):
        return wanted, [change]
    _say_it_stays(wanted.seed)
    return stored, []


def _say_it_stays(seed: int | None) -> None:
    console.info(
        "The script now sets %s, but the run keeps the seed that it started with. To change it, "
        "add allow_change=['run.seed'].",
        "no seed" if seed is None else f"the seed {seed}",
    )


class Seeds:
    """Sets the global generators from the position, so that no checkpoint has to hold them."""

    def __init__(self, chosen: Seeding, team: Team, device: torch.device) -> None:
        self._team, self._device = team, device
        self._base = chosen.seed  # with what the script has set before each loop so far
        self._seed = chosen.seed  # the present loop's
        self.share = team.rank  # of the data: ranks that read the same must draw the same
        self._steps: Iterator[int] = iter(())
        seeding.set_seed(chosen.entry)
        self._ours = torch.initial_seed()

    def choose(
        self, index: int, stored: Phase | None, is_allowed: IsAllowed, *, is_past: bool
    ) -> tuple[int, int | None, list[Change]]:
        """On entering a loop: its seed, the script's own part in that, and what has changed.

        Rank 0 decides, since many scripts seed with `seed + rank`.
        """
        now, changes = torch.initial_seed(), []
        own = self._team.on_leader(lambda: None if now == self._ours else now)
        if stored is not None and own != stored.script_seed:
            change = Change("run.seed", stored.script_seed, own)
            if not is_allowed(change):
                _say_it_stays(own)
                own = stored.script_seed
            elif not is_past:
                changes.append(change)
        if own is not None:
            self._base = seeding.derive(self._base, "script", own) & _BITS
        self._seed = seeding.derive(self._base, "phase", index) & _BITS if index else self._base
        if stored is not None and is_past:
            self._seed, own = stored.seed, stored.script_seed
        return self._seed, own, changes

    def count_from(self, step: int) -> None:
        seed_of = seeding.derive_each(self._seed, "step", share=self.share)
        self._steps = in_bursts(map(seed_of, count(step)))

    def next_step(self) -> None:
        seeding.reseed(next(self._steps), self._device)

    def before_epoch(self, epoch: int) -> None:
        """Alike on all ranks, as on entry: this code may choose the data that is then dealt out."""
        seeding.reseed(seeding.derive(self._seed, "before epoch", epoch), self._device)

    def after_pass(self, step: int) -> None:
        seed = seeding.derive(self._seed, "after epoch", step, self.share)
        seeding.reseed(seed, self._device)

    def after_loop(self, step: int) -> None:
        seeding.reseed(seeding.derive(self._seed, "after", step, self.share), self._device)
        self._ours = torch.initial_seed()

    def close(self) -> None:
        """The next run in this process must not take our seed for the script's."""
        _torch_private.disown_seed()
