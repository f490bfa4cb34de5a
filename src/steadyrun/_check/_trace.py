"""What one start of the script reported, step by step and rank by rank."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

Event = dict[str, Any]
Moment = dict[int, Event]  # by rank


class Trace:
    def __init__(self, mailbox: Path) -> None:
        self._mailbox = mailbox
        self._read: dict[Path, int] = {}
        self.opened: list[Event] = []
        self.start: Moment = {}  # before the first step, and just after any restore
        self.steps: dict[int, Moment] = defaultdict(dict)
        self.halts: Moment = {}
        self.findings: Moment = defaultdict(dict)  # about the step that a replay looks into

    def update(self) -> bool:
        """Read what is new, and say whether there was any."""
        events = []
        for path in self._mailbox.glob("*.jsonl"):
            with open(path, "rb") as stream:
                stream.seek(self._read.get(path, 0))
                whole, newline, _ = stream.read().rpartition(b"\n")
            self._read[path] = self._read.get(path, 0) + len(whole + newline)
            events += [json.loads(line, object_hook=_shared_keys) for line in whole.splitlines()]
        for event in events:
            if event["event"] == "open":
                self.opened.append(event)
            elif event["event"] == "start":
                self.start[event["rank"]] = event
            elif event["event"] == "step":
                self.steps[event["step"]][event["rank"]] = event
            elif event["event"] == "halt":
                self.halts[event["rank"]] = event
            elif event["event"] == "finding":
                self.findings[event["rank"]] |= event
        return bool(events)

    @property
    def has_halted(self) -> bool:
        """Whether every rank is waiting to be killed."""
        return 0 in self.start and len(self.halts) == self.start[0]["ranks"]

    @property
    def is_cut_short(self) -> bool:
        """Whether a rank has halted where the others may wait for it for ever."""
        return any(halt.get("is_alone") for halt in self.halts.values())

    @property
    def is_on_gpu(self) -> bool:
        return bool(self.start[0]["device"] != "cpu")

    @property
    def origin(self) -> int:
        """The step that it went on from."""
        return int(self.start[0]["step"])

    @property
    def last(self) -> int:
        """The last step that it completed."""
        return max(self.steps, default=self.origin)

    @property
    def ending(self) -> str:
        """Why it halted: `bound`, or by itself with `finished`, `break` or `rollback`."""
        return str(self.halts[min(self.halts)]["why"])

    @property
    def last_sound(self) -> int:
        """The last step that began from weights which the script has not asked to give up."""
        return int(self.halts[min(self.halts)].get("first_skipped", self.last))

    @property
    def phase_ends(self) -> list[int]:
        """The steps after which another loop began."""
        phases = {step: moment[0]["phase"] for step, moment in self.steps.items() if 0 in moment}
        return [
            step for step in sorted(phases) if phases.get(step + 1, phases[step]) != phases[step]
        ]

    @property
    def cuts(self) -> list[int]:
        """The steps at which the check ended a phase, so as to reach the next."""
        return [step for step, moment in self.steps.items() if moment.get(0, {}).get("cut")]

    @property
    def rebound(self) -> dict[str, str]:
        """Variables that held a tracked object and were given another, with its tracked name."""
        events = (event for moment in self.steps.values() for event in moment.values())
        return {name: tracked for event in events for name, tracked in event["rebound"].items()}

    def ends_epoch(self, step: int) -> bool:
        return bool(self.steps.get(step, {}).get(0, {}).get("epoch_end"))


def _shared_keys(fields: dict[str, object]) -> dict[str, object]:
    return {sys.intern(key): value for key, value in fields.items()}  # each step repeats them
