"""The per-channel algebra in torch operators, all differentiable and none reading a value on the host."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync import running
from sbnconv._sync.backend import Epsilon, State
from sbnconv._sync.layout import (
    accumulator_dtype,
    cast,
    other_axes,
    per_channel,
    values_per_channel,
    wire_dtype,
)


class BatchMoments(NamedTuple):
    """Of the whole batch. `size` is at least 1, so that it can be divided by."""

    size: Tensor
    mean: Tensor
    m2: Tensor

    def enter(self, buffers: running.Running) -> None:
        """Update the running statistics. Fewer than two values have no finite variance, and so leave them."""
        running.update(buffers, self.mean, self.m2 / (self.size - 1))


def rough_mean(x: Tensor) -> Tensor:
    """Find a point to measure from. An eighth of a batch has a mean within 3 deviations of the whole's."""
    if x.numel() == 0:
        return x.sum(other_axes(x), dtype=accumulator_dtype(x.dtype))
    return x[: (x.shape[0] + 7) // 8].mean(other_axes(x), dtype=accumulator_dtype(x.dtype))


def pack(count: int, origin: Tensor, total: Tensor, squares: Tensor, *tag: Tensor) -> Tensor:
    """Make the forward packet from the sums of `x - origin` and of its square. `origin` is near the mean."""
    total = cast(total, wire_dtype(total.device))
    rest = total / max(count, 1)
    m2 = torch.addcmul(squares, total, rest, value=-1)
    return torch.cat([total.new_full((1,), count), origin + rest, m2, *tag]).unsqueeze(0)


def unpack(packets: Tensor) -> tuple[Tensor, ...]:
    """Split forward packets without their tags into counts, means and M2s, with a row for each rank."""
    channels = packets.shape[1] // 2
    return packets.split_with_sizes([1, channels, channels], 1)


def merge(packets: Tensor) -> BatchMoments:
    """Pool one packet per rank. Differences of means are squared, never the means, so nothing cancels."""
    counts, means, m2s = unpack(packets)
    size = counts.sum().clamp_min(1)
    mean = (counts * means).sum(0) / size
    apart = means - mean
    return BatchMoments(size, mean, torch.addcmul(m2s, counts * apart, apart).sum(0))


def inverse_std(var: Tensor, eps: Epsilon) -> Tensor:
    if eps.value == 0:  # A constant channel gives the bias, as it does for any other eps.
        return var.masked_fill(var <= 0, math.inf).rsqrt()
    return (var.clamp_min(eps.value) if eps.clamp else var + eps.value).rsqrt()


def affine_map(rest: Tensor, invstd: Tensor, state: State) -> tuple[Tensor, Tensor]:
    """Return the `scale` and `shift` of `y = (x - origin) * scale + shift`. `rest` is `mean - origin`."""
    scale = invstd if state.weight is None else invstd * cast(state.weight, invstd.dtype)
    if state.bias is None:
        return scale, -rest * scale
    return scale, torch.addcmul(cast(state.bias, invstd.dtype), rest, scale, value=-1)


def differentiable_batch_norm(
    x: Tensor, state: State, gather: Callable[[Tensor], Tensor]
) -> tuple[Tensor, BatchMoments]:
    """Normalise in autograd's own operators: slower than a backend, but differentiable to any order.

    `gather` joins everyone's packets, which have no tags, and must itself be differentiable.
    """
    origin, axes, count = rough_mean(x.detach()), other_axes(x), values_per_channel(x)
    centered = x - per_channel(origin, x)
    batch = merge(gather(pack(count, origin, centered.sum(axes), (centered * centered).sum(axes))))
    rest, invstd = batch.mean - origin, inverse_std(batch.m2 / batch.size, state.eps)
    scale, shift = affine_map(rest.to(origin.dtype), invstd.to(origin.dtype), state)
    y = centered * per_channel(scale, x) + per_channel(shift, x)
    return y.to(x.dtype), batch
