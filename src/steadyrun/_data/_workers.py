"""Loader workers that outlive a signal to the whole process group, but not their parent."""

from __future__ import annotations

import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from steadyrun._data import _worker_folders
from steadyrun._data._parts import Loader

STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
_KEPT = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
)
_CAN_SHIELD = hasattr(signal, "sigtimedwait")  # not on macOS or Windows
_shielded_pid: int | None = None


def rebuilt(loader: Loader, prepare: Callable[[], None] | None = None, **changed: Any) -> Loader:
    """A loader with the dataset and worker settings of the user's, which stays untouched.

    Each worker calls `prepare` after the user's `worker_init_fn`.
    """
    if loader.num_workers:
        _worker_folders.sweep()
    options = {name: getattr(loader, name) for name in _KEPT} | changed
    init = _WorkerInit(loader.worker_init_fn, prepare)
    return DataLoader(loader.dataset, worker_init_fn=init, generator=torch.Generator(), **options)


def start(loader: Loader, seed: int) -> Iterator[object]:
    """An iterator over a `rebuilt` loader, whose workers derive their seeds from `seed`."""
    if loader.generator is not None:
        loader.generator.manual_seed(seed % 2**63)
    if not (_CAN_SHIELD and loader.num_workers):
        return iter(loader)
    context = loader.multiprocessing_context or multiprocessing
    if context.get_start_method() != "spawn":
        return iter(loader)
    multiprocessing.resource_tracker.ensure_running()  # it unblocks signals as it starts
    with _stop_signals_held():  # a spawned worker is otherwise defenceless while it imports torch
        return iter(loader)


@contextmanager
def _stop_signals_held() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@dataclass
class _WorkerInit:
    users_init: Callable[[int], None] | None
    prepare: Callable[[], None] | None

    def __call__(self, worker_id: int) -> None:
        shield()
        _worker_folders.claim()
        if self.users_init is not None:
            self.users_init(worker_id)
        if self.prepare is not None:
            self.prepare()


def shield() -> None:
    """Make this child process deaf to stop signals, except for SIGTERM from its own parent.

    Schedulers signal every process of a job, and a worker that died of it would break the step
    that the run is trying to finish. Ignoring SIGTERM outright would hang the parent's exit.
    """
    global _shielded_pid
    if not _CAN_SHIELD:
        for number in set(STOP_SIGNALS) - {signal.SIGTERM}:
            signal.signal(number, signal.SIG_IGN)
    elif _shielded_pid != os.getpid():
        _shielded_pid = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=_obey_parent, args=(os.getppid(),), daemon=True).start()


def _obey_parent(forked_by: int) -> None:
    owner = multiprocessing.parent_process()  # not the one that forked it, under a fork server
    # Neither test is enough. `forked_by` may be a fork server, or have adopted an early orphan;
    # and the owner seems alive for as long as any child that it forked later is.
    while os.getppid() == forked_by and (owner is None or owner.is_alive()):
        received = signal.sigtimedwait([signal.SIGTERM], 0.2)
        if received is not None and owner is not None and received.si_pid == owner.pid:
            break
    if get_worker_info() is not None:
        os._exit(0)  # as torch's own handler does; any other end raises an error in the parent
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)
