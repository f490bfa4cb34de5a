"""What the registry asks of each kind of tracked object."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from steadyrun._changes import Change
from steadyrun._data import has_state
from steadyrun._format import Place
from steadyrun._lazy import loaded_types
from steadyrun._nested import StateDict
from steadyrun._tensors import is_sharded
from steadyrun._tracking._stored import Stored
from steadyrun._tracking._trees import children, find, is_record, shaped_for
from steadyrun._wording import abridged
from steadyrun.checkpoint import Into
from steadyrun.errors import ChangeError

Settings = dict[Place, Any]
Types = type | tuple[type, ...] | str  # "module:name" names one without importing its library
Scope = Literal[
    "shared",  # the same on all ranks, unless it proves to differ
    "replica",  # a model: on another process count all ranks take rank 0's, buffers and all
    "rank",  # each rank has its own
    "data",  # a position in the data, which the loop's feed judges
]


class Surroundings(NamedTuple):
    """What an adapter may know of the run."""

    module_parameters: Callable[[], dict[str, torch.Tensor]]  # those of tracked modules, by name
    current_step: Callable[[], int]
    is_tracked: Callable[[object], bool]


class Adapter:
    """For any object with `state_dict` and `load_state_dict`. Subclasses adapt the other kinds.

    Its interface is `scope`, `capture`, `settings` and `restore`. The rest has defaults.
    """

    adapts: Types = ()
    kind = "object"  # checkpoints store it
    scope: Scope = "shared"
    role: Literal["optimizer", "scheduler"] | None = None  # its part in setting the learning rate
    follows_config = False  # any accepted change accounts for its new settings

    @classmethod
    def accepts(cls, obj: object) -> bool:
        if isinstance(cls.adapts, str):
            return isinstance(obj, loaded_types(*cls.adapts.split(":")))
        return isinstance(obj, cls.adapts) if cls.adapts else has_state(obj)

    def __init__(self, name: str, obj: Any, around: Surroundings) -> None:
        self.name, self.obj = name, obj
        if isinstance(obj, (DataLoader, Dataset, Sampler)):
            self.scope = "data"

    @property
    def core(self) -> Any:
        """The object without another library's wrapper."""
        return self.obj

    def capture(self) -> Any:
        """The state, which may share memory with the object."""
        return self.obj.state_dict()

    def settings(self) -> Settings:
        """The values, by place in the state, that a rerun might build differently."""
        return dict(named_values(self.capture()))

    def restore(self, stored: Stored) -> None:
        """It may be called again, after training has gone on."""
        self.obj.load_state_dict(stored.read(self._sharded_room()))

    def is_setting(self, value: object, has_moved: Callable[[], bool]) -> bool:
        """Whether a plain value that is built differently is the user's change, and not state."""
        return not isinstance(self.obj, DataLoader)

    def counts_on_one_side(self, place: Place) -> bool:
        """Whether it is a change that the script builds this value only now, or no longer."""
        return True

    def name_of(self, place: Place) -> str:
        """As messages and `allow_change` have it."""
        return ".".join(map(str, (self.name, *place)))

    def check(self, stored: Stored) -> list[Change]:
        """Before anything is restored: refuse what cannot go on, and return what was allowed."""
        return []

    def bind(self, stored: Stored) -> bool:
        """Before anything is loaded, offer its containers to other objects that held them too.

        If there are any, it is restored first.
        """
        return False

    def notes(self) -> Any:
        """What a resume needs beside the state. Each rank stores its own."""

    def moved_attributes(self, notes: StateDict) -> set[str]:
        """The names of those that its `notes` hold only because they are no longer as built."""
        return set()

    def extra_tensors(self) -> dict[Hashable, torch.Tensor]:
        """State that has no place in `capture()`, whose layout other programs read."""
        return {}

    def parts(self) -> dict[str, object]:
        """Objects that it leads to. They are tracked too, unless the script does that itself."""
        return {}

    def note_as_built(self) -> None:
        """Called once, before any restore and the object's first step."""

    def enter_loop(self) -> None:
        """Called at every loop, since the script may have been at work since the last."""

    def held(self) -> AbstractContextManager[object]:
        """Entered while the state is captured and copied."""
        return nullcontext()

    def may_hold_weights(self) -> bool:
        """Whether `sr.load_weights` can make use of its state, as of another library's EMA."""
        if self.role or self.scope == "data" or not isinstance(state := self.capture(), dict):
            return False
        parts = (item for value in state.values() for _, item in children(value) or [(0, value)])
        return any(map(torch.is_tensor, parts))

    def own_keys(self) -> Iterable[Hashable]:
        """Keys of the state that are likely to differ between ranks."""
        return ()

    def frozen_keys(self) -> Iterable[Hashable]:
        return ()

    def trained(self) -> Iterable[Place]:
        """The places of the weights that take gradients."""
        return ()

    def close(self) -> None:
        """Take away what was attached to the object."""

    def misfit(self, problems: list[str]) -> ChangeError:
        listing = abridged(problems, 12, "\n  ")
        return ChangeError(
            f"{self.name} does not fit the checkpoint:\n  {listing}\nBuild it as before to "
            "resume. For a changed model, use a new folder, and take over what still fits with "
            "sr.load_weights(old_run, model, strict=False)."
        )

    def _sharded_room(self) -> Into:
        """A sharded tensor needs a live one to show how it is laid out."""
        current = self.capture()

        def into(place: Place, stored: torch.Tensor) -> torch.Tensor | None:
            live = find(current, place[1:])
            return shaped_for(live, stored) if is_sharded(live) else None

        return into


def named_values(value: object, place: Place = ()) -> Iterator[tuple[Place, object]]:
    """A list counts as one value, so that none ends up half replaced, unless it holds dicts."""
    holds_dicts = type(value) is list and value and all(isinstance(v, dict) for v in value)
    if isinstance(value, dict) or is_record(value) or holds_dicts:
        for key, item in children(value):
            yield from named_values(item, (*place, key))
    else:
        yield place, value
