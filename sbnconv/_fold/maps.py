"""Reads the affine map off a layer, and estimates from its statistics what rounding a fold would cost."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from sbnconv._fold.affine import Affine, CannotFold, InvalidStatistics, along
from sbnconv._fold.rewrite import Rewrite
from sbnconv._onnx import Array, attribute, data_index, is_constant, operand, operator

_MAX_ERROR_GROWTH = 8  # times the error of rounding the layer's own output


def affine_of(node: ir.Node, ndim: int, rewrite: Rewrite) -> Affine:
    """Return the map of a node that has a `data_index`, on an input with `ndim` axes."""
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
    """Return the scale and shift of each channel."""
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


def require_accuracy(
    rewrite: Rewrite, affine: Affine, moments: tuple[Array, Array] | None, *, backwards: bool
) -> None:
    """Raise `CannotFold` if rounding hurts the folded weights far more than it would the layer.

    Args:
        rewrite: The whole fold, rounded but not committed.
        affine: The layer's map.
        moments: The mean and deviation of each channel of its output, if it has running statistics.
        backwards: The direction of the fold.
    """
    scale, shift = np.abs(affine.scale.ravel()), np.abs(affine.shift.ravel())
    if not scale.any():
        return
    # A frozen layer keeps no statistics, but its typical channel is about 1 in size.
    mean, deviation = moments or (np.minimum(shift, 1), scale / np.median(scale[scale > 0]))
    size = np.hypot(mean, deviation)
    for (node, index), rounded in rewrite.rounded.items():
        limits = ml_dtypes.finfo(rounded.dtype.numpy())
        unit, growth = float(limits.eps), 0.0
        if not backwards and rounded.dtype.bitwidth < 32:
            # The new weights act before the mean is taken away, so their errors grow with it.
            growth = _rms(shift) / _rms(size)
        exact = rewrite.tensors[node, index]
        if rounded.underflow and exact.factor is not None:
            weight = _rms(exact.base)
            error = deviation * np.minimum(1, rounded.underflow / (weight * scale))
            usual = np.maximum(unit / 4 * size, unit**2 * _rms(size))
            growth = max(growth, float(np.max(error / usual)))
        if growth > _MAX_ERROR_GROWTH:
            raise CannotFold(
                f"it would lose accuracy in {limits.dtype.name}: "
                f"the error would be {growth:,.0f} times as large"
            )


def _rms(array: Array) -> float:
    flat = array.ravel()
    return float(np.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / flat.size))
