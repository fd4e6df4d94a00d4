"""Rules for operators that let a map pass: arithmetic, those that only move numbers, and pooling."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from sbnconv._fold.affine import Affine, CannotFold
from sbnconv._fold.maps import affine_of
from sbnconv._fold.propagate import Remainder, RuleContext, backward, carries, forward
from sbnconv._onnx import (
    Array,
    Dim,
    attribute,
    constant_tensor,
    data_index,
    dims_of,
    input_of,
    integers,
    is_constant,
    operand,
    operator,
    product,
    slices,
    static_size,
    widens_weights,
)

_MAX_MAP_SIZE = 2**24


@backward("Add", "Sub", "Sum")
def _back_through_sum(context: RuleContext) -> Remainder:
    """Give every term the scale, and one term the shift: a constant, if there is one."""
    node, affine = context.node, context.affine
    shifted = next((index for index, term in enumerate(node.inputs) if is_constant(term)), 0)
    sign = -1 if operator(node) == "Sub" and shifted == 1 else 1
    remainder = []
    for index in range(len(node.inputs)):
        shift = sign * affine.shift if index == shifted else 0.0
        remainder.append((index, _before_broadcast(affine.with_shift(shift), node, index)))
    return remainder


@backward("Mul", "Div")
def _back_through_scaling(context: RuleContext) -> Remainder:
    node, affine = context.node, context.affine
    index = data_index(node)
    if index is None:
        raise CannotFold(f"{node.op_type} by another tensor is in the way")
    if operator(node) == "Mul" and not affine.shift.any():
        context.rewrite.write(node, 1 - index, affine(context.rewrite.read(node, 1 - index)))
        return context.absorbed()
    factor = affine_of(node, affine.ndim, context.rewrite).scale
    if not factor.all():
        raise CannotFold("a multiplication by zero is in the way")
    return [(index, _before_broadcast(affine.with_shift(affine.shift / factor), node, index))]


def _before_broadcast(affine: Affine, node: ir.Node, index: int) -> Affine:
    """Fit the map to one operand, which may have fewer axes than the result. A constant can grow."""
    value = operand(node, index)
    if is_constant(value):
        ndim = affine.ndim - min(affine.axes, default=affine.ndim)
    elif value.shape is None:
        raise CannotFold(f"the shapes at the {node.op_type} are not known")
    else:
        ndim = len(value.shape)
        for axis in (axis - affine.ndim for axis in affine.axes):
            if -axis > ndim or static_size(value, axis) != affine.scale.shape[axis]:
                raise CannotFold(f"the {node.op_type} may spread one number over several channels")
    return affine.rearranged(lambda array: array.reshape(array.shape[affine.ndim - ndim :]))


@forward("Add", "Sub", "Mul", "Div")
def _on_through_arithmetic(context: RuleContext) -> Remainder:
    node, affine = context.node, context.affine
    if data_index(node) != context.port:
        raise CannotFold(f"{node.op_type} with another tensor is in the way")
    step = affine_of(node, affine.ndim, context.rewrite)
    # step(affine(x)) = scale * step(x) + this
    shift = step(affine.shift) - affine.scale * step.shift
    return [(0, affine.with_shift(shift))]


@carries("Cast")
def _through_cast(context: RuleContext) -> Affine:
    source, result = operand(context.node, 0).dtype, ir.DataType(attribute(context.node, "to"))
    if widens_weights(context.node):
        raise CannotFold("a constant that is stored in a narrower type would lose accuracy")
    if source is None or not all(
        kind.is_floating_point() and kind.bitwidth >= 16 for kind in (source, result)
    ):
        raise CannotFold("a Cast that rounds coarsely is in the way")
    if not context.backwards and source != result and result.bitwidth <= source.bitwidth:
        raise CannotFold("values would be cast to a narrower type before they are normalised")
    return context.affine


@carries("Identity", "Dropout")
def _through_identity(context: RuleContext) -> Affine:
    if input_of(context.node, 2) is not None and integers(context.node, "training_mode", 2) != [0]:
        raise CannotFold("a Dropout that may be active is in the way")
    return context.affine


@carries("Transpose")
def _through_transpose(context: RuleContext) -> Affine:
    order = attribute(context.node, "perm", range(context.affine.ndim)[::-1])
    return context.affine.rearranged(
        lambda array: array.transpose(np.argsort(order) if context.backwards else order)
    )


@carries("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _through_reshape(context: RuleContext) -> Affine:
    source, target = map(dims_of, context.ends)
    moved = None if source is None or target is None else _reshaped(context.affine, source, target)
    if moved is None:
        raise CannotFold(f"its channels cannot be followed through the {context.node.op_type}")
    return moved


def _reshaped(affine: Affine, source: list[Dim], target: list[Dim]) -> Affine | None:
    """Carry the map to another shape. In flat order it is a pattern that repeats.

    Look for the shortest run of fixed target axes that holds a whole number of those patterns.
    """
    if not affine.axes:
        return affine.rearranged(lambda array: array.reshape((1,) * len(target)))
    first, end = min(affine.axes), max(affine.axes) + 1
    if len(source) != affine.ndim or product(source[first:end]).symbols:
        return None
    pattern = [size.factor for size in source[first:end]]
    for stop in range(len(target) + 1):
        # The two shapes hold equally many elements, so either side of the cut tells the ratio.
        repeats = product(source[end:]).static_over(product(target[stop:]))
        repeats = repeats or product(target[:stop]).static_over(product(source[:end]))
        if not repeats:
            continue
        for start in reversed(range(stop)):
            length = product(target[start:stop]).static
            if length is None or length > _MAX_MAP_SIZE:
                break
            if length % (repeats * int(np.prod(pattern))) == 0:
                shape = [size.factor if start <= axis < stop else 1 for axis, size in enumerate(target)]
                return _compacted(_spread(affine, first, pattern, repeats, shape))
    return None


def _spread(affine: Affine, first: int, pattern: list[int], repeats: int, shape: list[int]) -> Affine:
    def spread(array: Array) -> Array:
        once = np.broadcast_to(array.reshape(array.shape[first : first + len(pattern)]), pattern)
        return np.resize(once.ravel().repeat(repeats), shape)

    return affine.rearranged(spread)


def _compacted(affine: Affine) -> Affine:
    """Drop the axes along which the map only repeats itself."""
    for axis in affine.axes:
        start = Affine(affine.scale.take([0], axis), affine.shift.take([0], axis))
        if (affine.scale == start.scale).all() and (affine.shift == start.shift).all():
            affine = start
    return affine


@carries("DepthToSpace", "SpaceToDepth")
def _through_pixel_shuffle(context: RuleContext) -> Affine:
    """Pass only towards the side with more channels, where each one becomes several."""
    node, affine = context.node, context.affine
    if affine.axes - {1} or context.backwards != (node.op_type == "DepthToSpace"):
        raise CannotFold(f"the {node.op_type} mixes its channels")
    copies = attribute(node, "blocksize") ** 2 if affine.axes else 1
    if attribute(node, "mode", "DCR") == "CRD":
        return affine.rearranged(lambda array: array.repeat(copies, axis=1))
    return affine.rearranged(lambda array: np.tile(array, (1, copies, 1, 1)))


@backward("Concat")
@forward("Split")
def _to_each_part(context: RuleContext) -> Remainder:
    node, affine = context.node, context.affine
    parts = node.inputs if context.backwards else node.outputs
    axis = attribute(node, "axis", 0) % affine.ndim
    if axis not in affine.axes:
        return [(port, affine) for port in range(len(parts))]
    cuts = np.cumsum(_lengths(node, parts, axis))[:-1]
    pieces = map(Affine, np.split(affine.scale, cuts, axis), np.split(affine.shift, cuts, axis))
    return list(enumerate(pieces))


@forward("Concat")
@backward("Split")
def _to_the_whole(context: RuleContext) -> Remainder:
    """Extend one part's map with the identity. Those of several parts touch different elements."""
    node, affine = context.node, context.affine
    parts = node.outputs if context.backwards else node.inputs
    axis = attribute(node, "axis", 0) % affine.ndim
    lengths = _lengths(node, parts, axis)
    own = affine.stretched(axis, lengths[context.port])
    margins = [(0, 0)] * own.ndim
    margins[axis] = (sum(lengths[: context.port]), sum(lengths[context.port + 1 :]))
    return [(0, Affine(np.pad(own.scale, margins, constant_values=1), np.pad(own.shift, margins)))]


