"""A file, or `--model`, to a live model. Importing this imports torch."""

from sbnconv._load.model import LoadedModel, check_fit, load_model
from sbnconv._load.pickled import load_pickled
from sbnconv._load.specs import build_model
from sbnconv._load.state_dict import UnloadableWeights, load_weights

__all__ = [
    "LoadedModel",
    "UnloadableWeights",
    "build_model",
    "check_fit",
    "load_model",
    "load_pickled",
    "load_weights",
]
