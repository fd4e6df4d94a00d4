"""Decides what one layer becomes, or why it has to stay as it is."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from sbnconv._caller import option
from sbnconv._checkpoint import Global, Object, walk
from sbnconv._layers import families, modules
from sbnconv._layers.changes import Change
from sbnconv._layers.families import FROM_TORCH, FUSE_2D_ONLY, SPATIAL_DIMS, Family, Kind, family_of
from sbnconv._layers.goals import Goal
from sbnconv._layers.layers import Layer, known_base
from sbnconv._layers.modules import FoundModule
from sbnconv._layers.wrappers import DATA_PARALLEL, wrapper_of

_SPATIAL_DIMS_BY_NDIM = {2: 1, 3: 1, 4: 2, 5: 3}
_FUSIONS = ("fuse_relu", "channel_last")
_WITH_ACTIVATION = {
    "sync": families.BUNDLED_ACT,
    "plain": families.TIMM_ACT,
    "torch-sync": families.TIMM_SYNC_ACT,
}

# A bundled layer reads these, so a layer that has its own attribute of such a name cannot become one.
_BUNDLED_SETTINGS = ("fuse_relu", "channel_last", "eps_mode", "process_group")


@dataclass(frozen=True)
class Usage:
    """How a layer is called."""

    # The numbers of dimensions of its inputs. Empty if no run of the model reached it.
    ndims: frozenset[int] = frozenset()
    # It was given a second tensor, to add.
    residual: bool = False


@dataclass(frozen=True)
class Kept:
    """A layer stays as it is."""

    reason: str
    # Nobody needs warning: the layer is as it was asked to be.
    expected: bool = False
    # Without an example input, that is asked for.
    needs_input: bool = False


_NOT_RUN = Usage()


def _target_class(family: Family, to: Kind, spatial_dims: int | None) -> str | None:
    """Name the class to take. None if that depends on `spatial_dims`, and that is not known."""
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
            target = _target_class(known, to, known.spatial_dims)
            substitutes[name] = Global.parse(target or families.TORCH_SYNC)
        else:
            substitutes[name] = Global.parse(DATA_PARALLEL)
    return sorted(packages)


def decide(layer: Layer, goal: Goal, usage: Usage = _NOT_RUN) -> Change | Kept:
    """Decide what a live or pickled layer becomes."""
    family = layer.family
    if goal.to == "same":
        return _change_settings(layer, goal, "no class was to change")
    if family is None:
        return Kept(_unknown_class(layer))
    if family.keep:
        return Kept(family.keep, expected=family.frozen and goal.frozen is True)
    if family.kind == goal.to:
        if goal.to == "plain" and (reason := _own_forward(layer)):
            return Kept(f"{reason}, so it may or may not synchronise")
        return _change_settings(layer, goal, f"it is {goal.to} already")
    if obstacle := _find_obstacle(layer, family, goal, usage):
        return Kept(obstacle)
    subclass = layer.subclass if layer.blended or not (family.synchronised or family.package) else None
    if subclass and goal.to == "plain":
        return Change(layer.module, None, subclass, family.own_attributes)
    if not usage.ndims and (unknown := _only_a_run_shows(layer, family, goal)):
        reason = f"only {option('an --input', 'an example input')} that reaches the layer shows {unknown}"
        # A name that the model does not bear out keeps that one layer, and stops no others.
        return Kept(reason, needs_input=not _named_dims(layer))
    spatial_dims = _spatial_dims(layer, family, goal, usage)
    target = _target_class(family, goal.to, spatial_dims)
    if target is None:
        seen = " and ".join(map(str, sorted(usage.ndims)))
        return Kept(f"it takes input with {seen} dimensions, which no one plain BatchNorm class does")
    is_live = not isinstance(layer.module, Object)
    if is_live and target.startswith("timm.") and not importlib.util.find_spec("timm"):
        return Kept("its counterpart with an activation is timm's; run `pip install timm`")
    settings = _settings(layer, family, goal, spatial_dims)
    if is_live and settings.get(FROM_TORCH):
        target = families.BUNDLED_FROM_TORCH  # A pickled one takes this class as it is loaded.
    return Change(layer.module, target, subclass, family.own_attributes, settings)


def depends_on_input(layer: Layer, goal: Goal) -> bool:
    """Whether seeing how the layer is called could change what it becomes."""
    family = layer.family
    # A forward of its own may reshape its input, so what the layer receives would tell nothing.
    if family is None or family.keep or goal.to in ("same", family.kind) or layer.has_own_forward:
        return False
    return family.spatial_dims is None or (goal.to == "plain" and layer.takes_any_ndim)


def usage_from_names(layers: list[Layer], found: list[FoundModule]) -> dict[Layer, Usage]:
    """Tell the input of the layers whose name, such as 2d, agrees with what comes before them in a model.

    Some classes never check that name, so it is believed only after a convolution of as many dimensions, or
    for 1d after a Linear or a Flatten.
    """
    by_module = {layer.module: layer for layer in layers}
    usage, dims = {}, None
    for each in found:
        settings = modules.attributes(each.module)
        if "out_channels" in settings and isinstance(settings.get("kernel_size"), tuple):
            dims = len(settings["kernel_size"])
        elif "out_features" in settings or modules.class_name(each.module).endswith(".Flatten"):
            dims = 1
        elif not each.places[0].path:  # the start of another model
            dims = None
        if dims and (layer := by_module.get(each.module)) and _named_dims(layer) == dims:
            usage[layer] = Usage(frozenset({dims + 2}))
    return usage


def _named_dims(layer: Layer) -> int | None:
    """Read the N of BatchNormNd from the name of the layer's class, or of the class that it had."""
    dims = layer.family.spatial_dims if layer.family else None
    named = dims if str(layer.class_name).endswith(f"{dims}d") else layer.attributes.get(SPATIAL_DIMS)
    return int(named) if named in (1, 2, 3) else None


