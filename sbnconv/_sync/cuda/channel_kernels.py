"""The Triton code for per-channel vectors. Small layers run it inside `kernels`, and others launch it.

It computes in the type of the table, float32 unless the input is float64. float64 is used only to convert a
packet and to subtract two means, since consumer GPUs run it at 1/64 of the speed.

`channel` is a scalar in a planar kernel and a row of channels elsewhere, and results take its shape. An
absent tensor is passed as None, which compiles its code away.
"""

import triton
import triton.language as tl

from sbnconv._sync import identity
from sbnconv._sync.backend import Table

# The rows of the table, which the kernels keep in one tensor.
ORIGIN, REST, INVSTD, SCALE, SHIFT, PER_SUM, THROUGH_VAR, TAG = map(tl.constexpr, range(len(Table._fields)))
TAGS = tl.constexpr(identity.TAGS)

# Only the types of the arguments may select a compiled form, or `Launch` would run the wrong one. So Triton
# must ignore the values of numbers, and the addresses of all but activations, which are always aligned.
kernel = triton.jit(
    do_not_specialize=[
        *("rows", "vectors", "blocks", "splits", "channels", "world_size", "increment", "clamp"),
    ],
    do_not_specialize_on_alignment=[
        *("weight", "bias", "dweight", "dbias", "running_mean", "running_var", "batches"),
        *("table", "packet", "packets", "partials", "sums", "tag", "alarm", "new_mean", "new_var"),
    ],
)


@triton.jit
def _convert(value, dtype: tl.constexpr):
    """There is no direct conversion between float64 and the half types."""
    if value.dtype != tl.float64 or dtype != tl.float64:
        value = value.to(tl.float32)
    return value.to(dtype)


@triton.jit
def _is_finite(value):
    return tl.abs(_convert(value, tl.float64 if value.dtype == tl.float64 else tl.float32)) < float("inf")


@triton.jit
def load_row(table, row: tl.constexpr, channel, channels):
    return tl.load(table + row * channels + channel, channel < channels, other=0.0)


