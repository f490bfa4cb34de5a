"""The leader's threads: one uploads until the mirror has caught up, and one shows that it lives."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from steadyrun import console
from steadyrun._folder import LOCK, SILENCE, Folder, timestamp
from steadyrun._format import MirrorRecord
from steadyrun._secrets import hide
from steadyrun._store import unwatched
from steadyrun.checkpoint._mirror._copy import Copy
from steadyrun.checkpoint._mirror._crew import Crew
from steadyrun.checkpoint._mirror._upload import Uploader
from steadyrun.errors import LockedError, SaveError, SteadyrunError

_PATIENCE = 30.0  # seconds of failures after which whoever waits for an upload gives up
_PAUSES = 0.5, 30.0  # seconds between tries, at first and at most
_REMIND_EVERY = 300.0


class Background:
    def __init__(
        self, uploader: Uploader, copy: Copy, crew: Crew, folder: Folder, prune: Callable[[], None]
    ) -> None:
        self._uploader, self._copy, self._crew = uploader, copy, crew
        self._folder, self._prune = folder, prune
        self._changed = threading.Condition()
        self._asked = self._done = 0
        self._failing_since: float | None = None  # while somebody waits, and nothing arrives
        self._is_awaited = self._is_closed = False
        self._gave_up: Exception | None = None
        self._reminded: float | None = None  # when the present outage was last reported
        self._uploaded: str | None = None
        self.lost: LockedError | None = None
        uploader.claim()
        self._note(None)
        for work in (self._serve, self._beat):
            threading.Thread(target=work, name="steadyrun-mirror", daemon=True).start()

    def wake(self) -> None:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def has_caught_up(self, timeout: float) -> bool:
        """Wait a while for all that was asked for. Raises if that has failed for good."""
        with self._changed:
            if not self._is_awaited:
                self._is_awaited, self._failing_since, self._gave_up = True, None, None
                self._changed.notify_all()
            if not self._changed.wait_for(self._has_outcome, timeout):
                return False
            self._is_awaited = False
            if self.lost is not None:
                raise self.lost
            if self._done < self._asked:
                raise self.failure(self._gave_up) from self._gave_up
            return True

    def _has_outcome(self) -> bool:
        return bool(self._done == self._asked or self.lost or self._gave_up)

    def failure(self, cause: object) -> SaveError:
        newest = max(self._copy.held, default=None)
        stands = "has no checkpoint" if newest is None else f"stands at step {newest}"
        return SaveError(
            f"The last upload failed, so the mirror {self._copy.address} {stands}. {_said(cause)} "
            f"The run is safe in {self._folder.path}: to upload it, run the same command again."
        )

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        pause = _PAUSES[0]
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._done < self._asked)
                if self._is_closed or self.lost:
                    return
                asked, arrivals = self._asked, self._uploader.arrivals
            try:
                has_more = self._uploader.round()
            except LockedError as error:
                return self._lose(error)
            except Exception as error:
                self._fail(error, has_moved=self._uploader.arrivals > arrivals, pause=pause)
                pause = min(2 * pause, _PAUSES[1])
            else:
                self._succeed(self._done if has_more else asked)
                pause = _PAUSES[0]

    def _succeed(self, done: int) -> None:
        if self._reminded is not None:
            console.info("The mirror %s can be written again.", self._copy.address)
        self._reminded, self._uploaded = None, timestamp()
        self._note(self._uploader.damage_to_newest())
        with self._changed:
            self._done, self._failing_since = done, None
            self._changed.notify_all()

    def _fail(self, error: Exception, *, has_moved: bool, pause: float) -> None:
        now = time.monotonic()
        if not self._is_closed and (self._reminded is None or now > self._reminded + _REMIND_EVERY):
            self._reminded = now
            console.get_logger().warning(
                "Cannot upload to the mirror %s. %s Trying again; checkpoints are safe here.",
                self._copy.address,
                _said(error),
            )
        self._note(error)
        with self._changed:
            if has_moved or self._failing_since is None:
                self._failing_since = now
            elif self._is_awaited and now > self._failing_since + _PATIENCE:
                self._gave_up = error
                self._changed.notify_all()
            if self._is_awaited:
                self._changed.wait_for(lambda: self._is_closed, _PAUSES[0])
            else:
                self._changed.wait_for(lambda: self._is_closed or self._is_awaited, pause)

    def _note(self, error: Exception | str | None) -> None:
        """Say where the mirror stands: to the other ranks, and in run.json for `show`."""
        state: MirrorRecord = {
            "address": self._copy.address,
            "checkpoint": max(self._copy.held, default=None),
            "uploaded": self._uploaded,
            "error": None if error is None else _said(error),
        }
        with self._uploader.lock:  # which `Mirror.close` takes before the folder is given up
            if not self._is_closed:
                self._prune()  # what was in transit
                self._folder.update(mirror=state)
        with suppress(SteadyrunError):
            self._crew.post("state", state)

    def _lose(self, error: LockedError) -> None:
        self._note(error)
        with self._changed:
            self.lost = error
            self._changed.notify_all()

    def _beat(self) -> None:
        """By this file's age, `ls` tells a live run on another machine from a lost one."""
        while not (self._is_closed or self.lost):
            try:
                self._uploader.pen.confirm()
                (self._copy.local / LOCK).touch()
                self._copy.store.put([LOCK], self._copy.local, unwatched)
            except LockedError as error:
                return self._lose(error)
            except Exception:  # the uploads report an outage
                pass
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed, SILENCE / 3)


def _said(cause: object) -> str:
    return hide(str(cause).strip().rstrip(".") or type(cause).__name__) + "."