def _only_a_run_shows(layer: Layer, family: Family, goal: Goal) -> str | None:
    """Say what must be known of the layer's input, if the new class takes less than the old one does."""
    if goal.to == "plain" and layer.takes_any_ndim:
        return "whether it is 1d, 2d or 3d"
    # Only apex's layer and `sbnconv.nn.SyncBatchNorm` take a residual. A layer that was converted to the
    # second has FROM_TORCH, true or false, and fuses 2-D input only if it was the first.
    was_built = family.kind == "sync" and not family.spatial_dims and FROM_TORCH not in layer.attributes
    if goal.to != "sync" and (was_built or _fuses_2d_only(layer, family)):
        return "whether it is given a residual to add"
    return None


def _unknown_class(layer: Layer) -> str:
    if isinstance(layer.module, Object):
        return "a file cannot show what this class's forward does; use --model, or convert the live model"
    return "it has running statistics, but is not a subclass of any BatchNorm"


def _change_settings(layer: Layer, goal: Goal, otherwise: str) -> Change | Kept:
    """Change a layer that keeps its class. `otherwise` is the reason if no setting changes either."""
    settings = layer.family.own_attributes if layer.family and layer.family.kind else ()
    current = {"eps_mode": "plus", "frozen": False} | layer.attributes
    wanted = {"process_group": goal.process_group, "eps_mode": goal.eps_mode, "frozen": goal.frozen}
    assign = {
        name: value
        for name, value in wanted.items()
        if name in settings and value not in (None, current.get(name))
    }
    return Change(layer.module, None, assign=assign) if assign else Kept(otherwise, expected=True)


def _spatial_dims(layer: Layer, family: Family, goal: Goal, usage: Usage) -> int | None:
    """Choose the N of the layer's BatchNormNd. None if it is not known, or no one class fits."""
    attributes = layer.attributes
    fused = any(attributes.get(name) for name in _FUSIONS) or usage.residual
    if fused and goal.to == "sync":
        return None
    if isinstance(layer.subclass, type) and "_check_input_dim" in vars(layer.subclass):
        return None
    if usage.ndims and layer.takes_any_ndim:
        observed = {_SPATIAL_DIMS_BY_NDIM.get(ndim) for ndim in usage.ndims}
        return observed.pop() if len(observed) == 1 else None
    recorded = family.spatial_dims or attributes.get(SPATIAL_DIMS)
    return int(recorded) if recorded in (1, 2, 3) else None


