"""Python objects sent between ranks."""

from typing import TypeVar

from steadyrun.dist._ranks import get_world_size, is_initialized

T = TypeVar("T")


def broadcast(obj: T) -> T:
    """Rank 0's `obj`, over the default group. Every rank must call it. Without a group, `obj`."""
    if not is_initialized() or get_world_size() == 1:
        return obj
    import torch.distributed

    box = [obj]
    torch.distributed.broadcast_object_list(box, src=0)
    return box[0]
