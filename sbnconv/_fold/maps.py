"""Reads the affine map off a node that computes one."""

import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._fold.affine import Affine, Declined, Unsound, along
from sbnconv._fold.plan import Plan
from sbnconv._onnx import attribute, data_index, is_constant, operand, operator


def affine_of(node: ir.Node, rank: int, plan: Plan) -> Affine:
    """The map of a node that has a `data_index`, on an input of that rank."""
    if operator(node) == "BatchNormalization":
        scale, shift = batchnorm_vectors(node, plan)
        return Affine.of(along(scale, 1, rank), along(shift, 1, rank), rank)
    data_first = data_index(node) == 0
    constant = plan.read(node, 1 if data_first else 0)
    match operator(node):
        case "Add":
            affine = Affine.of(1.0, constant, rank)
        case "Sub":
            affine = Affine.of(1.0, -constant, rank) if data_first else Affine.of(-1.0, constant, rank)
        case "Mul":
            affine = Affine.of(constant, 0.0, rank)
        case _:
            affine = Affine.of(1 / constant, 0.0, rank)
    if not (np.isfinite(affine.scale).all() and np.isfinite(affine.shift).all()):
        raise Unsound(f"the constant of the {node.op_type} is not finite")
    return affine


def batchnorm_vectors(node: ir.Node, plan: Plan) -> tuple[Array, Array]:
    """Scale and shift, per channel."""
    inverse_deviation = inverse_deviation_of(node, plan)
    gamma, beta, mean = (plan.read(node, index) for index in (1, 2, 3))
    if not gamma.shape == beta.shape == mean.shape == inverse_deviation.shape or gamma.ndim != 1:
        raise Declined("its parameters are not one number per channel")
    scale = gamma * inverse_deviation
    shift = beta - mean * scale
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        raise Unsound("its parameters or statistics are not finite")
    return scale, shift


def inverse_deviation_of(node: ir.Node, plan: Plan) -> Array:
    if is_training(node):
        raise Declined("it is in training mode, so it normalises each batch by that batch's own statistics")
    if any(operand(node, index).producer() and not is_constant(node.inputs[index]) for index in (3, 4)):
        raise Declined("it uses no running statistics, so it normalises each batch by that batch's own")
    variance = plan.read(node, 4) + attribute(node, "epsilon", 1e-5)
    if (variance <= 0).any():
        raise Unsound("running_var + eps is not positive in every channel")
    return np.asarray(1 / np.sqrt(variance))


def is_training(node: ir.Node) -> bool:
    # Before opset 14, asking for the updated statistics was what selected training mode.
    return bool(attribute(node, "training_mode", 0)) or any(output.name for output in node.outputs[1:])
