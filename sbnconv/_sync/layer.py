"""What this package reads from a layer of `sbnconv.nn`."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import Module

from sbnconv._sync import settings
from sbnconv._sync.groups import SavedGroup
from sbnconv._torch_compat import has_hooks


class SyncLayer(Protocol):
    """A `torch.nn.Module` with these attributes. Its tensors may be None, whatever torch's types say."""

    num_features: int
    eps: float
    momentum: float | None
    track_running_stats: bool
    running_mean: Tensor | None
    running_var: Tensor | None
    process_group: SavedGroup
    eps_mode: str
    channel_last: bool
    _sbnconv_path: str | None

    @property
    def weight(self) -> Tensor | None: ...

    @property
    def bias(self) -> Tensor | None: ...

    def _check_input_dim(self, input: Tensor) -> None: ...


def describe_layer(layer: SyncLayer) -> str:
    """How messages name a layer. The ranks also compare this, to confirm that they are in step."""
    kind = f"{type(layer).__name__}({layer.num_features})"
    if torch.compiler.is_dynamo_compiling() and not settings.check_ranks_seconds():
        return kind  # reading the path would make each of a model's repeated blocks compile anew
    return f"{kind} {layer._sbnconv_path!r}" if layer._sbnconv_path else kind


def ends_in_plain_relu(layer: Module) -> bool:
    """Whether the children `drop` and `act` amount to a ReLU that nobody watches, so that it can be fused."""
    drop, act = layer._modules.get("drop"), layer._modules.get("act")
    if type(act) is not torch.nn.ReLU or _is_watched(act):
        return False
    if drop is None:
        return not hasattr(layer, "drop")
    return type(drop) is torch.nn.Identity and not _is_watched(drop)


def _is_watched(module: Module) -> bool:
    return has_hooks(module) or "forward" in module.__dict__
