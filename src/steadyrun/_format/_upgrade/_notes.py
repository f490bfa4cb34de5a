"""Format 2 notes more about each tracked object. Of format 1's, none of that is known."""

from steadyrun._format._values import Json


def complete_notes(document: Json) -> None:
    kinds = document["meta"]["kinds"]
    document["state"].setdefault("steadyrun.extras", {})
    for state in (document["state"], *(view["state"] for view in document["ranks"].values())):
        for name, record in state.get("steadyrun.notes", {}).items():
            record["is_whole"] = False  # it left out the values of large objects
            record["by_sample"] = {}
            notes = record["notes"]
            if kinds[name] in ("module", "trainable"):
                notes |= {"attributes": {}, "left_out": {}}
            elif kinds[name] == "value":
                record["notes"] = {"as_built": notes, "at_entry": []}
            elif kinds[name] == "optimizer":
                notes |= {"keeps_gradients": False, "attributes": {}}
                if notes["classes"] == ["AcceleratedOptimizer"]:
                    notes["classes"] = []  # the class within the wrapper
            elif kinds[name] == "scheduler":
                record["is_whole"] = True
