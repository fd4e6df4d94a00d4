"""Decides whether what a layer receives is further from its running statistics than chance explains.

The limits were set on pretrained ResNets given a few dozen photographs, which must stay quiet, and on small
networks spoilt by averaging, pruning and shifted inputs. docs/benchmarks.md has the figures.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sbnconv._data import Array, Drift, Moments, channel_drift, pooled

# With fewer samples the noise itself cannot be estimated.
FEWEST_SAMPLES = 8
# With fewer, the allowance for noise hides all but large faults.
ENOUGH_SAMPLES = 32

_STANDARD_ERRORS = 3
# The standard errors to assume of too few samples: one photograph can be this unlike the rest.
_NOISE_OF_A_FEW = Drift(mean=0.5, variance=0.7)
# How far beyond the noise the median channel may be, and how far the worst tenth of the channels.
_LIMITS = {0.5: Drift(mean=0.2, variance=0.3), 0.9: Drift(mean=0.5, variance=2.5)}
# Deep layers respond to what is pictured, and a few scenes are never typical. So the limits grow with depth,
# and are doubled from this layer on.
_DEEP = 50
# A channel whose variance is within this multiple of eps is dead, and its ratios are noise.
DEAD_VARIANCE = 10
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class LayerDrift:
    """A layer's input beside its running statistics."""

    # Of the median channel.
    drift: Drift
    # The median of the variance received over the running variance.
    variance_ratio: float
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
        return math.exp(min(self.drift.variance, _LARGEST_EXPONENT))


class Statistics(NamedTuple):
    """A layer's own."""

    mean: Array
    variance: Array
    eps: float


def assess(parts: Sequence[Moments], running: Statistics, samples: int, depth: int = 0) -> LayerDrift | None:
    """None if no channel can be compared: there are too few values, or none that is finite.

    Args:
        parts: The moments of disjoint random shares of the samples. Their scatter gives the noise.
        running: What to compare them with.
        samples: How many there were in all.
        depth: How many layers ran before this one.
    """
    seen = pooled(parts)
    with np.errstate(all="ignore"):
        means, variances = channel_drift(seen, *running)
        usable = np.isfinite(means) & np.isfinite(variances) & (running.variance >= 0)
        if seen.count < FEWEST_SAMPLES or not usable.any():
            return None
        alive = usable & (np.maximum(seen.variance, running.variance) > DEAD_VARIANCE * running.eps)
        channels = alive if alive.any() else usable
        ratios = (seen.unbiased_variance + running.eps) / (running.variance + running.eps)
        mean_noise, variance_noise = _standard_errors(parts, seen, running, samples)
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
        Drift(float(np.median(means[channels])), float(np.median(variances[channels]))),
        float(np.median(ratios[channels])),
        score=float(max(typical, worst, 0) / leeway),
        is_partial=bool(typical <= leeway < worst),
    )


def _standard_errors(
    parts: Sequence[Moments], seen: Moments, running: Statistics, samples: int
) -> tuple[Array | float, Array | float]:
    """Of each channel's drift. The pixels of one image are far from independent, so counts cannot give it."""
    if min(samples, len(parts)) < FEWEST_SAMPLES:
        return _NOISE_OF_A_FEW
    means = np.array([part.mean for part in parts])
    squares = np.array([part.variance + (part.mean - seen.mean) ** 2 for part in parts])
    root = np.sqrt(len(parts))
    return (
        means.std(0, ddof=1) / root / np.sqrt(running.variance + running.eps),
        squares.std(0, ddof=1) / root / (seen.variance + running.eps),
    )
