"""Checkpoint files to and from an inert tree, without torch and without running anything in them.

`values` is imported apart, because only it needs numpy.
"""

from sbnconv._checkpoint.devices import move_tensors, parse_device
from sbnconv._checkpoint.formats import detect_format, output_format, read_checkpoint, write_checkpoint
from sbnconv._checkpoint.modules import module_attributes
from sbnconv._checkpoint.prefixes import prefix_remover, renamed_keys, strip_prefixes
from sbnconv._checkpoint.tree import Checkpoint, Global, Object, Storage, Tensor, entries_of
from sbnconv._checkpoint.walk import count_devices, tensors_in, walk
from sbnconv._checkpoint.weights import WeightSet, candidates, find_weight_sets, select, select_one

__all__ = [
    "Checkpoint",
    "Global",
    "Object",
    "Storage",
    "Tensor",
    "WeightSet",
    "candidates",
    "count_devices",
    "detect_format",
    "entries_of",
    "find_weight_sets",
    "module_attributes",
    "move_tensors",
    "output_format",
    "parse_device",
    "prefix_remover",
    "read_checkpoint",
    "renamed_keys",
    "select",
    "select_one",
    "strip_prefixes",
    "tensors_in",
    "walk",
    "write_checkpoint",
]
