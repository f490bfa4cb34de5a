"""Format 1 stored the config, and objects that were built from it, secrets and all."""

from steadyrun._format._decoder import Decoder
from steadyrun._format._encoder import Encoder
from steadyrun._format._values import Json
from steadyrun._secrets import hide_known, hide_settings


def hide_config(document: Json) -> None:
    meta = document["meta"]
    meta["config"] = Encoder().encode(hide_settings(Decoder().decode(meta["config"])))
    for state in (document["state"], *(view["state"] for view in document["ranks"].values())):
        for name in state.keys() & {*meta["kinds"], "steadyrun.notes"}:
            state[name] = hide_known(state[name])
