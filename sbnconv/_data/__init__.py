"""Inputs for a model as numpy arrays, made up or read from files. Never imports torch."""

from sbnconv._data.examples import Array, Arrays, Examples

__all__ = ["Array", "Arrays", "Examples"]
