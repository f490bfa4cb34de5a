"""`log_to="tensorboard"`. TensorBoard can be told to forget steps, so it shows each once."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from steadyrun.metrics._history import Row
from steadyrun.metrics._outlet import Start


class TensorBoard:
    def __init__(self) -> None:
        self._writer: Any = None
        self._newest: Row = {}

    def open(self, start: Start) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close(None)
        _wait_for_a_later_name(folder := start.dir / "tensorboard")
        # `step` itself is drawn anew, since the resume may have wound its row back.
        self._writer, self._newest = SummaryWriter(folder, purge_step=start.step), {}
        if start.newest and start.newest["step"] == start.step:
            self.send([start.newest])

    def send(self, rows: list[Row]) -> None:
        if self._writer is not None:
            for row in rows:
                self._draw(row)
            self._writer.flush()  # a checkpoint may follow, and these rows would not come again

    def close(self, error: BaseException | None) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _draw(self, row: Row) -> None:
        step = row["step"]
        if self._newest.get("step") != step:
            self._newest = {}
        is_changed = any(key in self._newest for key in row if key != "step")
        self._newest |= row
        if is_changed:
            from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]

            # A value has changed. Only a restart makes TensorBoard forget one, with its whole step.
            restart = event_pb2.Event(session_log={"status": event_pb2.SessionLog.START})
            self._writer.file_writer.add_event(restart, step)
            row = self._newest
        for key in row.keys() - {"step"}:
            self._writer.add_scalar(key, row[key], step)


def _wait_for_a_later_name(folder: Path) -> None:
    """TensorBoard reads its files by name, which within one second is not the order of writing."""
    second = int(time.time())
    if any(folder.glob(f"events.out.tfevents.{second}.*")):
        time.sleep(max(second + 1 - time.time(), 0))
