"""Inputs for a model as numpy arrays, made up or read from files. Never imports torch."""

from sbnconv._data.batches import Batch, ModelInputs
from sbnconv._data.examples import BATCH, Array, Arrays, Examples, Sizes, batch_size_of
from sbnconv._data.made_up import DRAWS, natural, placeholder
from sbnconv._data.moments import Drift, Moments, drift, pooled
from sbnconv._data.normalization import USUAL_NORMALIZATIONS, Normalization
from sbnconv._data.samples import Samples
from sbnconv._data.sources import DataOptions, open_data

__all__ = [
    "BATCH",
    "DRAWS",
    "USUAL_NORMALIZATIONS",
    "Array",
    "Arrays",
    "Batch",
    "DataOptions",
    "Drift",
    "Examples",
    "ModelInputs",
    "Moments",
    "Normalization",
    "Samples",
    "Sizes",
    "batch_size_of",
    "drift",
    "natural",
    "open_data",
    "placeholder",
    "pooled",
]
