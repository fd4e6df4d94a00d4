"""The backend in torch operators, for any device.

Each direction allocates one activation and works on it in place. Sums and the output are computed from the
centred input, so that a mean far larger than the spread costs them no precision. A large channels-last input
on the CPU is spared that pass if its means are moderate, as they are in nearly every real model.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync import identity, moments
from sbnconv._sync.backend import KernelSignature, Reduction, Saved, State, Table
from sbnconv._sync.layout import (
    accumulator_dtype,
    cast,
    is_interleaved,
    other_axes,
    per_channel,
    plane_size,
    values_per_channel,
    wire_dtype,
)

# torch's CPU kernel adds float32 values one after another, which is 4% off after 20 million of them.
_MAX_SUM = 2**15
_MAX_PLANE = 8 * _MAX_SUM  # a plane is summed in at least eight lanes
# Saving a pass is worth a few more calls once an activation outgrows the cache, unless its planes are tiny.
_CACHED_VALUES = 2**19
_MIN_PLANE = 32
_MAX_MEAN = 16  # in deviations: up to here, not centring loses no more than torch's own layer does


class Portable(NamedTuple):
    signature: KernelSignature

    def statistics(self, x: Tensor, tag: Tensor) -> tuple[Tensor, Saved]:
        # With a ReLU, backward must repeat the very steps of forward, and it would not know which they were.
        if not self.signature.relu and (sums := _sums_without_centering(x)):
            return moments.pack(values_per_channel(x), *sums, tag), sums[:1]
        origin = moments.rough_mean(x)
        centered = x - per_channel(origin, x)
        total, squares = _sums(centered, centered, torch.zeros_like(origin))
        return moments.pack(values_per_channel(x), origin, total, squares, tag), (origin, centered)

    def normalize(
        self, x: Tensor, z: Tensor | None, packets: Tensor, state: State, reusable: Saved
    ) -> tuple[Tensor, Saved]:
        packets, tag = identity.open_packets(packets)
        batch = moments.merge(packets)
        batch.enter(state.running)
        origin = reusable[0] if reusable else cast(batch.mean, accumulator_dtype(x.dtype))
        table = _tabulate(batch, origin, state, tag)
        if len(reusable) == 1:
            y = _multiply_add(x, table.scale, table.shift - origin * table.scale, torch.empty_like(x))
        else:
            centered = reusable[1] if reusable else x - per_channel(origin, x)
            y = _multiply_add(centered, table.scale, table.shift, out=centered)
        if z is not None:
            y.add_(z)
        if self.signature.relu:
            y.relu_()
        return cast(y, x.dtype), table

    def backward_reduce(self, dy: Tensor, x: Tensor, y: Tensor | None, saved: Saved) -> Reduction:
        table, signature = _as_table(saved), self.signature
        if signature.relu:
            dy = relu_gradient(dy, _before_relu(x, table) if y is None else y)
        total, products = _sums(dy, x, table.origin)
        products.addcmul_(table.rest, total, value=-1)
        packet = cast(torch.cat([total, products, table.tag]), wire_dtype(x.device))
        dweight = cast(products.mul_(table.invstd), signature.weight) if signature.weight else None
        dbias = cast(total, signature.bias) if signature.bias else None
        return Reduction(packet, dweight, dbias, dy if signature.relu else None)

    def backward_elementwise(self, dy: Tensor, masked: bool, x: Tensor, sums: Tensor, saved: Saved) -> Tensor:
        table = _as_table(saved)
        if self.signature.relu and not masked:
            dy = relu_gradient(dy, _before_relu(x, table))
        sums = identity.open_sums(sums, table.tag, self.signature.world_size)
        total, products = cast(sums, table.scale.dtype).chunk(2)
        slope = (products * table.through_var).mul_(table.per_sum)
        # Not centring x saves a pass. The error is no larger than that of rounding x itself.
        offset = (total * table.per_sum).addcmul_(table.origin + table.rest, slope, value=-1)
        dx, scale = torch.empty_like(x, dtype=slope.dtype), per_channel(table.scale, x)
        # A few samples at a time, so that the second pass finds them in the cache.
        pieces = min(x.numel() // (2 * _CACHED_VALUES), len(x)) if x.is_cpu else 0
        for x_piece, dy_piece, out in (
            zip(x.chunk(pieces), dy.chunk(pieces), dx.chunk(pieces), strict=True) if pieces else [(x, dy, dx)]
        ):
            _multiply_add(x_piece, slope, offset, out).addcmul_(dy_piece, scale)
        return cast(dx, x.dtype)


def relu_gradient(dy: Tensor, y: Tensor) -> Tensor:
    """Return `dy`, with 0 wherever `y` is not positive. `y` is the ReLU's input or its output."""
    masked: Tensor = torch.ops.aten.threshold_backward.default(dy, y, 0)
    return masked


