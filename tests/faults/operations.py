"""Calls a function before each file-system operation below a folder.

An audit hook cannot be removed, so this is for a process that is about to be thrown away.
"""

import builtins
import io
import os
import shutil
import sys
from typing import NamedTuple

_AUDITED = {"chmod", "link", "listdir", "mkdir", "remove", "rename", "rmdir", "scandir", "truncate"}
_NEED_ROOM = {"create", "fsync", "link", "mkdir", "rename", "write"}
_NEED_NO_ROOM = {"chmod", "remove", "rmdir", "truncate"}


class Operation(NamedTuple):
    name: str
    path: str
    by_name: bool  # and not by descriptor, where an error does not say which file it was

    def __str__(self):
        return f"{self.name} {self.path}"

    @property
    def needs_room(self):
        return self.name in _NEED_ROOM and not (self.name == "mkdir" and os.path.isdir(self.path))

    @property
    def changes_something(self):
        return self.name in _NEED_NO_ROOM or (self.needs_room and self.name != "fsync")


def intercept(root, before):
    """Call `before(operation)`, which may raise in the operation's place. Nothing is synced."""
    busy = False

    def announce(name, target):
        nonlocal busy
        by_name = not isinstance(target, int)
        if busy or target is None:
            return
        path = os.fsdecode(target) if by_name else os.readlink(f"/proc/self/fd/{target}")
        # `rmtree` names its files relative to a descriptor.
        if path.startswith(str(root)) or (by_name and not os.path.isabs(path)):
            busy = True
            try:
                before(Operation(name, path, by_name))
            finally:
                busy = False

    def audit(event, args):
        if event == "open" and not isinstance(args[0], int):
            creates = args[2] & os.O_CREAT and not os.path.exists(args[0])
            kind = "truncate" if args[2] & os.O_TRUNC else "open"
            announce("create" if creates else kind, args[0])
        elif event.startswith("os.") and event[3:] in _AUDITED:
            announce(event[3:], args[0])

    class File(io.FileIO):
        """Below Python's buffer, so that a write counts when it reaches the kernel."""

        def write(self, data):
            announce("write", self.fileno())
            return super().write(data)

        def truncate(self, size=None):
            announce("truncate", self.fileno())
            return super().truncate(size)

        def readinto(self, buffer):
            announce("read", self.fileno())
            return super().readinto(buffer)

        def readall(self):
            announce("read", self.fileno())
            return super().readall()

    def open_file(file, mode="r", buffering=-1, *args, **kwargs):
        if busy or "b" not in mode or not str(file).startswith(str(root)):
            return plain_open(file, mode, buffering, *args, **kwargs)
        raw = File(file, mode.replace("b", ""))
        if buffering == 0:
            return raw
        if "+" in mode:
            return io.BufferedRandom(raw)
        return io.BufferedReader(raw) if "r" in mode else io.BufferedWriter(raw)

    def write(descriptor, data):
        announce("write", descriptor)
        return plain_write(descriptor, data)

    plain_open, plain_write = io.open, os.write
    builtins.open = io.open = open_file
    os.write = write
    os.fsync = lambda descriptor: announce("fsync", descriptor)
    shutil._USE_CP_SENDFILE = False  # a copy is then reads and writes
    sys.addaudithook(audit)
