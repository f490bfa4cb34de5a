"""Finding the setting or metric that a user's word means."""

from collections.abc import Collection

from steadyrun._wording import did_you_mean


def matches(name: str, keys: Collection[str]) -> list[str]:
    """The key `name`, or else those that end in it, so that `lr` finds `optim.lr`."""
    return [name] if name in keys else [key for key in keys if key.endswith(f".{name}")]


def find_key(name: str, keys: Collection[str], kind: str) -> str:
    found = matches(name, keys)
    if len(found) > 1:
        raise ValueError(f"{name!r} could be {' or '.join(found)}. Write it in full.")
    if not found:
        raise unknown(name, keys, kind)
    return found[0]


def unknown(name: str, keys: Collection[str], kind: str) -> ValueError:
    known = f" There is: {', '.join(list(keys)[:20])}." if keys else ""
    return ValueError(f"There is no {kind} {name!r}.{did_you_mean(name, keys) or known}")
