"""Recognises torchvision's and timm's models by their keys and shapes. Never imports torch."""

from sbnconv._model.recognition.candidates import Candidate, Part, Recognition, recognise, recognise_shapes
from sbnconv._model.recognition.keys import copy_keys

__all__ = ["Candidate", "Part", "Recognition", "copy_keys", "recognise", "recognise_shapes"]
