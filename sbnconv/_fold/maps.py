"""Reads the affine map off a node that computes one."""

import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._fold.affine import Affine, CannotFold, InvalidStatistics, along
from sbnconv._fold.rewrite import Rewrite
from sbnconv._onnx import attribute, data_index, is_constant, operand, operator


def affine_of(node: ir.Node, ndim: int, rewrite: Rewrite) -> Affine:
    """The map of a node that has a `data_index`, on an input with `ndim` axes."""
    if operator(node) == "BatchNormalization":
        scale, shift = batchnorm_vectors(node, rewrite)
        return Affine.of(along(scale, 1, ndim), along(shift, 1, ndim), ndim)
    data_first = data_index(node) == 0
    constant = rewrite.read(node, 1 if data_first else 0)
    match operator(node):
        case "Add":
            affine = Affine.of(1.0, constant, ndim)
        case "Sub":
            affine = Affine.of(1.0, -constant, ndim) if data_first else Affine.of(-1.0, constant, ndim)
        case "Mul":
            affine = Affine.of(constant, 0.0, ndim)
        case _:
            affine = Affine.of(1 / constant, 0.0, ndim)
    if not (np.isfinite(affine.scale).all() and np.isfinite(affine.shift).all()):
        raise InvalidStatistics(f"the constant of the {node.op_type} is not finite")
    return affine


def batchnorm_vectors(node: ir.Node, rewrite: Rewrite) -> tuple[Array, Array]:
    """Scale and shift, per channel."""
    inverse_deviation = inverse_deviation_of(node, rewrite)
    gamma, beta, mean = (rewrite.read(node, index) for index in (1, 2, 3))
    if not gamma.shape == beta.shape == mean.shape == inverse_deviation.shape or gamma.ndim != 1:
        raise CannotFold("its parameters are not one number per channel")
    scale = gamma * inverse_deviation
    shift = beta - mean * scale
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        raise InvalidStatistics("its parameters or statistics are not finite")
    return scale, shift


def inverse_deviation_of(node: ir.Node, rewrite: Rewrite) -> Array:
    if is_training(node):
        raise CannotFold("it is in training mode, so it normalises each batch by that batch's own statistics")
    if any(operand(node, index).producer() and not is_constant(node.inputs[index]) for index in (3, 4)):
        raise CannotFold("it uses no running statistics, so it normalises each batch by that batch's own")
    variance = rewrite.read(node, 4) + attribute(node, "epsilon", 1e-5)
    if (variance <= 0).any():
        raise InvalidStatistics("running_var + eps is not positive in every channel")
    return np.asarray(1 / np.sqrt(variance))


def is_training(node: ir.Node) -> bool:
    # Before opset 14, asking for the updated statistics was what selected training mode.
    return bool(attribute(node, "training_mode", 0)) or any(output.name for output in node.outputs[1:])


def output_moments(node: ir.Node, rewrite: Rewrite) -> tuple[Array, Array] | None:
    """Return the mean and deviation that a BatchNormalization gives each channel of data like its own."""
    if operator(node) != "BatchNormalization":
        return None
    return rewrite.read(node, 2), np.abs(rewrite.read(node, 1))
