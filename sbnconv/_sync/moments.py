"""The per-channel algebra in torch operators, all differentiable and none reading a value on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync.backend import Epsilon, Running, wire_dtype


class Moments(NamedTuple):
    """Of the whole batch. `count` is at least 1, so that it can be divided by."""

    count: Tensor
    mean: Tensor
    var: Tensor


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
    return Moments(count, mean, torch.addcmul(m2s, counts * apart, apart).sum(0) / count)


def inverse_std(var: Tensor, eps: Epsilon) -> Tensor:
    return (var.clamp(min=eps.value) if eps.clamp else var + eps.value).rsqrt()


def affine_map(
    origin: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`scale` and `shift` such that the output is `(x - origin) * scale + shift`."""
    scale = invstd if weight is None else invstd * weight
    shift = (origin - mean) * scale
    return scale.to(origin.dtype), (shift if bias is None else shift + bias).to(origin.dtype)


def count_batch(running: Running) -> None:
    if running.batches is not None:
        running.batches.add_(1)


def update_running(running: Running, batch: Moments) -> None:
    """Call it outside autograd, after `count_batch`. Fewer than two values leave the buffers as they were."""
    if running.mean is None or running.var is None:
        return
    rate = (batch.count > 1).to(batch.count.dtype)
    rate = rate * running.momentum if running.momentum is not None else rate / _batches(running)
    unbiased = batch.var * (batch.count / (batch.count - 1).clamp(min=1))
    for buffer, value in ((running.mean, batch.mean), (running.var, unbiased)):
        buffer.addcmul_(value - buffer, rate)


def _batches(running: Running) -> Tensor | float:
    # Like torch, a cumulative average with no counter stands still.
    return float("inf") if running.batches is None else running.batches
