"""Collects the keys and shapes of every torchvision and timm model, for the index and for its benchmark."""

import json
import shelve
import warnings
from contextlib import contextmanager

import timm
import torch
import torchvision

from sbnconv._model.constructor import BlankParameters
from sbnconv._model.libraries import build_torchvision, model_names, task_of

VERSIONS = {"timm": timm.__version__, "torchvision": torchvision.__version__}


def specs():
    """List every model, as `--model` names it. torchvision's quantizable ones repeat its plain ones."""
    ours = [name for name in model_names("torchvision") if task_of(name) != "quantization"]
    return [f"torchvision:{name}" for name in ours] + [f"timm:{name}" for name in timm.list_models()]


def build(spec, arguments, device="cpu"):
    library, name = spec.split(":")
    create = build_torchvision if library == "torchvision" else timm.create_model
    with warnings.catch_warnings(action="ignore"), torch.device(device), BlankParameters():
        return create(name, **arguments)


class Survey:
    """Builds each model once, and remembers what it saw in `store`, a dict or a shelf."""

    def __init__(self, store):
        self._store = store

    def remembered(self, question, answer):
        key = json.dumps([VERSIONS, question], sort_keys=True)
        if key not in self._store:
            self._store[key] = answer()
        return self._store[key]

    def shapes(self, spec, arguments):
        """Give a model's shapes by key, or None if it refuses the arguments."""
        return self.remembered(["shapes", spec, arguments], lambda: _shapes(spec, arguments))

    def with_batchnorm(self):
        return [s for s in specs() if any(key.endswith(".running_mean") for key in self.shapes(s, {}))]


@contextmanager
def surveying(cache):
    """Open a Survey that is kept in the file `cache`, or only in memory if that is None."""
    if cache is None:
        yield Survey({})
    else:
        with shelve.open(str(cache)) as store:
            yield Survey(store)


def _shapes(spec, arguments):
    for device in ("meta", "cpu"):  # a few constructors compute with tensors
        try:
            model = build(spec, arguments, device)
        except Exception:
            if device == "cpu" and not arguments:
                raise
            continue
        return {key: tuple(value.shape) for key, value in model.state_dict().items()}
    return None
