"""What rank 0 asks of Slurm: how long the job has left, and to be queued again.

Neither may fail or hang the run: the controller can be slow, and a container can lack scontrol.
"""

import os
import re
import sys
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path

from steadyrun import shell, timing
from steadyrun._format import RECORD, read_record
from steadyrun._secrets import hide_command
from steadyrun.console import get_logger
from steadyrun.dist import in_srun_terminal
from steadyrun.errors import CommandError, FolderError, UsageError

_PATIENCE = 20  # seconds for one scontrol call
_LONGEST_MARGIN = 300  # seconds in which to finish a step and save


def seconds_left() -> float | None:
    """Seconds until the run should stop by itself, or None if no job's time limit applies.

    That is five minutes before the limit, or a tenth of the limit if that is shorter.
    """
    job = _job_id()
    if job is None:
        return None
    fields = _describe(job)
    limit, used = _seconds(fields.get("TimeLimit")), _seconds(fields.get("RunTime"))
    if not fields:  # Slurm 23.02 and later also put the times in variables
        start, end = (os.environ.get(f"SLURM_JOB_{name}_TIME", "") for name in ("START", "END"))
        if start.isdecimal() and end.isdecimal():
            limit, used = int(end) - int(start), time.time() - int(start)
    if limit is None or used is None:
        return None
    return max(limit - used - min(limit / 10, _LONGEST_MARGIN), 0)


def refuse_to_start_over(run_dir: Path) -> None:
    """A requeued job whose folder is named by the clock would begin anew each time, for ever."""
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0" or (run_dir / RECORD).exists():
        return
    mine = os.environ.get("SLURM_JOB_ID"), hide_command(sys.orig_argv)
    beside = run_dir.parent.glob(f"*/{RECORD}"), run_dir.parent.parent.glob(f"*/*/{RECORD}")
    for folder in (path.parent for path in chain(*beside)):
        with suppress(OSError, FolderError, IndexError):
            last = (record := read_record(folder))["attempts"][-1]
            is_cut_off = record["status"] in ("stopped", "running") and record["checkpoint"]
            if is_cut_off and (last.get("slurm_job"), last.get("command")) == mine:
                raise UsageError(
                    f"This job was requeued, and its work so far is in {folder}; but the script "
                    f"now asks for {run_dir}, and would start over. Give sr.Run a fixed folder, or "
                    f"set STEADYRUN_DIR={folder}."
                )


def requeue_job(reason: str) -> None:
    """Queue this batch job again, unless it is already on its way out. Call it after the save."""
    job = _job_id()
    if job is None or os.environ.get("STEADYRUN_NO_REQUEUE") or in_srun_terminal():
        return
    log = get_logger("steadyrun")
    fields = _describe(job)
    if fields.get("BatchFlag") == "0":
        return
    if fields.get("Requeue") == "0":
        log.warning("Slurm job %s may not be requeued. Submit it again, with --requeue.", job)
        return
    # SIGTERM alone does not tell scancel from a warning, but the job's state does.
    timed_out = fields.get("Reason") == "TimeLimit"
    if not timed_out and not _is_running(fields):
        log.info("Slurm has cancelled or requeued job %s, so it is left alone.", job)
        return

    # Logged first, because Slurm starts to end the job at once.
    log.info("Requeueing Slurm job %s (%s).", job, reason)
    try:
        # A plain requeue would revive a job that was cancelled a moment ago.
        _scontrol("requeue", *([] if timed_out else ["Incomplete"]), job)
    except CommandError as error:
        if _is_running(_describe(job)):  # or else it worked, and scontrol was ended with the job
            log.warning("Could not requeue job %s: %s Submit it again to go on.", job, error)


def _job_id() -> str | None:
    job = os.environ.get("SLURM_JOB_ID", "")
    # One element of an array has the array's own id, which alone would name all of them.
    if job == os.environ.get("SLURM_ARRAY_JOB_ID"):
        job += "_" + os.environ.get("SLURM_ARRAY_TASK_ID", "")
    return job if re.fullmatch(r"[0-9]+(_[0-9]+)?", job) else None


def _describe(job: str) -> dict[str, str]:
    """The fields of `scontrol show job`, or none if Slurm cannot be asked."""
    try:
        text = _scontrol("show", "job", job)
    except CommandError:
        return {}
    # The name comes before the fields that matter, and other free text after them.
    pairs = re.findall(r"(\w+)=(\S*)", re.sub(r"JobName=.*", "", text))
    return dict(reversed(pairs))


def _is_running(fields: dict[str, str]) -> bool:
    return fields.get("JobState", "RUNNING") == "RUNNING"


def _seconds(text: str | None) -> float | None:
    with suppress(ValueError):  # UNLIMITED, for one
        return timing.parse_duration(text) if text and ":" in text else None
    return None


def _scontrol(*arguments: str) -> str:
    argv = ["scontrol", *arguments]
    done = shell.run(argv, check=False, timeout=_PATIENCE)
    if done.returncode < 0:  # Slurm signals every process of the job, this one too
        done = shell.run(argv, timeout=_PATIENCE)
    if done.returncode:
        raise CommandError(f"scontrol said {done.stderr.strip()!r}.")
    return done.stdout
