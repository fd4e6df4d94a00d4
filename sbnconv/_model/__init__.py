"""Turns a `Source` into a `Model`. torch is imported only once a model is loaded."""

from sbnconv._model.model import Model, load_model

__all__ = ["Model", "load_model"]
