"""What this package reads from a layer of `sbnconv.nn`."""

import functools
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from sbnconv._sync import groups, settings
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
    _parameters: dict[str, torch.nn.Parameter | None]
    _buffers: dict[str, Tensor | None]

    @property
    def weight(self) -> Tensor | None: ...

    @property
    def bias(self) -> Tensor | None: ...

    def _check_input_dim(self, input: Tensor) -> None: ...


_TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
LayerTensors = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


def attributes_of(layer: SyncLayer) -> LayerTensors:
    batches = getattr(layer, "num_batches_tracked", None)  # pickles from torch 0.4.0 have none
    return layer.weight, layer.bias, layer.running_mean, layer.running_var, batches


def tensors_of(layer: SyncLayer) -> LayerTensors:
    """The same, from the module's registries if they hold all: `layer.weight` takes ten times as long."""
    if _computes_its_tensors(layer.__class__):
        return attributes_of(layer)
    parameters, buffers = layer._parameters, layer._buffers
    try:
        mean, var, batches = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
        return parameters["weight"], parameters["bias"], mean, var, batches
    except KeyError:  # pruning and DataParallel make them plain attributes
        return attributes_of(layer)


@functools.lru_cache(maxsize=1024)
def _computes_its_tensors(layer_class: type) -> bool:
    return any(hasattr(layer_class, name) for name in _TENSOR_NAMES)


def peers(layer: SyncLayer) -> "tuple[dist.ProcessGroup | None, int]":
    """The group that `layer` synchronises over, and its size. The group is None if this process is alone."""
    group, world = layer.process_group, groups.world()
    if group is None:
        group = world
    elif world is None or not isinstance(group, dist.ProcessGroup):
        group = groups.resolve(group, describe_layer(layer))
    size = 1 if group is None else group.size()
    return (group, size) if size > 1 else (None, 1)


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
