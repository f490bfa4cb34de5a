"""A format-1 run had one loop, and one seed."""

from steadyrun._format._values import Json


def into_one_phase(document: Json) -> None:
    meta = document["meta"]
    limits, settings = meta.pop("limits"), meta.pop("settings")
    seed = settings.pop("seed")
    reached = {"epochs": meta["epoch"], "steps": meta["step"]}
    at_limit = any(limit is not None and reached[key] >= limit for key, limit in limits.items())
    ended_by = "finish" if meta.pop("finished_early") else "limit" if at_limit else None
    phase = {"limits": limits, "settings": settings, "seed": seed, "ended_by": ended_by}
    meta["phases"] = [{"first_step": 0, **phase}]
    # 0 was the default, so it may not have been given.
    meta["seeding"] = {"seed": seed, "given": seed or None, "entry": seed}
    data = document["state"]["steadyrun.data"]
    steps = meta["step"] if data is None else None if data["sources"][0]["offset"] else 0
    meta |= {"epoch_steps": steps, "epoch_sums": None}
