"""Recognises torchvision's and timm's models by their keys and shapes. Never imports torch."""

from sbnconv._architectures.candidates import Candidate
from sbnconv._architectures.keys import (
    Shape,
    current_key,
    densenet_key,
    is_batch_counter,
    is_flop_counter,
    is_leftover,
    shapes_of,
    tensors_of,
)
from sbnconv._architectures.matching import Holding
from sbnconv._architectures.parts import Part
from sbnconv._architectures.recognition import Recognition, recognise, recognise_shapes
from sbnconv._architectures.record import Record, config_beside, read_record, simple_name

__all__ = [
    "Candidate",
    "Holding",
    "Part",
    "Recognition",
    "Record",
    "Shape",
    "config_beside",
    "current_key",
    "densenet_key",
    "is_batch_counter",
    "is_flop_counter",
    "is_leftover",
    "read_record",
    "recognise",
    "recognise_shapes",
    "shapes_of",
    "simple_name",
    "tensors_of",
]
