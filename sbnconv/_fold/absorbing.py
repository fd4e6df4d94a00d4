"""Rules for operators with weights, which absorb a map."""

import numpy as np
import onnx_ir as ir

from sbnconv._fold.affine import CannotFold, along
from sbnconv._fold.maps import inverse_deviation_of
from sbnconv._fold.propagate import Remainder, RuleContext, backward, forward
from sbnconv._fold.rewrite import BIAS, Rewrite
from sbnconv._onnx import Array, attribute, data_index, has_one_reader, is_constant, operator, readers


@backward("Conv")
def _into_conv_output(context: RuleContext) -> Remainder:
    shape = context.rewrite.shape(context.node, 1)  # outputs x inputs per group x kernel
    scale, shift = context.affine.vectors(1, shape[0])
    context.rewrite.scale(context.node, 1, along(scale, 0, len(shape)))
    return _into_bias(context, scale, shift)


@backward("ConvTranspose")
def _into_conv_transpose_output(context: RuleContext) -> Remainder:
    shape = context.rewrite.shape(context.node, 1)  # inputs x outputs per group x kernel
    scale, shift = context.affine.vectors(1, attribute(context.node, "group", 1) * shape[1])
    context.rewrite.scale(context.node, 1, _along_second_axis(scale, shape))
    return _into_bias(context, scale, shift)


def _into_bias(context: RuleContext, scale: Array | float, shift: Array) -> Remainder:
    """End a rule that has written the weights."""
    context.rewrite.write(context.node, BIAS, context.rewrite.read_bias(context.node) * scale + shift)
    return context.absorbed()


@forward("Conv")
def _into_conv_input(context: RuleContext) -> Remainder:
    node, rewrite = context.node, context.rewrite
    if context.port != 0:
        raise CannotFold("its result is used as the weights of a Conv")
    weight = rewrite.read(node, 1)
    pads_itself = attribute(node, "auto_pad", "NOTSET").startswith("SAME") and max(weight.shape[2:]) > 1
    if pads_itself or any(attribute(node, "pads", ())):
        raise CannotFold("the Conv pads with zeros, which would not get the shift")
    scale, shift = context.affine.vectors(1, attribute(node, "group", 1) * weight.shape[1])
    added = (weight * _along_second_axis(shift, weight.shape)).reshape(len(weight), -1).sum(axis=1)
    rewrite.scale(node, 1, _along_second_axis(scale, weight.shape))
    return _into_bias(context, 1.0, added)


