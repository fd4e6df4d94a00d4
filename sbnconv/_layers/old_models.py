"""Models that an old torch pickled lack attributes that today's torch reads, and fail when they run."""

import sys
from collections.abc import Iterable
from typing import Any

from sbnconv._checkpoint import Memory, Tensor, dense_tensor, entries_of
from sbnconv._layers.layers import layers_among
from sbnconv._layers.modules import FoundModule, attributes, class_name, registry

_COUNTER = "num_batches_tracked"
# What torch's own `__setstate__` methods leave out. Each value is how the class behaved before it had one.
_DEFAULTS: dict[str, dict[str, object]] = {
    "torch.nn.modules.activation.GELU": {"approximate": "none"},
    "torch.nn.modules.pooling.AvgPool2d": {"divisor_override": None},
    "torch.nn.modules.pooling.AvgPool3d": {"divisor_override": None},
    "torch.nn.modules.upsampling.UpsamplingNearest2d": {"mode": "nearest", "align_corners": None},
    "torch.nn.modules.upsampling.UpsamplingBilinear2d": {"mode": "bilinear", "align_corners": True},
}


def add_missing_defaults(found: Iterable[FoundModule]) -> int:
    """Give old modules, live or pickled, the attributes that they lack. Returns how many lacked any."""
    changed = 0
    for each in found:
        own = attributes(each.module)
        missing = {name: value for name, value in _defaults(each).items() if name not in own}
        own.update(missing)
        if _add_counter(each) or missing:
            changed += 1
    return changed


def _defaults(found: FoundModule) -> dict[str, object]:
    name, own = class_name(found.module), attributes(found.module)
    if name == "torch.nn.modules.upsampling.Upsample":
        # Before torch 0.4 the linear modes always aligned the corners, which is not today's default.
        return {"align_corners": True if own.get("mode") in ("linear", "bilinear", "trilinear") else None}
    if name.startswith("torch.nn.modules.instancenorm."):
        return {"track_running_stats": own.get("use_running_stats") is True}
    if "track_running_stats" not in own and _is_batchnorm(found):
        return {"track_running_stats": True}
    return _DEFAULTS.get(name, {})


def _is_batchnorm(found: FoundModule) -> bool:
    if registry(found.module, "_buffers").get("running_mean") is None:
        return False
    return any(layer.family and not layer.family.keep for layer in layers_among([found]))


def _add_counter(found: FoundModule) -> bool:
    buffers = entries_of(attributes(found.module).get("_buffers"))
    if not buffers or _COUNTER in buffers or _COUNTER in attributes(found.module) or not _is_batchnorm(found):
        return False
    buffers[_COUNTER] = _zero_beside(registry(found.module, "_buffers")["running_mean"])
    return True


def _zero_beside(tensor: Any) -> Any:
    """An int64 zero on the device of `tensor`, which is live or a stand-in."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return torch.zeros((), dtype=torch.int64, device=tensor.device)
    stored = isinstance(tensor, Tensor) and tensor.form == "dense"
    return dense_tensor(Memory(bytes(8)), "int64", (), device=tensor.device if stored else "cpu")
