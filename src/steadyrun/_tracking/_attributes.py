"""What training changes in a module or an optimizer beyond its `state_dict()`.

That is non-persistent buffers, and plain attributes such as a counter or LoRA's `merged`, also
those of the objects that it holds. Those that are still as built are not stored, so they follow
the script.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.distributions import Distribution
from torch.nn import Module
from torch.optim import Optimizer

from steadyrun import console
from steadyrun._changes import UNSET, Change
from steadyrun._data import GENERATORS, get_state, set_state
from steadyrun._format import Place
from steadyrun._nested import StateDict, same
from steadyrun._secrets import hide_known
from steadyrun._torch_private import hook_count, non_persistent_buffers
from steadyrun._tracking import _torchmetrics
from steadyrun._tracking._adapter import Surroundings, named_values
from steadyrun._tracking._buffers import submodules
from steadyrun._tracking._helpers import Declared, helpers, is_the_scripts
from steadyrun._tracking._marks import Marked, put_back
from steadyrun._tracking._secrets import replaced, secrets_among
from steadyrun._tracking._stored import Stored

_TORCHS_OWN = {*vars(Module()), *dir(Module)}  # also the methods, which libraries patch
_OPTIMIZERS_OWN = {"defaults", "state", "param_groups", *dir(Optimizer)}


class _Built(NamedTuple):
    holder: object  # keeps its id from being used again
    marked: Marked
    hooks: int


class Attributes:
    def __init__(self, name: str, root: Module | Optimizer, around: Surroundings) -> None:
        self._name, self._root, self._around = name, root, around
        self._helpers: dict[str, object] = {}
        self._built: dict[int, _Built] = {}
        self._secrets: dict[Place, object] = {}  # by holder's id, key, and place within
        self._warned: set[str] = set()
        self._first_starts: dict[str, object] = {}  # by name, of those built differently now

    def note_as_built(self) -> None:
        self._helpers = helpers(self._holders(), _values, self._around)
        for holder in self._holders().values():
            hooks = hook_count(holder) if isinstance(holder, Module) else 0
            self._built[id(holder)] = _Built(holder, Marked(_values(holder)), hooks)
        dicts = {
            holder: {k: v for k, v in built.marked.values.items() if isinstance(v, dict)}
            for holder, built in self._built.items()
        }
        self._secrets = secrets_among(dict(named_values(dicts)))

    def _swap_secrets(self, holder: object, key: str, value: object, *, hide: bool) -> object:
        """Training may have changed another entry of a dict that has one, as of `hparams`."""
        for place, secret in self._secrets.items():
            if place[:2] == (id(holder), key):
                pair = secret, hide_known(secret)
                value = replaced(value, place[2:], *(pair if hide else pair[::-1]))
        return value

    def _holders(self) -> dict[str, Any]:
        if isinstance(self._root, Module):
            return self._helpers | submodules(self._root)
        is_torchs = type(self._root).__module__.startswith("torch.")
        return {} if is_torchs else self._helpers | {"": self._root}

    def capture(self) -> dict[str, StateDict]:
        """For each holder's changed attributes: how to put it back, its value, and its start."""
        state: dict[str, StateDict] = {}
        for path, holder in self._holders().items():
            if changed := self._changed(path, holder):
                state[path], marked = {}, self._marked(holder)
                for key, value in changed.items():
                    start = self._first_starts.get(self._name_of(path, key), marked.start(key))
                    how, value = self._entry(holder, key, value)
                    state[path][key] = how, self._swap_secrets(holder, key, value, hide=True), start
        return state

    @staticmethod
    def names_in(captured: dict[str, dict[str, object]]) -> set[str]:
        return {f"{path}.{key}".lstrip(".") for path, keys in captured.items() for key in keys}

    def check(self, stored: Stored) -> list[Change]:
        """Those that training has changed are state: a new start counts only if it is named."""
        holders, named = self._holders(), []
        for path, entries in stored.notes["attributes"].items():
            for key, (*_, then) in list(entries.items()) if path in holders else ():
                now = self._marked(holders[path]).start(key)
                change = Change(self._name_of(path, key), then, now)
                if same(change.old, change.new):
                    continue
                if change.name in stored.allowed:
                    named.append(change)
                    del entries[key]
                else:
                    stored.stays.append(change)
                    self._first_starts[change.name] = then
        return named

    def _name_of(self, *parts: str) -> str:
        return ".".join(filter(None, (self._name, *parts)))

    def _marked(self, holder: object) -> Marked:
        built = self._built.get(id(holder))
        return built.marked if built else Marked({})  # a module that was added since

    def restore(self, source: Stored) -> None:
        for path, holder in self._holders().items():
            is_built, stored = id(holder) in self._built, source.notes["attributes"].get(path, {})
            if isinstance(holder, Declared):
                if stored:
                    holder.load({key: value for key, (_, value, _) in stored.items()})
                continue
            as_built = self._marked(holder).values
            for key in self._changed(path, holder).keys() - stored.keys() if is_built else ():
                if key in as_built:  # it has changed since an earlier restore
                    _set(holder, key, self._marked(holder).original(key))
                else:
                    delattr(holder, key)
            for key, (how, value, _) in stored.items():
                live, value = as_built.get(key), self._swap_secrets(holder, key, value, hide=False)
                if how == "generator":
                    if isinstance(live, GENERATORS):
                        set_state(live, value)
                elif how == "buffer" and not hasattr(holder, key):
                    holder.register_buffer(key, value, persistent=False)
                else:
                    _set(holder, key, put_back(live, value) if how == "in place" else value)

    def _entry(self, holder: object, key: str, value: object) -> tuple[str, object]:
        if isinstance(value, GENERATORS):
            return "generator", get_state(value)
        if value is self._marked(holder).values.get(key, UNSET):
            return "in place", value
        return "attribute" if key in vars(holder) else "buffer", value

    def _changed(self, path: str, holder: object) -> StateDict:
        marked, changed, unstorable = self._marked(holder), {}, []
        for key, value, is_storable in marked.changes(_values(holder)):
            if isinstance(value, Distribution):  # as a policy keeps its last output
                continue
            if value is marked.values.get(key) if isinstance(value, GENERATORS) else is_storable:
                changed[key] = value
            elif id(holder) in self._built:
                unstorable.append(key)
        if not changed:
            return changed
        # A flag may only say that something else was built, which a resume has to build again.
        plain = [key for key in changed if key in vars(holder)]
        hooked = holder if isinstance(holder, Module) else self._root
        layers = hooked.modules() if isinstance(hooked, Module) else ()
        if unstorable and plain:
            self._warn(path, unstorable, plain)
        elif plain and any(map(self._has_new_hooks, layers)):
            plain = [key for key in plain if changed[key] is True]
        else:
            plain = []
        return {key: value for key, value in changed.items() if key not in plain}

    def _has_new_hooks(self, module: Module) -> bool:
        return id(module) in self._built and hook_count(module) > self._built[id(module)].hooks

    def _warn(self, path: str, unstorable: list[str], dropped: list[str]) -> None:
        if (name := self._name_of(path)) not in self._warned:
            self._warned.add(name)
            console.warn(
                "Training has put something into %s.%s that no checkpoint can hold, so a resume "
                "leaves it and %s as built. If they matter, track them with sr.state(get, set).",
                *(name, unstorable[0], ", ".join(dropped)),
            )


def _values(holder: object) -> dict[str, object]:
    if isinstance(holder, Declared):
        return holder.values()
    if isinstance(holder, Optimizer):
        # A library's flag says that something was set up in this process.
        has_flags = is_the_scripts(type(holder).__module__)
        own = ((k, v) for k, v in vars(holder).items() if k not in _OPTIMIZERS_OWN)
        own = ((k, v) for k, v in own if not k.startswith("_optimizer_"))  # its hooks
        return {k: v for k, v in own if has_flags or type(v) is not bool}
    if not isinstance(holder, Module):
        return dict(vars(holder))
    if isinstance(holder, torch.jit.ScriptModule):  # its attributes are not Python's
        return {}
    theirs = _torchmetrics.own_attributes(holder)
    values = {k: v for k, v in vars(holder).items() if k not in _TORCHS_OWN and k not in theirs}
    return values | non_persistent_buffers(holder)


def _set(holder: object, key: str, value: object) -> None:
    if isinstance(holder, Module) and key in non_persistent_buffers(holder):
        setattr(holder, key, value)
    else:
        vars(holder)[key] = value
