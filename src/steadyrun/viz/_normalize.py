"""Undoing a per-channel normalisation."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

PerChannel = float | Sequence[float] | torch.Tensor | NDArray[Any]
Data = TypeVar("Data", torch.Tensor, NDArray[Any])


def denormalize(data: Data, mean: PerChannel, std: PerChannel, channel_dim: int = -1) -> Data:
    """`data * std + mean` for images or video, as a new tensor or array of the same dtype.

    `mean` and `std` are one number, or one for each channel. For channels first, pass
    `channel_dim=-3`. Integer data is refused, since it cannot have been normalised.

    >>> denormalize(torch.tensor([[-1.0, 0.0, 1.0]]), mean=0.5, std=(0.5, 0.5, 0.25))
    tensor([[0.0000, 0.5000, 0.7500]])
    """
    if isinstance(data, np.ndarray):
        return denormalize(torch.from_numpy(data.copy()), mean, std, channel_dim).numpy()
    if not isinstance(data, torch.Tensor) or not data.is_floating_point():
        found = getattr(data, "dtype", type(data).__name__)
        raise TypeError(f"data must be a floating-point tensor or array, but is {found}.")
    check_channel_dim(channel_dim, data)
    scale = _along_channels("std", std, data, channel_dim)
    return (data * scale + _along_channels("mean", mean, data, channel_dim)).to(data.dtype)


def check_channel_dim(channel_dim: int, data: torch.Tensor) -> None:
    if not -data.ndim <= channel_dim < data.ndim:
        raise ValueError(f"channel_dim is {channel_dim}, but the shape is {tuple(data.shape)}.")


def _along_channels(name: str, values: PerChannel, data: torch.Tensor, dim: int) -> torch.Tensor:
    dtype = torch.promote_types(data.dtype, torch.float32)
    vector = torch.as_tensor(values, dtype=dtype, device=data.device).flatten()
    if len(vector) not in (1, data.shape[dim]):
        raise ValueError(
            f"{name} has {len(vector)} values, but dimension {dim} of the shape "
            f"{tuple(data.shape)} has {data.shape[dim]}. Set channel_dim to where the channels are."
        )
    shape = [1] * data.ndim
    shape[dim] = -1
    return vector.view(shape)
