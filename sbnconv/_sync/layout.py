"""The two dense layouts of an activation whose channels are on axis 1.

Planar memory is (batch, channel, positions), as in NCHW. Interleaved memory is (positions, channel), as in
channels-last and in a 2-D input.
"""

import math

import torch
from torch import Tensor


def is_interleaved(x: Tensor) -> bool:
    """For a dense `x`. With a single channel it is planar, which has the longer runs."""
    return not x.is_contiguous() or plane_size(x) == 1


def plane_size(x: Tensor) -> int:
    return math.prod(x.shape[2:])


def values_per_channel(x: Tensor) -> int:
    return x.shape[0] * plane_size(x)


def dense(x: Tensor) -> Tensor:
    """`x`, copied to the nearer layout if it is in neither."""
    if x.is_contiguous():
        return x
    return _interleave(x) if x.stride(1) == 1 else x.contiguous()


def laid_out_like(other: Tensor, x: Tensor) -> Tensor:
    """`other`, copied if its layout is not that of the dense `x`."""
    return laid_out(other, x.is_contiguous())


def laid_out(x: Tensor, contiguous: bool) -> Tensor:
    """`x`, copied unless it is contiguous, or else interleaved, as asked."""
    return x.contiguous() if contiguous else _interleave(x)


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """`vector`, shaped to broadcast over the channels of `x`."""
    return vector.view(-1, *[1] * (x.dim() - 2))


def other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _interleave(x: Tensor) -> Tensor:
    if x.dim() == 4:
        return x.contiguous(memory_format=torch.channels_last)
    moved = x.movedim(1, -1)
    return x if moved.is_contiguous() else moved.contiguous().movedim(-1, 1)