@triton.jit
def _sum_rows(tile):
    """A few rows are added in a fixed order, so that ranks whose kernels differ get the same bits."""
    for _ in tl.static_range(3):
        if tile.shape[0] > 1 and tile.shape[0] <= 8:
            tile = tl.sum(tl.reshape(tile, (2, tile.shape[0] // 2, tile.shape[1])), 0)
    return tl.sum(tile) if tile.shape[1] == 1 else tl.sum(tile, 0, keep_dims=True)


@triton.jit
def _pool(packets, parts, channel, channels, dtype: tl.constexpr, PARTS: tl.constexpr):
    """Of the union of `parts` forward packets: the count, the mean as `origin + rest`, and M2."""
    part = tl.arange(0, PARTS)[:, None]
    packet = packets + part.to(tl.int64) * (2 * channels + 2)
    mask = (part < parts) & (channel < channels)
    counts = tl.load(packet, part < parts, other=0.0).to(dtype)
    means = tl.load(packet + 1 + channel, mask, other=0.0)
    m2s = tl.load(packet + 1 + channels + channel, mask, other=0.0).to(dtype)

    count = _sum_rows(counts)
    shares = counts / tl.maximum(count, 1.0)
    rough = _sum_rows(shares * means.to(dtype))
    apart = (means - rough.to(means.dtype)).to(dtype)
    drift = _sum_rows(shares * apart)
    m2 = _sum_rows(m2s + counts * (apart - drift) * (apart - drift))
    origin = rough + drift
    return count, origin, drift - (origin - rough), m2


@triton.jit
def _blend(buffer, statistic, rate, mask):
    """A buffer's next value, and whether that is finite in the buffer's type."""
    stored: tl.constexpr = buffer.dtype.element_ty
    dtype: tl.constexpr = tl.float64 if stored == tl.float64 else statistic.dtype
    old = _convert(tl.load(buffer, mask, other=0.0), dtype)
    new = _convert((1.0 - rate.to(dtype)) * old + rate.to(dtype) * statistic.to(dtype), stored)
    return new, _is_finite(new)


@triton.jit
def _count(batches, increment):
    if batches is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if tl.program_id(0) == 0:
            tl.store(batches, tl.load(batches) + increment)


@triton.jit
def screen(value, excess, tag, alarm):
    """`value`, or NaN if the ranks' tags differ. Then it also sets the alarm: see `identity`."""
    tl.store(alarm, (excess * TAGS + tag).to(tl.float64), (excess != 0) & (tl.program_id(0) == 0))
    return tl.where(excess != 0, float("nan"), value)


@triton.jit
def merge(
    packets, table, alarm, weight, bias, running_mean, running_var, batches, momentum, increment, eps, clamp,
    world_size, channel, channels, writes, RANKS: tl.constexpr,
):  # fmt: skip
    """Pools the ranks, to origin, scale and shift. If it `writes`, it fills the table and the buffers too."""
    dtype: tl.constexpr = table.dtype.element_ty
    known = channel < channels
    count, origin, rest, m2 = _pool(packets, world_size, channel, channels, dtype, RANKS)
    rank, first_tag = tl.arange(0, RANKS), packets + 2 * channels + 1
    tag = tl.abs(tl.load(first_tag).to(tl.int64))
    tags = tl.load(first_tag + rank.to(tl.int64) * (2 * channels + 2), rank < world_size, other=0.0)
    origin = screen(origin, tl.sum(tl.abs(tags.to(tl.int64))) - world_size * tag, tag, alarm)
    size = tl.maximum(count, 1.0)
    var = m2 / size
    floor = tl.full((), eps, dtype)
    clamped = (var < floor) & (clamp != 0)
    divisor = tl.where(clamp != 0, tl.where(clamped, floor, var), var + floor)
    invstd = 1.0 / (tl.sqrt(divisor) if dtype == tl.float64 else tl.sqrt_rn(divisor))
    invstd = tl.where(divisor == 0, 0.0, invstd)  # a constant channel, with an eps of 0
    scale = invstd
    if weight is not None:
        scale *= _convert(tl.load(weight + channel, known, other=0.0), dtype)
    shift = -rest * scale
    if bias is not None:
        shift += _convert(tl.load(bias + channel, known, other=0.0), dtype)

    if writes:
        column = table + channel
        tl.store(column + ORIGIN * channels, origin, known)
        tl.store(column + REST * channels, rest, known)
        tl.store(column + INVSTD * channels, invstd, known)
        tl.store(column + SCALE * channels, scale, known)
        tl.store(column + SHIFT * channels, shift, known)
        tl.store(column + PER_SUM * channels, -scale / size, known)
        tl.store(column + THROUGH_VAR * channels, tl.where(clamped, 0.0, invstd * invstd), known)
        tl.store(column + TAG * channels, tag.to(dtype), known)
        if running_mean is not None and running_var is not None:
            rate = tl.full((), momentum, dtype)
            mean, mean_fits = _blend(running_mean + channel, origin, rate, known)
            unbiased, var_fits = _blend(running_var + channel, m2 / tl.maximum(count - 1.0, 1.0), rate, known)
            update = (tl.where(known, count, 0.0) > 1.0) & mean_fits & var_fits
            # Several threads hold each channel, and all must read the old value before one overwrites it.
            tl.debug_barrier()
            tl.store(running_mean + channel, mean, update)
            tl.store(running_var + channel, unbiased, update)
    _count(batches, increment)
    return origin, scale, shift


@triton.jit
def store_moments(packet, count, first, mean, m2, tag, channel, channels):
    """This rank's forward packet, from a `mean` that is measured from `first`."""
    tl.store(packet + channel, count.to(tl.float64), channel == 0)
    tl.store(packet + 1 + channel, first.to(tl.float64) + mean.to(tl.float64), channel < channels)
    tl.store(packet + 1 + channels + channel, m2, channel < channels)
    tl.store(packet + 1 + 2 * channels + channel, tl.load(tag), channel == 0)


@triton.jit
def store_gradient(total, product, packet, table, dweight, dbias, channel, channels):
    """This rank's backward packet and its share of the parameters' gradients, from sums about the origin."""
    known = channel < channels
    product -= total * load_row(table, REST, channel, channels)
    tl.store(packet + channel, total, known)
    tl.store(packet + channels + channel, product, known)
    tl.store(packet + 2 * channels + channel, load_row(table, TAG, channel, channels), channel == 0)
    if dweight is not None:
        gradient = product * load_row(table, INVSTD, channel, channels)
        tl.store(dweight + channel, _convert(gradient, dweight.dtype.element_ty), known)
    if dbias is not None:
        tl.store(dbias + channel, _convert(total, dbias.dtype.element_ty), known)


@kernel
def pack_moments(
    partials, packet, tag, channels: tl.int64, rows: tl.int64, SPLITS: tl.constexpr, COLS: tl.constexpr
):
    """This rank's forward packet. The row after the partial packets has the point they are measured from."""
    channel = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    _, origin, rest, m2 = _pool(partials, SPLITS, channel, channels, partials.dtype.element_ty, SPLITS)
    first = tl.load(partials + SPLITS * (2 * channels + 2) + channel, channel < channels, other=0.0)
    store_moments(packet, rows, first, origin + rest, m2, tag, channel, channels)


@kernel
def merge_moments(
    packets, table, alarm, weight, bias, running_mean, running_var, batches,
    momentum: tl.float64, increment: tl.int32, eps: tl.float64, clamp: tl.int32,
    channels: tl.int64, world_size: tl.int32, RANKS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    channel = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    merge(
        packets, table, alarm, weight, bias, running_mean, running_var, batches, momentum, increment, eps,
        clamp, world_size, channel, channels, True, RANKS,
    )  # fmt: skip


@kernel
def pack_gradient(
    partials, packet, table, dweight, dbias, channels: tl.int64, SPLITS: tl.constexpr, COLS: tl.constexpr
):
    channel = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    first = partials + tl.arange(0, SPLITS)[:, None] * (2 * channels) + channel
    total = _sum_rows(tl.load(first, channel < channels, other=0.0))
    product = _sum_rows(tl.load(first + channels, channel < channels, other=0.0))
    store_gradient(total, product, packet, table, dweight, dbias, channel, channels)


@kernel
def store_finite(
    new_mean, new_var, running_mean, running_var, batches, increment: tl.int32, channels: tl.int64,
    COLS: tl.constexpr,
):  # fmt: skip
    """`running.store` for a fixed momentum, after torch's BatchNorm has updated copies of the buffers."""
    channel = tl.program_id(0) * COLS + tl.arange(0, COLS)
    known = channel < channels
    mean = _convert(tl.load(new_mean + channel, known, other=0.0), running_mean.dtype.element_ty)
    var = _convert(tl.load(new_var + channel, known, other=0.0), running_var.dtype.element_ty)
    finite = known & _is_finite(mean) & _is_finite(var)
    tl.store(running_mean + channel, mean, finite)
    tl.store(running_var + channel, var, finite)
    _count(batches, increment)
