"""Synchronised BatchNorm for Lightning's Trainer: `Trainer(plugins=[SyncBatchNormPlugin()])`."""

import importlib
import importlib.util
from collections.abc import Callable

from torch.nn import Module

from sbnconv._convert import convert_reversibly

__all__ = ["SyncBatchNormPlugin"]

# Lightning is published under two names, and each one's Trainer accepts only its own `LayerSync`.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_BASES = tuple(
    importlib.import_module(f"{module}.plugins").LayerSync
    for package, module in _PACKAGES.items()
    if importlib.util.find_spec(package)
)
if not _BASES:
    raise ModuleNotFoundError(
        "sbnconv.lightning needs Lightning. Run `pip install lightning`.", name="lightning"
    )


class SyncBatchNormPlugin(*_BASES):  # type: ignore[misc]
    """Converts the model's BatchNorm layers for `Trainer.fit`, and gives them their own classes afterwards.

    Use it in place of `Trainer(sync_batchnorm=True)`, whose converter drops timm's activations and every
    hook, and whose layers do not run on the CPU. Layers that are already those of `sbnconv.nn` keep their
    process group and other settings. Lightning calls the plugin under its DDP and FSDP strategies only.
    """

    def __init__(self) -> None:
        self._undo: Callable[[], None] | None = None

    def apply(self, model: Module) -> Module:
        """Convert `model` in place, as `sbnconv.convert` does."""
        self._undo = convert_reversibly(model)
        return model

    def revert(self, model: Module) -> Module:
        """Undo `apply`. Lightning also calls this when fitting failed before that."""
        undo, self._undo = self._undo, None
        if undo:
            undo()
        return model
