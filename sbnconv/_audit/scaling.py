"""Finds the scaling of the data that would fit a model's first BatchNorm."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sbnconv._audit.drift import DEAD_VARIANCE, LayerDrift, Statistics
from sbnconv._data import USUAL_NORMALIZATIONS, Array, Moments, Normalization

_MOST_STEPS = 6
_NUDGE = 0.05
_WIDEST_START = 40
# A fit that is not within the limits still names the cause, if it leaves no more than this of the drift.
_MOST_LEFT = 0.25
# Resampling overshoots, and half precision rounds.
_PIXEL_SLACK = 0.05
_LEAST_PIXEL_RANGE = 0.25


class Response(NamedTuple):
    """What the first layer receives for some input."""

    moments: Moments
    drift: LayerDrift


# Runs the model on a first input, as far as the first layer. None if what arrives is not finite.
Probe = Callable[[Array], Response | None]


@dataclass(frozen=True)
class Rescaling:
    """`x * scale + shift`, with one number for all of axis 1 or one for each entry."""

    scale: tuple[float, ...]
    shift: tuple[float, ...]
    # For pixels: how they are normalised now, and how they would be.
    current: Normalization | None = None
    wanted: Normalization | None = None
    # It gives each feature or channel mean 0 and variance 1.
    standardises: bool = False

    @property
    def is_usual(self) -> bool:
        return self.standardises or self.wanted in USUAL_NORMALIZATIONS

    @property
    def is_large(self) -> bool:
        """Pruning and averaging also scale a layer's input a little, but not like this."""
        return any(not 1 / 3 < scale < 3 for scale in self.scale)

    @property
    def formula(self) -> str:
        """`x * 2 - 1`, or for each channel `x * [4.37, 4.46] + [-2.12, -2.04]`."""
        formula = "x"
        if len(set(self.scale)) > 1 or len(set(self.shift)) > 1:
            scale, shift = (
                ", ".join(f"{number:.3g}" for number in side) for side in (self.scale, self.shift)
            )
            return f"x * [{scale}] + [{shift}], by channel"
        scale_text = f"* {self.scale[0]:.3g}" if self.scale[0] > 0.5 else f"/ {1 / self.scale[0]:.3g}"
        if scale_text != "* 1":
            formula += f" {scale_text}"
        if abs(self.shift[0]) > 1e-6:
            formula += f" {'-' if self.shift[0] < 0 else '+'} {abs(self.shift[0]):.3g}"
        return formula

    def apply(self, x: Array) -> Array:
        scale, shift = (np.reshape(side, (-1, *[1] * (x.ndim - 2))) for side in (self.scale, self.shift))
        with np.errstate(over="ignore"):
            return np.asarray(x * scale + shift, x.dtype)


def fitting_rescaling(
    x: Array, probe: Probe, running: Statistics, normalization: Normalization | None
) -> Rescaling | None:
    """A usual scaling that fits, or else any scale and shift that does. None if scaling is not the cause.

    Args:
        x: A batch of the model's first input, which does not fit as it is.
        probe: Shows what the first layer would receive.
        running: That layer's statistics.
        normalization: What made `x` from pixels, if that is known.
    """
    before = probe(x)
    if x.dtype.kind != "f" or x.ndim < 2 or before is None:
        return None
    fitting = {}
    for usual in _usual_rescalings(x, normalization):
        response = probe(usual.apply(x))
        if response and not response.drift.is_excessive and _misfit(response) < _misfit(before) / 2:
            fitting[usual] = _misfit(response)
    # Photographs that are standardised by their own statistics fit much as ImageNet's scaling does.
    if named := [each for each in fitting if not each.standardises] or list(fitting):
        return min(named, key=lambda each: fitting[each])
    fitted = _fit(x, probe, running)
    after = probe(fitted.apply(x)) if fitted else None
    if fitted is None or after is None:
        return None
    most_left = _MOST_LEFT if after.drift.is_excessive else 2 * _MOST_LEFT
    if _misfit(after) > most_left * _misfit(before):
        return None
    return _as_normalization(fitted, normalization) if normalization else fitted


def _misfit(response: Response) -> float:
    return sum(response.drift.drift)


