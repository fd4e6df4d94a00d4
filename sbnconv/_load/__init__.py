"""A file, or `--model`, to a live model. Importing this imports torch."""

from sbnconv._load.fitting import Fit
from sbnconv._load.model import LoadedModel, load_model, try_fit
from sbnconv._load.pickled import load_pickled
from sbnconv._load.strict import UnloadableWeights

__all__ = ["Fit", "LoadedModel", "UnloadableWeights", "load_model", "load_pickled", "try_fit"]
