"""What one element of a Slurm array runs: FOLDER FAILURES COUNT COMMAND... and COUNT settings.

Scripts that are waiting in a queue call this, so its name and arguments must stay as they are.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

from steadyrun._session import requeue_job
from steadyrun._sweep._arrays import cancel_waiting
from steadyrun._sweep._worker import Task, Worker
from steadyrun.errors import CommandError, LockedError, Stopped


def main(folder: str, failures: str, count: str, *words: str) -> int | str | None:
    split = len(words) - int(count)
    task = Task(folder, list(words[:split]), list(words[split:]), int(failures))
    # Only a job step is warned of preemption, and only srun starts one rank a task.
    if os.path.basename(words[0]) != "srun":
        task.launcher = ["srun", "--kill-on-bad-exit"]
    os.environ["SLURM_EXPORT_ENV"] = "ALL"  # after --export=NONE, srun would drop STEADYRUN_DIR
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
        os.environ.setdefault("SRUN_CPUS_PER_TASK", cpus)  # srun does not inherit it

    try:
        verdict = Worker(task).attend()
    except LockedError:
        print(f"{folder} is being run by another process, so it is left alone.")
        return 0
    if verdict is None or verdict.status == "finished":
        return 0
    if verdict.interrupted:
        requeue_job("the run stopped before its end")
        return Stopped().code
    if verdict.unknown_key:
        with suppress(CommandError):
            cancel_waiting(Path(folder).parent, os.environ["SLURM_ARRAY_JOB_ID"])
    return f"{folder}: {verdict.error}"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
