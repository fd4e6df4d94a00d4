"""The audit as one page, with its map of devices and its plots. It loads and runs nothing."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import jinja2
from markupsafe import Markup

import sbnconv
from sbnconv._audit.facts import DataRun, Entry, Facts, LayerFacts, WeightFacts
from sbnconv._audit.rules import RULES
from sbnconv._audit.scan import Spread
from sbnconv._cli.audit import overview
from sbnconv._report import Report
from sbnconv._text import byte_size, count, join_path, listing, natural_order, printable

_MAX_PARTS = 24
_MIN_PARTS = 4
_COLOURS = 5

# Dead channels reach 1e-45, which would flatten everything else.
_MIN_EXPONENT = -8
_MAX_VALUE = 1e38
_MAX_SCORE = 8


def page(audits: list[tuple[Report, Facts | None]]) -> str:
    """Write an article for each report. One without facts is of an input that could not be used."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(byte_size=byte_size, counted=count, listing=listing)
    environment.globals.update(
        overview=overview,
        device_colours=device_colours,
        device_rows=device_rows,
        device_runs=device_runs,
        drift_plot=drift_plot,
        statistics_plots=statistics_plots,
        rules=RULES,
    )
    return environment.get_template("page.html").render(audits=audits, version=sbnconv.__version__)


def _as_text(value: object) -> object:
    """Format what the template prints, before it is escaped. Markup is a macro's output, and is done."""
    if isinstance(value, float):
        return f"{round(value, 2):g}"
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return value


def device_colours(facts: Facts) -> dict[str, str]:
    """Choose the stylesheet's class for each device."""
    accelerators = sorted({entry.device for entry in facts.tensors} - {"cpu", "meta"})
    return {"cpu": "cpu", "meta": "meta"} | {name: f"d{n % _COLOURS}" for n, name in enumerate(accelerators)}


def device_rows(facts: Facts) -> list[tuple[str, list[Entry]]]:
    """List the rows of the map of devices: the parts of each set of weights, the optimizers and the rest."""
    parts = [part for weights in facts.weights for part in _parts(weights).items()]
    parts += [(optimizer.name or "optimizer", optimizer.entries) for optimizer in facts.optimizers]
    return [(name, entries) for name, entries in (*parts, ("other tensors", facts.others)) if entries]


def _parts(weights: WeightFacts) -> dict[str, list[Entry]]:
    """Group the tensors by the model's children, or by theirs if it has only a few."""
    parts = {weights.name or "all weights": weights.all_entries}
    for depth in range(1, 6):
        finer: dict[str, list[Entry]] = {}
        for entry in weights.all_entries:
            path = ".".join(weights.key(entry.name).split(".")[:-1][:depth])
            finer.setdefault(join_path(weights.name, path) or "(top level)", []).append(entry)
        if len(finer) > _MAX_PARTS:
            break
        parts = finer
        if len(parts) >= _MIN_PARTS:
            break
    return parts


def device_runs(entries: list[Entry]) -> list[tuple[str, list[str]]]:
    """Name the consecutive tensors on each device."""
    return [(device, [entry.name for entry in run]) for device, run in groupby(entries, lambda e: e.device)]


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


def statistics_plots(report: Report, facts: Facts, weights: WeightFacts) -> list[Plot]:
    """Plot each vector of the layers by depth, in red where an error or a warning names it."""
    faulty = {path for each in report.findings if each.severity != "info" for path in each.where}
    layers = weights.layers
    if facts.format and facts.format.sorts_keys:  # That puts layer10 before layer2.
        layers = sorted(layers, key=lambda layer: natural_order(layer.name))
    plots = []
    for role, title, make_axis in (
        ("running_mean", "Running mean", _linear_axis),
        ("running_var", "Running variance, on a log scale", _log_axis),
        ("weight", "Scale (weight)", _linear_axis),
    ):
        bars = [_range_bar(facts, layer, role, faulty) for layer in layers]
        if values := [value for bar in bars if bar.spread for value in (bar.spread.low, bar.spread.high)]:
            plots.append(Plot(title, make_axis(values), bars))
    return plots


def drift_plot(run: DataRun) -> Plot:
    """Plot how far each layer is from the data, in the order in which the layers ran."""
    bars = []
    for layer, found in run.drifts.items():
        tip = (
            f"means off by {found.drift.mean:.2g} standard deviations, variances {found.variance_factor:.3g}x"
        )
        bars.append(Bar(layer.name, Spread(0, found.score, found.score), layer in run.at_fault, tip))
    # One wild layer must not press the limit down to the floor.
    top = min(max(1.5, *(found.score for found in run.drifts.values())), _MAX_SCORE)
    return Plot("Drift beyond sampling noise, where 1 is the limit", _linear_axis([top]), bars, limit=1)


def _range_bar(facts: Facts, layer: LayerFacts, role: str, faulty: set[str]) -> Bar:
    entry = layer.entries.get(role)
    is_faulty = layer.name in faulty or (entry is not None and entry.name in faulty)
    if spread := entry and (layer.spreads.get(role) or facts.scan.spread(entry.tensor)):
        return Bar(
            layer.name,
            spread,
            is_faulty,
            f"{spread.low:.3g} to {spread.high:.3g}, median {spread.median:.3g}",
        )
    return Bar(layer.name, None, is_faulty, "no finite values")


def _linear_axis(values: list[float]) -> Axis:
    low, high = max(min(*values, 0), -_MAX_VALUE), min(max(*values, 0), _MAX_VALUE)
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
        return math.log10(min(max(value, 10.0**_MIN_EXPONENT), _MAX_VALUE))

    first = math.floor(exponent(min(values)))
    last = max(math.ceil(exponent(max(values))), first + 1)
    ticks = [10.0**power for power in range(first, last + 1, math.ceil((last - first) / 5))]
    return Axis(lambda value: (exponent(value) - first) / (last - first), ticks)