def _usual_rescalings(x: Array, normalization: Normalization | None) -> Iterator[Rescaling]:
    if current := normalization or _apparent_normalization(x):
        for wanted in USUAL_NORMALIZATIONS:
            if wanted != current:
                yield _between(current, wanted, x.shape[1])
    if normalization is None:
        axes = (0, *range(2, x.ndim))
        mean, std = x.mean(axes, np.float64), x.std(axes, np.float64)
        std[std == 0] = 1
        yield Rescaling(tuple((1 / std).tolist()), tuple((-mean / std).tolist()), standardises=True)


def _apparent_normalization(x: Array) -> Normalization | None:
    """Of the usual ones that could have given these images, the one whose range they fill best."""
    if x.ndim != 4 or x.shape[1] not in (1, 3):
        return None
    ranges = {}
    for usual in USUAL_NORMALIZATIONS:
        mean, std = _per_channel(usual, x.shape[1])
        low, high = (x.min((0, 2, 3)) * std + mean).min(), (x.max((0, 2, 3)) * std + mean).max()
        if low >= -_PIXEL_SLACK and high <= 1 + _PIXEL_SLACK and high - low >= _LEAST_PIXEL_RANGE:
            ranges[usual] = high - low
    return max(ranges, key=lambda usual: ranges[usual], default=None)


def _per_channel(normalization: Normalization, channels: int) -> tuple[Array, Array]:
    """Its mean and standard deviation, read from what it makes of black and of white."""
    black, white = (
        normalization.apply(np.full((1, channels, 1, 1), level)).ravel().astype(np.float64)
        for level in (0, 255)
    )
    return -black / (white - black), 1 / (white - black)


def _between(current: Normalization, wanted: Normalization, channels: int) -> Rescaling:
    (mean, std), (new_mean, new_std) = _per_channel(current, channels), _per_channel(wanted, channels)
    scale, shift = std / new_std, (mean - new_mean) / new_std
    return Rescaling(tuple(scale.tolist()), tuple(shift.tolist()), current, wanted)


def _fit(x: Array, probe: Probe, running: Statistics) -> Rescaling | None:
    """Gauss-Newton on the data's spread and centre. Padding keeps the two from being found one by one.

    `_data.fit_scale` does that, in fewer runs. It suits made-up inputs, but not a figure to print.
    """
    center, spread = float(x.mean(dtype=np.float64)), float(x.std(dtype=np.float64))
    if not spread:
        return None
    alive = running.variance > DEAD_VARIANCE * running.eps

    def rescaling(point: Array) -> Rescaling:
        """`point` is the logarithm of the new spread, and the new centre in units of that spread."""
        new_spread = math.exp(point[0])
        return Rescaling((new_spread / spread,), (new_spread * (point[1] - center / spread),))

    def errors(point: Array) -> Array | None:
        if (response := probe(rescaling(point).apply(x))) is None:
            return None
        seen = response.moments
        with np.errstate(all="ignore"):
            means = (seen.mean - running.mean) / np.sqrt(running.variance)
            spreads = np.log((seen.variance + running.eps) / (running.variance + running.eps)) / 2
        both = np.concatenate([means[alive], spreads[alive]])
        return np.where(np.isfinite(both), both, 0)

    point = np.zeros(2)
    if (standardised := probe(rescaling(point).apply(x))) is None or not alive.any():
        return None
    point[0] = np.clip(-math.log(standardised.drift.variance_ratio) / 2, -_WIDEST_START, _WIDEST_START)
    for _ in range(_MOST_STEPS):
        here, wider, higher = (errors(point + nudge) for nudge in (0, (_NUDGE, 0), (0, _NUDGE)))
        if here is None or wider is None or higher is None:
            return None
        slopes = np.stack([wider - here, higher - here], axis=1) / _NUDGE
        step = np.clip(np.linalg.lstsq(slopes, -here, rcond=1e-3)[0], -1, 1)
        point += step
        if np.abs(step).max() < _NUDGE / 2:
            break
    (scale,), (shift,) = rescaling(point).scale, rescaling(point).shift
    shift = shift if abs(shift) > _NUDGE * scale * spread else 0
    return Rescaling((float(f"{scale:.3g}"),), (float(f"{shift:.3g}"),))


def _as_normalization(fitted: Rescaling, current: Normalization) -> Rescaling:
    std = np.array(current.std) / fitted.scale[0]
    mean = np.array(current.mean) - fitted.shift[0] * std
    rounded_mean, rounded_std = (tuple(float(f"{number:.3g}") for number in side) for side in (mean, std))
    return Rescaling(fitted.scale, fitted.shift, current, Normalization(rounded_mean, rounded_std))
