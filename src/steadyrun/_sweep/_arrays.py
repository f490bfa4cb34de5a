"""Submitting a sweep's unfinished points to Slurm, as job arrays with plain sbatch scripts.

Slurm's queue is the only record of what is queued. It names each element's script, and a list
beside the script, written before it was submitted, names the points.
"""

from __future__ import annotations

import functools
import json
import os
import re
import shlex
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from steadyrun import paths, shell
from steadyrun._folder import Lock, clean_text
from steadyrun._secrets import hide_command
from steadyrun._sweep._sweep import Entry, Sweep
from steadyrun.errors import CommandError, LockedError

FOLDER = ".slurm"
_PATIENCE = 120  # seconds for one call to Slurm, or for another submission to end
_LARGEST_SCRIPT = 2_000_000  # bytes of points; Slurm's default limit is twice that
_OURS = ("--array", "--wrap", "--clusters", "--wait", "--test-only")

_SCRIPT = """\
#!/bin/bash
# Written by `steadyrun sweep`, which gave sbatch these options too: {options}

#SBATCH --job-name={name}
#SBATCH --requeue
#SBATCH --open-mode=append

root={root}
cd {cwd} || exit

# Each element's folder, how often it had failed before, and its settings.
case $SLURM_ARRAY_TASK_ID in
{cases}
*) echo "There is no element $SLURM_ARRAY_TASK_ID." >&2; exit 2 ;;
esac

# This claims the point, and runs the command under srun with STEADYRUN_DIR set to its folder and
# its output in output.log there. It requeues the element if the run stops before its end.
exec {python} -m steadyrun._sweep._element "$root/$point" "$failures" $# \\
    {command} "$@"
"""


class Array(NamedTuple):
    job: str
    script: Path
    size: int


def sbatch_options(given: Sequence[str]) -> list[str]:
    """Each of `given` holds one or more options, quoted as in a shell."""
    words = []
    for text in given:
        try:
            words += shlex.split(text)
        except ValueError as error:
            raise ValueError(f"Cannot read --sbatch {text!r}: {error}.") from None
    if words and not words[0].startswith("-"):
        raise ValueError(f"--sbatch takes options such as '--time=4:00:00', not {words[0]!r}.")
    for word in words:
        if word.partition("=")[0] in _OURS or word[:2] in ("-a", "-M", "-W"):
            raise ValueError(
                f"A sweep cannot pass {word} to sbatch: it makes its own arrays, on this cluster. "
                "Remove it. To limit how many points run at once, use --jobs."
            )
    return words


def submit_arrays(sweep: Sweep, options: Sequence[str], jobs: int | None) -> list[Array]:
    """Queue each point that is neither finished, running nor queued already."""
    if shutil.which("sbatch") is None:
        raise CommandError("There is no sbatch here. Use a login node, or leave out --slurm.")
    if not str(sweep.root).isprintable():  # squeue could not show it on one line
        raise ValueError(f"{str(sweep.root)!r} holds a control character. Use another --dir.")
    home = paths.ensure_dir(sweep.root / FOLDER)
    with _wait_for_turn(home):
        find_queued(sweep)
        sweep.take_over()
        for entry in sweep.entries:  # after the queue, so that a point that just ended is seen
            if entry.status != "finished":
                sweep.refresh(entry)
                entry.failures = entry.note.failures
        wanted = [e for e in sweep.entries if e.status not in ("finished", "running", "queued")]
        for old in home.glob("*.sbatch"):  # of format 1; Slurm runs a copy of its own
            clean_text(old)
        arrays: list[Array] = []
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        for batch in _batches(wanted, _largest_array()) if wanted else ():
            ours = [f"--array=0-{len(batch) - 1}" + (f"%{jobs}" if jobs else "")]
            if jobs and arrays:  # Slurm's limit holds for one array, so they take turns
                ours.append(f"--dependency=afterany:{arrays[-1].job}")
            script = home / f"{stamp}-{len(arrays)}.sbatch"
            try:
                arrays.append(_submit_array(sweep, batch, script, [*options, *ours]))
            except CommandError as error:
                queued = sum(array.size for array in arrays)
                raise CommandError(
                    f"{error}\n{queued:,} of {len(wanted):,} points were submitted. The same "
                    "command submits the rest."
                ) from None
        return arrays


def find_queued(sweep: Sweep) -> None:
    """Set the `job` of each entry that is in Slurm's queue."""
    names = functools.cache(lambda path: json.loads(path.read_bytes()))
    jobs = {names(path)[index]: f"{job}_{index}" for job, index, path in _queue(sweep.root)}
    for entry in sweep.entries:
        entry.job = jobs.get(entry.folder.name)


