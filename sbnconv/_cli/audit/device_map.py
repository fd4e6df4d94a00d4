"""The page's map of devices: a row for each part of each set, coloured by where its tensors are."""

from collections import Counter
from itertools import groupby
from typing import NamedTuple

from sbnconv._audit import Entry, Facts, WeightFacts
from sbnconv._text import join_path

_MOST_PARTS = 24
_FEWEST_PARTS = 4
_COLOURS = 5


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
    totals = Counter(entry.tensor.device for entry in facts.tensors)
    accelerators = sorted(totals.keys() - {"cpu", "meta"})
    colours = {name: f"d{number % _COLOURS}" for number, name in enumerate(accelerators)}
    colours |= {"cpu": "cpu", "meta": "meta"}
    parts = [part for weights in facts.weights for part in _parts(weights).items()]
    parts += [(optimizer.name or "optimizer", optimizer.entries) for optimizer in facts.optimizers]
    parts.append(("other tensors", facts.others))
    return DeviceMap(totals.most_common(), colours, [_row(*part) for part in parts if part[1]])


def _parts(weights: WeightFacts) -> dict[str, list[Entry]]:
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


def _row(name: str, entries: list[Entry]) -> MapRow:
    by_device = groupby(entries, lambda entry: entry.tensor.device)
    runs = [DeviceRun(device, [entry.name for entry in run]) for device, run in by_device]
    return MapRow(name, runs, sum(entry.tensor.nbytes for entry in entries))
