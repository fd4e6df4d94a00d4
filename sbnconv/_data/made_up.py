"""Seeded values for inputs of which only the shape and the type are known."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from sbnconv._data.examples import Array

Draw = Callable[[Array, np.random.Generator], Array]


def placeholder(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """An example that stands for a shape and a type."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "biu":
        return np.zeros(shape, dtype)
    # Bytes are pixels. Other integers may be indices, and every table has rows 0 and 1.
    count_of_values = 256 if dtype == np.uint8 else 2
    return (np.arange(1, 1 + math.prod(shape)) % count_of_values).reshape(shape).astype(dtype)


def _similar(example: Array, random: np.random.Generator) -> Array:
    if example.dtype.kind != "f":
        return random.choice(example.ravel(), example.shape) if example.size else example
    with np.errstate(all="ignore"):
        mean, spread = (example.mean(dtype=float), example.std(dtype=float)) if example.size else (0, 0)
    if not 1e-6 < spread < 1e6:  # zeros, ones, or whatever `torch.empty` found
        mean, spread = 0, 1
    return random.normal(mean, spread, example.shape)


def _positive(example: Array, random: np.random.Generator) -> Array:
    return random.uniform(0.05, 0.95, example.shape) if example.dtype.kind == "f" else example


def _unchanged(example: Array, random: np.random.Generator) -> Array:
    return example


# From the most telling to the tamest.
DRAWS: tuple[Draw, ...] = (_similar, _positive, _unchanged)
