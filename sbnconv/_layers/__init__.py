"""What BatchNorm layers there are, where they are in a model, and how one changes class. No torch."""

from sbnconv._layers.families import Family, Wrapper, family_of, wrapper_of
from sbnconv._layers.layers import Layer, find_layers, layers_among, layers_from_keys, layers_in_file
from sbnconv._layers.modules import FoundModule, find_modules, is_module, state_dict_of, unwrap

__all__ = [
    "Family",
    "FoundModule",
    "Layer",
    "Wrapper",
    "family_of",
    "find_layers",
    "find_modules",
    "is_module",
    "layers_among",
    "layers_from_keys",
    "layers_in_file",
    "state_dict_of",
    "unwrap",
    "wrapper_of",
]
