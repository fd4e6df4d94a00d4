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


def keeps_statistics(layer: Layer, name: str, value: Any) -> bool:
    """Whether to ignore an assignment to a frozen layer's buffer, as it comes from a tool that redoes all.

    Lightning's weight averaging and fvcore's precise BatchNorm assign buffers instead of calling
    `reset_running_stats`, so only their names tell them from a user.
    """
    caller = sys._getframe(2).f_code.co_name
    if caller != "reset_batch_norm_and_save_state":
        return caller == "update_bn_stats"
    # Lightning assigns the mean first. Later it zeroes the counter in place, and assigns that.
    if name == "running_mean" and layer.num_batches_tracked is not None:
        vars(layer)["_sbnconv_count"] = layer.num_batches_tracked.clone()
    elif name == "num_batches_tracked":
        value.copy_(vars(layer).pop("_sbnconv_count", value))
    return True


def is_patched_by_fairscale(layer: Layer) -> bool:
    """Whether the hooks of fairscale's `checkpoint_wrapper` switch the layer's tracking off and on."""
    return hasattr(layer, "_track_running_stats_backup")
