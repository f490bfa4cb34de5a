"""Format 1 becomes format 2 here, as it is read. No other code knows the difference.

Each step changes one part of a manifest's JSON in place.
"""

from collections.abc import Callable

from steadyrun._format._upgrade._data import upgrade_data
from steadyrun._format._upgrade._notes import complete_notes
from steadyrun._format._upgrade._phases import into_one_phase
from steadyrun._format._upgrade._ranks import note_dealing_by_rank
from steadyrun._format._upgrade._secrets import hide_config
from steadyrun._format._values import Json

_STEPS: list[Callable[[Json], None]] = [
    complete_notes,
    hide_config,
    upgrade_data,
    into_one_phase,
    note_dealing_by_rank,
]


def upgrade_manifest(document: Json) -> None:
    if document["format"] == 1 and document["meta"]:  # outside a run, the formats agree
        for step in _STEPS:
            step(document)
