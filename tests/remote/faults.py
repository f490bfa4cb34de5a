"""python -m tests.remote.faults RUN START COPY kill|ENOSPC|EIO

Pulls RUN into COPY, which begins as START, with a fault before each operation on COPY in turn.
Checks what is left and what a repeat makes of it, and prints the number of operations.
"""

import errno
import itertools
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

from steadyrun import _threads
from steadyrun._store._folder import FolderStore
from steadyrun.errors import FolderError
from steadyrun.remote._transfer import transfer
from tests.remote.runs import sound_steps, tree

AUDITED = {"open", "os.scandir", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.utime"}
NOT_REACHED = 10


def pull(run, copy):
    silence = SimpleNamespace(begin=lambda what, size: None, advance=lambda count: None)
    return transfer(FolderStore(str(run)), FolderStore(str(copy)), None, silence)


def pull_with_a_fault(run, copy, fault, nth):
    counter = itertools.count()

    def operation(target):
        path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else target
        if os.fsdecode(path).startswith(str(copy)) and next(counter) == nth:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(getattr(errno, fault), fault)

    def writing(frame, event, function):
        if event == "c_call" and function.__name__ == "write":
            name = getattr(function.__self__, "name", None)
            if isinstance(name, str):
                operation(name)

    os.fsync = operation
    sys.addaudithook(lambda event, args: event in AUDITED and operation(args[0]))
    sys.setprofile(writing)
    try:
        assert not pull(run, copy).problems  # the source is not to blame
    except FolderError as error:
        assert fault in str(error)
    return 0 if next(counter) > nth else NOT_REACHED


def main(run, start, copy, fault):
    _threads._THREADS = 1  # so that the operations come in the same order each time
    os.fsync = lambda descriptor: None  # it is slow, and only a power cut would tell
    expected, before = tree(start) | tree(run), sound_steps(start)
    for nth in itertools.count():
        shutil.rmtree(copy, ignore_errors=True)
        if start.exists():
            shutil.copytree(start, copy)
        if not (pid := os.fork()):
            try:
                os._exit(pull_with_a_fault(run, copy, fault, nth))
            finally:
                traceback.print_exc()
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status == NOT_REACHED:
            return nth
        assert status == (-signal.SIGKILL if fault == "kill" else 0), nth
        arrived = set(sound_steps(copy))
        assert arrived.issuperset(before), nth
        assert arrived.isdisjoint(pull(run, copy).copied), nth
        assert tree(copy) == expected, nth


if __name__ == "__main__":
    print(main(*map(Path, sys.argv[1:4]), sys.argv[4]))
