"""Estimates what rounding the folded weights costs, from the layer's own statistics. Nothing is run."""

import ml_dtypes
import numpy as np

from sbnconv._data import Array
from sbnconv._fold.affine import Affine, CannotFold
from sbnconv._fold.rewrite import Rewrite

_MAX_ERROR_GROWTH = 8  # times the error of rounding the layer's own output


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
            weight = _rms(rewrite.weights.read(node, index).astype(np.float64))
            error = deviation * np.minimum(1, rounded.underflow / (weight * scale))
            usual = np.maximum(unit / 4 * size, unit**2 * _rms(size))
            growth = max(growth, float(np.max(error / usual)))
        if growth > _MAX_ERROR_GROWTH:
            raise CannotFold(
                f"it would lose accuracy in {limits.dtype.name}: "
                f"the error would be {growth:,.0f} times as large"
            )


def _rms(array: Array) -> float:
    return float(np.sqrt(np.square(array).mean()))
