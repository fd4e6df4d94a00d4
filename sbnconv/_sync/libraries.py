"""What other libraries would get wrong about the layers. None of them is imported here."""

import sys
from typing import Any

import torch

from sbnconv._sync.identity import Layer

_FIXABLE = ("SyncBatchNorm1d", "SyncBatchNorm2d", "SyncBatchNorm3d", "SyncBatchNormNd")


def register_with_opacus(layer: Layer) -> None:
    """Make Opacus refuse this class of layer as it refuses torch's, which it knows by their exact classes."""
    validator: Any = getattr(sys.modules.get("opacus.validators"), "ModuleValidator", None)
    if validator is not None:
        cls = type(layer)
        validator.VALIDATORS.setdefault(cls, validator.VALIDATORS[torch.nn.BatchNorm2d])
        # The fixer's GroupNorm would leave out an activation, or whatever a subclass adds.
        if cls.__module__ == "sbnconv.nn" and cls.__name__ in _FIXABLE:
            validator.FIXERS.setdefault(cls, validator.FIXERS[torch.nn.BatchNorm2d])


def is_lightning_averaging() -> bool:
    """Whether the caller's caller is Lightning's StochasticWeightAveraging, resetting every layer.

    It assigns new buffers instead of calling `reset_running_stats`, so only its name tells it from a user.
    """
    return sys._getframe(2).f_code.co_name == "reset_batch_norm_and_save_state"


def is_patched_by_fairscale(layer: Layer) -> bool:
    """Whether the hooks of fairscale's `checkpoint_wrapper` switch the layer's tracking off and on."""
    return hasattr(layer, "_track_running_stats_backup")
