"""Nothing that only POSIX or Linux has may break an import."""

import importlib
import mmap
import os
import pkgutil
import re
import select
import signal
import socket
import sys
import time

import steadyrun
from tests.support import processes

POSIX_MODULES = ("fcntl", "grp", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty")
POSIX_NAMES = {
    os: r"fork.*|register_at_fork|killpg|[gs]et(e?[ug]id|sid|pgid|pgrp|priority)|nice|sched_.*"
    r"|posix_.*|f?chown|fchmod|fdatasync|sync|lockf|mkfifo|openpty|p(read|write)v?|(read|write)v"
    r"|sendfile|copy_file_range|f?statvfs|sysconf|pathconf|uname|getloadavg|wait(3|4|id)|W[A-Z]+"
    r"|O_(DIRECTORY|DIRECT|NOFOLLOW|NONBLOCK|CLOEXEC|D?SYNC|TMPFILE)|POSIX_.*",
    signal: r"SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$).*|sig(?!nal$).*|pthread_.*|alarm"
    r"|pause|[gs]etitimer",
    mmap: r"(MAP|MADV|PROT)_.*",
    select: r"e?poll",
    socket: r"AF_UNIX|SO_REUSEPORT",
    time: r"clock_.*|CLOCK_.*|tzset",
}


def import_everything():
    names = [module.name for module in pkgutil.walk_packages(steadyrun.__path__, "steadyrun.")]
    return [importlib.import_module(name).__name__ for name in names]


def import_everything_as_on_windows():
    names = import_everything()  # other packages see to their own portability
    for name in ["steadyrun", *names]:
        del sys.modules[name]
    sys.modules.update(dict.fromkeys(POSIX_MODULES))
    sys.platform = "win32"
    for module, pattern in POSIX_NAMES.items():
        for name in filter(re.compile(pattern).fullmatch, dir(module)):
            delattr(module, name)
    return import_everything()


def test_every_module_imports_without_posix():
    imported = processes.start(import_everything_as_on_windows).result
    assert {"steadyrun._folder._lock", "steadyrun.cli._check", "steadyrun.viz._grid"} <= set(
        imported
    )
