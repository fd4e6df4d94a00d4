"""The Triton kernels that walk the activation (see `tiling`). `|` is the exchange:

    forward     welford, (pack_moments) | (merge_moments), normalize
    backward    reduce_gradient, (pack_gradient) | input_gradient

A small layer needs no `pack_` kernel. Up to a medium one on few ranks, `merge_and_normalize` stands for two.
Those in brackets are in `channel_kernels`. Programs write partial results to rows of their own, so there are
no atomics and the order of every sum is fixed.

The compiler is told not to fuse multiplications with additions, so that an expression gives the same bits in
every kernel; the loops ask for it by name. They are `while` loops because Triton 3.6 cannot interpret a
run-time `range` under numpy 2.4.
"""

import triton
import triton.language as tl

from sbnconv._sync.cuda.channel_kernels import (
    ORIGIN,
    PER_SUM,
    REST,
    SCALE,
    SHIFT,
    TAG,
    THROUGH_VAR,
    kernel,
    load_row,
    merge,
    screen,
    store_gradient,
    store_moments,
)


@triton.jit
def _place(blocks, vectors, channels, PLANAR: tl.constexpr, VECTOR: tl.constexpr, COLS: tl.constexpr):
    """This program's split, its channel (planar) or [1, COLS] channels, and the number of channels."""
    program = tl.program_id(0).to(tl.int64)  # and so is every offset that follows from it
    # A scalar: from a [1, 1] tensor, Triton 3.6 takes a layout that puts the whole tile in every thread.
    channel = program % blocks
    if not PLANAR:
        channel = channel * COLS + tl.arange(0, COLS)[None, :]
        channels = vectors * VECTOR  # the same number, in a form whose alignment the compiler can see
    return program // blocks, channel, channels


@triton.jit
def _tile(
    start, channel, rows, vectors, channels, PLANAR: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr
):
    """The offsets and the mask of the tile that begins at row `start`."""
    lane = tl.arange(0, ROWS)[:, None]
    mask = lane < tl.minimum(rows - start, ROWS).to(tl.int32)
    if PLANAR:
        # The sample of row `start + lane`, without a 64-bit division in every lane.
        span = tl.minimum(vectors, ROWS).to(tl.int32)
        to_next = tl.minimum(vectors - start % vectors, ROWS).to(tl.int32)
        sample = start // vectors + (lane // span + (lane % span >= to_next).to(tl.int32))
        skipped = (sample * (channels - 1) + channel) * vectors
        offsets = (skipped + start + lane) * VECTOR + tl.arange(0, VECTOR)[None, :]
    else:
        offsets = (start + lane) * channels + channel
        mask = mask & (channel < channels)
    return offsets, mask


@triton.jit
def _fold(tile, PLANAR: tl.constexpr):
    """Sums a tile down to one value per channel."""
    return tl.sum(tile) if PLANAR else tl.sum(tile, 0, keep_dims=True)


