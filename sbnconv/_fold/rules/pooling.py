"""Pooling within a channel. Any map passes an average; one that keeps order passes a maximum."""

import numpy as np

from sbnconv._fold.affine import Affine, Declined
from sbnconv._fold.rules.registry import Arrival, carries
from sbnconv._onnx import attribute, constant_tensor, input_of, integers, operand, static_size


@carries("AveragePool", "GlobalAveragePool")
def _through_average_pool(at: Arrival) -> Affine:
    pads = any(attribute(at.node, "pads", ())) or attribute(at.node, "auto_pad", "NOTSET").startswith("SAME")
    if pads and attribute(at.node, "count_include_pad", 0):
        raise Declined("an average pool counts its zero padding, which would not get the shift")
    return _within_channels(at, set(range(2, at.affine.rank)))


@carries("MaxPool", "GlobalMaxPool")
def _through_max_pool(at: Arrival) -> Affine:
    _check_keeps_order(at)
    return _within_channels(at, set(range(2, at.affine.rank)))


@carries("ReduceMean", "ReduceMax", "ReduceMin")
def _through_reduction(at: Arrival) -> Affine:
    if at.node.op_type != "ReduceMean":
        _check_keeps_order(at)
    axes, shape = integers(at.node, "axes", 1), operand(at.node, 0).shape
    if not axes or shape is None:
        raise Declined(f"the {at.node.op_type} may mix its channels")
    reduced = tuple(axis % len(shape) for axis in axes)
    if attribute(at.node, "keepdims", 1):
        return _within_channels(at, set(reduced))
    if at.backwards:
        return at.affine.rearranged(lambda array: np.expand_dims(array, reduced))
    return _within_channels(at, set(reduced)).rearranged(lambda array: array.squeeze(reduced))


@carries("Resize", "Upsample")
def _through_resize(at: Arrival) -> Affine:
    """Interpolation weights sum to one, so it is an average too."""
    if attribute(at.node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Declined("a Resize may fill in a constant, which would not get the shift")
    rank = at.affine.rank
    scales = constant_tensor(input_of(at.node, 1 if len(at.node.inputs) == 2 else 2))
    if scales is not None and scales.size:
        factors = zip(attribute(at.node, "axes", range(rank)), scales.numpy(), strict=True)
        return _within_channels(at, {axis % rank for axis, factor in factors if factor != 1})
    resized = {
        axis for axis in at.affine.axes if static_size(at.ends[1], axis) != at.affine.scale.shape[axis]
    }
    return _within_channels(at, resized)


def _within_channels(at: Arrival, combined_axes: set[int]) -> Affine:
    if at.affine.axes & combined_axes:
        raise Declined(f"the {at.node.op_type} mixes its channels")
    return at.affine


def _check_keeps_order(at: Arrival) -> None:
    if (at.affine.scale < 0).any():
        raise Declined(f"with a negative scale the {at.node.op_type} would pick another element")