def _lengths(node: ir.Node, parts: Sequence[ir.Value | None], axis: int) -> list[int]:
    lengths = [size for part in filter(None, parts) if (size := static_size(part, axis)) is not None]
    if len(lengths) != len(parts):
        raise CannotFold(f"the parts of a {node.op_type} have no fixed size")
    return lengths


@carries("Slice")
def _through_slice(context: RuleContext) -> Affine:
    node, affine = context.node, context.affine
    taken, ndim = slices(node), affine.ndim
    if taken is None:
        axes = integers(node, "axes", 3)
        if axes and not affine.axes & {axis % ndim for axis in axes}:
            return affine
        raise CannotFold("a Slice picks its channels at run time")
    cuts = {axis % ndim: cut for axis, cut in taken.items() if axis % ndim in affine.axes}
    if cuts and (context.backwards or any(cut.step < 0 for cut in cuts.values())):
        raise CannotFold("a Slice of its channels is in the way")
    return affine.rearranged(lambda array: array[tuple(cuts.get(axis, slice(None)) for axis in range(ndim))])


@carries("Gather")
def _through_gather(context: RuleContext) -> Affine:
    """Pass a Gather along another axis, such as one that takes the class token."""
    node, affine = context.node, context.affine
    data, indices = (operand(node, index).shape for index in (0, 1))
    if data is None or indices is None:
        raise CannotFold("the shapes at a Gather are not known")
    axis = attribute(node, "axis", 0) % len(data)
    old, new = (len(indices), 1) if context.backwards else (1, len(indices))
    if affine.axes & set(range(axis, axis + old)):
        raise CannotFold("a Gather of its channels is in the way")
    shape = affine.scale.shape
    return affine.rearranged(lambda array: array.reshape(shape[:axis] + (1,) * new + shape[axis + old :]))


