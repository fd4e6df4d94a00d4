"""Finds the layouts of the index among a file's keys, wherever they lie."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from sbnconv._model.recognition.index import Layout, anchor_digest, digest, layouts_by, skeleton_digest
from sbnconv._model.recognition.keys import Shape, current_key, grouped, model_shapes
from sbnconv._text import join_path

# How many modules deep an anchor may lie.
_MAX_DEPTH = 6
_MAX_MATCHES = 16


@dataclass(frozen=True)
class Match:
    """A layout in a file.

    Attributes:
        layout: What was found.
        path: The module that it is, in the file's keys.
        is_renamed: That module is a Sequential of the model's children, or its one child with weights.
        values: The arguments that the variable shapes give.
        rest: The file's keys that are no part of it, leftovers and batch counters aside.
    """

    layout: Layout
    path: str
    is_renamed: bool
    values: dict[str, int]
    rest: list[str]


def best_matches(shapes: Mapping[str, Shape]) -> list[Match]:
    """Find the layouts that explain the most keys: several, if the file holds a model twice."""
    shapes = model_shapes(shapes)
    matches = _search(shapes)
    if not matches or matches[0].rest:
        renamed = {current_key(key): shape for key, shape in shapes.items()}
        if renamed != shapes and len(renamed) == len(shapes):
            return min(
                filter(None, (matches, _search(renamed))), key=lambda each: len(each[0].rest), default=[]
            )
    return matches


def similar_layouts(shapes: Mapping[str, Shape]) -> list[tuple[Layout, str]]:
    """Find the layouts whose anchor has the same kernels, whatever their sizes, and where each would be.

    Those with the file's top-level modules come first, and of them those with most nearly its kernels.
    """
    kernels = _kernels_by_path(shapes)
    ranked = []
    for path, below in kernels.items():
        parent, _, child = path.rpartition(".")
        for layout in layouts_by(skeleton_digest(below)):
            if child == layout.anchor and "num_classes" not in layout.variants[0][0].arguments:
                holders = {key.partition(".")[0] for key in kernels[parent]}
                distance = len(holders - set(layout.holders)), abs(layout.kernel_count - len(kernels[parent]))
                ranked.append((distance, layout, parent))
    return [(layout, parent) for _, layout, parent in sorted(ranked, key=lambda each: each[0])]


def _kernels_by_path(shapes: Mapping[str, Shape]) -> dict[str, dict[str, Shape]]:
    kernels = {key: shape for key, shape in shapes.items() if len(shape) > 1}
    return {"": kernels, **grouped(kernels, _MAX_DEPTH)}


def _search(shapes: Mapping[str, Shape]) -> list[Match]:
    found = []
    for path, below in _kernels_by_path(shapes).items():
        parent, _, child = path.rpartition(".")
        layouts = layouts_by(anchor_digest(below)) if path else []
        children = _children(shapes, parent) if layouts else {}
        for layout in layouts:
            names = _holders(layout, child)
            own = {new + end: shape for old, new in names.items() for end, shape in children[old].items()}
            values = _solve(layout, own) if len(own) == layout.size else None
            if (
                values is not None
                and digest({k: own[k] for k in own.keys() - layout.variable}) == layout.digest
            ):
                found.append(
                    (layout, parent, child, values, {old + end for old in names for end in children[old]})
                )
    # `features.*` is a model without its classifier sooner than a child that happens to have that name.
    ranks = [(layout.size, child == layout.anchor) for layout, _, child, *_ in found]
    best = [each for each, rank in zip(found, ranks, strict=True) if rank == max(ranks)]
    matches = []
    for layout, parent, child, values, keys in best[:_MAX_MATCHES]:
        own_keys, is_renamed = {join_path(parent, key) for key in keys}, child != layout.anchor
        path = join_path(parent, child) if is_renamed and len(layout.holders) == 1 else parent
        matches.append(Match(layout, path, is_renamed, values, [k for k in shapes if k not in own_keys]))
    return matches


def _children(shapes: Mapping[str, Shape], parent: str) -> dict[str, dict[str, Shape]]:
    """Group the tensors of the module at `parent` by its children, each by the rest of its key."""
    prefix = f"{parent}." if parent else ""
    children: dict[str, dict[str, Shape]] = defaultdict(dict)
    for key, shape in shapes.items():
        if key.startswith(prefix):
            child, dot, rest = key[len(prefix) :].partition(".")
            children[child][dot + rest] = shape
    return children


def _holders(layout: Layout, anchor: str) -> dict[str, str]:
    """Give the layout's holders by their names in a file that calls its anchor so."""
    if anchor == layout.anchor or layout.holders == [layout.anchor]:
        return {name: name for name in layout.holders if name != layout.anchor} | {anchor: layout.anchor}
    numbered = {str(number): name for number, name in enumerate(layout.children) if name in layout.holders}
    return numbered if numbered.get(anchor) == layout.anchor else {}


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
