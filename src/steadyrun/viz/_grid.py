"""A batch of images or clips as one PNG."""

import math
import os
import struct
import zlib

import numpy as np
import torch
from torch import Tensor

from steadyrun import paths
from steadyrun._numbers import real_number, whole_number
from steadyrun.viz._normalize import PerChannel, check_channel_dim, denormalize

_GAP = 2  # pixels between tiles
_PNG_COLOR_TYPES = {3: 2, 1: 0, 4: 6}  # by channel count, the likeliest first


def save_grid(
    images: object,
    path: str | os.PathLike[str],
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    *,
    value_range: tuple[float, float] | None = None,
    channel_dim: int | None = None,
    columns: int = 8,
    frames: int | None = None,
) -> paths.Path:
    """Write images, or clips with one row each, to a PNG file, and return its path.

    `images` is a tensor, an array or a list of them, on any device: one image, a batch, or, with
    five dimensions, a batch of clips. Channels may come first or last, and are found by their size
    (3, 1 or 4) unless `channel_dim` is given; grey images need none. A row holds `columns` images,
    or `frames` evenly spaced frames of one clip, by default all.

    `mean` and `std` undo a normalisation. Then `value_range` spans black to white: 0 to 255 for
    uint8 and 0 to 1 for the rest, unless given. Values outside it are clamped, and NaN is black.

    >>> save_grid(torch.rand(16, 3, 8, 8) * 2 - 1, "batch.png", value_range=(-1, 1)).name
    'batch.png'
    """
    target = paths.Path(os.path.expanduser(path))
    if target.suffix.lower() != ".png":
        raise ValueError(f"save_grid writes PNG, so the name must end in .png, but is {target}.")
    if (mean is None) != (std is None):
        raise ValueError("Give both mean and std, or neither.")
    data = _channels_last(_as_tensor(images), channel_dim)
    if data.ndim == 5:
        length = data.shape[1]
        columns = length if frames is None else min(length, whole_number("frames", frames, 1))
        data = data[:, torch.linspace(0, length - 1, columns, device=data.device).round().long()]
    elif frames is not None:
        raise ValueError("frames is for clips, which have five dimensions. Pass [clip] for one.")
    if mean is not None and std is not None:
        data = denormalize(data, mean, std)
    tiles = _to_bytes(data, value_range).reshape(-1, *data.shape[-3:])
    paths.atomic_write(target, _png(_tile(tiles, whole_number("columns", columns, 1))))
    return target


def _as_tensor(images: object) -> Tensor:
    if isinstance(images, Tensor):
        return images.detach().cpu()
    if isinstance(images, list | tuple):
        parts = [_as_tensor(image) for image in images]
        kinds = sorted({f"{tuple(part.shape)} {part.dtype}" for part in parts})
        if len(kinds) != 1:
            raise ValueError(f"A list needs images of one shape and dtype, but has {kinds}.")
        return torch.stack(parts)
    if not hasattr(images, "__array_interface__"):
        raise TypeError(f"images must be tensors or arrays, but got a {type(images).__name__}.")
    return torch.from_numpy(np.array(images, order="C"))


def _channels_last(data: Tensor, dim: int | None) -> Tensor:
    shape = tuple(data.shape)
    if dim is None:
        places = (-3, -1) if data.ndim > 2 else ()
        found = (d for size in _PNG_COLOR_TYPES for d in places if shape[d] == size)
        dim = next(found, 1 if data.ndim == 5 else None)  # (N, C, T, H, W), as Conv3d takes
    if dim is not None:
        check_channel_dim(dim, data)
        data = data.movedim(dim, -1)
    elif data.ndim < 4:
        data = data.unsqueeze(-1)
    if not 3 <= data.ndim <= 5 or data.shape[-1] not in _PNG_COLOR_TYPES or not data.numel():
        raise ValueError(
            f"The shape {shape} is not that of images. Give (H, W), (C, H, W), (N, C, H, W) or "
            "clips (N, T, C, H, W), or these with C last, where C is 1, 3 or 4."
        )
    return data


def _to_bytes(data: Tensor, value_range: tuple[float, float] | None) -> Tensor:
    if value_range is None:
        if not data.is_floating_point() and data.dtype not in (torch.uint8, torch.bool):
            raise TypeError(f"{data.dtype} has no usual range. Pass value_range=(black, white).")
        value_range = (0, 255 if data.dtype == torch.uint8 else 1)
    black, white = (real_number("value_range", end) for end in value_range)
    if black >= white:
        raise ValueError(f"value_range must be (black, white) and rise, but is {value_range}.")
    unit = (data.float() - black) / (white - black)
    return (unit.nan_to_num(0).clamp(0, 1) * 255).round().to(torch.uint8)


def _tile(tiles: Tensor, columns: int) -> Tensor:
    count, height, width, channels = tiles.shape
    rows, columns = math.ceil(count / columns), min(count, columns)
    size = (rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, channels)
    sheet = tiles.new_full(size, 255)
    for index, tile in enumerate(tiles):
        top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
        sheet[top : top + height, left : left + width] = tile
    return sheet


def _png(pixels: Tensor) -> bytes:
    """An unfiltered 8-bit PNG: too little code to be worth a dependency on Pillow."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(f">I4s{len(body)}sI", len(body), kind, body, zlib.crc32(kind + body))

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOR_TYPES[channels], 0, 0, 0)
    scanlines = b"".join(b"\0" + row.tobytes() for row in pixels.numpy())
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(scanlines)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body
