"""The numbers behind the page's plots of statistics by depth."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from sbnconv._audit import LayerFacts, Spread, WeightFacts

# Dead channels reach 1e-45, which would flatten everything else.
_LEAST_EXPONENT = -8
_LARGEST = 1e38


class Axis(NamedTuple):
    # Maps a value to 0 at the bottom and 1 at the top.
    position: Callable[[float], float]
    ticks: list[float]

    def height(self, value: float) -> float:
        return min(max(self.position(value), 0), 1)


class Bar(NamedTuple):
    name: str
    # None if the layer has no finite values.
    spread: Spread | None
    is_faulty: bool


class Plot(NamedTuple):
    title: str
    axis: Axis
    bars: list[Bar]


def statistics_plots(weights: WeightFacts, faulty: set[str], *, sorted_keys: bool) -> list[Plot]:
    """A plot for each vector of the layers.

    Args:
        weights: Whose layers to plot.
        faulty: The paths that errors and warnings name.
        sorted_keys: The format has sorted the layers by name, which puts layer10 before layer2.
    """
    layers = sorted(weights.layers, key=_natural_order) if sorted_keys else weights.layers
    plots = []
    for role, title, make_axis in (
        ("running_mean", "Running mean", _linear_axis),
        ("running_var", "Running variance, on a log scale", _log_axis),
        ("weight", "Scale (weight)", _linear_axis),
    ):
        bars = [Bar(layer.name, layer.spreads.get(role), _is_named(layer, role, faulty)) for layer in layers]
        if values := [value for bar in bars if bar.spread for value in (bar.spread.low, bar.spread.high)]:
            plots.append(Plot(title, make_axis(values), bars))
    return plots


def _is_named(layer: LayerFacts, role: str, paths: set[str]) -> bool:
    return layer.name in paths or (role in layer.entries and layer.entries[role].name in paths)


def _natural_order(layer: LayerFacts) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", layer.name)]


def _linear_axis(values: list[float]) -> Axis:
    low, high = max(min(*values, 0), -_LARGEST), min(max(*values, 0), _LARGEST)
    rough = max(high - low, 1e-6) / 4 if high > low else 0.25
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return Axis(
        lambda value: (value / step - first) / (last - first), [step * n for n in range(first, last + 1)]
    )


def _log_axis(values: list[float]) -> Axis:
    def exponent(value: float) -> float:
        return math.log10(min(max(value, 10.0**_LEAST_EXPONENT), _LARGEST))

    first = math.floor(exponent(min(values)))
    last = max(math.ceil(exponent(max(values))), first + 1)
    ticks = [10.0**power for power in range(first, last + 1, math.ceil((last - first) / 5))]
    return Axis(lambda value: (exponent(value) - first) / (last - first), ticks)
