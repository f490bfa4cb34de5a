"""Join and leave the default process group."""

import os
from datetime import timedelta

import torch

from steadyrun.dist import _launcher
from steadyrun.dist._port_discovery import LOOPBACK
from steadyrun.dist._devices import backend_for, claim_device
from steadyrun.dist._hosts import first_host, is_this_host
from steadyrun.dist._ranks import get_rank, get_world_size, is_initialized

_START_TIMEOUT = timedelta(minutes=30)


def init(
    *,
    address: str | None = None,
    port: int | None = None,
    rank: int | None = None,
    local_rank: int | None = None,
    world_size: int | None = None,
    backend: str | None = None,
    timeout: timedelta | None = None,
) -> torch.device:
    """Join the job's process group, and return this process's device, which is made current.

    Each argument left out comes from torchrun's variables (MASTER_ADDR, MASTER_PORT, RANK,
    LOCAL_RANK, WORLD_SIZE), or else from srun's. Under srun no address or port is needed: the
    ranks meet on the step's first node, at a free port. A lone process makes no group, unless
    torchrun started it, and a group that exists is kept.

    The device is the GPU of the local rank, or another accelerator, or the CPU. The default
    backend is that device's own, such as NCCL, with gloo for CPU tensors. `timeout` limits the
    wait for the other ranks (30 minutes by default) and each collective (torch's default).

    >>> model = torch.nn.Linear(2, 2).to(init())
    >>> is_initialized()
    False
    """
    _check("port", port, 1, 65535)
    _check("rank", rank, 0)
    _check("local_rank", local_rank, 0)
    _check("world_size", world_size, 1)
    if not isinstance(timeout, timedelta | None):
        raise TypeError(f"timeout must be a timedelta, such as timedelta(minutes=5): {timeout!r}.")
    if local_rank is None:
        local_rank = _launcher.local_rank()
    if is_initialized():
        return claim_device(get_rank(), local_rank, get_world_size(), share=True)

    rank, world_size = _position(rank, world_size)
    device = claim_device(rank, local_rank, world_size, share=backend == "gloo")
    if world_size > 1:
        from steadyrun.dist._rendezvous import Meeting
        from steadyrun.dist._rendezvous import meet

        place = _place(address, port, rank, world_size)
        store = meet(Meeting(*place, rank, world_size, timeout or _START_TIMEOUT))
    elif _launcher.is_torchrun():  # a script written for torchrun expects a group, even of one
        store = torch.distributed.HashStore()
    else:
        return device
    torch.distributed.init_process_group(
        backend or backend_for(device),
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=timeout,
    )
    return device


def cleanup() -> None:
    """Leave the process group, if there is one. It does not wait for the other ranks.

    >>> cleanup()
    >>> cleanup()
    """
    if is_initialized():
        torch.distributed.destroy_process_group()


def _check(name: str, value: object, low: int, high: int | None = None) -> None:
    if value is None:
        return
    accepted = f"{low} or more" if high is None else f"from {low} to {high}"
    message = f"{name} must be a whole number, {accepted}, but is {value!r}."
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(message)
    if value < low or (high is not None and value > high):
        raise ValueError(message)


def _position(rank: int | None, world_size: int | None) -> tuple[int, int]:
    world_size = world_size or _launcher.world_size() or 1
    if rank is None:
        rank = _launcher.rank()
    if rank is None and world_size > 1:
        raise ValueError(
            f"The world size is {world_size}, but this process has no rank. Start it with "
            "torchrun or srun, or set RANK; to run alone, unset WORLD_SIZE."
        )
    if rank and rank >= world_size:
        raise ValueError(
            f"The rank is {rank}, but must be below the world size, {world_size}. "
            "Check RANK and WORLD_SIZE, or the arguments of dist.init()."
        )
    return rank or 0, world_size


def _place(
    address: str | None, port: int | None, rank: int, world_size: int
) -> tuple[str, int | None, str, bool]:
    """The address, the port if one is named, srun's job step, and whether this rank is the host."""
    if not isinstance(address, str | None):
        raise TypeError(f"address must be a host name or IP address as text, but is {address!r}.")
    address = address or os.environ.get("MASTER_ADDR")
    port = port or _launcher.number("MASTER_PORT")
    _check("MASTER_PORT", port, 1, 65535)
    if _launcher.srun_tasks() == world_size and not _launcher.is_torchrun():
        is_host = _hosts_the_step(address, rank)
        if not address:
            one_node = _launcher.number("SLURM_STEP_NUM_NODES") == 1
            # A step can use fewer nodes than its job.
            address = LOOPBACK if one_node else first_host(os.environ.get("SLURM_STEP_NODELIST"))
        step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
        return address, port, step, is_host
    if not address or not port:
        raise ValueError(
            f"{world_size} ranks need a place to meet, but the address is {address!r} and the "
            f"port is {port!r}. Start them with torchrun or srun, set MASTER_ADDR and "
            "MASTER_PORT, or pass address and port to dist.init()."
        )
    return address, port, "", rank == 0


def _hosts_the_step(address: str | None, rank: int) -> bool:
    """Slurm may put task 0 on any node, and tells the other tasks only which node is the first."""
    node = _launcher.number("SLURM_NODEID")
    if node is None:
        return rank == 0
    is_first = node == 0 and _launcher.number("SLURM_LOCALID") == 0
    if not address:
        return is_first
    if rank == 0 and node == 0:
        return True
    # Scripts name the first node, or rank 0's. Whichever of the two is there is the host.
    stands_in = is_first and _launcher.number("SLURM_PROCID") != 0
    return (rank == 0 or stands_in) and is_this_host(address)
