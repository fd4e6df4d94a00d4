"""Inputs for a model as numpy arrays, made up or read from files. Never imports torch."""

from sbnconv._data.batches import Batch, ModelInputs
from sbnconv._data.examples import BATCH, Array, Arrays, Examples, Sizes, batch_size_of, repeat_to
from sbnconv._data.made_up import MOST_NUMBERS, natural, natural_like, noise, placeholder
from sbnconv._data.moments import Drift, Moments, channel_drift, drift, pooled
from sbnconv._data.normalization import USUAL_NORMALIZATIONS, Normalization
from sbnconv._data.samples import Samples
from sbnconv._data.scaling import LayerFit, Scale, fit_scale
from sbnconv._data.sources import DataOptions, open_data

__all__ = [
    "BATCH",
    "MOST_NUMBERS",
    "USUAL_NORMALIZATIONS",
    "Array",
    "Arrays",
    "Batch",
    "DataOptions",
    "Drift",
    "Examples",
    "LayerFit",
    "ModelInputs",
    "Moments",
    "Normalization",
    "Samples",
    "Scale",
    "Sizes",
    "batch_size_of",
    "channel_drift",
    "drift",
    "fit_scale",
    "natural",
    "natural_like",
    "noise",
    "open_data",
    "placeholder",
    "pooled",
    "repeat_to",
]