def _settings(layer: Layer, family: Family, goal: Goal, spatial_dims: int | None) -> dict[str, Any]:
    """List the attributes that the new class needs, to do what the old one did."""
    if goal.to == "plain":
        return {}
    attributes = layer.attributes
    group = attributes.get(family.group_attribute) if goal.process_group is None else goal.process_group
    settings: dict[str, Any] = {"process_group": group}
    if spatial_dims and layer.takes_any_ndim:
        settings[families.ANY_NDIM] = True
    if goal.to == "torch-sync":
        if spatial_dims:
            settings[SPATIAL_DIMS] = spatial_dims
        return settings
    settings |= {name: True for name in _FUSIONS if attributes.get(name)}
    settings |= {"eps_mode": goal.eps_mode or "plus", families.PATH: layer.places[0].path}
    if goal.frozen or getattr(layer.subclass, "frozen", False) or attributes.get("frozen"):
        settings["frozen"] = bool(goal.frozen)
    if spatial_dims is None:
        settings[FROM_TORCH] = family.is_torch_sync
        if _fuses_2d_only(layer, family):
            settings[FUSE_2D_ONLY] = True
    return settings


def _find_obstacle(layer: Layer, family: Family, goal: Goal, usage: Usage) -> str | None:
    """Say why `layer` would compute something else under another class, if it would."""
    if reason := _own_forward(layer) or _lost_members(layer, family) or _lost_activation(layer, family, goal):
        return reason
    if goal.to == "sync":
        return _clash(layer, family, goal)
    return _beyond_torch(layer, family, goal, usage)


def _own_forward(layer: Layer) -> str | None:
    """Say so if the layer may normalise by other code than its family's."""
    if "forward" in layer.attributes:
        return "its forward has been replaced on the instance"
    if isinstance(layer.subclass, type) and layer.normalises_itself:
        return f"{layer.subclass.__name__} has a forward of its own"
    return None


def _fuses_2d_only(layer: Layer, family: Family) -> bool:
    """Whether `fuse_relu` and a residual are ignored unless the input has two dimensions."""
    attributes = layer.attributes
    if family.fuses_channel_last_only:
        return "fuse_relu" in attributes and not attributes.get("channel_last")
    return bool(attributes.get(FUSE_2D_ONLY))


def _lost_members(layer: Layer, family: Family) -> str | None:
    # No blend can keep them: it would still be an instance of the class that is being converted away from.
    subclass = layer.subclass
    if layer.blended or not isinstance(subclass, type) or not (family.synchronised or family.package):
        return None
    base = known_base(subclass)
    added = (item for cls in subclass.__mro__ if cls not in base.__mro__ for item in vars(cls).items())
    # Python's own entries, such as `__module__`, are not callable.
    if any(name != "__init__" and (callable(value) or not name.startswith("__")) for name, value in added):
        return f"{subclass.__name__} adds members to {base.__name__}, which another class would lose"
    return None


def _lost_activation(layer: Layer, family: Family, goal: Goal) -> str | None:
    if "activation" in family.own_attributes and layer.attributes.get("activation", "none") != "none":
        return f"{family.package} runs an activation inside it, which another class would leave out"
    children = modules.children(layer.module)
    if family.activation and ("act" not in children or (goal.to == "plain" and "drop" not in children)):
        return "it lacks the `drop` and `act` children that today's timm gives this class"
    return None


def _clash(layer: Layer, family: Family, goal: Goal) -> str | None:
    attributes = layer.attributes
    names = [name for name in _BUNDLED_SETTINGS if attributes.get(name) is not None]
    if goal.frozen is None and attributes.get("frozen", getattr(layer.subclass, "frozen", False)):
        names.append("frozen")
    for name in names:
        if name not in family.own_attributes:
            return f"its own attribute `{name}` would change what the bundled layer computes"
    return None


def _beyond_torch(layer: Layer, family: Family, goal: Goal, usage: Usage) -> str | None:
    settings = {name: layer.attributes.get(name) for name in family.own_attributes}
    if settings.get("fuse_relu") and not _fuses_2d_only(layer, family):
        return "it applies a ReLU itself, which torch's layers would leave out"
    if settings.get("fuse_relu") and not (usage.ndims and 2 not in usage.ndims):
        return "it applies a ReLU to input with two dimensions, which torch's layers would leave out"
    if settings.get("channel_last"):
        return "its channels are the last axis, and torch's layers would normalise another"
    if usage.residual:
        return "the model passes it a residual to add, which torch's layers do not take"
    has_saved_group = isinstance(layer.attributes.get("process_group"), tuple)
    if goal.to == "torch-sync" and goal.process_group is None and has_saved_group:
        return "it belongs to a process group, which torch's layer cannot carry in a file"
    return None