@carries("Pad")
def _through_pad(context: RuleContext) -> Affine:
    node, affine = context.node, context.affine
    pads, axes, ndim = (
        integers(node, "pads", 1),
        integers(node, "axes", 3),
        affine.ndim,
    )
    if pads is None or axes is None:
        raise CannotFold("the size of a Pad is computed at run time")
    padded = {axis % ndim for axis, pad in zip((axes or list(range(ndim))) * 2, pads, strict=True) if pad}
    if max(pads, default=0) > 0 and attribute(node, "mode", "constant") == "constant":
        raise CannotFold("padding with a constant would not get the shift")
    if padded & affine.axes:
        raise CannotFold("a Pad of its channels is in the way")
    return affine


@carries("AveragePool", "GlobalAveragePool")
def _through_average_pool(context: RuleContext) -> Affine:
    node = context.node
    if attribute(node, "count_include_pad", 0):
        if any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
            raise CannotFold("an average pool counts its zero padding, which would not get the shift")
        if _may_overhang(node):
            raise CannotFold("runtimes disagree on how to average a window that overhangs its input")
    return _within_channels(context, set(range(2, context.affine.ndim)))


def _may_overhang(pool: ir.Node) -> bool:
    """Say whether the last window can reach past the end. Some runtimes count that part as zeros."""
    if not attribute(pool, "ceil_mode", 0):
        return False
    kernel = attribute(pool, "kernel_shape")
    strides, dilations = (attribute(pool, name, [1] * len(kernel)) for name in ("strides", "dilations"))
    for axis, (length, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True), 2):
        size, span = static_size(operand(pool, 0), axis), (length - 1) * dilation + 1
        if stride > 1 and span > 1 and (size is None or (size - span) % stride):
            return True
    return False


@carries("MaxPool", "GlobalMaxPool")
def _through_max_pool(context: RuleContext) -> Affine:
    _check_keeps_order(context)
    return _within_channels(context, set(range(2, context.affine.ndim)))


@carries("ReduceMean", "ReduceMax", "ReduceMin")
def _through_reduction(context: RuleContext) -> Affine:
    node = context.node
    if node.op_type != "ReduceMean":
        _check_keeps_order(context)
    axes, shape = integers(node, "axes", 1), operand(node, 0).shape
    if not axes or shape is None:
        raise CannotFold(f"the {node.op_type} may mix its channels")
    reduced = tuple(axis % len(shape) for axis in axes)
    if attribute(node, "keepdims", 1):
        return _within_channels(context, set(reduced))
    if context.backwards:
        return context.affine.rearranged(lambda array: np.expand_dims(array, reduced))
    return _within_channels(context, set(reduced)).rearranged(lambda array: array.squeeze(reduced))


@carries("Resize", "Upsample")
def _through_resize(context: RuleContext) -> Affine:
    """Pass it as an average, since interpolation weights sum to one."""
    node, affine = context.node, context.affine
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        raise CannotFold("a Resize may fill in a constant, which would not get the shift")
    ndim = affine.ndim
    scales = constant_tensor(input_of(node, 1 if len(node.inputs) == 2 else 2))
    if scales is not None and scales.size:
        factors = zip(attribute(node, "axes", range(ndim)), scales.numpy(), strict=True)
        return _within_channels(context, {axis % ndim for axis, factor in factors if factor != 1})
    resized = {axis for axis in affine.axes if static_size(context.ends[1], axis) != affine.scale.shape[axis]}
    return _within_channels(context, resized)


def _within_channels(context: RuleContext, combined_axes: set[int]) -> Affine:
    if context.affine.axes & combined_axes:
        raise CannotFold(f"the {context.node.op_type} mixes its channels")
    return context.affine


def _check_keeps_order(context: RuleContext) -> None:
    if (context.affine.scale < 0).any():
        raise CannotFold(f"with a negative scale the {context.node.op_type} would pick another element")
