"""Inputs for a model as numpy arrays, made up or read from files. Never imports torch."""

from sbnconv._data.examples import BATCH, Array, Arrays, Examples, Sizes, batch_size_of
from sbnconv._data.made_up import DRAWS, natural, placeholder

__all__ = [
    "BATCH",
    "DRAWS",
    "Array",
    "Arrays",
    "Examples",
    "Sizes",
    "batch_size_of",
    "natural",
    "placeholder",
]
