"""A change of class that keeps the object, and the two adapters that apply one."""

import importlib
from dataclasses import dataclass, field
from typing import Any, cast

from sbnconv._checkpoint import Global, Object
from sbnconv._layers.families import BUNDLED_ACT, family_of
from sbnconv._layers.layers import BLANK_LAYER, own_class
from sbnconv._layers.modules import AnyModule, class_name, class_path
from sbnconv._subclasses import blend, derive_from_timm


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
    """All or none: every class is found before the first module is touched."""
    live = {change: _live_class(change) for change in changes if not isinstance(change.module, Object)}
    for change in changes:
        if isinstance(change.module, Object):
            _apply_to_pickled(change.module, change)
        else:
            change.module.__class__ = live[change]
            _edit(vars(change.module), change)


def reversal(change: Change) -> Change:
    """The change that will undo `change` on a live module. Ask for it before applying `change`."""
    before = vars(change.module)
    family = family_of(change.target or "")
    # The new class's settings go too, should any be set meanwhile.
    touched = (*change.drop, *change.assign, *(family.machinery if family else ()))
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