def _as_table(saved: Saved) -> Table:
    """A compiled graph carries the table as one tensor."""
    return Table._make([*saved[0][:-1], saved[0][-1, :1]] if len(saved) == 1 else saved)


def _tabulate(batch: moments.BatchMoments, origin: Tensor, state: State, tag: Tensor) -> Table:
    rest, var = cast(batch.mean - origin, origin.dtype), batch.m2 / batch.size
    invstd = cast(moments.inverse_std(var, state.eps), origin.dtype)
    scale, shift = moments.affine_map(rest, invstd, state)
    through_var = invstd * invstd
    if state.eps.clamp:
        through_var *= var >= state.eps.value
    return Table(
        origin, rest, invstd, scale, shift, scale / -batch.size, through_var, cast(tag, origin.dtype)
    )


def _before_relu(x: Tensor, table: Table) -> Tensor:
    """By the very steps of the forward pass, so that no value changes its sign."""
    centered = x - per_channel(table.origin, x)
    return cast(_multiply_add(centered, table.scale, table.shift, out=centered), x.dtype)


def _has_uncached_planes(x: Tensor) -> bool:
    return x.numel() >= _CACHED_VALUES and x.is_cpu and x.is_contiguous() and plane_size(x) >= _MIN_PLANE


def _multiply_add(x: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> Tensor:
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


def _sums_without_centering(x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return an origin and the sums about it in two reads and no write, where that is quicker and precise."""
    is_plain = type(x) is Tensor and x.is_cpu and x.element_size() > 2 and not torch.jit.is_tracing()
    if not is_plain or x.numel() < _CACHED_VALUES or not is_interleaved(x):
        return None
    stretches = x.movedim(1, -1).view(-1, x.shape[1]).split(_MAX_SUM // 4)
    found = [torch.batch_norm_update_stats(stretch, None, None, 0.0) for stretch in stretches]
    origin = found[0][0]
    total, squares = torch.zeros_like(origin), found[0][1] * len(stretches[0])
    for stretch, (mean, var) in zip(stretches[1:], found[1:], strict=True):
        total.add_(mean.sub_(origin), alpha=len(stretch))
        squares.add_(var.addcmul_(mean, mean), alpha=len(stretch))
    is_precise = (origin * origin * (values_per_channel(x) / _MAX_MEAN**2) <= squares).all()
    return (origin, total, squares) if is_precise else None


def _sums(a: Tensor, b: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """Per channel, `sum(a)` and `sum(a * (b - origin))`."""
    # torch's CUDA kernel would round every product and partial sum to the type of its operands.
    a, b = cast(a, origin.dtype), cast(b, origin.dtype)
    if _MAX_SUM >= a.numel() > 0 and a.dim() != 3:  # the common case at small batches, decided quickly
        return _sums_in_one_pass(a, b, origin)
    if a.numel() == 0 or (b.is_contiguous() and plane_size(b) > _MAX_PLANE):
        axes = other_axes(a)
        return a.sum(axes, dtype=origin.dtype), (a * (b - per_channel(origin, b))).sum(axes)
    if _has_uncached_planes(b):
        return _sums_by_plane(a, b, origin)
    # torch knows no 3-D channels-last.
    if b.is_cpu and is_interleaved(b) and (values_per_channel(b) > _MAX_SUM or b.dim() == 3):
        return _sums_by_stretch(a, b, origin)
    return _sums_in_one_pass(a, b, origin)


def _sums_by_stretch(a: Tensor, b: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    a, b = (tensor.movedim(1, -1).view(-1, tensor.shape[1]) for tensor in (a, b))
    pieces = zip(a.split(_MAX_SUM), b.split(_MAX_SUM), strict=True)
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
