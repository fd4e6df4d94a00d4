"""Pooling within a channel. Any map passes an average; one that keeps order passes a maximum."""

import numpy as np
import onnx_ir as ir

from sbnconv._fold.affine import Affine, CannotFold
from sbnconv._fold.rules.registry import RuleContext, carries
from sbnconv._onnx import attribute, constant_tensor, input_of, integers, operand, static_size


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
    """With `ceil_mode` the last window can reach past the end. Some runtimes count that part as zeros."""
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
    """Interpolation weights sum to one, so it is an average too."""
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
