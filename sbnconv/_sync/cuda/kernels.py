"""The Triton kernels: four launches each way, with the collective between the second and the third.

    forward     welford -> pack_moments | merge_moments -> normalize
    backward    reduce_gradient -> pack_gradient | merge_gradient -> input_gradient

The first and last of each walk the activation (see `tiling`), in float32 or float64. The middle two handle
per-channel vectors in float64. Programs write partial results to rows of their own, so there are no atomics
and the order of every sum is fixed. An absent tensor is passed as None, which compiles its code away.

Loops are `while` loops because Triton 3.6 cannot interpret a run-time `range` under numpy 2.4.
"""

import triton
import triton.language as tl

# Rows of `stats`, the table that forward leaves for backward. The mean is kept as a rounded value and the
# remainder, so that a mean far larger than the spread loses nothing in float32.
MEAN = tl.constexpr(0)
MEAN_REST = tl.constexpr(1)
INVSTD = tl.constexpr(2)
PER_VALUE = tl.constexpr(3)  # 1 / count
THROUGH_VAR = tl.constexpr(4)  # invstd^2, or 0 where the variance is clamped
SCALE = tl.constexpr(5)
SHIFT = tl.constexpr(6)
STATS_ROWS = 7

# Sizes, and the alignment of small vectors, must not select a variant: `self_check` would never see it.
_kernel = triton.jit(
    do_not_specialize=["rows", "vectors", "blocks", "splits", "channels", "parts", "relu", "clamp"],
    do_not_specialize_on_alignment=["weight", "bias", "running_mean", "running_var", "batches"],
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
def _load_wide(pointer, mask):
    """Loads values of any floating type as float64."""
    value = tl.load(pointer, mask, other=0.0)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value.to(tl.float64)


@triton.jit
def _store_wide(pointer, value, mask):
    """Stores float64 values as any floating type. There is no direct conversion to the half types."""
    if pointer.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    tl.store(pointer, value, mask)


@triton.jit
def _pool(packets, parts, channel, channels, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The count, mean and M2 of the union of `parts` forward packets."""
    counts = tl.zeros((ROWS, 1), tl.float64)
    totals = tl.zeros((ROWS, COLS), tl.float64)
    start = 0
    while start < parts:
        part = start + tl.arange(0, ROWS)[:, None]
        packet = packets + part * (2 * channels + 1)
        n = tl.load(packet, part < parts, other=0.0)
        counts += n
        totals += n * tl.load(packet + 1 + channel, (part < parts) & (channel < channels), other=0.0)
        start += ROWS
    count = tl.sum(counts, 0, keep_dims=True)
    mean = tl.sum(totals, 0, keep_dims=True) / tl.maximum(count, 1.0)

    m2s = tl.zeros((ROWS, COLS), tl.float64)
    start = 0
    while start < parts:
        part = start + tl.arange(0, ROWS)[:, None]
        packet = packets + part * (2 * channels + 1)
        mask = (part < parts) & (channel < channels)
        apart = tl.load(packet + 1 + channel, mask, other=0.0) - mean
        m2s += tl.load(packet, part < parts, other=0.0) * apart * apart
        m2s += tl.load(packet + 1 + channels + channel, mask, other=0.0)
        start += ROWS
    return count, mean, tl.sum(m2s, 0, keep_dims=True)


@triton.jit
def _add_up(packets, parts, channel, channels, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Both halves of the sum of `parts` backward packets."""
    totals = tl.zeros((ROWS, COLS), tl.float64)
    products = tl.zeros((ROWS, COLS), tl.float64)
    start = 0
    while start < parts:
        part = start + tl.arange(0, ROWS)[:, None]
        first = packets + part * (2 * channels) + channel
        mask = (part < parts) & (channel < channels)
        totals += tl.load(first, mask, other=0.0)
        products += tl.load(first + channels, mask, other=0.0)
        start += ROWS
    return tl.sum(totals, 0, keep_dims=True), tl.sum(products, 0, keep_dims=True)


@_kernel
def welford(
    x, partials, rows: tl.int64, vectors: tl.int64, blocks, splits: tl.int64, channels,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """One forward packet per split. Each lane runs Welford's update, and the lanes are pooled at the end."""
    dtype: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    split, channel, channels = _place(blocks, vectors, channels, PLANAR, VECTOR, COLS)
    known = channel < channels
    # Measuring from the channel's first value keeps the running means small, and so precise.
    first = channel * vectors * VECTOR if PLANAR else channel
    origin = tl.load(x + first, known & (rows > 0), other=0.0).to(dtype)

    means = tl.zeros((ROWS, COLS), dtype)
    m2s = tl.zeros((ROWS, COLS), dtype)
    steps = tl.zeros((), dtype)
    start = split * ROWS
    while start < rows:
        offsets, mask = _tile(start, channel, rows, vectors, channels, PLANAR, VECTOR, ROWS)
        value = tl.load(x + offsets, mask, other=0.0).to(dtype) - origin
        steps += 1.0
        delta = tl.where(mask, value - means, 0.0)
        means += delta * (1.0 / steps)
        m2s += delta * (value - means)
        start += splits * ROWS

    # Only the last tile can have been cut short.
    last_row = start - splits * ROWS + tl.arange(0, ROWS)[:, None]
    counts = tl.where(last_row < rows, steps, tl.maximum(steps - 1.0, 0.0))
    count = tl.sum(counts.to(tl.int64)) * (VECTOR if PLANAR else 1)
    mean = _fold(counts * means, PLANAR) / tl.maximum(count, 1).to(dtype)
    m2 = _fold(m2s + counts * (means - mean) * (means - mean), PLANAR)

    packet = partials + split * (2 * channels + 1)
    tl.store(packet + channel, count.to(tl.float64), channel == 0)
    tl.store(packet + 1 + channel, origin.to(tl.float64) + mean.to(tl.float64), known)
    tl.store(packet + 1 + channels + channel, m2.to(tl.float64), known)


@_kernel
def pack_moments(partials, packet, batches, parts, channels, ROWS: tl.constexpr, COLS: tl.constexpr):
    """This rank's forward packet. Counts the batch here, as every program of `merge_moments` reads that."""
    channel = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    count, mean, m2 = _pool(partials, parts, channel, channels, ROWS, COLS)
    tl.store(packet + channel, count, channel == 0)
    tl.store(packet + 1 + channel, mean, channel < channels)
    tl.store(packet + 1 + channels + channel, m2, channel < channels)
    if batches is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if tl.program_id(0) == 0:
            tl.store(batches, tl.load(batches) + 1)


@_kernel
def merge_moments(
    packets, stats, weight, bias, running_mean, running_var, batches,
    momentum: tl.float64, eps: tl.float64, clamp, parts, channels, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Pools the ranks, fills `stats` and updates the buffers. `batches` is given for a cumulative average."""
    channel = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    known = channel < channels
    count, mean, m2 = _pool(packets, parts, channel, channels, ROWS, COLS)
    per_value = 1.0 / tl.maximum(count, 1.0)
    var = m2 * per_value

    if running_mean is not None:
        rate = tl.zeros((1, 1), tl.float64) + momentum
        if batches is not None:
            rate += 1.0 / tl.load(batches).to(tl.float64)
        update = known & (count > 1.0)
        old_mean, old_var = (
            _load_wide(running_mean + channel, known),
            _load_wide(running_var + channel, known),
        )
        # Several threads hold each channel, and all must have read the old value before one overwrites it.
        tl.debug_barrier()
        _store_wide(running_mean + channel, (1.0 - rate) * old_mean + rate * mean, update)
        unbiased = m2 / tl.maximum(count - 1.0, 1.0)
        _store_wide(running_var + channel, (1.0 - rate) * old_var + rate * unbiased, update)

    floor = tl.zeros((1, COLS), tl.float64) + eps
    invstd = 1.0 / tl.sqrt(tl.where(clamp != 0, tl.where(var < floor, floor, var), var + floor))
    through_var = tl.where((var < floor) & (clamp != 0), 0.0, invstd * invstd)
    rounded = mean.to(stats.dtype.element_ty)
    rest = mean - rounded.to(tl.float64)
    scale = invstd
    if weight is not None:
        scale *= _load_wide(weight + channel, known)
    shift = -rest * scale
    if bias is not None:
        shift += _load_wide(bias + channel, known)

    column = stats + channel
    tl.store(column + MEAN * channels, rounded, known)
    tl.store(column + MEAN_REST * channels, rest, known)
    tl.store(column + INVSTD * channels, invstd, known)
    tl.store(column + PER_VALUE * channels, per_value, known)
    tl.store(column + THROUGH_VAR * channels, through_var, known)
    tl.store(column + SCALE * channels, scale, known)
    tl.store(column + SHIFT * channels, shift, known)


@_kernel
def normalize(
    x, z, y, stats, relu, rows: tl.int64, vectors: tl.int64, blocks, splits: tl.int64, channels,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """`y = relu(bn(x) + z)`."""
    split, channel, channels = _place(blocks, vectors, channels, PLANAR, VECTOR, COLS)
    mean = tl.load(stats + MEAN * channels + channel, channel < channels, other=0.0)
    scale = tl.load(stats + SCALE * channels + channel, channel < channels, other=0.0)
    shift = tl.load(stats + SHIFT * channels + channel, channel < channels, other=0.0)
    start = split * ROWS
    while start < rows:
        offsets, mask = _tile(start, channel, rows, vectors, channels, PLANAR, VECTOR, ROWS)
        value = (tl.load(x + offsets, mask).to(mean.dtype) - mean) * scale + shift
        if z is not None:
            value += tl.load(z + offsets, mask).to(mean.dtype)
        if relu != 0:
            value = tl.where(value < 0, 0.0, value)  # keeps NaN, which tl.maximum may not
        tl.store(y + offsets, value, mask)
        start += splits * ROWS


@_kernel
def reduce_gradient(
    dy, x, relu_output, masked_dy, stats, partials,
    rows: tl.int64, vectors: tl.int64, blocks, splits: tl.int64, channels,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """One backward packet per split, about the rounded mean.

    The ReLU's mask is applied here. `masked_dy` is the residual's gradient and `input_gradient`'s input
    at once, which saves reading the output a second time.
    """
    split, channel, channels = _place(blocks, vectors, channels, PLANAR, VECTOR, COLS)
    known = channel < channels
    mean = tl.load(stats + MEAN * channels + channel, known, other=0.0)
    totals = tl.zeros((ROWS, COLS), mean.dtype)
    products = tl.zeros((ROWS, COLS), mean.dtype)
    start = split * ROWS
    while start < rows:
        offsets, mask = _tile(start, channel, rows, vectors, channels, PLANAR, VECTOR, ROWS)
        grad = tl.load(dy + offsets, mask, other=0.0).to(mean.dtype)
        value = tl.load(x + offsets, mask, other=0.0).to(mean.dtype)
        if relu_output is not None:
            grad = tl.where(tl.load(relu_output + offsets, mask).to(mean.dtype) <= 0, 0.0, grad)
            tl.store(masked_dy + offsets, grad, mask)
        totals += grad
        products += grad * (value - mean)
        start += splits * ROWS
    packet = partials + split * (2 * channels)
    tl.store(packet + channel, _fold(totals, PLANAR).to(tl.float64), known)
    tl.store(packet + channels + channel, _fold(products, PLANAR).to(tl.float64), known)


@_kernel
def pack_gradient(
    partials, packet, stats, dweight, dbias, parts, channels, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """This rank's backward packet, and its share of the parameters' gradients."""
    channel = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    known = channel < channels
    total, product = _add_up(partials, parts, channel, channels, ROWS, COLS)
    product -= total * _load_wide(stats + MEAN_REST * channels + channel, known)
    tl.store(packet + channel, total, known)
    tl.store(packet + channels + channel, product, known)
    if dweight is not None:
        _store_wide(
            dweight + channel, product * _load_wide(stats + INVSTD * channels + channel, known), known
        )
    if dbias is not None:
        _store_wide(dbias + channel, total, known)


@_kernel
def merge_gradient(packets, stats, line, parts, channels, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Adds up the ranks, to the slope and offset in `dx = dy * scale + (x - mean) * slope + offset`."""
    channel = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    known = channel < channels
    total, product = _add_up(packets, parts, channel, channels, ROWS, COLS)
    column = stats + channel
    factor = -_load_wide(column + SCALE * channels, known) * _load_wide(column + PER_VALUE * channels, known)
    slope = factor * product * _load_wide(column + THROUGH_VAR * channels, known)
    offset = factor * total - slope * _load_wide(column + MEAN_REST * channels, known)
    tl.store(line + channel, slope, known)
    tl.store(line + channels + channel, offset, known)


@_kernel
def input_gradient(
    dy, x, dx, stats, line, rows: tl.int64, vectors: tl.int64, blocks, splits: tl.int64, channels,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    split, channel, channels = _place(blocks, vectors, channels, PLANAR, VECTOR, COLS)
    mean = tl.load(stats + MEAN * channels + channel, channel < channels, other=0.0)
    scale = tl.load(stats + SCALE * channels + channel, channel < channels, other=0.0)
    slope = tl.load(line + channel, channel < channels, other=0.0)
    offset = tl.load(line + channels + channel, channel < channels, other=0.0)
    start = split * ROWS
    while start < rows:
        offsets, mask = _tile(start, channel, rows, vectors, channels, PLANAR, VECTOR, ROWS)
        grad = tl.load(dy + offsets, mask).to(mean.dtype)
        value = tl.load(x + offsets, mask).to(mean.dtype)
        tl.store(dx + offsets, grad * scale + ((value - mean) * slope + offset), mask)
        start += splits * ROWS
