"""The per-channel algebra in torch operators, all differentiable and none reading a value on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync.backend import Epsilon, Running, accumulator_dtype, wire_dtype
from sbnconv._sync.layout import other_axes, values_per_channel


class Moments(NamedTuple):
    """Of the whole batch. `size` is at least 1, so that it can be divided by."""

    size: Tensor
    mean: Tensor
    m2: Tensor
    var: Tensor


def rough_mean(x: Tensor) -> Tensor:
    """A point to measure from: the mean of an eighth of the batch is within 3 deviations of the true one."""
    part = x[: (x.shape[0] + 7) // 8]
    return part.sum(other_axes(x), dtype=accumulator_dtype(x.dtype)) / max(values_per_channel(part), 1)


def pack(count: int, origin: Tensor, total: Tensor, squares: Tensor) -> Tensor:
    """The forward packet, from the sums of `x - origin` and of its square. `origin` is near the mean."""
    total = total.to(wire_dtype(total.device))
    drift = total / max(count, 1)
    m2 = torch.addcmul(squares, total, drift, value=-1)
    return torch.cat([total.new_full((1,), count), origin + drift, m2])


def merge(packets: Tensor) -> Moments:
    """Pools one packet per rank. Differences of means are squared, never the means, so nothing cancels."""
    channels = packets.shape[1] // 2
    counts, means, m2s = packets.split_with_sizes([1, channels, channels], dim=1)
    count = counts.sum(0).clamp(min=1)
    mean = (counts * means).sum(0) / count
    apart = means - mean
    m2 = torch.addcmul(m2s, counts * apart, apart).sum(0)
    return Moments(count, mean, m2, m2 / count)


def inverse_std(var: Tensor, eps: Epsilon) -> Tensor:
    return (var.clamp(min=eps.value) if eps.clamp else var + eps.value).rsqrt()


def affine_map(
    gap: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The output is `(x - origin) * scale + shift`, where `gap` is `origin - mean`."""
    scale = invstd.to(dtype)
    if weight is not None:
        scale = scale * weight.to(dtype)
    shift = gap.to(dtype) * scale
    return scale, shift if bias is None else shift + bias.to(dtype)


def count_batch(running: Running) -> None:
    if running.batches is not None:
        running.batches.add_(1)


def update_running(running: Running, batch: Moments) -> None:
    """Call it outside autograd, after `count_batch`. Fewer than two values leave the buffers as they were."""
    if running.mean is None or running.var is None:
        return
    freedom = batch.size - 1
    rate = freedom.clamp(max=1)
    if running.momentum is not None:
        rate *= running.momentum
    else:  # as in torch, a cumulative average with no counter stands still
        rate = rate * 0 if running.batches is None else rate / running.batches
    keep = 1 - rate
    running.mean.copy_(torch.addcmul(batch.mean * rate, running.mean, keep))
    running.var.copy_(torch.addcmul(batch.m2 * (rate / freedom.clamp(min=1)), running.var, keep))
