"""Synchronised BatchNorm in autograd's own operators: slower than `function`, differentiable to any order."""

from collections.abc import Callable

from torch import Tensor

from sbnconv._sync import moments
from sbnconv._sync.backend import Epsilon
from sbnconv._sync.layout import other_axes, per_channel, values_per_channel


def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Epsilon, gather: Callable[[Tensor], Tensor]
) -> tuple[Tensor, moments.Moments]:
    """`gather` joins everyone's packets, and must itself be differentiable."""
    origin, axes, count = moments.rough_mean(x.detach()), other_axes(x), values_per_channel(x)
    centered = x - per_channel(origin, x)
    packet = moments.pack(count, origin, centered.sum(axes), (centered * centered).sum(axes))
    batch = moments.merge(gather(packet))
    rest, invstd = batch.mean - origin, moments.inverse_std(batch.m2 / batch.size, eps)
    scale, shift = moments.affine_map(rest.to(origin.dtype), invstd.to(origin.dtype), weight, bias)
    y = centered * per_channel(scale, x) + per_channel(shift, x)
    return y.to(x.dtype), batch
