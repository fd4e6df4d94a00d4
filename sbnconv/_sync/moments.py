"""The per-channel algebra in torch operators, all differentiable and none reading a value on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync import running as running_statistics
from sbnconv._sync.backend import Epsilon
from sbnconv._sync.dtypes import accumulator_dtype, cast, wire_dtype
from sbnconv._sync.layout import other_axes
from sbnconv._sync.running import Running


class Moments(NamedTuple):
    """Of the whole batch. `size` is at least 1, so that it can be divided by."""

    size: Tensor
    mean: Tensor
    m2: Tensor


def rough_mean(x: Tensor) -> Tensor:
    """A point to measure from: the mean of an eighth of the batch is within 3 deviations of the true one."""
    if x.numel() == 0:
        return x.sum(other_axes(x), dtype=accumulator_dtype(x.dtype))
    return x[: (x.shape[0] + 7) // 8].mean(other_axes(x), dtype=accumulator_dtype(x.dtype))


def pack(count: int, origin: Tensor, total: Tensor, squares: Tensor) -> Tensor:
    """The forward packet, from the sums of `x - origin` and of its square. `origin` is near the mean."""
    total, share = cast(total, wire_dtype(total)), 1 / max(count, 1)
    mean = torch.add(origin, total, alpha=share)
    m2 = torch.addcmul(squares, total, total, value=-share)
    return torch.cat([total.new_full((1,), count), mean, m2]).unsqueeze(0)


def unpack(packets: Tensor) -> tuple[Tensor, ...]:
    """The counts, means and M2s of forward packets, with a row for each rank."""
    channels = packets.shape[1] // 2
    return packets.split_with_sizes([1, channels, channels], 1)


def merge(packets: Tensor) -> Moments:
    """Pools one packet per rank. Differences of means are squared, never the means, so nothing cancels."""
    counts, means, m2s = unpack(packets)
    size = counts.sum().clamp_min(1)
    mean = (counts * means).sum(0) / size
    apart = means - mean
    return Moments(size, mean, torch.addcmul(m2s, counts * apart, apart).sum(0))


def inverse_std(var: Tensor, eps: Epsilon) -> Tensor:
    return (var.clamp_min(eps.value) if eps.clamp else var + eps.value).rsqrt()


def affine_map(
    rest: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output is `(x - origin) * scale + shift`, where `rest` is `mean - origin`."""
    scale = invstd if weight is None else invstd * cast(weight, invstd.dtype)
    if bias is None:
        return scale, -rest * scale
    return scale, torch.addcmul(cast(bias, invstd.dtype), rest, scale, value=-1)


def update_running(running: Running, batch: Moments) -> None:
    """Fewer than two values have no finite unbiased variance, so they too leave the buffers as they were."""
    if running.mean is not None and running.var is not None:
        running_statistics.update(running, batch.mean, batch.m2 / (batch.size - 1))
