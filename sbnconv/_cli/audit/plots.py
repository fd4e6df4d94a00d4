"""The numbers behind the page's plots of statistics by depth."""

import math
from collections.abc import Callable
from typing import NamedTuple

from sbnconv._audit import DataRun, LayerFacts, Spread, WeightFacts
from sbnconv._text import natural_order

# Dead channels reach 1e-45, which would flatten everything else.
_LEAST_EXPONENT = -8
_LARGEST = 1e38
_HIGHEST_SCORE = 8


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
    # What pointing at it shows, after its name.
    tip: str


class Plot(NamedTuple):
    title: str
    axis: Axis
    bars: list[Bar]
    # Where to draw a line across.
    limit: float | None = None


def statistics_plots(weights: WeightFacts, faulty: set[str], *, sorted_keys: bool) -> list[Plot]:
    """A plot for each vector of the layers.

    Args:
        weights: Whose layers to plot.
        faulty: The paths that errors and warnings name.
        sorted_keys: The format has sorted the layers by name, which puts layer10 before layer2.
    """
    layers = (
        sorted(weights.layers, key=lambda layer: natural_order(layer.name)) if sorted_keys else weights.layers
    )
    plots = []
    for role, title, make_axis in (
        ("running_mean", "Running mean", _linear_axis),
        ("running_var", "Running variance, on a log scale", _log_axis),
        ("weight", "Scale (weight)", _linear_axis),
    ):
        bars = [_range_bar(layer, role, faulty) for layer in layers]
        if values := [value for bar in bars if bar.spread for value in (bar.spread.low, bar.spread.high)]:
            plots.append(Plot(title, make_axis(values), bars))
    return plots


def drift_plots(run: DataRun) -> list[Plot]:
    """How far each layer is from the data, in the order in which the layers ran."""
    if not run.drifts:
        return []

    def bars(values: list[float], floor: float) -> list[Bar]:
        return [
            Bar(layer.name, Spread(floor, value, value, True), layer in run.at_fault, f"{value:.3g}")
            for layer, value in zip(run.drifts, values, strict=True)
        ]

    scores = [each.score for each in run.drifts.values()]
    means = [each.drift.mean for each in run.drifts.values()]
    factors = [each.variance_factor for each in run.drifts.values()]
    # One wild layer must not press the limit down to the floor.
    score_axis = _linear_axis([min(max(*scores, 1.5), _HIGHEST_SCORE)])
    factor_axis = _log_axis([1, *factors]) if max(factors) > 10 else _linear_axis([*factors, 2], start=1)
    return [
        Plot("Drift beyond sampling noise, where 1 is the limit", score_axis, bars(scores, 0), limit=1),
        Plot("Mean, off by standard deviations", _linear_axis([*means, 0.5]), bars(means, 0)),
        Plot("Variance, off by a factor", factor_axis, bars(factors, 1)),
    ]


def _range_bar(layer: LayerFacts, role: str, faulty: set[str]) -> Bar:
    spread = layer.spreads.get(role)
    is_faulty = layer.name in faulty or (role in layer.entries and layer.entries[role].name in faulty)
    tip = (
        f"{spread.low:.3g} to {spread.high:.3g}, median {spread.median:.3g}" if spread else "no finite values"
    )
    return Bar(layer.name, spread, is_faulty, tip)


def _linear_axis(values: list[float], start: float = 0) -> Axis:
    low, high = max(min(*values, start), -_LARGEST), min(max(*values, start), _LARGEST)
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