@triton.jit
def _write_output(
    x, z, y, origin, scale, shift, split, channel, rows, vectors, splits, channels,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """`y = relu(bn(x) + z)`."""
    start = split * ROWS
    while start < rows:
        offsets, mask = _tile(start, channel, rows, vectors, channels, PLANAR, VECTOR, ROWS)
        value = tl.fma(tl.load(x + offsets, mask).to(origin.dtype) - origin, scale, shift)
        if z is not None:
            value += tl.load(z + offsets, mask).to(origin.dtype)
        if RELU:
            value = tl.where(value < 0, 0.0, value)  # keeps NaN, which tl.maximum may not
        tl.store(y + offsets, value, mask)
        start += splits * ROWS


@kernel
def welford(
    x, packet, partials, tag,
    rows: tl.int64, vectors: tl.int64, blocks: tl.int32, splits: tl.int64, channels: tl.int64,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """The forward `packet`, or else one row of `partials` per split.

    Each lane runs Welford's update, and the lanes are pooled at the end.
    """
    dtype: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    split, channel, channels = _place(blocks, vectors, channels, PLANAR, VECTOR, COLS)
    known = channel < channels
    # Measuring from the channel's first value keeps the running means small, and so precise.
    first = tl.load(x + (channel * vectors * VECTOR if PLANAR else channel), known & (rows > 0), other=0.0)
    first = first.to(dtype)

    means = tl.zeros((ROWS, COLS), dtype)
    m2s = tl.zeros((ROWS, COLS), dtype)
    steps = tl.zeros((), dtype)
    start = split * ROWS
    while start < rows:
        offsets, mask = _tile(start, channel, rows, vectors, channels, PLANAR, VECTOR, ROWS)
        value = tl.load(x + offsets, mask, other=0.0).to(dtype) - first
        steps += 1.0
        delta = tl.where(mask, value - means, 0.0)
        means = tl.fma(delta, 1.0 / steps, means)
        m2s = tl.fma(delta, value - means, m2s)
        start += splits * ROWS

    # Only the last tile can have been cut short.
    last_row = start - splits * ROWS + tl.arange(0, ROWS)[:, None]
    counts = tl.where(last_row < rows, steps, tl.maximum(steps - 1.0, 0.0))
    count = tl.sum(counts) * (VECTOR if PLANAR else 1)
    mean = _fold(counts * means, PLANAR) / tl.maximum(count, 1.0)
    m2 = _fold(m2s + counts * (means - mean) * (means - mean), PLANAR)

    if packet is not None:
        store_moments(packet, rows * (VECTOR if PLANAR else 1), first, mean, m2, tag, channel, channels)
    else:
        row = partials + split * (2 * channels + 2)
        tl.store(row + channel, count, channel == 0)
        tl.store(row + 1 + channel, mean, known)
        tl.store(row + 1 + channels + channel, m2, known)
        tl.store(partials + splits * (2 * channels + 2) + channel, first, known & (split == 0))


@kernel
def normalize(
    x, z, y, table,
    rows: tl.int64, vectors: tl.int64, blocks: tl.int32, splits: tl.int64, channels: tl.int64,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    split, channel, channels = _place(blocks, vectors, channels, PLANAR, VECTOR, COLS)
    origin = load_row(table, ORIGIN, channel, channels)
    scale = load_row(table, SCALE, channel, channels)
    shift = load_row(table, SHIFT, channel, channels)
    _write_output(
        x, z, y, origin, scale, shift, split, channel, rows, vectors, splits, channels,
        PLANAR, VECTOR, ROWS, RELU,
    )  # fmt: skip


@kernel
def merge_and_normalize(
    x, z, y, packets, table, alarm, weight, bias, running_mean, running_var, batches,
    momentum: tl.float64, increment: tl.int32, eps: tl.float64, clamp: tl.int32,
    rows: tl.int64, vectors: tl.int64, blocks: tl.int32, splits: tl.int64, channels: tl.int64,
    world_size: tl.int32, PLANAR: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    RELU: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    """Every program pools the ranks for its own channels. The first split of each also stores the results."""
    split, channel, channels = _place(blocks, vectors, channels, PLANAR, VECTOR, COLS)
    origin, scale, shift = merge(
        packets, table, alarm, weight, bias, running_mean, running_var, batches, momentum, increment, eps,
        clamp, world_size, channel, channels, split == 0, RANKS,
    )  # fmt: skip
    _write_output(
        x, z, y, origin, scale, shift, split, channel, rows, vectors, splits, channels,
        PLANAR, VECTOR, ROWS, RELU,
    )  # fmt: skip


@kernel
def reduce_gradient(
    dy, x, y, masked_dy, table, packet, partials, dweight, dbias,
    rows: tl.int64, vectors: tl.int64, blocks: tl.int32, splits: tl.int64, channels: tl.int64,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    RECOMPUTE: tl.constexpr,
):  # fmt: skip
    """The backward `packet` and the parameters' gradients, or else one row of `partials` per split.

    A ReLU's mask is recomputed from `x`, or after a residual read from `y`. Then `masked_dy` is both the
    residual's gradient and the input of `input_gradient`, which saves reading `y` again.
    """
    split, channel, channels = _place(blocks, vectors, channels, PLANAR, VECTOR, COLS)
    origin = load_row(table, ORIGIN, channel, channels)
    if RECOMPUTE:
        scale = load_row(table, SCALE, channel, channels)
        shift = load_row(table, SHIFT, channel, channels)
    totals = tl.zeros((ROWS, COLS), origin.dtype)
    products = tl.zeros((ROWS, COLS), origin.dtype)
    start = split * ROWS
    while start < rows:
        offsets, mask = _tile(start, channel, rows, vectors, channels, PLANAR, VECTOR, ROWS)
        grad = tl.load(dy + offsets, mask, other=0.0).to(origin.dtype)
        centered = tl.load(x + offsets, mask, other=0.0).to(origin.dtype) - origin
        if RECOMPUTE:
            grad = tl.where(tl.fma(centered, scale, shift) <= 0, 0.0, grad)
        if y is not None:
            grad = tl.where(tl.load(y + offsets, mask).to(origin.dtype) <= 0, 0.0, grad)
            tl.store(masked_dy + offsets, grad, mask)
        totals += grad
        products = tl.fma(grad, centered, products)
        start += splits * ROWS
    total, product = _fold(totals, PLANAR), _fold(products, PLANAR)
    if packet is not None:
        store_gradient(total, product, packet, table, dweight, dbias, channel, channels)
    else:
        row = partials + split * (2 * channels)
        tl.store(row + channel, total, channel < channels)
        tl.store(row + channels + channel, product, channel < channels)


@kernel
def input_gradient(
    dy, x, dx, table, sums, alarm, world_size: tl.int32,
    rows: tl.int64, vectors: tl.int64, blocks: tl.int32, splits: tl.int64, channels: tl.int64,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    RECOMPUTE: tl.constexpr,
):  # fmt: skip
    """`dx = dy * scale + (x - origin) * slope + offset`, from the sum of all ranks' backward packets."""
    split, channel, channels = _place(blocks, vectors, channels, PLANAR, VECTOR, COLS)
    origin = load_row(table, ORIGIN, channel, channels)
    scale = load_row(table, SCALE, channel, channels)
    per_sum = load_row(table, PER_SUM, channel, channels)
    total = load_row(sums, 0, channel, channels).to(origin.dtype)
    product = load_row(sums, 1, channel, channels).to(origin.dtype)
    slope = product * load_row(table, THROUGH_VAR, channel, channels) * per_sum
    offset = total * per_sum - slope * load_row(table, REST, channel, channels)
    tag = tl.load(table + TAG * channels).to(tl.int64)
    offset = screen(offset, tl.load(sums + 2 * channels).to(tl.int64) - world_size * tag, tag, alarm)
    if RECOMPUTE:
        shift = load_row(table, SHIFT, channel, channels)
    start = split * ROWS
    while start < rows:
        offsets, mask = _tile(start, channel, rows, vectors, channels, PLANAR, VECTOR, ROWS)
        grad = tl.load(dy + offsets, mask).to(origin.dtype)
        centered = tl.load(x + offsets, mask).to(origin.dtype) - origin
        if RECOMPUTE:
            grad = tl.where(tl.fma(centered, scale, shift) <= 0, 0.0, grad)
        tl.store(dx + offsets, tl.fma(grad, scale, tl.fma(centered, slope, offset)), mask)
        start += splits * ROWS
