"""Operators with weights, where a map's journey ends."""

import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._fold.affine import Declined, along
from sbnconv._fold.maps import inverse_deviation_of
from sbnconv._fold.plan import Plan
from sbnconv._fold.rules.registry import Arrival, Onward, backward, forward
from sbnconv._onnx import attribute, data_index, has_one_reader, is_constant, operator, readers


@backward("Conv")
def _into_conv_output(at: Arrival) -> Onward:
    weight = at.plan.read(at.node, 1)  # outputs x inputs per group x kernel
    scale, shift = at.affine.vectors(1, len(weight))
    at.plan.write(at.node, 1, weight * along(scale, 0, weight.ndim))
    at.plan.write(at.node, 2, at.plan.read_bias(at.node, 2) * scale + shift)
    return at.absorbed()


@backward("ConvTranspose")
def _into_conv_transpose_output(at: Arrival) -> Onward:
    weight = at.plan.read(at.node, 1)  # inputs x outputs per group x kernel
    grouped = _by_group(at.node, weight)
    scale, shift = at.affine.vectors(1, len(grouped) * weight.shape[1])
    at.plan.write(at.node, 1, (grouped * scale.reshape(len(grouped), 1, -1, 1)).reshape(weight.shape))
    at.plan.write(at.node, 2, at.plan.read_bias(at.node, 2) * scale + shift)
    return at.absorbed()


@forward("Conv")
def _into_conv_input(at: Arrival) -> Onward:
    if at.port != 0:
        raise Declined("its result is used as the weights of a Conv")
    weight = at.plan.read(at.node, 1)
    pads_itself = attribute(at.node, "auto_pad", "NOTSET").startswith("SAME") and max(weight.shape[2:]) > 1
    if pads_itself or any(attribute(at.node, "pads", ())):
        raise Declined("the Conv pads with zeros, which would not get the shift")
    grouped = _by_group(at.node, weight)
    scale, shift = (
        vector.reshape(len(grouped), 1, -1, 1)
        for vector in at.affine.vectors(1, len(grouped) * weight.shape[1])
    )
    at.plan.write(at.node, 1, (grouped * scale).reshape(weight.shape))
    at.plan.write(at.node, 2, at.plan.read_bias(at.node, 2) + (grouped * shift).sum(axis=(2, 3)).ravel())
    return at.absorbed()


