"""Per-channel means and variances, how they pool, and how far they are from a layer's statistics."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sbnconv._data.examples import Array

# Below this a channel is dead, and its ratios are noise.
_LEAST_VARIANCE = 1e-4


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
    """The moments of all the parts' values together."""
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
    """How far what a layer receives is from its running statistics."""
    means, variances = channel_drift(seen, running_mean, running_var, eps)
    with np.errstate(all="ignore"):
        live = ~(running_var <= _LEAST_VARIANCE)
        if not live.any():
            live = ~live
        return Drift(float(np.median(means[live])), float(np.median(variances[live])))


def channel_drift(seen: Moments, running_mean: Array, running_var: Array, eps: float) -> tuple[Array, Array]:
    """The two figures of `Drift`, for every channel."""
    with np.errstate(all="ignore"):
        means = np.abs(seen.mean - running_mean) / np.sqrt(running_var + eps)
        return means, np.abs(np.log((seen.unbiased_variance + eps) / (running_var + eps)))
