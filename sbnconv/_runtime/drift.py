"""Per-channel moments, and how far they drift from a layer's running statistics."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# A channel is dead, and its ratios are noise, within this multiple of eps or this share of the largest.
_DEAD_VARIANCE, _DEAD_SHARE = 10, 1e-4
# With fewer samples the noise of sampling cannot be estimated.
MIN_SAMPLES = 8
# With fewer, statistics are rough, and the allowance for noise hides all but large faults.
ENOUGH_SAMPLES = 32


@dataclass(frozen=True)
class Moments:
    """Of `count` values in each channel, in float64. `variance` divides by `count`."""

    count: int
    mean: Array
    variance: Array

    @property
    def unbiased_variance(self) -> Array:
        """What BatchNorm tracks."""
        return np.asarray(self.variance * self.count / max(self.count - 1, 1))


def pooled(parts: Iterable[Moments]) -> Moments:
    """Combine moments into those of all the parts' values together."""
    parts = list(parts)
    counts = [part.count for part in parts]
    with np.errstate(all="ignore"):
        mean = np.average([part.mean for part in parts], 0, counts)
        variance = np.average([part.variance + (part.mean - mean) ** 2 for part in parts], 0, counts)
    return Moments(sum(counts), mean, variance)


class Drift(NamedTuple):
    """Medians over a layer's channels. NaN if the statistics are not finite."""

    # The distance between the means, in running standard deviations.
    mean: float
    # The absolute logarithm of the ratio of the variances.
    variance: float


def drift(seen: Moments, running_mean: Array, running_var: Array, eps: float = 1e-5) -> Drift:
    """Measure how far what a layer receives is from its running statistics."""
    means, variances, channels = _channel_drifts(seen, running_mean, running_var, eps)
    if not channels.any():
        return Drift(math.nan, math.nan)
    return Drift(float(np.median(means[channels])), float(np.median(variances[channels])))


def _channel_drifts(
    seen: Moments, running_mean: Array, running_var: Array, eps: float
) -> tuple[Array, Array, Array]:
    """Give the two figures of `Drift` for every channel, and a mask of the channels that count."""
    with np.errstate(all="ignore"):
        means = np.abs(seen.mean - running_mean) / np.sqrt(running_var + eps)
        variances = np.abs(np.log((seen.unbiased_variance + eps) / (running_var + eps)))
    usable = np.isfinite(means) & np.isfinite(variances) & (running_var >= 0)
    alive = usable & (np.maximum(seen.variance, running_var) > _DEAD_VARIANCE * eps)
    return means, variances, alive if alive.any() else usable


# These limits keep pretrained ResNets quiet on a few dozen photographs. docs/benchmarks.md has the margins.
_STANDARD_ERRORS = 3
# The standard errors to assume of too few samples: one photograph can be this unlike the rest.
_NOISE_OF_A_FEW = Drift(mean=0.5, variance=0.7)
# How far beyond the noise the median channel may be, and how far the worst tenth of the channels.
_LIMITS = {0.5: Drift(mean=0.2, variance=0.3), 0.9: Drift(mean=0.5, variance=2.5)}
# Deep layers respond to what is pictured, and a few scenes are never typical. So the limits grow with depth,
# and are doubled from this layer on.
_DEEP = 50
_MAX_EXPONENT = 700


@dataclass(frozen=True)
class LayerDrift:
    """A layer's input beside its running statistics."""

    # Of the median channel.
    drift: Drift
    # The drift beyond sampling noise, as a share of what is allowed. Above 1 the statistics do not fit.
    score: float
    # The median channel is within its limits, so a minority gives the score.
    is_partial: bool

    @property
    def is_excessive(self) -> bool:
        return self.score > 1

    @property
    def variance_factor(self) -> float:
        """By how much the median channel's variance is too large or too small."""
        return math.exp(min(self.drift.variance, _MAX_EXPONENT))


def assess(
    parts: Sequence[Moments], running_mean: Array, running_var: Array, eps: float, samples: int, depth: int
) -> LayerDrift | None:
    """Decide whether a layer's input is further from its running statistics than chance explains.

    The result is None if no channel can be compared: there are too few values, or none that is finite.

    Args:
        parts: The moments of disjoint random shares of the samples. Their scatter gives the noise.
        samples: How many there were in all.
        depth: How many layers ran before this one.
    """
    seen = pooled(parts)
    means, variances, channels = _channel_drifts(seen, running_mean, running_var, eps)
    if seen.count < MIN_SAMPLES or not channels.any():
        return None
    with np.errstate(all="ignore"):
        mean_noise, variance_noise = _standard_errors(parts, seen, running_var, eps, samples)
        excess_means = (means - _STANDARD_ERRORS * mean_noise)[channels]
        excess_variances = (variances - _STANDARD_ERRORS * variance_noise)[channels]
    typical, worst = (
        max(
            np.quantile(excess_means, share) / limit.mean,
            np.quantile(excess_variances, share) / limit.variance,
        )
        for share, limit in _LIMITS.items()
    )
    leeway = 1 + min(depth / _DEEP, 1)
    return LayerDrift(
        drift(seen, running_mean, running_var, eps),
        score=float(max(typical, worst, 0) / leeway),
        is_partial=bool(typical <= leeway < worst),
    )


def _standard_errors(
    parts: Sequence[Moments], seen: Moments, running_var: Array, eps: float, samples: int
) -> tuple[Array | float, Array | float]:
    """Estimate the noise in each channel's drift. Counts cannot, as an image's pixels are not independent."""
    if min(samples, len(parts)) < MIN_SAMPLES:
        return _NOISE_OF_A_FEW
    means = np.array([part.mean for part in parts])
    squares = np.array([part.variance + (part.mean - seen.mean) ** 2 for part in parts])
    root = np.sqrt(len(parts))
    return (
        means.std(0, ddof=1) / root / np.sqrt(running_var + eps),
        squares.std(0, ddof=1) / root / (seen.variance + eps),
    )


@dataclass(frozen=True)
class LayerFit:
    """For each channel, what a BatchNorm received, and what its running statistics describe."""

    mean: Array
    variance: Array
    running_mean: Array
    running_var: Array

    @classmethod
    def of(cls, received: Array, running_mean: Array, running_var: Array) -> "LayerFit | None":
        """Measure `received`, with its channels on axis 1. None if there is nothing to learn from it."""
        if received.ndim < 2 or not received.size or received.shape[1] != running_mean.size:
            return None
        others = (0, *range(2, received.ndim))
        with np.errstate(all="ignore"):
            values = received.astype(np.float32, copy=False)
            columns = np.array(
                [values.mean(others), values.var(others), running_mean.ravel(), running_var.ravel()], float
            )
        columns = columns[:, np.isfinite(columns).all(0)]
        columns = columns[:, columns[3] > _DEAD_SHARE * columns[3].max(initial=0)]
        return cls(*columns) if columns.size else None

    @property
    def mean_errors(self) -> Array:
        """In running standard deviations."""
        return np.asarray((self.mean - self.running_mean) / np.sqrt(self.running_var))

    @property
    def log_variance_ratios(self) -> Array:
        return np.asarray(np.log(np.maximum(self.variance / self.running_var, 1e-30)))

    @property
    def is_trained(self) -> bool:
        """Whether the running statistics have left their initial values."""
        return bool(self.running_mean.any() or (self.running_var != 1).any())

    @property
    def misfit(self) -> float:
        return float(np.median(abs(self.mean_errors)) + abs(np.median(self.log_variance_ratios)))
