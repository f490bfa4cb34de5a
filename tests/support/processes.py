"""Real processes, started cheaply: each is forked from a server that has imported torch already.

`fn` must be a module-level function, and its arguments and result must pickle.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

TIMEOUT = 400  # only a hang may reach it, even while other workers share the cores

_context = multiprocessing.get_context("forkserver")
_OURS = ["steadyrun._run._run", "steadyrun.config._load", "steadyrun.config._save"]
_context.set_forkserver_preload(
    ["numpy", "pytest", "torch._dynamo", "torch.distributed.fsdp", *_OURS]
)
_children = []


class Child:
    """A process that leads its own process group."""

    def __init__(self, fn, args, kwargs, env):
        self._scratch = tempfile.TemporaryDirectory(prefix="steadyrun-child-")
        self._folder = Path(self._scratch.name)
        (self._folder / "output").touch()
        (self._folder / "call").write_bytes(pickle.dumps((fn, args, kwargs)))
        variables = {k: str(v) for k, v in {**os.environ, **env}.items() if v is not None}
        self._process = _context.Process(target=_main, args=(self._folder, variables))
        self._process.start()
        self.pid = self._process.pid
        _children.append(self)
        wait_until(lambda: (self._folder / "ready").exists() or self.exit_code is not None)

    @property
    def exit_code(self):
        """None while it runs, and minus the signal's number if one killed it."""
        return self._process.exitcode

    @property
    def output(self):
        """Its stdout and stderr so far."""
        return (self._folder / "output").read_text(errors="replace")

    @property
    def result(self):
        """What `fn` returned. Waits for it, and fails with the output if there is nothing."""
        code = self.wait()
        assert code == 0, f"exit code {code}:\n{self.output}"
        return pickle.loads((self._folder / "result").read_bytes())

    def wait(self, timeout=TIMEOUT):
        self._process.join(timeout)
        assert self.exit_code is not None, f"still running after {timeout} s:\n{self.output}"
        return self.exit_code

    def signal(self, sig, group=False):
        (os.killpg if group else os.kill)(self.pid, sig)

    def _discard(self):
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL, group=True)
        self._process.join()
        self._scratch.cleanup()


def _main(folder, variables):
    os.setsid()
    gc.freeze()  # or each collection would copy all the pages shared with the server
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None  # the server has that of whichever test started it
    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
        stream.reconfigure(line_buffering=True)
    os.close(output)
    for sig in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        signal.signal(sig, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as in a script
    (folder / "ready").touch()

    fn, args, kwargs = pickle.loads((folder / "call").read_bytes())
    (folder / "result").write_bytes(pickle.dumps(fn(*args, **kwargs)))


def start(fn, /, *args, env=None, **kwargs):
    """Call `fn` in a new process, in the caller's folder and environment.

    `env` adds variables, and removes those whose value is None.
    """
    return Child(fn, args, kwargs, env or {})


def start_ranks(n, fn, /, *args, env=None, **kwargs):
    """Start `n` processes with torchrun's variables. It is up to `fn` to join the group."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"WORLD_SIZE": n, "LOCAL_WORLD_SIZE": n, **(env or {})}
    return [Child(fn, args, kwargs, {"RANK": i, "LOCAL_RANK": i, **job}) for i in range(n)]


def run_ranks(n, fn, /, *args, **kwargs):
    """What `fn` returns on each of `n` ranks."""
    return results(start_ranks(n, fn, *args, **kwargs))


def results(children):
    """Each child's result. As soon as one fails, this fails with the output of all."""

    def codes():
        return [child.exit_code for child in children]

    def report():
        return "\n".join(
            f"--- rank {rank}, exit code {child.exit_code}\n{child.output}"
            for rank, child in enumerate(children)
        )

    wait_until(lambda: any(codes()) or None not in codes(), explain=report)
    assert not any(codes()), report()
    return [child.result for child in children]


def wait_until(predicate, timeout=TIMEOUT, *, interval=0.005, explain=str):
    """Poll `predicate`, and return its first true value. `explain()` adds to the failure."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"gave up waiting after {timeout} s\n{explain()}"
        time.sleep(interval)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def reaping():
    """On exit, kill the children that were started inside, and whatever they started."""
    before = len(_children)
    try:
        yield
    finally:
        while len(_children) > before:
            _children.pop()._discard()
