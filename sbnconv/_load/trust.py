"""The reviewed list: what a file may import and call without `--trust`.

Module classes may be instantiated but never called, so no constructor runs with a file's arguments.
"""

import dataclasses
import enum
import importlib
from collections.abc import Mapping
from typing import Any

import torch

from sbnconv._checkpoint import Global, Object, dtypes, walk
from sbnconv._checkpoint.tensors import REBUILDER_NAMES
from sbnconv._load.packages import require

_PACKAGES = (
    "torch.nn.",
    "sbnconv.nn.",
    "torchvision.models.",
    "torchvision.ops.",
    "timm.models.",
    "timm.layers.",
)

_CALLABLE = REBUILDER_NAMES | {
    *(f"builtins.{name}" for name in ("set", "frozenset", "slice", "range", "complex")),
    *(f"collections.{name}" for name in ("OrderedDict", "Counter")),
    "_codecs.encode",
    "functools.partial",
    "torch.Size",
    "torch.device",
    "torch.serialization._get_layout",
    "torch.nn.backends.thnn._get_thnn_function_backend",
    "numpy.dtype",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
}
_ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "softmax"),
    *("sigmoid", "tanh", "hardtanh", "hardswish", "hardsigmoid"),
)
_VALUES = {
    *(f"torch.{name}" for name in dtypes.BY_NAME),
    *(
        f"torch.{name}"
        for name in ("per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams")
    ),
    *(f"{module}.{name}" for module in ("torch.nn.functional", "torch._C._nn") for name in _ACTIVATIONS),
    "torch.Tensor",
    "numpy.ndarray",
}
# Plain holders of settings that these packages' models keep beside their modules.
_HELPERS = {
    "timm.models._features.FeatureInfo",
    *(
        f"torchvision.models.detection._utils.{name}"
        for name in ("BoxCoder", "BoxLinearCoder", "Matcher", "SSDMatcher", "BalancedPositiveNegativeSampler")
    ),
    "torchvision.ops.poolers.LevelMapper",
    "torch.nn.modules.module._WrappedHook",
    "torch.nn.utils.weight_norm.WeightNorm",
    *(
        f"torch.nn.utils.spectral_norm.SpectralNorm{name}"
        for name in ("", "StateDictHook", "LoadStateDictPreHook")
    ),
    *(
        f"torch.nn.utils.prune.{name}"
        for name in (
            "PruningContainer",
            "Identity",
            "CustomFromMask",
            "L1Unstructured",
            "RandomUnstructured",
            "LnStructured",
            "RandomStructured",
        )
    ),
}


def unreviewed_names(root: Any, substitutes: Mapping[Any, Any]) -> list[str]:
    """Every name that loading `root` would use in a way that the list does not cover."""
    refused: set[str] = set()
    pending, seen = [root], set()
    while pending:
        for _, node in walk(pending.pop(), lambda node: not _is_replaced(node, substitutes)):
            if _is_replaced(node, substitutes):
                if id(node) not in seen:
                    seen.add(id(node))
                    pending.append(substitutes[node])
            elif isinstance(node, Global) and not _may_name(node):
                refused.add(str(node))
            elif isinstance(node, Object) and not _may_make(node):
                refused.add(node.class_name)
    return sorted(refused)


def _is_replaced(node: Any, substitutes: Mapping[Any, Any]) -> bool:
    return isinstance(node, Global | Object) and node in substitutes


def _may_name(name: Global) -> bool:
    return str(name) in _CALLABLE or str(name) in _VALUES or _reviewed_class(name) is not None


def _may_make(node: Object) -> bool:
    if not isinstance(node.func, Global):
        return False
    if node.class_name == "_codecs.encode":  # how protocol 2 spells bytes; another codec would be imported
        return node.args[1:] == ("latin1",)
    if node.class_name in _CALLABLE:
        return node.how == "call"
    cls = _reviewed_class(node.func)
    if cls is None:
        return False
    return issubclass(cls, enum.Enum) or (node.how == "new" and not node.args and not node.kwargs)


def _reviewed_class(name: Global) -> type | None:
    parts = [*name.module.split("."), name.name]
    if not str(name).startswith(_PACKAGES) or not all(
        p.isidentifier() and not p.startswith("__") for p in parts
    ):
        return None
    require(parts[0], f"the class {name}")
    try:
        cls = getattr(importlib.import_module(name.module), name.name)
    except (ImportError, AttributeError):
        return None
    if not isinstance(cls, type) or not f"{cls.__module__}.".startswith(_PACKAGES):
        return None
    # These run source code, or join a process group, as they load.
    if issubclass(
        cls, torch.fx.GraphModule | torch.jit.ScriptModule | torch.nn.parallel.DistributedDataParallel
    ):
        return None
    reviewed = issubclass(cls, torch.nn.Module | enum.Enum) or dataclasses.is_dataclass(cls)
    return cls if reviewed or str(name) in _HELPERS else None
