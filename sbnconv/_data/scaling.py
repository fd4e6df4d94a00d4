"""Finds the scale of input that a model was trained on, from its first BatchNorm's running statistics."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sbnconv._data.examples import Array

_ROUNDS = 3
_CLOSE_ENOUGH = 0.25
_LEAST_VARIANCE = 1e-4  # As a share of the largest. Channels below it are dead.
_MOST_GAIN = 1000.0
_MOST_SHIFT = 4.0  # in spreads
_DAMPING = 0.02  # Filters that sum to zero say nothing about the mean.


@dataclass(frozen=True)
class LayerFit:
    """For each channel, what a BatchNorm received, and what its running statistics describe."""

    mean: Array
    variance: Array
    running_mean: Array
    running_var: Array

    @classmethod
    def of(cls, received: Array, running_mean: Array, running_var: Array) -> "LayerFit | None":
        """`received` has its channels on axis 1. None if there is nothing to learn from it."""
        if received.ndim < 2 or not received.size or received.shape[1] != running_mean.size:
            return None
        others = (0, *range(2, received.ndim))
        with np.errstate(all="ignore"):
            values = received.astype(np.float32, copy=False)
            columns = np.array(
                [values.mean(others), values.var(others), running_mean.ravel(), running_var.ravel()], float
            )
        columns = columns[:, np.isfinite(columns).all(0)]
        columns = columns[:, columns[3] > _LEAST_VARIANCE * columns[3].max(initial=0)]
        return cls(*columns) if columns.size else None

    @property
    def mean_errors(self) -> Array:
        """In running standard deviations."""
        return np.asarray((self.mean - self.running_mean) / np.sqrt(self.running_var))

    @property
    def log_variance_ratios(self) -> Array:
        return np.asarray(np.log(np.maximum(self.variance / self.running_var, 1e-30)))

    @property
    def misfit(self) -> float:
        return float(np.median(abs(self.mean_errors)) + abs(np.median(self.log_variance_ratios)))


@dataclass(frozen=True)
class Scale:
    mean: float = 0.0
    spread: float = 1.0

    def __call__(self, standardised: Array) -> Array:
        return self.mean + self.spread * standardised


def fit_scale(measure: Callable[[Scale], LayerFit | None], start: Scale) -> Scale:
    """The scale at which the layer's input best fits its statistics, or `start` if none is better.

    The layer's input is usually affine in the model's, and then a round or two suffice. Where it is not,
    as behind a logarithm, only a step that improves the fit is taken.

    Args:
        measure: Runs the model up to the layer, on one fixed pattern at the given scale.
        start: The first guess.
    """
    scale, seen = start, measure(start)
    for _ in range(_ROUNDS):
        if seen is None or seen.misfit < _CLOSE_ENOUGH:
            break
        gain = np.clip(np.exp(-np.median(seen.log_variance_ratios) / 2), 1 / _MOST_GAIN, _MOST_GAIN)
        guess = _with_best_mean(measure, Scale(scale.mean, scale.spread * float(gain)))
        after = measure(guess)
        if after is None or after.misfit > 0.9 * seen.misfit:
            break
        scale, seen = guess, after
    return scale


def _with_best_mean(measure: Callable[[Scale], LayerFit | None], scale: Scale) -> Scale:
    """By least squares, from how the channels' means answer to a shift of one spread."""
    here, shifted = measure(scale), measure(Scale(scale.mean + scale.spread, scale.spread))
    if here is None or shifted is None or here.mean.shape != shifted.mean.shape:
        return scale
    slopes = shifted.mean_errors - here.mean_errors
    shift = -np.mean(slopes * here.mean_errors) / (np.mean(slopes**2) + _DAMPING)
    return Scale(scale.mean + scale.spread * float(np.clip(shift, -_MOST_SHIFT, _MOST_SHIFT)), scale.spread)
