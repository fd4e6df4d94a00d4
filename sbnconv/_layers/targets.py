"""What one layer becomes, or why it has to stay as it is."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from sbnconv._checkpoint import Global, Object, walk
from sbnconv._layers import families
from sbnconv._layers.changes import Change
from sbnconv._layers.families import Family, Kind, family_of
from sbnconv._layers.goal import Goal
from sbnconv._layers.layers import Layer
from sbnconv._layers.obstacles import Usage, find_obstacle, fuses_2d_only, own_forward
from sbnconv._layers.wrappers import DATA_PARALLEL, wrapper_of

_SPATIAL_DIMS_BY_NDIM = {2: 1, 3: 1, 4: 2, 5: 3}
_FUSIONS = ("fuse_relu", "channel_last")
_WITH_ACTIVATION = {
    "sync": families.BUNDLED_ACT,
    "plain": families.TIMM_ACT,
    "torch-sync": families.TIMM_SYNC_ACT,
}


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
        return _WITH_ACTIVATION[to]
    if to == "torch-sync":
        return families.TORCH_SYNC
    if to == "sync":
        return f"{families.BUNDLED}{spatial_dims}d" if spatial_dims else families.BUNDLED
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
            target = target_class(known, to, known.spatial_dims)
            substitutes[name] = Global.parse(target or families.TORCH_SYNC)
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
    if goal.to == "same":
        return _change_settings(layer, goal, "no class was to change")
    if family is None:
        return Kept(_unknown_class(layer))
    if family.keep:
        return Kept(family.keep, expected=family.frozen and goal.frozen is True)
    if family.kind == goal.to:
        if goal.to == "plain" and (reason := own_forward(layer)):
            return Kept(f"{reason}, so it may or may not synchronise")
        return _change_settings(layer, goal, f"it is {goal.to} already")
    if obstacle := find_obstacle(layer, family, goal, usage):
        return Kept(obstacle)
    subclass = layer.subclass if layer.blended or not (family.synchronised or family.package) else None
    if subclass and goal.to == "plain":
        return Change(layer.module, None, subclass, family.machinery)
    spatial_dims = _spatial_dims(layer, family, goal, usage)
    target = target_class(family, goal.to, spatial_dims)
    if target is None:
        return Kept(_unknown_dims(usage), needs_dims=usage is None)
    is_live = not isinstance(layer.module, Object)
    if is_live and target.startswith("timm.") and not importlib.util.find_spec("timm"):
        return Kept("its counterpart with an activation is timm's; run `pip install timm`")
    settings = _settings(layer, family, goal, spatial_dims)
    if is_live and settings.get(families.FROM_TORCH):
        target = families.BUNDLED_FROM_TORCH  # A pickled one takes this class as it is loaded.
    return Change(layer.module, target, subclass, family.machinery, settings)


def running_would_help(layer: Layer, decision: Change | Kept, goal: Goal) -> bool:
    """Whether seeing the layer's input could change `decision`, which was made without that."""
    family = layer.family
    if isinstance(decision, Kept):
        if family and goal.to != "sync" and layer.module is not None and not decision.expected:
            return decision.needs_dims or fuses_2d_only(layer, family)
        return decision.needs_dims
    # A forward of its own may reshape its input, so what the layer receives would tell nothing.
    if family is None or decision.keeps_class or layer.has_own_forward:
        return False
    return family.spatial_dims is None or (goal.to == "plain" and layer.takes_any_ndim)


def _unknown_class(layer: Layer) -> str:
    if isinstance(layer.module, Object):
        return "a file cannot show what this class's forward does; use --model, or convert the live model"
    return "it has running statistics, but is not a subclass of any BatchNorm"


def _change_settings(layer: Layer, goal: Goal, otherwise: str) -> Change | Kept:
    """For a layer that keeps its class. `otherwise` is the reason to give if no setting changes either."""
    machinery = layer.family.machinery if layer.family and layer.family.kind else ()
    current = {"eps_mode": "plus", "frozen": False} | layer.attributes
    wanted = {"process_group": goal.process_group, "eps_mode": goal.eps_mode, "frozen": goal.frozen}
    assign = {
        name: value
        for name, value in wanted.items()
        if name in machinery and value not in (None, current.get(name))
    }
    return Change(layer.module, None, assign=assign) if assign else Kept(otherwise, expected=True)


def _spatial_dims(layer: Layer, family: Family, goal: Goal, usage: Usage | None) -> int | None:
    """The N of the BatchNormNd that the layer is to be. None if it is not known, or no one class fits."""
    attributes = layer.attributes
    fused = any(attributes.get(name) for name in _FUSIONS) or (usage and usage.residual)
    if fused and goal.to == "sync":
        return None
    if isinstance(layer.subclass, type) and "_check_input_dim" in vars(layer.subclass):
        return None
    if usage and usage.ndims and layer.takes_any_ndim:
        observed = {_SPATIAL_DIMS_BY_NDIM.get(ndim) for ndim in usage.ndims}
        return observed.pop() if len(observed) == 1 else None
    recorded = family.spatial_dims or attributes.get(families.SPATIAL_DIMS)
    return int(recorded) if recorded in (1, 2, 3) else None


def _unknown_dims(usage: Usage | None) -> str:
    if usage and usage.ndims:
        seen = " and ".join(map(str, sorted(usage.ndims)))
        return f"it takes input with {seen} dimensions, which no one plain BatchNorm class does"
    return "its class does not say 1d, 2d or 3d, and the example input never reached it"


def _settings(layer: Layer, family: Family, goal: Goal, spatial_dims: int | None) -> dict[str, Any]:
    """The attributes that the new class needs, to do what the old one did."""
    if goal.to == "plain":
        return {}
    attributes = layer.attributes
    group = attributes.get(family.group_attribute) if goal.process_group is None else goal.process_group
    settings: dict[str, Any] = {"process_group": group}
    if spatial_dims and layer.takes_any_ndim:
        settings[families.ANY_NDIM] = True
    if goal.to == "torch-sync":
        if spatial_dims:
            settings[families.SPATIAL_DIMS] = spatial_dims
        return settings
    settings |= {name: True for name in _FUSIONS if attributes.get(name)}
    settings |= {"eps_mode": goal.eps_mode or "plus", families.PATH: layer.places[0].path}
    if goal.frozen or getattr(layer.subclass, "frozen", False) or attributes.get("frozen"):
        settings["frozen"] = bool(goal.frozen)
    if spatial_dims is None:
        settings[families.FROM_TORCH] = family.is_torch_sync
        if fuses_2d_only(layer, family):
            settings[families.FUSE_2D_ONLY] = True
    return settings
