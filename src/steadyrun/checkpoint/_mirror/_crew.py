"""Each rank uploads its own files, when the leader says so.

The orders go through the ranks' key-value store. A collective would tie every rank to the slowest
upload, and would end with the process group, which a script may destroy after its loop.
"""

from __future__ import annotations

import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from steadyrun._store import Store
from steadyrun._threads import in_threads
from steadyrun.checkpoint._mirror._copy import Pen
from steadyrun.checkpoint._mirror._files import Item, name_of
from steadyrun.dist import Failure, Team
from steadyrun.errors import DamagedCheckpointError, FolderError

T = TypeVar("T")


@dataclass
class Report:
    sent: list[Item] = field(default_factory=list)
    damage: dict[Item, str] = field(default_factory=dict)
    failure: Failure | None = None


class Crew:
    def __init__(self, store: Store, token: str, run_dir: Path, team: Team) -> None:
        self._store, self.token, self._run_dir = store, token, run_dir
        self._rank, self._size = team.rank, team.size
        self._board = team.board(f"mirror-{token}")
        self._pause = 0.05 + team.size / 2000  # seconds between looks at the board
        self._is_at_board = threading.Lock()
        self.closed = threading.Event()
        if not team.is_leader:
            threading.Thread(target=self._follow, name="steadyrun-mirror", daemon=True).start()

    def close(self) -> None:
        """A thread that is inside torch as the interpreter exits would abort the process."""
        self.closed.set()
        with self._is_at_board:
            self._board = None

    def send(self, items: Sequence[Item], keepers: Collection[int]) -> Report:
        """On the leader. `keepers` has a rank for each folder."""
        shares = defaultdict(list)
        for item in items:
            shares[item.writer % self._size].append(item)
        report = self._order(shares)
        if report.damage and report.failure is None and len(keepers) > 1:
            for keeper in keepers:  # the ranks have moved since these were written
                again = self._order({keeper: list(report.damage)})
                report.sent += again.sent
                report.damage = {i: why for i, why in report.damage.items() if i not in again.sent}
                if again.failure or not report.damage:
                    report.failure = again.failure
                    break
        return report

    def _order(self, shares: dict[int, list[Item]]) -> Report:
        followers = [rank for rank in shares if rank]
        for rank in followers:
            self.post(f"order-{rank}", shares[rank])
        report = self._upload(shares.get(0, []))
        for rank in followers:
            theirs: Report = self.wait_for(f"report-{rank}")
            report.sent += theirs.sent
            report.damage |= theirs.damage
            report.failure = report.failure or theirs.failure
        return report

    def _follow(self) -> None:
        with suppress(FolderError):
            while True:
                items = self.wait_for(f"order-{self._rank}")
                self.post(f"report-{self._rank}", self._upload(items))

    def _upload(self, items: Sequence[Item]) -> Report:
        report, pen = Report(), Pen(self._store, self.token)

        def upload(item: Item) -> None:
            name = name_of(item.step, item.name)
            if self.closed.is_set():
                raise _ended()
            try:
                item.verify(self._run_dir)
            except DamagedCheckpointError as error:
                report.damage[item] = str(error)
            else:
                pen.write(name, self._run_dir / name)
                report.sent.append(item)

        try:
            in_threads(upload, items)
        except Exception as error:
            report.failure = Failure(error)
        return report

    def share(self, work: Callable[[], T]) -> T:
        """As `Team.on_leader`, for when the process group is gone. It can be called once."""
        if self._rank:
            outcome: T = self.wait_for(f"end-{self._rank}")
            self.close()
            return outcome
        outcome, keys = work(), [f"end-{rank}" for rank in range(1, self._size)]
        for key in keys:
            self.post(key, outcome)
        deadline = time.monotonic() + 10  # the board may live in this process
        while time.monotonic() < deadline and any(self.peek(key) is not None for key in keys):
            time.sleep(self._pause)
        return outcome

    def post(self, key: str, value: object) -> None:
        if self._size > 1:
            self._ask("set", key, pickle.dumps(value))

    def first(self, key: str, value: T) -> T:
        """The value of whichever rank has offered one first."""
        offer = pickle.dumps(value).hex()  # here the board takes only text
        first: T = pickle.loads(bytes.fromhex(self._ask("compare_set", key, "", offer).decode()))
        return first

    def peek(self, key: str) -> Any:
        return pickle.loads(self._ask("get", key)) if self._ask("check", [key]) else None

    def wait_for(self, key: str) -> Any:
        """Take a value off the board. Its own `wait` would shut out the other threads."""
        while (value := self.peek(key)) is None:
            self.closed.wait(self._pause)
        self._ask("delete_key", key)
        return value

    def _ask(self, method: str, *arguments: object) -> Any:
        with self._is_at_board:
            if self._board is None:
                raise _ended()
            try:
                return getattr(self._board, method)(*arguments)
            except RuntimeError as error:
                raise _ended() from error


def _ended() -> FolderError:
    return FolderError("The upload was cut off, since a rank has ended.")
