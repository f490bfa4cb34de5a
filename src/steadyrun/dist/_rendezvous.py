"""Bring the ranks together at a key-value store, in which torch then builds the process group."""

import contextlib
import os
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import (  # public, but not in its __all__
    DistError,
    DistNetworkError,
    PrefixStore,
    Store,
    TCPStore,
)

from steadyrun.dist import _port_discovery
from steadyrun.errors import UsageError

# The host keeps its servers until it exits. A quicker rank may still use one after the host's
# `cleanup()`, or already be back at it for the next `init()`.
_servers: dict[int | None, TCPStore] = {}


@dataclass(frozen=True)
class Meeting:
    address: str
    port: int | None  # None only under srun
    step: str  # srun's job step, or ""
    is_host: bool  # true of one rank, which is at `address`
    rank: int
    world_size: int
    timeout: timedelta

    @property
    def job(self) -> str:
        """What all ranks of one job agree on."""
        return f"{self.world_size} ranks" + (f" in Slurm step {self.step}" if self.step else "")


def meet(meeting: Meeting) -> Store:
    """Wait for all ranks, and return a part of their store that has never been used."""
    deadline = time.monotonic() + meeting.timeout.total_seconds()
    return (_host if meeting.is_host else _visit)(meeting, deadline)


def _host(meeting: Meeting, deadline: float) -> Store:
    if meeting.port and _torchrun_serves(meeting.port):
        server = TCPStore(meeting.address, meeting.port, timeout=meeting.timeout)
    else:
        server = _serve(meeting)
    with contextlib.ExitStack() as stack:
        if meeting.port is None:
            stack.enter_context(
                _port_discovery.announcing(meeting.address, meeting.step, server.port)
            )
        return _admit_all(PrefixStore("steadyrun", server), meeting, deadline)


def _torchrun_serves(port: int) -> bool:
    shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return shared and os.environ.get("MASTER_PORT") == str(port)


def _serve(meeting: Meeting) -> TCPStore:
    if meeting.port not in _servers:
        try:
            _servers[meeting.port] = TCPStore(
                meeting.address,
                meeting.port or 0,
                is_master=True,
                timeout=meeting.timeout,
                wait_for_workers=False,
                multi_tenant=True,
            )
        except DistError as error:
            raise UsageError(
                f"Rank {meeting.rank} cannot listen at {meeting.address}, port "
                f"{meeting.port or 'any'}: {_summary(error)}. The address must be its own, and the "
                "port free. Change MASTER_ADDR or MASTER_PORT; under srun you can leave both unset."
            ) from None
    return _servers[meeting.port]


# torchrun's store outlives a restart, and still holds the addresses of the dead ranks. Its count
# of restarts can differ between nodes, so that cannot name a fresh prefix. Instead each rank
# draws a ticket, and the host answers every ticket with a prefix that it has just made up.


def _admit_all(store: Store, meeting: Meeting, deadline: float) -> Store:
    prefix = uuid.uuid4().hex
    fresh = PrefixStore(prefix, store)
    fresh.add(f"rank/{meeting.rank}", 1)
    answered = 0
    while (joined := 1 + fresh.add("joined", 0)) < meeting.world_size:
        if time.monotonic() > deadline:
            raise UsageError(
                f"Only {joined} of {meeting.job} reached {meeting.address} in {meeting.timeout}. "
                "Look for an error on the others, and check that all were started."
            )
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"answer/{ticket}", f"{prefix} {meeting.job}")
        answered = drawn
        time.sleep(0.005)
    fresh.set("complete", "")
    return fresh


def _visit(meeting: Meeting, deadline: float) -> Store:
    while True:
        port = meeting.port or _port_discovery.find_store(meeting.address, meeting.step, deadline)
        try:
            client = TCPStore(meeting.address, port, timeout=meeting.timeout)
            return _get_admitted(PrefixStore("steadyrun", client), meeting)
        except DistError as error:
            # A lost connection may be the host of the job's previous script, which was just ending.
            if not isinstance(error, DistNetworkError) or time.monotonic() > deadline:
                raise UsageError(
                    f"Rank {meeting.rank} could not meet the others at {meeting.address}, port "
                    f"{port}: {_summary(error)}. Look for an error there, and check that all "
                    "ranks have the same MASTER_ADDR and MASTER_PORT."
                ) from None
            time.sleep(0.5)


def _get_admitted(store: Store, meeting: Meeting) -> Store:
    prefix, job = store.get(f"answer/{store.add('tickets', 1)}").decode().split(" ", 1)
    fresh = PrefixStore(prefix, store)
    if job != meeting.job or fresh.add(f"rank/{meeting.rank}", 1) > 1:
        raise UsageError(
            f"This is rank {meeting.rank} of {meeting.job}, but {meeting.address}, port "
            f"{meeting.port} serves a job of {job} that has no place for it. "
            "Give each job its own MASTER_PORT, and each process its own rank."
        )
    fresh.add("joined", 1)
    fresh.wait(["complete"])
    return fresh


def _summary(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
