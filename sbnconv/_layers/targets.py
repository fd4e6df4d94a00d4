"""What one layer becomes, or why it has to stay as it is."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from sbnconv._checkpoint import Global, Object, walk
from sbnconv._layers import modules
from sbnconv._layers.changes import Change
from sbnconv._layers.families import TIMM_ACT, TIMM_SYNC_ACT, TORCH_SYNC, Family, Kind, family_of
from sbnconv._layers.layers import Layer
from sbnconv._layers.wrappers import DATA_PARALLEL, wrapper_of

_SPATIAL_DIMS_BY_NDIM = {2: 1, 3: 1, 4: 2, 5: 3}
_FUSIONS = {
    "fuse_relu": "it applies a ReLU itself, which torch's layers would leave out",
    "channel_last": "its channels are the last axis, and torch's layers would normalise another",
}
_CLASS_BOILERPLATE = {
    "__module__",
    "__doc__",
    "__init__",
    "__annotations__",
    "__firstlineno__",
    "__static_attributes__",
}


@dataclass(frozen=True)
class Goal:
    """What layers are to become. With `process_group` or `eps_mode` None, a layer keeps its own."""

    to: Kind
    process_group: Any = None
    eps_mode: str | None = None


@dataclass(frozen=True)
class Usage:
    """How a layer was called when the model ran."""

    ndims: frozenset[int] = frozenset()
    # It was given a second tensor, to add.
    residual: bool = False


@dataclass(frozen=True)
class Kept:
    """A layer stays as it is."""

    reason: str
    # Nobody needs warning: the layer is as it was asked to be.
    expected: bool = False
    # Running the model would tell whether it is 1d, 2d or 3d.
    needs_dims: bool = False


def target_class(family: Family, to: Kind, spatial_dims: int | None) -> str | None:
    """None if the class depends on `spatial_dims`, and that is not known."""
    if family.activation:
        return {"sync": "sbnconv.nn.SyncBatchNormAct2d", "plain": TIMM_ACT, "torch-sync": TIMM_SYNC_ACT}[to]
    if to == "torch-sync":
        return TORCH_SYNC
    if to == "sync":
        return f"sbnconv.nn.SyncBatchNorm{spatial_dims}d" if spatial_dims else "sbnconv.nn.SyncBatchNorm"
    return f"torch.nn.modules.batchnorm.BatchNorm{spatial_dims}d" if spatial_dims else None


def replace_foreign_classes(root: object, to: Kind, substitutes: dict[Any, Any]) -> list[str]:
    """Add to `substitutes` the third-party classes that a tree names only as values, such as `norm_layer`.

    Returns the packages that the tree needs even so.
    """
    named, instantiated = set(), set()
    for _, node in walk(root):
        if isinstance(node, Global):
            named.add(node)
        elif isinstance(node, Object) and node not in substitutes:
            instantiated.add(node.class_name)
    packages = set()
    for name in named:
        known = family_of(str(name)) or wrapper_of(str(name))
        if known is None or known.package is None:
            continue
        if str(name) in instantiated:
            packages.add(known.package)
        elif isinstance(known, Family):
            substitutes[name] = Global.parse(target_class(known, to, known.spatial_dims) or TORCH_SYNC)
        else:
            substitutes[name] = Global.parse(DATA_PARALLEL)
    return sorted(packages)


def decide(layer: Layer, goal: Goal, usage: Usage | None = None) -> Change | Kept:
    """What to do with one layer. Changes nothing.

    Args:
        layer: A layer that has a module, live or pickled.
        goal: What it should become.
        usage: How it was called, if the model has been run.
    """
    family = layer.family
    if family is None:
        return Kept(_unknown_class(layer))
    if family.keep:
        return Kept(family.keep)
    if family.kind == goal.to:
        return _same_class(layer, family, goal)
    if obstacle := _obstacle(layer, family, goal, usage):
        return Kept(obstacle)
    subclass = layer.subclass if layer.blended or not (family.synchronised or family.package) else None
    if subclass and goal.to == "plain":
        return Change(layer.module, None, subclass, family.machinery)
    spatial_dims = _spatial_dims(layer, family, usage)
    target = target_class(family, goal.to, spatial_dims)
    if target is None:
        return Kept(_unknown_dims(usage), needs_dims=usage is None)
    if (
        target.startswith("timm.")
        and not isinstance(layer.module, Object)
        and not importlib.util.find_spec("timm")
    ):
        return Kept("its counterpart with an activation is timm's; run `pip install timm`")
    return Change(
        layer.module, target, subclass, family.machinery, _settings(layer, family, goal, spatial_dims)
    )


def _unknown_class(layer: Layer) -> str:
    if isinstance(layer.module, Object):
        return "a file cannot show what this class's forward does; use --model, or convert the live model"
    return "it has running statistics, but is not a subclass of any BatchNorm"


def _same_class(layer: Layer, family: Family, goal: Goal) -> Change | Kept:
    current = {"eps_mode": "plus"} | layer.attributes
    wanted = {"process_group": goal.process_group, "eps_mode": goal.eps_mode}
    assign = {name: value for name, value in wanted.items() if value not in (None, current.get(name))}
    if not assign:
        return Kept(f"it is {goal.to} already", expected=True)
    own = layer.subclass and not layer.blended
    return Change(layer.module, None if own else family.classes[0], layer.subclass, assign=assign)


def _obstacle(layer: Layer, family: Family, goal: Goal, usage: Usage | None) -> str | None:
    attributes = layer.attributes
    if "forward" in attributes:
        return "its forward has been replaced on the instance"
    own_class = None if layer.blended else layer.subclass
    if isinstance(own_class, type) and (obstacle := _subclass_obstacle(own_class, family)):
        return obstacle
    children = modules.children(layer.module)
    if family.activation and ("act" not in children or (goal.to == "plain" and "drop" not in children)):
        return "it lacks the `drop` and `act` children that today's timm gives this class"
    if goal.to == "sync":
        taken = [name for name in (*_FUSIONS, "eps_mode", "process_group") if name not in family.machinery]
        clash = next((name for name in taken if attributes.get(name) is not None), None)
        return clash and f"its own attribute `{clash}` would change what the bundled layer computes"
    for name, reason in _FUSIONS.items():
        if name in family.machinery and attributes.get(name):
            return reason
    if usage and usage.residual:
        return "the model passes it a residual to add, which torch's layers do not take"
    if (
        goal.to == "torch-sync"
        and goal.process_group is None
        and isinstance(attributes.get("process_group"), tuple)
    ):
        return "it belongs to a process group, which torch's layer cannot carry in a file"
    return None


def _subclass_obstacle(subclass: Any, family: Family) -> str | None:
    base: Any = next(cls for cls in subclass.__mro__ if family_of(modules.class_path(cls)))
    if subclass.forward is not base.forward:
        return f"{subclass.__name__} has a forward of its own"
    # A blend would still be an instance of the class that is being converted away from.
    additions = {name for cls in subclass.__mro__ if cls not in base.__mro__ for name in vars(cls)}
    if (family.synchronised or family.package) and additions - _CLASS_BOILERPLATE:
        return f"{subclass.__name__} adds members to {base.__name__}, which another class would lose"
    return None


def _spatial_dims(layer: Layer, family: Family, usage: Usage | None) -> int | None:
    attributes = layer.attributes
    if any(attributes.get(name) for name in _FUSIONS) or (usage and usage.residual):
        return None
    if isinstance(layer.subclass, type) and "_check_input_dim" in vars(layer.subclass):
        return None
    recorded = family.spatial_dims or attributes.get("_sbnconv_rank")
    if recorded in (1, 2, 3):
        return int(recorded)
    observed = {_SPATIAL_DIMS_BY_NDIM.get(ndim) for ndim in usage.ndims} if usage else set()
    return observed.pop() if len(observed) == 1 else None


def _unknown_dims(usage: Usage | None) -> str:
    if usage and usage.ndims:
        seen = " and ".join(map(str, sorted(usage.ndims)))
        return f"it takes input with {seen} dimensions, which no one plain BatchNorm class does"
    return "its class does not say 1d, 2d or 3d, and the example input never reached it"


def _settings(layer: Layer, family: Family, goal: Goal, spatial_dims: int | None) -> dict[str, Any]:
    if goal.to == "plain":
        return {}
    attributes = layer.attributes
    group = attributes.get(family.group_attribute) if goal.process_group is None else goal.process_group
    settings: dict[str, Any] = {"process_group": group}
    if goal.to == "torch-sync":
        return settings | ({"_sbnconv_rank": spatial_dims} if spatial_dims else {})
    settings |= {name: True for name in _FUSIONS if attributes.get(name)}
    return settings | {"eps_mode": goal.eps_mode or "plus", "_sbnconv_path": layer.places[0].path}
