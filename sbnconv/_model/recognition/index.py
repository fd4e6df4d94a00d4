"""The index of torchvision's and timm's models. `python -m tools.architecture_index` makes it.

It holds digests rather than keys, and one line is parsed for each hit, so a look-up takes milliseconds.
"""

import functools
import gzip
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sbnconv._model.recognition.keys import Shape

INDEX = Path(__file__).with_name("index.jsonl.gz")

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


def layouts_by(anchor: str) -> list[Layout]:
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
