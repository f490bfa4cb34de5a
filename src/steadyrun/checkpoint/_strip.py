"""Remove what wrappers add to the keys of a state dict."""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

# No one gives these names to a layer, so they go wherever they stand. `module` may be a real name.
WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_PARALLEL = "module."


def strip_wrappers(state_dict: Mapping[str, T]) -> dict[str, T]:
    """A copy without what DDP, DataParallel, FSDP, compiling and checkpointing add to the keys.

    `module.` goes only from the start, and only if every key has it, since a layer may have that
    name. `load_weights` can do better when it is given the model. Keys that would become the same
    are a `ValueError`.

    >>> strip_wrappers({"module._orig_mod.conv_module.weight": 1, "module.head._orig_mod.bias": 2})
    {'conv_module.weight': 1, 'head.bias': 2}
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"strip_wrappers takes a state dict, such as model.state_dict(), "
            f"not a {type(state_dict).__name__}"
        )
    for key in state_dict:
        if not isinstance(key, str):
            raise TypeError(f"The keys of a state dict are text, but one is {key!r}")
    return {clean: state_dict[key] for key, clean in clean_keys(state_dict).items()}


def clean_keys(keys: Iterable[str], wanted: Collection[str] = ()) -> dict[str, str]:
    """Each key's clean form. `wanted`, a model's clean keys, shows which `module` is a layer."""
    forms = [{key: _without(WRAPPERS, key) for key in keys}]
    while forms[-1] and all(name.startswith(_PARALLEL) for name in forms[-1].values()):
        forms.append({key: name.removeprefix(_PARALLEL) for key, name in forms[-1].items()})
    names = max(reversed(forms), key=lambda form: sum(name in wanted for name in form.values()))

    # What is left over may come from a DDP around one part of the model.
    taken = set(names.values())
    vacant: dict[str, list[str]] = {}
    for name in wanted:
        if name not in taken:
            vacant.setdefault(_without({"module"}, name), []).append(name)
    for key, name in names.items():
        if name not in wanted:
            fits = [v for v in vacant.get(_without({"module"}, name), ()) if _is_within(v, name)]
            names[key] = fits[0] if len(fits) == 1 else name

    sources: dict[str, str] = {}
    for key, name in names.items():
        if sources.setdefault(name, key) != key:
            raise ValueError(
                f"The keys {sources[name]!r} and {key!r} would both become {name!r}. "
                "Remove or rename one of them."
            )
    return names


def _without(segments: Collection[str], key: str) -> str:
    *parents, leaf = key.split(".")
    return ".".join([*(parent for parent in parents if parent not in segments), leaf])


def _is_within(short: str, long: str) -> bool:
    """Whether leaving out segments can turn `long` into `short`."""
    segments = iter(long.split("."))
    return all(segment in segments for segment in short.split("."))