def cancel_waiting(root: Path, job: str) -> None:
    """Cancel the elements that have not started, in this array and those submitted with it."""
    submissions = {array: path.stem.rpartition("-")[0] for array, _, path in _queue(root)}
    others = [array for array, name in submissions.items() if name == submissions.get(job)]
    _ask("scancel", "--state=PENDING", *sorted({job, *others}, key=int, reverse=True))


def _queue(root: Path) -> list[tuple[str, int, Path]]:
    """Each queued element's array, its index, and the array's list of points."""
    lists = {path.stem: path for path in (root / FOLDER).glob("*.json")}
    if not lists:
        return []
    hidden = [f"-u{name}" for name in os.environ if name.startswith("SQUEUE_")]  # they filter
    listing = _ask("env", *hidden, "squeue", "--all", "--array", "--noheader", "--format=%F %K %o")
    rows = re.findall(r"(?m)^(\d+) (\d+) .*/([\w-]+)\.sbatch$", listing)
    return [(job, int(index), lists[stem]) for job, index, stem in rows if stem in lists]


def _wait_for_turn(home: Path) -> Lock:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return Lock(home)
        except LockedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def _largest_array() -> int:
    settings = _ask("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", settings)
    if largest := min(map(int, limits), default=1001):
        return largest
    raise CommandError(
        "This cluster allows no job arrays (MaxArraySize=0). Run the sweep inside one job, "
        "without --slurm."
    )


def _batches(entries: list[Entry], largest: int) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        if len(batch) == largest or size > _LARGEST_SCRIPT:
            yield batch
            batch, size = [], 0
        size += len(_case(len(batch), entry, {}).encode())
        batch.append(entry)
    yield batch


def _case(index: int, entry: Entry, variables: dict[str, str]) -> str:
    point = shlex.quote(entry.point.name)
    settings = _words(entry.point.arguments, entry.point.shown, variables)
    return f"{index}) point={point} failures={entry.failures}; set -- {settings} ;;"


def _words(words: list[str], shown: list[str], variables: dict[str, str]) -> str:
    """For the script. A word with a secret stays out of it, and goes by the job's environment."""
    quoted = []
    for word, hidden in zip(words, shown, strict=True):
        if word == hidden:
            quoted.append(shlex.quote(word))
        else:
            name = variables.setdefault(word, f"STEADYRUN_ARGUMENT_{len(variables)}")
            quoted.append(f'"${{{name}:?was not exported by sbatch}}"')
    return " ".join(quoted)


def _exporting(names: list[str], options: list[str]) -> list[str]:
    """The option that adds these variables to those that the user lets through, if need be."""
    chosen = os.environ.get("SBATCH_EXPORT", "ALL")
    for word, following in zip(options, [*options[1:], ""], strict=False):
        if word.partition("=")[0] == "--export":
            chosen = word.partition("=")[2] or following
    listed = [item for item in chosen.split(",") if item.upper() not in ("NONE", "NIL")]
    return [f"--export={','.join([*listed, *names])}"] if names and "ALL" not in listed else []


def _submit_array(sweep: Sweep, batch: list[Entry], script: Path, options: list[str]) -> Array:
    variables: dict[str, str] = {}  # the name for each word
    text = _SCRIPT.format(
        options=" ".join(shlex.join(hide_command(options)).splitlines()),
        name=re.sub(r"[^\w.-]", "_", sweep.name),
        root=shlex.quote(str(sweep.root)),
        cwd=shlex.quote(os.getcwd()),
        cases="\n".join(_case(index, entry, variables) for index, entry in enumerate(batch)),
        python=shlex.quote(sys.executable),
        command=_words(sweep.command, hide_command(sweep.command), variables),
    )
    paths.atomic_write(script, os.fsencode(text))
    paths.write_json([entry.point.name for entry in batch], script.with_suffix(".json"))
    # Slurm drops a backslash from this path, so then its own messages go to its default place.
    pattern = str(script.parent).replace("%", "%%") + "/%A_%a.out"
    output = [] if "\\" in pattern else [f"--output={pattern}"]
    options = [*output, *options, *_exporting(list(variables.values()), options)]
    secrets = {name: word for word, name in variables.items()}
    said = _ask("sbatch", "--parsable", *options, str(script), env=secrets)
    if not (found := re.search(r"(?m)^(\d+)(;.*)?$", said)):
        raise CommandError(f"sbatch gave no job id, but said {said.strip()[:200]!r}.")
    for index, entry in enumerate(batch):
        entry.job = f"{found[1]}_{index}"
    return Array(found[1], script, len(batch))


def _ask(*argv: str, env: dict[str, str] | None = None) -> str:
    return shell.run(argv, env=env, timeout=_PATIENCE).stdout
