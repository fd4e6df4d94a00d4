"""Finds the layouts of torchvision's and timm's models among a file's keys, wherever they lie.

The index holds digests rather than keys, and one line is parsed for each hit, so a look-up takes
milliseconds. `python -m tools.architecture_index` makes it.
"""

import functools
import gzip
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sbnconv._model.recognition.keys import Shape, current_key, grouped, model_shapes
from sbnconv._text import join_path

INDEX = Path(__file__).with_name("index.jsonl.gz")
# How many modules deep an anchor may lie.
_MAX_DEPTH = 6
_MAX_MATCHES = 16

# A length, or a multiple of an argument: [4, "num_classes"].
Length = int | list[int | str]


@dataclass(frozen=True)
class LibraryModel:
    """One way to build a layout.

    Attributes:
        spec: The model, as `--model` names it.
        arguments: Those that give it these keys, such as `aux_loss=True`.
        defaults: What each argument of `Layout.variable` is when it is left out.
    """

    spec: str
    arguments: dict[str, object]
    defaults: dict[str, int]


@dataclass(frozen=True)
class Layout:
    """One set of keys and shapes, and the models that have it. Batch counters are left out throughout.

    Attributes:
        children: The model's top-level modules in order, which is how `Sequential(*children)` numbers them.
        holders: The first components of its keys.
        anchor: The holder by whose `anchor_digest` the layout is looked up.
        size: How many tensors it has.
        kernel_count: How many of them are kernels or matrices.
        variable: The shapes that depend on an argument, by key.
        digest: Of all other keys and shapes.
        variants: The models, in groups that compute the same. The likeliest come first.
        has_usual: Whether the first group is by far the most used.
    """

    children: list[str]
    holders: list[str]
    anchor: str
    size: int
    kernel_count: int
    variable: dict[str, list[Length]]
    digest: str
    variants: list[list[LibraryModel]]
    has_usual: bool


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


def digest(shapes: Mapping[str, Shape]) -> str:
    """Hash keys and shapes, whatever their order, since safetensors sorts them."""
    return _hashed(f"{key}{shape}" for key, shape in shapes.items())


def anchor_digest(shapes: Mapping[str, Shape]) -> str:
    """Hash the kernels and matrices alone, and their outputs: the input's channels do not change that."""
    return _hashed(f"{key}({shape[0]})" for key, shape in shapes.items() if len(shape) > 1)


def skeleton_digest(shapes: Mapping[str, Shape]) -> str:
    """Hash the keys of the kernels and matrices, which pruning and another norm leave as they are."""
    return _hashed(key for key, shape in shapes.items() if len(shape) > 1)


def _hashed(items: Iterable[str]) -> str:
    text = "\n".join(sorted(items)).encode(errors="backslashreplace")
    return hashlib.blake2b(text, digest_size=8).hexdigest()


def _layouts_by(anchor: str) -> list[Layout]:
    """Find the layouts whose anchor has this `anchor_digest` or `skeleton_digest`."""
    layouts = []
    for fields in (each for line in _lines().get(anchor.encode(), ()) for each in json.loads(line)):
        variants = [[LibraryModel(**model) for model in twins] for twins in fields.pop("variants")]
        layouts.append(Layout(**fields, variants=variants))
    return layouts


@functools.cache
def _lines() -> dict[bytes, list[bytes]]:
    """Each line has an anchor's two digests, and its layouts as JSON."""
    lines: dict[bytes, list[bytes]] = {}
    for line in gzip.decompress(INDEX.read_bytes()).splitlines():
        *digests, layouts = line.split(b" ", 2)
        for each in digests:
            lines.setdefault(each, []).append(layouts)
    return lines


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
    kernels = {"": _kernels(shapes), **grouped(_kernels(shapes), _MAX_DEPTH)}
    ranked = []
    for path, below in kernels.items():
        parent, _, child = path.rpartition(".")
        for layout in _layouts_by(skeleton_digest(below)):
            if child == layout.anchor and "num_classes" not in layout.variants[0][0].arguments:
                holders = {key.partition(".")[0] for key in kernels[parent]}
                distance = len(holders - set(layout.holders)), abs(layout.kernel_count - len(kernels[parent]))
                ranked.append((distance, layout, parent))
    return [(layout, parent) for _, layout, parent in sorted(ranked, key=lambda each: each[0])]


def _kernels(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    return {key: shape for key, shape in shapes.items() if len(shape) > 1}


def _search(shapes: Mapping[str, Shape]) -> list[Match]:
    hits = []
    for path, below in grouped(_kernels(shapes), _MAX_DEPTH).items():
        parent, _, child = path.rpartition(".")
        hits += [(layout, parent, child) for layout in _layouts_by(anchor_digest(below))]
    children = functools.cache(lambda parent: _children(shapes, parent))
    matches: list[Match] = []
    # `features.*` is a model without its classifier sooner than a child that happens to have that name.
    for layout, parent, child in sorted(hits, key=lambda hit: (-hit[0].size, hit[2] != hit[0].anchor)):
        is_renamed, names, held = child != layout.anchor, _holders(layout, child), children(parent)
        if matches and (layout.size, is_renamed) != (matches[0].layout.size, matches[0].is_renamed):
            break
        if sum(len(held[old]) for old in names) != layout.size or len(matches) == _MAX_MATCHES:
            continue
        own = {new + end: shape for old, new in names.items() for end, shape in held[old].items()}
        values = _solve(layout, own)
        if values is not None and digest({k: own[k] for k in own.keys() - layout.variable}) == layout.digest:
            places = tuple(f"{join_path(parent, old)}." for old in names)
            rest = [key for key in shapes if not f"{key}.".startswith(places)]
            path = join_path(parent, child) if is_renamed and len(layout.holders) == 1 else parent
            matches.append(Match(layout, path, is_renamed, values, rest))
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
