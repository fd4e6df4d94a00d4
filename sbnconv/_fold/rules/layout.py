"""Operators that move numbers without changing them. The map moves with its channels."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._fold.affine import Affine, Declined
from sbnconv._fold.rules.registry import Arrival, Onward, backward, carries, forward
from sbnconv._onnx import Size, attribute, input_of, integers, operand, product, sizes_of, slices, static_size

_LARGEST_MAP = 2**24


@carries("Identity", "Dropout")
def _through_identity(at: Arrival) -> Affine:
    if input_of(at.node, 2) is not None and integers(at.node, "training_mode", 2) != [0]:
        raise Declined("a Dropout that may be active is in the way")
    return at.affine


@carries("Transpose")
def _through_transpose(at: Arrival) -> Affine:
    order = attribute(at.node, "perm", range(at.affine.rank)[::-1])
    return at.affine.rearranged(lambda array: array.transpose(np.argsort(order) if at.backwards else order))


@carries("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _through_reshape(at: Arrival) -> Affine:
    source, target = map(sizes_of, at.ends)
    moved = None if source is None or target is None else _reshaped(at.affine, source, target)
    if moved is None:
        raise Declined(f"its channels cannot be followed through the {at.node.op_type}")
    return moved


def _reshaped(affine: Affine, source: list[Size], target: list[Size]) -> Affine | None:
    """In flat order the map is a pattern whose entries each last `inner` elements, over and over.

    Look for the shortest run of fixed target axes that holds a whole number of those patterns.
    """
    if not affine.axes:
        return affine.rearranged(lambda array: array.reshape((1,) * len(target)))
    first, end = min(affine.axes), max(affine.axes) + 1
    if len(source) != affine.rank or product(source[first:end]).symbols:
        return None
    pattern = [size.factor for size in source[first:end]]
    for stop in range(len(target) + 1):
        # The two shapes hold equally many elements, so either side of the cut tells the ratio.
        repeats = product(source[end:]).static_over(product(target[stop:])) or product(
            target[:stop]
        ).static_over(product(source[:end]))
        if not repeats:
            continue
        for start in reversed(range(stop)):
            length = product(target[start:stop]).static
            if length is None or length > _LARGEST_MAP:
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
def _through_pixel_shuffle(at: Arrival) -> Affine:
    """Only towards the side with more channels, where each one becomes several."""
    if at.affine.axes - {1} or at.backwards != (at.node.op_type == "DepthToSpace"):
        raise Declined(f"the {at.node.op_type} mixes its channels")
    copies = attribute(at.node, "blocksize") ** 2 if at.affine.axes else 1
    if attribute(at.node, "mode", "DCR") == "CRD":
        return at.affine.rearranged(lambda array: array.repeat(copies, axis=1))
    return at.affine.rearranged(lambda array: np.tile(array, (1, copies, 1, 1)))


@backward("Concat")
@forward("Split")
def _to_each_part(at: Arrival) -> Onward:
    parts = at.node.inputs if at.backwards else at.node.outputs
    axis = attribute(at.node, "axis", 0) % at.affine.rank
    if axis not in at.affine.axes:
        return [(port, at.affine) for port in range(len(parts))]
    cuts = np.cumsum(_lengths(at.node, parts, axis))[:-1]
    pieces = map(Affine, np.split(at.affine.scale, cuts, axis), np.split(at.affine.shift, cuts, axis))
    return list(enumerate(pieces))


@forward("Concat")
@backward("Split")
def _to_the_whole(at: Arrival) -> Onward:
    """The other parts get the identity. Maps from several parts commute, as they touch different elements."""
    parts = at.node.outputs if at.backwards else at.node.inputs
    axis = attribute(at.node, "axis", 0) % at.affine.rank
    lengths = _lengths(at.node, parts, axis)
    own = at.affine.stretched(axis, lengths[at.port])
    margins = [(0, 0)] * own.rank
    margins[axis] = (sum(lengths[: at.port]), sum(lengths[at.port + 1 :]))
    return [(0, Affine(np.pad(own.scale, margins, constant_values=1), np.pad(own.shift, margins)))]


def _lengths(node: ir.Node, parts: Sequence[ir.Value | None], axis: int) -> list[int]:
    lengths = [size for part in filter(None, parts) if (size := static_size(part, axis)) is not None]
    if len(lengths) != len(parts):
        raise Declined(f"the parts of a {node.op_type} have no fixed size")
    return lengths


@carries("Slice")
def _through_slice(at: Arrival) -> Affine:
    taken, rank = slices(at.node), at.affine.rank
    if taken is None:
        axes = integers(at.node, "axes", 3)
        if axes and not at.affine.axes & {axis % rank for axis in axes}:
            return at.affine
        raise Declined("a Slice picks its channels at run time")
    cuts = {axis % rank: cut for axis, cut in taken.items() if axis % rank in at.affine.axes}
    if cuts and (at.backwards or any(cut.step < 0 for cut in cuts.values())):
        raise Declined("a Slice of its channels is in the way")
    return at.affine.rearranged(
        lambda array: array[tuple(cuts.get(axis, slice(None)) for axis in range(rank))]
    )


@carries("Gather")
def _through_gather(at: Arrival) -> Affine:
    """Such as taking the class token."""
    data, indices = (operand(at.node, index).shape for index in (0, 1))
    if data is None or indices is None:
        raise Declined("the shapes at a Gather are not known")
    axis = attribute(at.node, "axis", 0) % len(data)
    old, new = (len(indices), 1) if at.backwards else (1, len(indices))
    if at.affine.axes & set(range(axis, axis + old)):
        raise Declined("a Gather of its channels is in the way")
    shape = at.affine.scale.shape
    return at.affine.rearranged(lambda array: array.reshape(shape[:axis] + (1,) * new + shape[axis + old :]))


@carries("Pad")
def _through_pad(at: Arrival) -> Affine:
    pads, axes, rank = integers(at.node, "pads", 1), integers(at.node, "axes", 3), at.affine.rank
    if pads is None or axes is None:
        raise Declined("the size of a Pad is computed at run time")
    padded = {axis % rank for axis, pad in zip((axes or list(range(rank))) * 2, pads, strict=True) if pad}
    if max(pads, default=0) > 0 and attribute(at.node, "mode", "constant") == "constant":
        raise Declined("padding with a constant would not get the shift")
    if padded & at.affine.axes:
        raise Declined("a Pad of its channels is in the way")
    return at.affine
