"""Finds the layouts of the index among a file's keys, wherever they lie."""

import bisect
import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from sbnconv._model.recognition.index import (
    Layout,
    anchor_digest,
    digest,
    layouts_at,
    layouts_like,
    skeleton_digest,
)
from sbnconv._model.recognition.keys import Shape, current_key, model_shapes
from sbnconv._text import join_path

# How many modules deep an anchor may lie.
_MAX_DEPTH = 6
_MAX_MATCHES = 16


class Holding(enum.Enum):
    """How the file's model holds the library's."""

    ITSELF = enum.auto()
    # As `nn.Sequential(*list(model.children())[:n])`.
    NUMBERED = enum.auto()
    # Only its one child with weights, such as `model.features`.
    CHILD = enum.auto()


@dataclass(frozen=True)
class Match:
    """A layout in a file.

    Attributes:
        layout: What was found.
        path: The module that it is, in the file's keys.
        holding: How that module holds it.
        values: The arguments that the variable shapes give.
        rest: The file's keys that are no part of it, leftovers and batch counters aside.
    """

    layout: Layout
    path: str
    holding: Holding
    values: dict[str, int]
    rest: list[str]


def best_matches(shapes: Mapping[str, Shape]) -> list[Match]:
    """Find the layouts that explain the most keys: several, if the file holds a model twice."""
    shapes = model_shapes(shapes)
    matches = _Search(shapes).best()
    if not matches or matches[0].rest:
        renamed = {current_key(key): shape for key, shape in shapes.items()}
        if renamed != shapes and len(renamed) == len(shapes):
            migrated = _Search(renamed).best()
            if migrated and (not matches or len(migrated[0].rest) < len(matches[0].rest)):
                return migrated
    return matches


def similar_layouts(shapes: Mapping[str, Shape]) -> list[tuple[Layout, str]]:
    """Find the layouts whose anchor has the same kernels, whatever their sizes, and where each would be.

    Those with the file's top-level modules come first, and of them those with most nearly its kernels.
    """
    kernels = _kernels_by_path(shapes)
    ranked = []
    for path, below in kernels.items():
        parent, _, child = path.rpartition(".")
        for layout in layouts_like(skeleton_digest(below)):
            if child == layout.anchor:
                holders = {key.partition(".")[0] for key in kernels[parent]}
                distance = len(holders - set(layout.holders)), abs(layout.kernel_count - len(kernels[parent]))
                ranked.append((distance, layout, parent))
    return [(layout, parent) for _, layout, parent in sorted(ranked, key=lambda each: each[0])]


def _kernels_by_path(shapes: Mapping[str, Shape]) -> dict[str, dict[str, Shape]]:
    """Group the kernels and matrices under each module that holds them, by their keys within it."""
    kernels: dict[str, dict[str, Shape]] = defaultdict(dict)
    for key, shape in shapes.items():
        if len(shape) > 1:
            parts = key.split(".", _MAX_DEPTH)
            for depth in range(len(parts) - 1):
                kernels[".".join(parts[:depth])][".".join(parts[depth:])] = shape
    return kernels


class _Search:
    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        self._sorted = sorted(shapes)
        self._below: dict[str, dict[str, Shape]] = {}

    def best(self) -> list[Match]:
        found: list[Match] = []
        most = 0
        for layout, path, holding in self._candidates():
            own = self._as_the_library_names(layout, path, holding)
            values = _solve(layout, own) if len(own) >= most else None
            if values is not None and _has_layout(own, layout):
                if len(own) > most:
                    found, most = [], len(own)
                found.append(Match(layout, path, holding, values, []))
        # `features.*` is a model without its classifier sooner than a child that happens to have that name.
        plain = [match for match in found if match.holding is Holding.ITSELF]
        return [replace(match, rest=self._rest(match)) for match in (plain or found)[:_MAX_MATCHES]]

    def _candidates(self) -> Iterator[tuple[Layout, str, Holding]]:
        for path, below in _kernels_by_path(self._shapes).items():
            parent, _, child = path.rpartition(".")
            for layout in layouts_at(anchor_digest(below)):
                if child == layout.anchor:
                    yield layout, parent, Holding.ITSELF
                elif layout.holders == [layout.anchor]:
                    yield layout, path, Holding.CHILD
                elif layout.anchor in layout.children and child == str(layout.children.index(layout.anchor)):
                    yield layout, parent, Holding.NUMBERED

    def _as_the_library_names(self, layout: Layout, path: str, holding: Holding) -> dict[str, Shape]:
        return {
            holder + suffix: shape
            for holder, place in _places(layout, path, holding).items()
            for suffix, shape in self._at(place).items()
        }

    def _at(self, place: str) -> dict[str, Shape]:
        """Take the tensors at or below `place`, by what follows it in their keys."""
        if not place:
            return {f".{key}": shape for key, shape in self._shapes.items()}
        if place not in self._below:
            # "/" is the character after the dot.
            start, stop = (bisect.bisect_left(self._sorted, place + end) for end in "./")
            keys = [place] if place in self._shapes else self._sorted[start:stop]
            self._below[place] = {key[len(place) :]: self._shapes[key] for key in keys}
        return self._below[place]

    def _rest(self, match: Match) -> list[str]:
        places = _places(match.layout, match.path, match.holding).values()
        own = {(place + suffix).removeprefix(".") for place in places for suffix in self._at(place)}
        return [key for key in self._shapes if key not in own]


def _places(layout: Layout, path: str, holding: Holding) -> dict[str, str]:
    """Say where in the file each of the layout's holders would be."""
    if holding is Holding.CHILD:
        return {layout.anchor: path}
    if holding is Holding.ITSELF:
        return {holder: join_path(path, holder) for holder in layout.holders}
    numbered = enumerate(layout.children)
    return {child: join_path(path, str(number)) for number, child in numbered if child in layout.holders}


def _solve(layout: Layout, shapes: Mapping[str, Shape]) -> dict[str, int] | None:
    """Find the arguments that give the variable tensors their shapes, if any do."""
    values: dict[str, int] = {}
    for key, template in layout.variable.items():
        shape = shapes.get(key)
        if shape is None or len(shape) != len(template):
            return None
        for length, expected in zip(shape, template, strict=True):
            if not isinstance(expected, int):
                factor, name = int(expected[0]), str(expected[1])
                expected = factor * values.setdefault(name, max(length // factor, 1))
            if length != expected:
                return None
    return values


def _has_layout(shapes: Mapping[str, Shape], layout: Layout) -> bool:
    fixed = {key: shape for key, shape in shapes.items() if key not in layout.variable}
    return len(shapes) == layout.size and digest(fixed) == layout.digest
