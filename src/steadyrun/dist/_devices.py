"""Which device a rank uses, and which backend goes with it."""

import torch

from steadyrun.dist import _launcher
from steadyrun.errors import UsageError


def claim_device(rank: int, local_rank: int | None, world_size: int, share: bool) -> torch.device:
    """Choose this process's device and make it current. `share` lets ranks use the same one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    if accelerator.type == "mps":  # no backend can reduce its tensors
        return torch.device("mps" if world_size == 1 else "cpu")

    count = torch.accelerator.device_count()
    index = torch.accelerator.current_device_index()
    if index == 0:  # any other was chosen by the user, or by Lightning
        index = rank % count if local_rank is None else local_rank
    # srun, or a wrapper script, can show each task only its own devices. torchrun never does.
    if index >= count and _launcher.is_torchrun() and not share:
        raise UsageError(
            f"Rank {rank} is process {index + 1} on its node, but sees only {count} "
            f"{accelerator.type} device(s). Lower --nproc-per-node, or hide the devices "
            "(CUDA_VISIBLE_DEVICES='') to train on the CPU."
        )
    torch.accelerator.set_device_index(index % count)
    return torch.device(accelerator.type, index % count)


def backend_for(device: torch.device) -> str:
    """The device's own backend, with gloo beside it so that CPU tensors can be sent too."""
    if device.type in ("cpu", "mps"):
        return "gloo"
    native = torch.distributed.get_default_backend_for_device(device)
    if native == "nccl" and not torch.distributed.is_nccl_available():  # Windows
        return "gloo"
    return f"cpu:gloo,{device.type}:{native}"