def _by_group(node: ir.Node, weight: Array) -> Array:
    """Groups x first axis within the group x second axis x flattened kernel."""
    groups = attribute(node, "group", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


@backward("Gemm", "MatMul")
def _into_product_output(at: Arrival) -> Onward:
    node, plan = at.node, at.plan
    side = 0 if is_constant(node.inputs[0]) else 1
    matrix = _read_matrix(node, side, plan)
    axis = _feature_axis(at, side)
    scale, shift = at.affine.vectors(axis, matrix.shape[1])
    _write_matrix(node, side, matrix * scale, plan)
    if operator(node) == "Gemm":
        _write_gemm_bias(
            node, _read_gemm_bias(node, plan) * _as_bias(scale, axis) + _as_bias(shift, axis), plan
        )
    else:
        plan.add_bias_after(node, _as_bias(shift, axis))
    return at.absorbed()


@forward("Gemm", "MatMul")
def _into_product_input(at: Arrival) -> Onward:
    node, plan = at.node, at.plan
    if at.port == 2:
        raise Declined("its result is used as the bias of a Gemm")
    side = 1 - at.port
    matrix = _read_matrix(node, side, plan)
    axis = _feature_axis(at, side)
    affine = at.affine
    if _is_transposed(node, at.port):  # from opset 29, A may have more than two axes
        affine = affine.rearranged(lambda array: array.swapaxes(-1, -2))
    scale, shift = affine.vectors(axis, len(matrix))
    _write_matrix(node, side, matrix * scale[:, None], plan)
    bias = _as_bias(plan.read_attribute(node, "alpha", 1.0) * (shift @ matrix), axis)
    if operator(node) == "Gemm":
        _write_gemm_bias(node, _read_gemm_bias(node, plan) + bias, plan)
    elif existing := _bias_after(node):
        plan.write(*existing, plan.read(*existing) + bias)
    else:
        plan.add_bias_after(node, bias)
    return at.absorbed()


def _feature_axis(at: Arrival, side: int) -> int:
    """Where the features of the data and of the result are: last for `x @ W`, next to last for `W @ x`."""
    data = at.node.inputs[1 - side]
    if at.affine.rank < 2 or (data is not None and data.shape is not None and len(data.shape) < 2):
        raise Declined(f"the {at.node.op_type} multiplies a single vector")
    return -1 if side == 1 else -2


def _as_bias(vector: Array, axis: int) -> Array:
    return vector if axis == -1 else vector[:, None]


def _is_transposed(node: ir.Node, index: int) -> bool:
    return bool(attribute(node, ("transA", "transB")[index], 0))


def _read_matrix(node: ir.Node, side: int, plan: Plan) -> Array:
    """The weights as inputs x outputs, however they are stored."""
    matrix = plan.read(node, side)
    if matrix.ndim != 2:
        raise Declined(f"the weights of the {node.op_type} are not one matrix")
    return matrix.T if _is_transposed(node, side) == (side == 1) else matrix


def _write_matrix(node: ir.Node, side: int, matrix: Array, plan: Plan) -> None:
    plan.write(node, side, matrix.T if _is_transposed(node, side) == (side == 1) else matrix)


def _read_gemm_bias(node: ir.Node, plan: Plan) -> Array:
    return plan.read_bias(node, 2) * plan.read_attribute(node, "beta", 1.0)


def _write_gemm_bias(node: ir.Node, bias: Array, plan: Plan) -> None:
    plan.write(node, 2, bias)
    plan.write_attribute(node, "beta", 1.0)


def _bias_after(node: ir.Node) -> tuple[ir.Node, int] | None:
    """The constant that is added to a MatMul's result, if that is all that happens to it."""
    if not has_one_reader(node.outputs[0]):
        return None
    [(reader, index)] = readers(node.outputs[0])
    return (reader, 1 - index) if operator(reader) == "Add" and data_index(reader) == index else None


@backward("BatchNormalization", "InstanceNormalization")
def _into_channel_norm_output(at: Arrival) -> Onward:
    if at.port != 0:
        raise Declined("it normalises the statistics of another BatchNorm")
    gamma = _per_channel(at.node, at.plan.read(at.node, 1))
    scale, shift = at.affine.vectors(1, len(gamma))
    at.plan.write(at.node, 1, gamma * scale)
    at.plan.write(at.node, 2, at.plan.read(at.node, 2) * scale + shift)
    return at.absorbed()


@backward("LayerNormalization")
def _into_layer_norm_output(at: Arrival) -> Onward:
    gamma = at.plan.read(at.node, 1)
    if at.port != 0 or gamma.ndim != 1 or attribute(at.node, "axis", -1) not in (-1, at.affine.rank - 1):
        raise Declined("LayerNormalization is in the way")
    scale, shift = at.affine.vectors(-1, len(gamma))
    at.plan.write(at.node, 1, gamma * scale)
    at.plan.write(at.node, 2, at.plan.read_bias(at.node, 2) * scale + shift)
    return at.absorbed()


@forward("BatchNormalization")
def _into_batchnorm_input(at: Arrival) -> Onward:
    node, plan = at.node, at.plan
    try:
        inverse_deviation = inverse_deviation_of(node, plan)
        gamma, beta, mean = (plan.read(node, index) for index in (1, 2, 3))
    except Declined:
        raise Declined("a BatchNorm that cannot be folded is in the way") from None
    scale, shift = at.affine.vectors(1, len(_per_channel(node, gamma)))
    # The mean moves into the bias, which spares a division by a scale that may be zero.
    plan.write(node, 1, gamma * scale)
    plan.write(node, 2, beta + gamma * inverse_deviation * (shift - mean))
    plan.write(node, 3, np.zeros_like(mean))
    return at.absorbed()


def _per_channel(node: ir.Node, gamma: Array) -> Array:
    if gamma.ndim != 1:  # `spatial=0`, before opset 9
        raise Declined(f"the {node.op_type} has parameters for each position")
    return gamma
