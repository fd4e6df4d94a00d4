"""The pictures on the page: a map of devices, and statistics by depth."""

import math
import re
from collections import Counter
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple
from xml.etree.ElementTree import Element

from sbnconv._audit import Entry, Norm, Subject, Weights
from sbnconv._cli.audit.elements import element
from sbnconv._text import byte_size, count, join_path, listing

_MOST_PARTS = 24
_FEWEST_PARTS = 4
_COLOURS = 5
_WIDTH, _HEIGHT = 900, 150
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 6, 8, 24
# Dead channels reach 1e-45, which would flatten everything else.
_LEAST_EXPONENT = -8
_LARGEST = 1e38


class _Axis(NamedTuple):
    """Maps a value to 0 at the bottom and 1 at the top."""

    position: Callable[[float], float]
    ticks: list[float]


def device_map(subject: Subject) -> list[Element]:
    """A row for each part of each set, in which every run of tensors has its device's colour."""
    totals = Counter(entry.tensor.device for entry in subject.tensors)
    accelerators = sorted(totals.keys() - {"cpu", "meta"})
    colours = {name: f"d{number % _COLOURS}" for number, name in enumerate(accelerators)}
    colours |= {"cpu": "cpu", "meta": "meta"}
    rows = [part for weights in subject.weights for part in _parts(weights).items()]
    rows += [(optimizer.name or "optimizer", optimizer.entries) for optimizer in subject.optimizers]
    rows.append(("other tensors", subject.others))
    legend = (
        element("span", element("i", class_=colours[name]), f"{name}: {count(number, 'tensor')}")
        for name, number in totals.most_common()
    )
    cells = [cell for name, entries in rows if entries for cell in _map_row(name, entries, colours)]
    return [element("p", *legend, class_="legend"), element("div", *cells, class_="map")]


def _parts(weights: Weights) -> dict[str, list[Entry]]:
    """The model's children, or theirs if it has only a few."""
    parts = {weights.name or "all weights": weights.all_entries}
    for depth in range(1, 6):
        finer: dict[str, list[Entry]] = {}
        for entry in weights.all_entries:
            path = ".".join(weights.key(entry.name).split(".")[:-1][:depth])
            finer.setdefault(join_path(weights.name, path) or "(top level)", []).append(entry)
        if len(finer) > _MOST_PARTS:
            break
        parts = finer
        if len(parts) >= _FEWEST_PARTS:
            break
    return parts


def _map_row(name: str, entries: list[Entry], colours: dict[str, str]) -> list[Element]:
    runs = [(device, list(run)) for device, run in groupby(entries, lambda entry: entry.tensor.device)]
    strip = (
        element(
            "i",
            class_=colours.get(device, "cpu"),
            style=f"flex-grow:{len(run)}",
            title=f"{device}: {listing(entry.name for entry in run)}",
        )
        for device, run in runs
    )
    devices = listing(dict.fromkeys(device for device, _ in runs))
    size = byte_size(sum(entry.tensor.nbytes for entry in entries))
    return [element("code", name), element("div", *strip), element("span", devices), element("span", size)]


def statistics_plots(weights: Weights, faulty: set[str], *, sorted_keys: bool) -> list[Element]:
    """`faulty` has the paths that errors and warnings name."""
    # A format that sorts its keys puts layer10 before layer2.
    layers = sorted(weights.layers, key=_natural_order) if sorted_keys else weights.layers
    plots = (
        ("running_mean", "Running mean", _linear_axis),
        ("running_var", "Running variance, on a log scale", _log_axis),
        ("weight", "Scale (weight)", _linear_axis),
    )
    return [
        element("figure", element("figcaption", title), _plot(layers, role, title, make_axis(values), faulty))
        for role, title, make_axis in plots
        if (values := [value for each in layers if role in each.spreads for value in each.spreads[role][:3]])
    ]


def _natural_order(layer: Norm) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", layer.name)]


def _linear_axis(values: list[float]) -> _Axis:
    low, high = max(min(*values, 0), -_LARGEST), min(max(*values, 0), _LARGEST)
    rough = max(high - low, 1e-6) / 4 if high > low else 0.25
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return _Axis(
        lambda value: (value / step - first) / (last - first), [step * n for n in range(first, last + 1)]
    )


def _log_axis(values: list[float]) -> _Axis:
    def exponent(value: float) -> float:
        return math.log10(min(max(value, 10.0**_LEAST_EXPONENT), _LARGEST))

    first = math.floor(exponent(min(values)))
    last = max(math.ceil(exponent(max(values))), first + 1)
    ticks = [10.0**power for power in range(first, last + 1, math.ceil((last - first) / 5))]
    return _Axis(lambda value: (exponent(value) - first) / (last - first), ticks)


def _plot(layers: list[Norm], role: str, title: str, axis: _Axis, faulty: set[str]) -> Element:
    floor = _HEIGHT - _BOTTOM
    slot = (_WIDTH - _LEFT - _RIGHT) / len(layers)
    half = min(slot * 0.32, 9)

    def y(value: float) -> float:
        return floor - min(max(axis.position(value), 0), 1) * (floor - _TOP)

    marks = []
    for tick in axis.ticks:
        marks.append(element("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y(tick), y2=y(tick), class_="grid"))
        marks.append(element("text", f"{tick:.4g}", x=_LEFT - 8, y=y(tick) + 4, text_anchor="end"))
    for number, layer in enumerate(layers):
        x, spread, entry = _LEFT + slot * (number + 0.5), layer.spreads.get(role), layer.entries.get(role)
        is_faulty = layer.name in faulty or (entry is not None and entry.name in faulty)
        # The whole column answers to the pointer, and a layer with nothing to draw still shows as faulty.
        group = [element("rect", x=x - slot / 2, y=_TOP, width=slot, height=floor - _TOP, class_="column")]
        tip = f"{layer.name}: no finite values"
        if spread:
            tip = f"{layer.name}: {spread.low:.3g} to {spread.high:.3g}, median {spread.median:.3g}"
            top, middle = y(spread.high), y(spread.median)
            height = max(y(spread.low) - top, 1)
            group.append(element("rect", x=x - half, y=top, width=2 * half, height=height, class_="range"))
            group.append(element("line", x1=x - half, x2=x + half, y1=middle, y2=middle, class_="median"))
        marks.append(element("g", element("title", tip), *group, class_="faulty" if is_faulty else "sound"))
    marks.append(element("text", layers[0].name[-56:], x=_LEFT, y=_HEIGHT - 6))
    marks.append(element("text", layers[-1].name[-56:], x=_WIDTH - _RIGHT, y=_HEIGHT - 6, text_anchor="end"))
    return element("svg", *marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
