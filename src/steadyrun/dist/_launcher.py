"""What the launcher's variables say about this process. None means that they do not say."""

import os
import re


def number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal():
        raise ValueError(
            f"The variable {name} is {text!r}, but must be a whole number, 0 or more. "
            "Correct it or unset it."
        )
    return int(text)


def srun_tasks() -> int | None:
    """The number of ranks that srun started, if it started several.

    SLURM_NTASKS would not do: it is also set for the batch script, which runs once.
    """
    tasks = number("SLURM_STEP_NUM_TASKS")
    if not tasks or tasks == 1 or in_srun_terminal():
        return None
    # A batch script that was submitted from a task inherits that step's variables. It gives itself
    # away by being alone on a node where the step has several tasks.
    several_here = re.match(r"[2-9]|1[0-9]", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return None if several_here and os.environ.get("SLURM_GTIDS") == "0" else tasks


def in_srun_terminal() -> bool:
    """Whether this was typed into `srun --pty bash`, where only one task gets the commands."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:  # jobs and steps that are started from that shell inherit the variable, but no terminal
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def rank() -> int | None:
    # RANK comes first: under `srun torchrun`, Slurm's tasks are the agents, not the ranks.
    if (found := number("RANK")) is not None:
        return found
    if srun_tasks():
        return number("SLURM_PROCID")
    if (local := number("LOCAL_RANK")) is not None:
        # Lightning's own launcher sets no RANK. This is exact on the first node, and elsewhere
        # is at least never 0.
        return (number("NODE_RANK") or 0) * (number("LOCAL_WORLD_SIZE") or 1) + local
    return None


def world_size() -> int | None:
    return number("WORLD_SIZE") or srun_tasks()


def local_rank() -> int | None:
    if (found := number("LOCAL_RANK")) is not None:
        return found
    return number("SLURM_LOCALID") if srun_tasks() else None


def is_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
