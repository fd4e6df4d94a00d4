"""Changes to a module that keep the object, whether it is live or pickled: its class and its attributes."""

import importlib
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, cast

from sbnconv._checkpoint import Global, Memory, Object, Tensor, dense_tensor, entries_of
from sbnconv._layers.families import BUNDLED_ACT, family_of
from sbnconv._layers.layers import BLANK_LAYER, COUNTER, layers_among, own_class
from sbnconv._layers.modules import AnyModule, FoundModule, attributes, class_name, class_path, registry
from sbnconv._subclasses import blend, derive_from_timm

# What torch's own `__setstate__` methods leave out. Each value is how the class behaved before it had one.
_DEFAULTS: dict[str, dict[str, object]] = {
    "torch.nn.modules.activation.GELU": {"approximate": "none"},
    "torch.nn.modules.pooling.AvgPool2d": {"divisor_override": None},
    "torch.nn.modules.pooling.AvgPool3d": {"divisor_override": None},
    "torch.nn.modules.upsampling.UpsamplingNearest2d": {"mode": "nearest", "align_corners": None},
    "torch.nn.modules.upsampling.UpsamplingBilinear2d": {"mode": "bilinear", "align_corners": True},
}


@dataclass(frozen=True, eq=False)
class Change:
    """Give `module` the class `target`, or `subclass`, or with both a blend of the two.

    With neither, it keeps its class.

    Args:
        target: The path of a class.
        subclass: The user's own class: live for a live module, and a Global for a pickled one.
        drop: Attributes to delete.
        assign: Attributes to set, after that.
    """

    module: AnyModule
    target: str | None
    subclass: type | Global | None = None
    drop: tuple[str, ...] = ()
    assign: dict[str, Any] = field(default_factory=dict)

    @property
    def keeps_class(self) -> bool:
        return self.target is None and self.subclass is None

    @property
    def class_name(self) -> str:
        """The class that the module is reported to get."""
        if self.keeps_class:
            return class_name(self.module)
        if self.target:
            return self.target
        return class_path(self.subclass) if isinstance(self.subclass, type) else str(self.subclass)


def apply_changes(changes: list[Change]) -> None:
    """Apply all or none: every class is found before the first module is touched."""
    live = {change: _live_class(change) for change in changes if not isinstance(change.module, Object)}
    for change in changes:
        if isinstance(change.module, Object):
            _apply_to_pickled(change.module, change)
        else:
            change.module.__class__ = live[change]
            _edit(vars(change.module), change)
            if attach_tag := getattr(change.module, "_attach_tag", None):  # a bundled layer
                attach_tag()


def reversal(change: Change) -> Change:
    """Make the change that will undo `change` on a live module. Ask for it before applying `change`."""
    before = vars(change.module)
    family = family_of(change.target or "")
    # The new class's settings go too, should any be set meanwhile.
    touched = (*change.drop, *change.assign, *(family.own_attributes if family else ()))
    kept = {name: before[name] for name in touched if name in before}
    return Change(change.module, None, own_class(change.module), touched, kept)


def _edit(attributes: dict[Any, Any], change: Change) -> dict[Any, Any]:
    for name in change.drop:
        attributes.pop(name, None)
    attributes.update(change.assign)
    return attributes


def _apply_to_pickled(node: Object, change: Change) -> None:
    target = Global.parse(change.target) if change.target else None
    if target and change.subclass:
        node.func, node.args, node.how = BLANK_LAYER, (change.subclass, target), "call"
    elif not change.keeps_class:
        node.func, node.args, node.how = target or change.subclass, (), "new"
    edited = _edit(dict(node.attributes), change)  # a copy, in case the file shares the dict
    node.state = (edited, node.state[1]) if isinstance(node.state, tuple) else edited


def _live_class(change: Change) -> type:
    if change.keeps_class:
        return type(change.module)
    cls: Any = change.subclass
    if change.target:
        name = Global.parse(change.target)
        target = getattr(importlib.import_module(name.module), name.name)
        if change.target == BUNDLED_ACT:
            derive_from_timm(target)
        cls = blend(change.subclass, target) if change.subclass else target
    current = type(change.module)
    if own_class(change.module) is current:
        return cast(type, cls)
    # Parametrizations live in a class of their own, directly above the layer's.
    return type(f"Parametrized{cls.__name__}", (cls,), dict(vars(current)))


def add_missing_defaults(found: Iterable[FoundModule]) -> int:
    """Give modules from an old torch the attributes without which they fail today. Returns how many."""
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
    if not buffers or COUNTER in buffers or COUNTER in attributes(found.module) or not _is_batchnorm(found):
        return False
    buffers[COUNTER] = _zero_beside(registry(found.module, "_buffers")["running_mean"])
    return True


def _zero_beside(tensor: Any) -> Any:
    """Make an int64 zero on the device of `tensor`, which is live or a stand-in."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return torch.zeros((), dtype=torch.int64, device=tensor.device)
    stored = isinstance(tensor, Tensor) and tensor.form == "dense"
    return dense_tensor(Memory(bytes(8)), "int64", (), device=tensor.device if stored else "cpu")
