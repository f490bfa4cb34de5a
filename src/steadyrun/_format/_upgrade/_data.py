"""The data's position: all of a loader's state as one table of attributes, and its new seeding."""

from collections.abc import Callable, Iterator

from steadyrun._format._decoder import Decoder
from steadyrun._format._values import Json

_MOMENTS = {"first": "first", "start": "epoch_start", "now": "now"}
_UNKNOWN = ("salt", "held", "order", "known", "own_order")
_items: Callable[[Json], dict[Json, Json]] = Decoder().children


def upgrade_data(document: Json) -> None:
    states = [document["state"], *(rank["state"] for rank in document["ranks"].values())]
    for position in filter(None, (state.get("steadyrun.data") for state in states)):
        position |= {
            "first_epoch": 0,
            "new_seeds": [],
            "seed": document["meta"]["settings"]["seed"],
        }
        for source in position["sources"]:
            old = source["state"]
            if "first_batch" in old:
                source["state"] = _stream(source, position, document["meta"]["world_size"])
            else:  # no salt: the generators of its dataset were not seeded for each batch
                attributes = dict(_sampler(old)) if old["first"] else {}
                source["state"] = {"attributes": attributes} | dict.fromkeys(_UNKNOWN)
            for (index, name), entry in _items(old["remembered"]).items():
                moments = {new: entry[moment] for new, moment in _MOMENTS.items()}
                flags = {"in_place": entry["in_place"], "by_script": False}
                source["state"]["attributes"][f"{index}.{name}"] = moments | flags


def _sampler(old: Json) -> Iterator[tuple[str, Json]]:
    moments = [old[moment] for moment in _MOMENTS.values()]
    yield from _entries([moment["generators"] for moment in moments])
    if old["now"]["own"] is not None:
        yield from _entries([{"0.state_dict()": moment["own"]} for moment in moments])
    counters = [{f"{i}.{n}": v for (i, n), v in _items(m["counters"]).items()} for m in moments]
    for key, entry in _entries(counters):
        if any(entry[moment] != entry["now"] for moment in _MOMENTS):
            yield key, entry


def _entries(moments: list[Json]) -> Iterator[tuple[str, Json]]:
    for key, now in moments[-1].items():
        values = ({"value": moment.get(key, now)} for moment in moments)
        yield key, dict(zip(_MOMENTS, values, strict=True)) | {"in_place": True, "by_script": False}


def _stream(source: Json, position: Json, ranks: int) -> Json:
    old, offset, own = source["state"], source["offset"], source["stream"]
    start = old["epoch_start"] or {}
    before, earlier = source["before"]["items"] if source["before"] else (0, None)
    # One batch was read ahead, and on several ranks one more.
    asked = offset + 1 + (ranks > 1) if offset else before + 2
    redo = offset + 1 if offset else asked - (earlier is not None)
    state = own if offset or earlier is None else earlier
    return {
        "attributes": dict(_entries([start, start, old["now"]])),
        "outline": None,
        "alike": False,
        "renews_workers": False,
        "shows_ends": False,
        "pass": [position["epoch"] - (not offset), position["order_seed"], asked, redo],
        "states": {"$": "dict", "items": [] if own is None else [[redo, state]]},
        "edits": None,
        "marks": {},
    }
