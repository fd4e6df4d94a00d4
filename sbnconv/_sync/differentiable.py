"""Synchronised BatchNorm in autograd's own operators: slower than `function`, differentiable to any order."""

from collections.abc import Callable

from torch import Tensor

from sbnconv._sync import moments
from sbnconv._sync.backend import Epsilon, accumulator_dtype
from sbnconv._sync.layout import other_axes, per_channel, values_per_channel


def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Epsilon, gather: Callable[[Tensor], Tensor]
) -> tuple[Tensor, moments.Moments]:
    """`gather` stacks everyone's packets, and must itself be differentiable."""
    dtype, axes, count = accumulator_dtype(x.dtype), other_axes(x), values_per_channel(x)
    origin = x.detach().sum(axes, dtype=dtype) / max(count, 1)
    centered = x - per_channel(origin, x)
    packet = moments.pack(count, origin, centered.sum(axes), (centered * centered).sum(axes))
    batch = moments.merge(gather(packet))
    scale, shift = moments.affine_map(origin, batch.mean, moments.inverse_std(batch.var, eps), weight, bias)
    y = centered * per_channel(scale, x) + per_channel(shift, x)
    return y.to(x.dtype), batch
