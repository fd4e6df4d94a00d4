"""The backend in torch operators, for any device and for torch.compile.

Each direction allocates one activation and works on it in place. Sums and the output are computed from the
centred input, so that a mean far larger than the spread costs them no precision.
"""

import torch
from torch import Tensor

from sbnconv._sync import moments
from sbnconv._sync.backend import Epsilon, Reduction, Running, Saved
from sbnconv._sync.layout import is_interleaved, other_axes, per_channel, plane_size, values_per_channel

# torch's CPU kernel adds float32 values one after another, which is 4% off after 20 million of them.
_LONGEST_SUM = 2**15
_LARGEST_PLANE = 8 * _LONGEST_SUM  # a plane is summed in at least eight lanes
# Saving a pass is worth a few more calls once an activation outgrows the cache, unless its planes are tiny.
_CACHED_VALUES = 2**19
_SMALLEST_PLANE = 32


class Portable:
    def statistics(self, x: Tensor, running: Running) -> tuple[Tensor, tuple[Tensor, Tensor, torch.dtype]]:
        moments.count_batch(running)
        origin = moments.rough_mean(x)
        centered = x - per_channel(origin, x)
        total, squares = _sums(centered, centered, torch.zeros_like(origin))
        return moments.pack(values_per_channel(x), origin, total, squares), (centered, origin, x.dtype)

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
    ) -> tuple[Tensor, Saved]:
        centered, origin, dtype = prepared
        batch = moments.merge(packets)
        moments.update_running(running, batch)
        invstd, gap = moments.inverse_std(batch.var, eps), origin - batch.mean
        scale, shift = moments.affine_map(gap, invstd, weight, bias, origin.dtype)
        through_var = invstd * invstd
        if eps.clamp:
            through_var = through_var * (batch.var >= eps.value)
        y = _multiply_add(centered, scale, shift, in_place=True)
        if z is not None:
            y.add_(z)
        if relu:
            y.relu_()
        return _cast(y, dtype), (origin, gap, invstd, scale, batch.mean, batch.size, through_var)

    def backward_reduce(
        self,
        dy: Tensor,
        x: Tensor,
        relu_output: Tensor | None,
        saved: Saved,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Reduction:
        origin, gap, invstd = saved[:3]
        if relu_output is not None:
            dy = torch.ops.aten.threshold_backward.default(dy, relu_output, 0)
        total, products = _sums(dy, x, origin)
        wide_total = total.to(gap.dtype)
        products = torch.addcmul(products, gap, wide_total)
        dweight = None if weight is None else (products * invstd).to(weight.dtype)
        dbias = None if bias is None else _cast(total, bias.dtype)
        return Reduction(dy, torch.cat([wide_total, products]), dweight, dbias)

    def backward_elementwise(self, dy: Tensor, x: Tensor, packets: Tensor, saved: Saved) -> Tensor:
        scale, mean, count, through_var = saved[3:]
        total, products = packets.sum(0).chunk(2)
        factor = scale / -count
        slope = products * through_var * factor
        # Not centring x saves a pass. The error is no larger than that of rounding x itself.
        offset = torch.addcmul(total * factor, mean, slope, value=-1)
        dx = _multiply_add(x, slope.to(scale.dtype), offset.to(scale.dtype), in_place=False)
        return _cast(dx.addcmul_(dy, per_channel(scale, x)), x.dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _has_uncached_planes(x: Tensor) -> bool:
    return x.is_cpu and x.is_contiguous() and x.numel() >= _CACHED_VALUES and plane_size(x) >= _SMALLEST_PLANE


def _multiply_add(x: Tensor, scale: Tensor, shift: Tensor, in_place: bool) -> Tensor:
    if torch.compiler.is_compiling():
        return x * per_channel(scale, x) + per_channel(shift, x)
    out = x if in_place else torch.empty_like(x, dtype=scale.dtype)
    if _has_uncached_planes(x) and x.dtype == out.dtype:
        # One vectorised pass: a BatchNorm in eval mode whose mean is 0 and whose variance is 1.
        statistics = (torch.zeros_like(scale), torch.ones_like(scale))
        results = (out, scale.new_empty(0), scale.new_empty(0))
        return torch.native_batch_norm(x, scale, shift, *statistics, False, 0.0, 0.0, out=results)[0]
    scale, shift = per_channel(scale, x), per_channel(shift, x)
    if is_interleaved(x):
        return torch.addcmul(shift, x, scale, out=out)
    # Two passes, but vectorised: addcmul is not when two of its operands are constant along a plane.
    return torch.mul(x, scale, out=out).add_(shift)


def _sums(a: Tensor, b: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """Per channel, `sum(a)` and `sum(a * (b - origin))`."""
    if (
        torch.compiler.is_compiling()
        or a.numel() == 0
        or (b.is_contiguous() and plane_size(b) > _LARGEST_PLANE)
    ):
        axes = other_axes(a)
        return a.sum(axes, dtype=origin.dtype), (a * (b - per_channel(origin, b))).sum(axes)
    if _has_uncached_planes(b):
        return _sums_by_plane(a, b, origin)
    # torch knows no 3-D channels-last.
    if b.is_cpu and is_interleaved(b) and (values_per_channel(b) > _LONGEST_SUM or b.dim() == 3):
        return _sums_by_stretch(a, b, origin)
    return _sums_in_one_pass(a, b, origin)


def _sums_by_stretch(a: Tensor, b: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    a, b = (tensor.movedim(1, -1).view(-1, tensor.shape[1]) for tensor in (a, b))
    pieces = zip(a.split(_LONGEST_SUM), b.split(_LONGEST_SUM), strict=True)
    totals, products = zip(*(_sums_in_one_pass(*piece, origin) for piece in pieces), strict=True)
    return torch.stack(totals).sum(0), torch.stack(products).sum(0)


def _sums_by_plane(a: Tensor, b: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """With each plane as a channel, the kernel reads memory in order instead of leaping between samples."""
    batch, channels = b.shape[:2]
    a, b = (tensor.view(1, batch * channels, -1) for tensor in (a, b))
    totals, products = _sums_in_one_pass(a, b, origin.expand(batch, channels).reshape(-1))
    return totals.view(batch, channels).sum(0), products.view(batch, channels).sum(0)


def _sums_in_one_pass(a: Tensor, b: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """They are the parameter gradients of a BatchNorm whose mean is `origin` and whose variance is 1."""
    ones = torch.ones_like(origin)
    _, products, total = torch.ops.aten.native_batch_norm_backward.default(
        a, b, ones, None, None, origin, ones, True, 0.0, [False, True, True]
    )
    return total, products
