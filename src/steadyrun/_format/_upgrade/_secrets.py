"""Format 1 stored the config as it was given, secrets and all."""

from steadyrun._format._decoder import Decoder
from steadyrun._format._encoder import Encoder
from steadyrun._format._values import Json
from steadyrun._secrets import hide_settings


def hide_config(document: Json) -> None:
    meta = document["meta"]
    meta["config"] = Encoder().encode(hide_settings(Decoder().decode(meta["config"])))
