"""Finds the layouts of torchvision's and timm's models among a file's keys, wherever they lie.

The index holds digests rather than keys, and one line is parsed for each hit, so a look-up takes
milliseconds. `python -m tools.architecture_index` makes it.
"""

import functools
import gzip
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from sbnconv._model.recognition.keys import Shape, below, current_key, grouped, kernels_of, model_shapes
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
        holders: The first components of its keys.
        anchor: The holder by whose `anchor_digest` the layout is looked up.
        size: How many tensors it has.
        kernel_count: How many of them are kernels or matrices.
        variable: The shapes that depend on an argument, by key.
        digest: Of all other keys and shapes.
        variants: The models, in groups that compute the same. The likeliest come first.
        has_usual: Whether the first group is by far the most used.
    """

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
        values: The arguments that the variable shapes give.
        rest: The file's keys that are no part of it, leftovers and batch counters aside.
    """

    layout: Layout
    path: str
    values: dict[str, int]
    rest: list[str]


def digest(shapes: Mapping[str, Shape]) -> str:
    """Hash keys and shapes, whatever their order, since safetensors sorts them."""
    return _hashed(f"{key}{shape}" for key, shape in shapes.items())


def anchor_digest(shapes: Mapping[str, Shape]) -> str:
    """Hash the kernels and matrices alone, and their outputs: the input's channels do not change that."""
    return _hashed(f"{key}({shape[0]})" for key, shape in kernels_of(shapes).items())


def skeleton_digest(shapes: Mapping[str, Shape]) -> str:
    """Hash the keys of the kernels and matrices, which pruning and another norm leave as they are."""
    return _hashed(kernels_of(shapes))


def _hashed(items: Iterable[str]) -> str:
    text = "\n".join(sorted(items)).encode(errors="backslashreplace")
    return hashlib.blake2b(text, digest_size=8).hexdigest()


@functools.cache
def _lines() -> dict[bytes, list[bytes]]:
    """Read the index. Each line has an anchor's two digests, and its layouts as JSON."""
    lines: dict[bytes, list[bytes]] = {}
    for line in gzip.decompress(INDEX.read_bytes()).splitlines():
        *digests, layouts = line.split(b" ", 2)
        for each in digests:
            lines.setdefault(each, []).append(layouts)
    return lines


def best_matches(shapes: Mapping[str, Shape]) -> list[Match]:
    """Find the layouts that explain the most keys: several, if the file holds a model twice."""
    shapes = model_shapes(shapes)
    # Some of one detector's old keys are another's current ones, so both readings are looked up.
    renamed = {current_key(key): shape for key, shape in shapes.items()}
    readings = [shapes, renamed] if renamed != shapes and len(renamed) == len(shapes) else [shapes]
    return min(filter(None, map(_search, readings)), key=lambda matches: len(matches[0].rest), default=[])


def _search(shapes: Mapping[str, Shape]) -> list[Match]:
    matches: list[Match] = []
    for layout, path in sorted(_anchors(shapes, anchor_digest), key=lambda hit: -hit[0].size):
        if (matches and layout.size < matches[0].layout.size) or len(matches) == _MAX_MATCHES:
            break
        own = {k: v for k, v in below(shapes, path).items() if k.partition(".")[0] in layout.holders}
        values = _solve(layout, own) if len(own) == layout.size else None
        if values is not None and digest({k: own[k] for k in own.keys() - layout.variable}) == layout.digest:
            places = tuple(f"{join_path(path, holder)}." for holder in layout.holders)
            rest = [key for key in shapes if not f"{key}.".startswith(places)]
            matches.append(Match(layout, path, values, rest))
    return matches


def similar_layouts(shapes: Mapping[str, Shape]) -> list[tuple[Layout, str]]:
    """Find the layouts whose anchor has the same kernels, whatever their sizes, and where each would be.

    Those with the file's top-level modules come first, and of them those with most nearly its kernels.
    """

    def distance(layout: Layout, path: str) -> tuple[int, int]:
        kernels = kernels_of(below(shapes, path))
        holders = {key.partition(".")[0] for key in kernels}
        return len(holders - set(layout.holders)), abs(layout.kernel_count - len(kernels))

    hits = _anchors(shapes, skeleton_digest)
    with_heads = (hit for hit in hits if "num_classes" not in hit[0].variants[0][0].arguments)
    return sorted(with_heads, key=lambda hit: distance(*hit))


def _anchors(shapes: Mapping[str, Shape], digest_of: Callable[..., str]) -> Iterator[tuple[Layout, str]]:
    """Yield each layout whose anchor is among the file's modules, with the path of the anchor's parent."""
    for path, kernels in grouped(kernels_of(shapes), _MAX_DEPTH).items():
        parent, _, child = path.rpartition(".")
        for line in _lines().get(digest_of(kernels).encode(), ()):
            for fields in json.loads(line):
                variants = [[LibraryModel(**model) for model in twins] for twins in fields.pop("variants")]
                if fields["anchor"] == child:
                    yield Layout(**fields, variants=variants), parent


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