def _along_second_axis(vector: Array, shape: tuple[int, ...]) -> Array:
    """Lay a vector out for weights whose second axis counts its channels within each group."""
    by_group = vector.reshape(-1, shape[1], *[1] * (len(shape) - 2))
    return by_group if len(by_group) == 1 else by_group.repeat(shape[0] // len(by_group), axis=0)


@backward("Gemm", "MatMul")
def _into_product_output(context: RuleContext) -> Remainder:
    node, rewrite = context.node, context.rewrite
    side = 0 if is_constant(node.inputs[0]) else 1
    matrix = _read_matrix(node, side, rewrite)
    axis = _feature_axis(context, side)
    scale, shift = context.affine.vectors(axis, matrix.shape[1])
    _scale_matrix(node, side, scale[None, :], rewrite)
    return _into_bias(context, _as_bias(scale, axis), _as_bias(shift, axis))


@forward("Gemm", "MatMul")
def _into_product_input(context: RuleContext) -> Remainder:
    node, rewrite = context.node, context.rewrite
    if context.port == BIAS:
        raise CannotFold("its result is used as the bias of a Gemm")
    side = 1 - context.port
    matrix = _read_matrix(node, side, rewrite)
    axis = _feature_axis(context, side)
    affine = context.affine
    if _is_transposed(node, context.port):  # from opset 29, A may have more than two axes
        affine = affine.rearranged(lambda array: array.swapaxes(-1, -2))
    scale, shift = affine.vectors(axis, len(matrix))
    _scale_matrix(node, side, scale[:, None], rewrite)
    bias = _as_bias(attribute(node, "alpha", 1.0) * (shift @ matrix), axis)
    if operator(node) == "MatMul" and (existing := _bias_after(node)):
        rewrite.write(*existing, rewrite.read(*existing) + bias)
        return context.absorbed()
    return _into_bias(context, 1.0, bias)


def _feature_axis(context: RuleContext, side: int) -> int:
    """Return the axis of the features: the last for `x @ W`, the next to last for `W @ x`."""
    data = context.node.inputs[1 - side]
    if context.affine.ndim < 2 or (data is not None and data.shape is not None and len(data.shape) < 2):
        raise CannotFold(f"the {context.node.op_type} multiplies a single vector")
    return -1 if side == 1 else -2


def _as_bias(vector: Array, axis: int) -> Array:
    return vector if axis == -1 else vector[:, None]


def _is_transposed(node: ir.Node, index: int) -> bool:
    return bool(attribute(node, ("transA", "transB")[index], 0))


def _read_matrix(node: ir.Node, side: int, rewrite: Rewrite) -> Array:
    """Return the weights as inputs x outputs, however they are stored."""
    matrix = rewrite.read(node, side)
    if matrix.ndim != 2:
        raise CannotFold(f"the weights of the {node.op_type} are not one matrix")
    return matrix.T if _is_transposed(node, side) == (side == 1) else matrix


def _scale_matrix(node: ir.Node, side: int, factor: Array, rewrite: Rewrite) -> None:
    rewrite.scale(node, side, factor.T if _is_transposed(node, side) == (side == 1) else factor)


def _bias_after(node: ir.Node) -> tuple[ir.Node, int] | None:
    """Find the constant that is added to a MatMul's result, if that is all that happens to it."""
    if not has_one_reader(node.outputs[0]):
        return None
    [(reader, index)] = readers(node.outputs[0])
    return (reader, 1 - index) if operator(reader) == "Add" and data_index(reader) == index else None


@backward("BatchNormalization", "InstanceNormalization")
def _into_channel_norm_output(context: RuleContext) -> Remainder:
    node, rewrite = context.node, context.rewrite
    if context.port != 0:
        raise CannotFold("it normalises the statistics of another BatchNorm")
    gamma = _per_channel(node, rewrite.read(node, 1))
    scale, shift = context.affine.vectors(1, len(gamma))
    rewrite.write(node, 1, gamma * scale)
    return _into_bias(context, scale, shift)


@backward("LayerNormalization")
def _into_layer_norm_output(context: RuleContext) -> Remainder:
    node, affine, rewrite = context.node, context.affine, context.rewrite
    gamma = rewrite.read(node, 1)
    if context.port != 0 or gamma.ndim != 1 or attribute(node, "axis", -1) not in (-1, affine.ndim - 1):
        raise CannotFold("LayerNormalization is in the way")
    scale, shift = affine.vectors(-1, len(gamma))
    rewrite.write(node, 1, gamma * scale)
    return _into_bias(context, scale, shift)


@forward("BatchNormalization")
def _into_batchnorm_input(context: RuleContext) -> Remainder:
    node, rewrite = context.node, context.rewrite
    try:
        inverse_deviation = inverse_deviation_of(node, rewrite)
        gamma, beta, mean = (rewrite.read(node, index) for index in (1, 2, 3))
    except CannotFold:
        raise CannotFold("a BatchNorm that cannot be folded is in the way") from None
    scale, shift = context.affine.vectors(1, len(_per_channel(node, gamma)))
    # The mean moves into the bias, which spares a division by a scale that may be zero.
    rewrite.write(node, 1, gamma * scale)
    rewrite.write(node, 2, beta + gamma * inverse_deviation * (shift - mean))
    rewrite.write(node, 3, np.zeros_like(mean))
    return context.absorbed()


def _per_channel(node: ir.Node, gamma: Array) -> Array:
    if gamma.ndim != 1:  # `spatial=0`, before opset 9
        raise CannotFold(f"the {node.op_type} has parameters for each position")
    return gamma
