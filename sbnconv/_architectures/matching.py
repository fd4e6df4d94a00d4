"""Finds the layouts of the index among a file's keys, wherever they lie."""

import bisect
import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sbnconv._architectures.index import Layout, anchor_digest, digest, layouts_at
from sbnconv._architectures.keys import Shape, current_key, is_batch_counter, is_leftover
from sbnconv._text import join_path

# How many modules deep an anchor may lie.
_DEPTH = 6
_MOST_MATCHES = 16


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
        is_folded: Only its kernels are there: they have biases, and BatchNorm is gone.
    """

    layout: Layout
    path: str
    holding: Holding
    values: dict[str, int]
    rest: list[str]
    is_folded: bool = False


def best_matches(shapes: Mapping[str, Shape]) -> list[Match]:
    """Those that explain the most keys. There are several if the file holds a model twice, or is unclear."""
    shapes = {key: shape for key, shape in shapes.items() if not (is_batch_counter(key) or is_leftover(key))}
    matches = _Search(shapes).best()
    if not matches or matches[0].rest:
        renamed = {current_key(key): shape for key, shape in shapes.items()}
        if renamed != shapes and len(renamed) == len(shapes):
            migrated = _Search(renamed).best()
            if migrated and (not matches or len(migrated[0].rest) < len(matches[0].rest)):
                return migrated
    return matches


class _Search:
    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        self._sorted = sorted(shapes)
        self._has_statistics = any(key.endswith("running_mean") for key in shapes)
        self._below: dict[str, dict[str, Shape]] = {}

    def best(self) -> list[Match]:
        found: list[tuple[Layout, str, Holding, dict[str, int]]] = []
        most = 0
        for layout, path, holding in self._candidates():
            own = self._as_the_library_names(layout, path, holding)
            values = _solve(layout, own) if len(own) >= most else None
            if values is not None and self._has_fixed_shapes(layout, own):
                if len(own) > most:
                    found, most = [], len(own)
                found.append((layout, path, holding, values))
        # `features.*` is a model without its classifier sooner than a child that happens to have that name.
        plain = [each for each in found if each[2] is Holding.ITSELF]
        return [self._match(*each) for each in (plain or found)[:_MOST_MATCHES]]

    def _candidates(self) -> Iterator[tuple[Layout, str, Holding]]:
        kernels: dict[str, dict[str, Shape]] = defaultdict(dict)
        for key, shape in self._shapes.items():
            if len(shape) > 1:
                parts = key.split(".", _DEPTH)
                for depth in range(len(parts) - 1):
                    kernels[".".join(parts[:depth])][".".join(parts[depth:])] = shape
        for path, below in kernels.items():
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
        """The tensors at or below `place`, by what follows it in their keys."""
        if not place:
            return {f".{key}": shape for key, shape in self._shapes.items()}
        if place not in self._below:
            # "/" is the character after the dot.
            start, stop = (bisect.bisect_left(self._sorted, place + end) for end in "./")
            keys = [place] if place in self._shapes else self._sorted[start:stop]
            self._below[place] = {key[len(place) :]: self._shapes[key] for key in keys}
        return self._below[place]

    def _has_fixed_shapes(self, layout: Layout, own: Mapping[str, Shape]) -> bool:
        if self._has_statistics and len(own) != layout.size:
            return False
        fixed = {key: shape for key, shape in own.items() if key not in layout.variable}
        if self._has_statistics:
            return digest(fixed) == layout.digest
        return anchor_digest(fixed) == layout.kernels and _are_biased_kernels(own)

    def _match(self, layout: Layout, path: str, holding: Holding, values: dict[str, int]) -> Match:
        own = {
            place + suffix for place in _places(layout, path, holding).values() for suffix in self._at(place)
        }
        own = {key.removeprefix(".") for key in own}
        rest = [key for key in self._shapes if key not in own]
        return Match(layout, path, holding, values, rest, is_folded=not self._has_statistics)


def _places(layout: Layout, path: str, holding: Holding) -> dict[str, str]:
    """Where in the file each of the layout's holders would be."""
    if holding is Holding.CHILD:
        return {layout.anchor: path}
    if holding is Holding.ITSELF:
        return {holder: join_path(path, holder) for holder in layout.holders}
    numbered = enumerate(layout.children)
    return {child: join_path(path, str(number)) for number, child in numbered if child in layout.holders}


def _solve(layout: Layout, shapes: Mapping[str, Shape]) -> dict[str, int] | None:
    """The arguments that give the variable tensors their shapes, if any do."""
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


def _are_biased_kernels(shapes: Mapping[str, Shape]) -> bool:
    """Folding leaves each kernel a bias, and no scale. Another kind of norm does the opposite."""
    kernels = [key.removesuffix("weight") for key, shape in shapes.items() if len(shape) > 2]
    return sum(f"{kernel}bias" in shapes for kernel in kernels) > len(kernels) / 2
