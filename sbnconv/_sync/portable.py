"""The backend in torch operators, for any device and for torch.compile.

torch's BatchNorm kernels are borrowed for the passes over an activation: they do in one pass what the
general operators do in several.
"""

import torch
from torch import Tensor

from sbnconv._sync import moments
from sbnconv._sync.backend import Epsilon, Reduction, Running, accumulator_dtype
from sbnconv._sync.layout import is_interleaved, other_axes, per_channel, values_per_channel


class Portable:
    def statistics(self, x: Tensor, running: Running) -> tuple[Tensor, tuple[Tensor, Tensor, torch.dtype]]:
        moments.count_batch(running)
        count = values_per_channel(x)
        origin = x.sum(other_axes(x), dtype=accumulator_dtype(x.dtype)) / max(count, 1)
        centered = x - per_channel(origin, x)
        total, squares = _sums(centered, centered, torch.zeros_like(origin))
        return moments.pack(count, origin, total, squares), (centered, origin, x.dtype)

    def normalize(
        self,
        prepared: tuple[Tensor, Tensor, torch.dtype],
        packets: Tensor,
        z: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        eps: Epsilon,
        relu: bool,
    ) -> tuple[Tensor, Tensor]:
        centered, origin, dtype = prepared
        batch = moments.merge(packets)
        moments.update_running(running, batch)
        invstd = moments.inverse_std(batch.var, eps)
        scale, shift = moments.affine_map(origin, batch.mean, invstd, weight, bias)
        y = centered.mul_(per_channel(scale, centered)).add_(per_channel(shift, centered))
        if z is not None:
            y.add_(z)
        if relu:
            y.relu_()
        through_var = invstd * invstd
        if eps.clamp:
            through_var = through_var * (batch.var >= eps.value)
        return y.to(dtype), torch.stack([batch.mean, invstd, through_var, batch.count.expand_as(invstd)])

    def backward_reduce(
        self,
        dy: Tensor,
        x: Tensor,
        relu_output: Tensor | None,
        stats: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Reduction:
        mean, invstd, _, _ = stats.unbind()
        if relu_output is not None:
            dy = torch.ops.aten.threshold_backward(dy, relu_output, 0)
        origin = mean.to(accumulator_dtype(x.dtype))
        total, products = _sums(dy, x, origin)
        products = torch.addcmul(products, origin - mean, total)
        dweight = None if weight is None else (products * invstd).to(weight.dtype)
        dbias = None if bias is None else total.to(bias.dtype)
        return Reduction(dy, torch.cat([total, products]), dweight, dbias)

    def backward_elementwise(
        self, dy: Tensor, x: Tensor, packets: Tensor, stats: Tensor, weight: Tensor | None
    ) -> Tensor:
        mean, invstd, through_var, count = stats.unbind()
        dtype = accumulator_dtype(x.dtype)
        origin = mean.to(dtype)
        scale = invstd if weight is None else invstd * weight
        offset, slope = (packets.sum(0).view(2, -1) * (scale / -count)).unbind()
        slope = slope * through_var
        offset = torch.addcmul(offset, origin - mean, slope)
        dx = x - per_channel(origin, x)
        dx.mul_(per_channel(slope.to(dtype), x)).add_(per_channel(offset.to(dtype), x))
        return dx.addcmul_(dy, per_channel(scale.to(dtype), x)).to(x.dtype)


def _sums(a: Tensor, b: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """Per channel, `sum(a)` and `sum(a * (b - origin))`."""
    if torch.compiler.is_compiling() or a.numel() == 0:
        axes = other_axes(a)
        return a.sum(axes, dtype=origin.dtype), (a * (b - per_channel(origin, b))).sum(axes)
    if is_interleaved(b):
        a, b = (tensor.movedim(1, -1).reshape(-1, len(origin)) for tensor in (a, b))
    ones = torch.ones_like(origin)
    _, products, total = torch.ops.aten.native_batch_norm_backward(
        a, b, ones, None, None, origin, ones, True, 0.0, [False, True, True]
    )
    return total, products
