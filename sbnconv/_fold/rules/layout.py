"""Operators that move numbers without changing them. The map moves with its channels."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._fold.affine import Affine, CannotFold
from sbnconv._fold.rules.registry import Remainder, RuleContext, backward, carries, forward
from sbnconv._onnx import Dim, attribute, dims_of, input_of, integers, operand, product, slices, static_size

_MAX_MAP_SIZE = 2**24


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
    """In flat order the map is a pattern whose entries each last `inner` elements, over and over.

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
    """Without the axes along which the map only repeats itself."""
    for axis in affine.axes:
        start = Affine(affine.scale.take([0], axis), affine.shift.take([0], axis))
        if (affine.scale == start.scale).all() and (affine.shift == start.shift).all():
            affine = start
    return affine


@carries("DepthToSpace", "SpaceToDepth")
def _through_pixel_shuffle(context: RuleContext) -> Affine:
    """Only towards the side with more channels, where each one becomes several."""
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
    """The other parts get the identity. Maps from several parts commute, as they touch different elements."""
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
    """Such as taking the class token."""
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
