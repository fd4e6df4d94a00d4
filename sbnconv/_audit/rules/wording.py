"""Phrases that several rules share."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from sbnconv._audit.facts import Entry, LayerFacts, WeightFacts
from sbnconv._text import count, listing

T = TypeVar("T")


def names(things: Iterable[Entry | LayerFacts]) -> list[str]:
    return list(dict.fromkeys(thing.name for thing in things))


def within(weights: WeightFacts, preposition: str = "in") -> str:
    return f" {preposition} {weights.name}" if weights.name else ""


def some_layers(layers: Sequence[LayerFacts], weights: WeightFacts, singular: str, plural: str) -> str:
    """`3 layers in ema have`."""
    return f"{count(len(layers), 'layer')}{within(weights)} {verb(layers, singular, plural)}"


def verb(things: Sequence[object], singular: str, plural: str) -> str:
    return singular if len(things) == 1 else plural


def by_device(entries: Iterable[Entry]) -> str:
    """`5 tensors on cpu, 2 on cuda:1`."""
    (first, number), *rest = Counter(entry.tensor.device for entry in entries).most_common()
    return listing([f"{count(number, 'tensor')} on {first}", *(f"{n:,} on {name}" for name, n in rest)], 8)


def first_few(things: Sequence[T], describe: Callable[[T], str]) -> str:
    more = f"; and {len(things) - 3:,} more" if len(things) > 3 else ""
    return "; ".join(map(describe, things[:3])) + more
