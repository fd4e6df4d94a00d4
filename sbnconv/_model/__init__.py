"""Turns a `Source` into a `Model`. torch is imported only once a model is loaded."""

from sbnconv._model.mismatch import Mismatch, UnloadableWeights
from sbnconv._model.model import Model, load_model, open_model

__all__ = ["Mismatch", "Model", "UnloadableWeights", "load_model", "open_model"]
