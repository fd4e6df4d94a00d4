"""The types that sums are taken in, and the two dense layouts of an activation with channels on axis 1.

Planar memory is (batch, channel, positions), as in NCHW. Interleaved memory is (positions, channel), as in
channels-last and in a 2-D input.
"""

import math

import torch
from torch import Tensor


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def wire_dtype(device: torch.device) -> torch.dtype:
    """float64 keeps counts exact, and is the same on ranks whose inputs differ in type. MPS lacks it."""
    return torch.float32 if device.type == "mps" else torch.float64


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, in a tenth of the time when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype=dtype)


def is_interleaved(x: Tensor) -> bool:
    """For a dense `x`. With a single channel it is planar, which has the longer runs."""
    return not x.is_contiguous() or plane_size(x) == 1


def plane_size(x: Tensor) -> int:
    return math.prod(x.shape[2:])


def values_per_channel(x: Tensor) -> int:
    return x.shape[0] * plane_size(x)


def dense(x: Tensor) -> Tensor:
    """Copy `x` to the nearer layout, if it is in neither."""
    return x if x.is_contiguous() else laid_out(x, x.stride(1) != 1)


def laid_out(x: Tensor, contiguous: bool) -> Tensor:
    """Copy `x` unless it is contiguous, or else interleaved, as asked."""
    if contiguous:
        return x.contiguous()
    if x.dim() == 4:
        return x.contiguous(memory_format=torch.channels_last)
    moved = x.movedim(1, -1)
    return x if moved.is_contiguous() else moved.contiguous().movedim(-1, 1)


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """Shape `vector` to broadcast over the channels of `x`."""
    return vector.view(-1, *[1] * (x.dim() - 2))


def other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]
