"""The audit as one page, with its map of devices and its plots. It loads and runs nothing."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import jinja2
from markupsafe import Markup

import sbnconv
from sbnconv._audit import RULES, AuditResult, DataRun, Entry, Facts, LayerFacts, Spread, WeightFacts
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


def page(audits: list[tuple[Report, AuditResult | None]]) -> str:
    """Write an article for each report. One without a result is of an input that could not be used."""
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
        device_map=device_map,
        drift_plots=drift_plots,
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


class DeviceRun(NamedTuple):
    """Consecutive tensors on one device."""

    device: str
    names: list[str]


class MapRow(NamedTuple):
    name: str
    runs: list[DeviceRun]
    nbytes: int


class DeviceMap(NamedTuple):
    # How many tensors each device has, most first.
    totals: list[tuple[str, int]]
    # The stylesheet's class for each device.
    colours: dict[str, str]
    rows: list[MapRow]


def device_map(facts: Facts) -> DeviceMap:
    """Make a row for each part of each set of weights, coloured by where its tensors are."""
    totals = Counter(entry.tensor.device for entry in facts.tensors)
    accelerators = sorted(totals.keys() - {"cpu", "meta"})
    colours = {name: f"d{number % _COLOURS}" for number, name in enumerate(accelerators)}
    colours |= {"cpu": "cpu", "meta": "meta"}
    parts = [part for weights in facts.weights for part in _parts(weights).items()]
    parts += [(optimizer.name or "optimizer", optimizer.entries) for optimizer in facts.optimizers]
    parts.append(("other tensors", facts.others))
    return DeviceMap(totals.most_common(), colours, [_row(*part) for part in parts if part[1]])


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


def _row(name: str, entries: list[Entry]) -> MapRow:
    by_device = groupby(entries, lambda entry: entry.tensor.device)
    runs = [DeviceRun(device, [entry.name for entry in run]) for device, run in by_device]
    return MapRow(name, runs, sum(entry.tensor.nbytes for entry in entries))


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


def statistics_plots(result: AuditResult, weights: WeightFacts) -> list[Plot]:
    """Plot each vector of the layers by depth, in red where an error or a warning names it."""
    faulty = {path for each in result.report.findings if each.severity != "info" for path in each.where}
    layers = weights.layers
    if result.facts.format and result.facts.format.sorts_keys:  # That puts layer10 before layer2.
        layers = sorted(layers, key=lambda layer: natural_order(layer.name))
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
    """Plot how far each layer is from the data, in the order in which the layers ran."""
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
    score_axis = _linear_axis([min(max(*scores, 1.5), _MAX_SCORE)])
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
    low, high = max(min(*values, start), -_MAX_VALUE), min(max(*values, start), _MAX_VALUE)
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
