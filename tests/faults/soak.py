"""python -m tests.faults.soak [--signals 1000] [--seed 0]

Sends SIGKILL, SIGTERM and SIGINT at random to runs of one and two ranks with loader workers, and
starts each again until it ends. Every run must end exact and leave nothing behind.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM

from torch.utils.data import DataLoader

import steadyrun as sr
from tests.faults.job import train
from tests.run.training import Noisy, record, saved_steps
from tests.support import processes
from tests.support.bits import outcome

STOPPED = {SIGTERM: 75, SIGINT: 130}
_GRACE = 1.0  # seconds that a launcher gives the other ranks, once one has died


def rank(place, steps, workers, orderly):
    """One process of an attempt. It notes its steps, its workers and its leaks under `place`."""

    def note(name, value):
        with open(place / name, "a") as stream:
            print(value, file=stream)

    def loader():
        return DataLoader(
            Noisy(60),
            3,
            shuffle=True,
            num_workers=workers,
            worker_init_fn=lambda _: note("pids", os.getpid()),
        )

    # As in a script of its own, which shares no temporary folder with the fork server.
    tempfile.tempdir = str(place / "tmp")
    multiprocessing.current_process()._config.pop("tempdir", None)
    gc.freeze()
    if orderly:
        sr.dist.init()  # the default group outlives a run, and so do its descriptors
    before, code = _descriptors(), 0
    try:
        options = {"save_every": 3, "best": "min:loss", "hook": lambda run: note("steps", run.step)}
        train(place / "run", steps, loader, **options)
    except sr.Stopped as stop:
        code = stop.code
    except KeyboardInterrupt:
        code = STOPPED[SIGINT]
    if orderly:
        gc.collect()
        processes.wait_until(lambda: _descriptors() <= before, 10, explain=_descriptors)
        sr.dist.cleanup()
    sys.exit(code)


def _descriptors():
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(os.readlink(link))
    return found


def _numbers(path):
    return [int(word) for word in path.read_text().split()]


def _survivors(children):
    """The live processes in the children's sessions."""
    sessions, found = {child.pid for child in children}, []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) in sessions and ") Z " not in Path(f"/proc/{pid}/stat").read_text():
                found.append(pid)
    return found


