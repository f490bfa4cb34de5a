"""A format-1 run dealt its data and its seeds by rank, whatever the model."""

from steadyrun._format._values import Json


def note_dealing_by_rank(document: Json) -> None:
    meta = document["meta"]
    meta["phases"][0]["by_rank"] = meta["world_size"] > 1
