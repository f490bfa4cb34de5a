"""Strikes a scenario at each of its file-system operations in turn, and checks each recovery.

Every attempt is a fork of the calling process, which this changes for good: call it in a child.
"""

import errno
import gc
import itertools
import logging
import os
import pickle
import re
import shutil
import signal
import traceback

from steadyrun import _threads
from steadyrun._session import _provenance
from steadyrun.checkpoint import _checkpoints
from steadyrun.errors import SteadyrunError
from tests.faults.operations import intercept
from tests.faults.power import Disk, read_tree, write_tree

_RANDOM_PART = re.compile(r"(?<=\.)[0-9a-f]{12}(?=\.tmp)|(?<=\.export-).*")
_VARYING = re.compile(rb'"(id|started|ended|pid|pid_started|message|traceback)": .*')


class Failure(Exception):
    """A trial's fault, and what came of it."""


def make_quick_and_repeatable():
    """One thread at a time, so that operations come in one order; and no waiting."""
    save = _checkpoints.Checkpoints.commit

    def save_and_wait(saver, *args):
        save(saver, *args)
        saver.join()

    _checkpoints.Checkpoints.commit = save_and_wait
    _checkpoints._RETRY_AFTER = (0, 0)
    _threads._THREADS = 1
    _provenance._git = lambda: None
    os.fsync = lambda descriptor: None
    logging.disable()
    gc.freeze()


class Trials:
    def __init__(self, scenario, folder):
        make_quick_and_repeatable()
        self._root, self._message = folder / "disk", folder / "message"
        self._root.mkdir()
        self._scenario = scenario(self._root)
        self._scenario.prepare()
        self._start, self._safe = read_tree(self._root), self._scenario.safe()
        self._expected = self._scenario.recover(self._safe)
        self._checked = {}
        self.count = 0

    def kill(self):
        """A kill before a read leaves what a kill before the next change does."""
        self._each_operation(
            lambda nth, index, operation: index == nth and self._die(operation),
            lambda operation: operation.changes_something,
        )

    def eio(self):
        """One operation fails, and the next works again."""
        self._each_operation(lambda nth, index, operation: index == nth and errno.EIO)

    def enospc(self):
        """The disk fills up, and stays full."""
        self._each_operation(
            lambda nth, index, _: index >= nth and errno.ENOSPC, lambda op: op.needs_room
        )

    def power_cut(self):
        self._restore(self._start)
        self._check_cuts(self._in_a_fork(self._cuts, Disk(self._root), self._safe), "")

    def kill_then_power_cut(self):
        """A rerun sees what the killed attempt had yet to sync, and must not rely on it."""
        for nth in itertools.count():
            self._restore(self._start)
            if not (killed := self._in_a_fork(self._kill_before_sync, nth)):
                return
            operation, disk, safe = killed
            cuts = self._in_a_fork(self._cuts, disk, safe, 1)
            self._check_cuts(cuts, f"a kill before {operation}, then ")

    def _each_operation(self, fault, counts=lambda operation: True):
        for nth in itertools.count():
            self._restore(self._start)
            operation, safe, problem = self._in_a_fork(self._strike, nth, fault, counts)
            if operation is None:
                assert not problem, problem
                return
            self.count += 1
            if problem:
                raise Failure(f"{operation}: {problem}")
            self._check(read_tree(self._root), safe, str(operation))

    def _strike(self, nth, fault, counts):
        indices, struck, problem = itertools.count(), [], None

        def before(operation):
            if not (self._scenario.is_exposed and counts(operation)):
                return
            if number := fault(nth, next(indices), operation):
                struck.append(operation)
                raise OSError(number, os.strerror(number), *[operation.path][: operation.by_name])

        intercept(self._root, before)
        try:
            self._scenario.act()
        except Exception as error:
            if not isinstance(error, SteadyrunError) and not getattr(error, "filename", None):
                problem = f"an error that names no place\n{traceback.format_exc()}"
        self._scenario.is_exposed = False
        return next(iter(struck), None), max(self._safe, self._scenario.safe()), problem

    def _die(self, operation):
        self._send((operation, max(self._safe, self._scenario.safe()), None))
        os.kill(os.getpid(), signal.SIGKILL)

    def _kill_before_sync(self, nth):
        disk, indices = Disk(self._root), itertools.count()

        def before(operation):
            disk.look()
            if operation.name == "fsync":
                if os.path.isdir(operation.path) and next(indices) == nth:
                    self._send((operation, disk, max(self._safe, self._scenario.safe())))
                    os.kill(os.getpid(), signal.SIGKILL)
                disk.sync(operation.path)

        intercept(self._root, before)
        self._scenario.act()

    def _cuts(self, disk, safe, most=None):
        """Act once, and list the `most` trees that a cut at each moment could leave."""
        cuts = []

        def before(operation):
            nonlocal safe
            disk.look()
            if self._scenario.is_exposed:
                safe = max(safe, self._scenario.safe())
                trees = itertools.islice(disk.after_a_cut(), most)
                cuts.extend((tree, safe, operation) for tree in trees)
            if operation.name == "fsync":
                disk.sync(operation.path)

        intercept(self._root, before)
        self._scenario.act()
        os.close(os.open(self._root, os.O_RDONLY))  # one more operation, for a cut after the end
        return cuts

    def _check_cuts(self, cuts, prelude):
        for tree, safe, operation in cuts:
            self.count += self._check(tree, safe, f"{prelude}a cut before {operation}")

    def _check(self, tree, safe, fault):
        """Recover from `tree`, unless that has been done. Returns whether it was new."""
        if self._checked.get(key := _essence(tree), -1) >= safe:
            return False
        self._checked[key] = safe
        self._restore(tree)
        try:
            found = self._scenario.recover(safe)
            assert found == self._expected, f"ended with {found}\ninstead of {self._expected}"
        except Exception:
            raise Failure(f"{fault}: {traceback.format_exc()}") from None
        return True

    def _restore(self, tree):
        shutil.rmtree(self._root)
        write_tree(self._root, tree)

    def _in_a_fork(self, work, *args):
        self._message.unlink(missing_ok=True)
        if not (pid := os.fork()):
            try:
                self._send(work(*args))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        return pickle.loads(self._message.read_bytes())

    def _send(self, message):
        self._message.write_bytes(pickle.dumps(message))


def _essence(tree):
    """Equal for trees that differ only in times, ids, error texts, and bytes that nothing reads."""
    parts = []
    for name, item in tree.items():
        if isinstance(item, dict):
            item = _essence(item)
        elif name.endswith(".tmp") or (name.endswith(".safetensors") and _is_debris(tree)):
            item = None
        elif name == ".lock":
            item = bool(item)  # its owner is dead, whatever is left of the name
        elif name == "run.json":
            item = _VARYING.sub(b"", item)
        if name != "log.txt":
            parts.append((_RANDOM_PART.sub("", name), item))
    return frozenset(parts)


def _is_debris(folder):
    return "manifest.json" not in folder and all(name.startswith(("gen", ".")) for name in folder)


def run(scenario, fault, folder, sabotage=None):
    """The number of trials, and the report of the one that failed, or None."""
    if sabotage:
        sabotage()
    trials = Trials(scenario, folder)
    try:
        getattr(trials, fault)()
    except Failure as failure:
        return trials.count, str(failure)
    return trials.count, None