class Soak:
    def __init__(self, root, seed, steps):
        self.root, self.steps = root, steps
        self.random = random.Random(seed)
        self.figures = Counter()
        self._expected = {}  # the outcome of the first, undisturbed run, by the number of ranks
        self._start_up = {}  # seconds until the first step, by the number of ranks

    def run(self, signals):
        for ranks in (1, 2):
            self._one_run(ranks, 0)
        for ranks in itertools.cycle((1, 2)):
            if not (left := signals - self.figures["signals"]):
                return self.figures
            self._one_run(ranks, min(left, -(-signals // 2)))
            self.figures[f"exact runs of {ranks} rank(s)"] += 1
            print(f"{self.figures['signals']} of {signals} signals", flush=True)

    def _one_run(self, ranks, most_signals):
        place, limit = self.root / "job", self.figures["signals"] + most_signals
        (place / "tmp").mkdir(parents=True)
        while self._attempt(place, ranks, disturbed=self.figures["signals"] < limit):
            pass
        run = place / "run"
        assert record(run)["status"] == "finished"
        best, saved = record(run)["best"], saved_steps(run)
        assert set(saved) == {best["step"], *saved[-2:]}  # a stop moves the last but one
        assert len(os.listdir(run / "checkpoints")) == len(saved)
        assert not list(run.rglob("*.tmp"))
        # A kill can come in the instant between making a folder and marking it.
        empty = [path for path in (place / "tmp").glob("pymp-*") if not os.listdir(path)]
        assert sorted((place / "tmp").iterdir()) == sorted(empty)
        self.figures["empty folders of killed workers"] += len(empty)
        found = outcome(run), best, sorted(os.listdir(run))
        assert found == self._expected.setdefault(ranks, found), (found, self._expected[ranks])
        shutil.rmtree(place)

    def _attempt(self, place, ranks, disturbed):
        """Start the job and see it end. Returns whether it has to be started again."""
        for name in ("steps", "pids"):
            (place / name).write_text("")
        number = self.random.choice((SIGKILL, SIGTERM, SIGINT)) if disturbed else None
        early = disturbed and self.random.random() < 0.2
        orderly = number != SIGKILL and not early
        workers = self.random.choice((1, 2)) if ranks == 1 else 1
        arguments = rank, place, self.steps, workers, orderly
        with processes.reaping():
            children = (
                processes.start_ranks(ranks, *arguments)
                if ranks > 1
                else [processes.start(*arguments)]
            )
            try:
                if not disturbed:
                    self._time_start_up(place, children)
                elif not self._disturb(place, children, number, early):
                    number = None
                self._check_end(place, children, number, orderly)
            except AssertionError as error:
                outputs = "\n".join(f"--- exit code {c.exit_code}\n{c.output}" for c in children)
                raise AssertionError(f"{error}\nafter {dict(self.figures)}\n{outputs}") from error
            return any(child.exit_code for child in children)

    def _time_start_up(self, place, children):
        started = time.monotonic()
        self._await_steps(place, children, 1)
        self._start_up.setdefault(len(children), time.monotonic() - started)

    def _await_steps(self, place, children, count):
        processes.wait_until(
            lambda: (
                len(set(_numbers(place / "steps"))) >= count
                or any(child.exit_code is not None for child in children)
            ),
            interval=0.002,
        )

    def _disturb(self, place, children, number, early):
        """Signal one rank or, as a scheduler does, every process. False if the run ends first."""
        everyone, victim = self.random.random() < 0.5, self.random.choice(children)
        moment = self.random.random()
        if early:
            time.sleep(moment * self._start_up[len(children)])
        else:
            self._await_steps(place, children, self.random.randint(1, 6))
            time.sleep(moment * 0.01)
        if any(child.exit_code is not None for child in children):
            return False
        for child in children if everyone else [victim]:
            with suppress(ProcessLookupError):
                child.signal(number, group=everyone)
        self.figures.update(["signals", number.name, "during start-up" if early else "in the loop"])
        if early or number == SIGKILL:
            self._end_as_a_launcher(children)
        return True

    def _end_as_a_launcher(self, children):
        """A rank whose peer died before they met would wait for it."""
        processes.wait_until(lambda: any(child.exit_code is not None for child in children))
        with suppress(AssertionError):
            processes.wait_until(lambda: None not in [c.exit_code for c in children], _GRACE)
        for child in children:
            if child.exit_code is None:
                child.signal(SIGKILL)
                self.figures["ranks ended by the launcher"] += 1

    def _check_end(self, place, children, sent, orderly):
        codes = {child.wait() for child in children}
        processes.wait_until(lambda: not _survivors(children), 20, interval=0.03)
        pids = [*_numbers(place / "pids"), *(child.pid for child in children)]
        shared = [path for pid in pids for path in Path("/dev/shm").glob(f"torch_{pid}_*")]
        reached = max(_numbers(place / "steps"), default=self.steps)
        if sent is None:
            assert codes == {0}
        elif orderly and reached < self.steps:
            assert codes == {STOPPED[sent]}
            assert record(place / "run")["status"] == "stopped"
            assert saved_steps(place / "run")[-1] == reached
            self.figures["orderly stops that lost no step"] += 1
        else:
            # A killed worker cannot delete a segment that torch had just opened.
            self.figures["shared segments of killed workers"] += len(shared)
            while shared:
                shared.pop().unlink()
        assert not shared, shared


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--signals", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    parts = [f"steadyrun.{part}" for part in ("_run._run", "config._save", "dist._group")]
    multiprocessing.set_forkserver_preload(["tests.faults.job", "tests.support.bits", *parts])
    root = Path(tempfile.mkdtemp(prefix="steadyrun-soak-"))
    print(f"Working in {root}, which is kept if the soak fails.")
    figures = Soak(root, options.seed, steps=60).run(options.signals)
    root.rmdir()
    for name, count in sorted(figures.items()):
        print(f"{count:6} {name}")


if __name__ == "__main__":
    main()
