"""The reviewed list: what a file may import and call without `--trust`.

Loading may instantiate a module class but never call it. The few functions that it may call cannot also be
stored, where a hook or a `partial` could reach them later.
"""

import dataclasses
import enum
import importlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils.prune import BasePruningMethod

from sbnconv._checkpoint import NO_STATE, REBUILDER_NAMES, Global, Object, Tensor, dtypes, module_attributes
from sbnconv._user_code import require

_PACKAGES = (
    "torch.nn.",
    "torch.ao.nn.quantized.modules.functional_modules.",
    "torch.ao.quantization.stubs.",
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
    *(f"timm.layers.activations.{name}" for name in (*_ACTIVATIONS, "swish", "gelu_tanh", "quick_gelu")),
    "torchvision.ops.boxes.box_iou",
    "torchvision.models.optical_flow.raft._pass_through_h",
    "torch.Tensor",
    "torch.nn.parameter.Parameter",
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
}


def unreviewed_names(root: Any, substitutes: Mapping[Any, Any]) -> list[str]:
    """List every name that loading `root` would use in a way that the list does not cover."""
    refused: set[str] = set()
    pending, seen = [root], set()
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Global | Object) and node in substitutes:
            pending.append(substitutes[node])
        elif isinstance(node, Global):
            if str(node) not in _VALUES and _reviewed_class(node) is None:
                refused.add(str(node))
        elif isinstance(node, Object):
            if not _may_make(node):
                refused.add(node.class_name)
            pending += _parts(node)
        elif isinstance(node, dict):
            pending += [*node, *node.values()]
        elif isinstance(node, list | tuple | set | frozenset):
            pending += node
    return sorted(refused)


def _parts(node: Object) -> list[Any]:
    """What an object holds as values. The callable that makes it is judged by `_may_make` alone."""
    checked = node.args and isinstance(node.args[0], Global) and _takes_checked_name(node)
    args = node.args[1:] if checked else [node.args]
    maker = [] if isinstance(node.func, Global) else [node.func]
    return [*maker, *args, node.kwargs, node.items, node.entries, node.state, node.finishers]


def _takes_checked_name(node: Object) -> bool:
    # The reader has made sure that a tensor's first argument, if a name, is another tensor rebuilder.
    rebuilds = isinstance(node, Tensor) and str(node.args[0]) in REBUILDER_NAMES
    return rebuilds or _is_plain_function(node)


def _is_plain_function(node: Object) -> bool:
    """`torch.relu` and bound methods are pickled as `getattr`. Allow activations, and a module's forwards."""
    if node.class_name != "builtins.getattr" or len(node.args) != 2 or not isinstance(node.args[1], str):
        return False
    owner, name = node.args
    if owner == Global("torch._C", "_VariableFunctionsClass"):
        return name in _ACTIVATIONS
    return module_attributes(owner) is not None and name.lstrip("_").startswith("forward")


def _may_make(node: Object) -> bool:
    if not isinstance(node.func, Global):
        return False
    if node.class_name == "_codecs.encode":  # how protocol 2 spells bytes; another codec would be imported
        return node.args[1:] == ("latin1",)
    if node.class_name in _CALLABLE:
        return node.how == "call"
    # An attribute or an enum member exists already, so filling it in would alter it for the whole process.
    untouched = node.state is NO_STATE and not node.items and not node.entries
    if _is_plain_function(node):
        return node.how == "call" and untouched
    cls = _reviewed_class(node.func)
    if cls is None:
        return False
    if issubclass(cls, enum.Enum):
        return len(node.args) == 1 and untouched
    return node.how == "new" and not node.args and not node.kwargs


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
    reviewed = issubclass(cls, torch.nn.Module | enum.Enum | BasePruningMethod) or dataclasses.is_dataclass(
        cls
    )
    return cls if reviewed or str(name) in _HELPERS else None
