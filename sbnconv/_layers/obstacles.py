"""Why a layer of a known family would compute something else under another class."""

from dataclasses import dataclass

from sbnconv._layers import modules
from sbnconv._layers.families import FUSE_2D_ONLY, Family
from sbnconv._layers.goal import Goal
from sbnconv._layers.layers import Layer, known_base

# A bundled layer reads these, so a layer that has its own attribute of such a name cannot become one.
_BUNDLED_SETTINGS = ("fuse_relu", "channel_last", "eps_mode", "process_group")
_CLASS_BOILERPLATE = {
    "__module__",
    "__doc__",
    "__init__",
    "__annotations__",
    "__firstlineno__",
    "__static_attributes__",
}


@dataclass(frozen=True)
class Usage:
    """How a layer was called when the model ran."""

    ndims: frozenset[int] = frozenset()
    # It was given a second tensor, to add.
    residual: bool = False


def find_obstacle(layer: Layer, family: Family, goal: Goal, usage: Usage | None) -> str | None:
    """The reason to keep `layer`, if there is one. `usage` is None if the model has not been run."""
    if reason := own_forward(layer) or _lost_members(layer, family) or _lost_activation(layer, family, goal):
        return reason
    if goal.to == "sync":
        return _clash(layer, family, goal)
    return _beyond_torch(layer, family, goal, usage)


def own_forward(layer: Layer) -> str | None:
    """Says so if the layer may normalise by other code than its family's."""
    if "forward" in layer.attributes:
        return "its forward has been replaced on the instance"
    if isinstance(layer.subclass, type) and layer.normalises_itself:
        return f"{layer.subclass.__name__} has a forward of its own"
    return None


def fuses_2d_only(layer: Layer, family: Family) -> bool:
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
    additions = {name for cls in subclass.__mro__ if cls not in base.__mro__ for name in vars(cls)}
    if additions - _CLASS_BOILERPLATE:
        return f"{subclass.__name__} adds members to {base.__name__}, which another class would lose"
    return None


def _lost_activation(layer: Layer, family: Family, goal: Goal) -> str | None:
    if "activation" in family.machinery and layer.attributes.get("activation", "none") != "none":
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
        if name not in family.machinery:
            return f"its own attribute `{name}` would change what the bundled layer computes"
    return None


def _beyond_torch(layer: Layer, family: Family, goal: Goal, usage: Usage | None) -> str | None:
    settings = {name: layer.attributes.get(name) for name in family.machinery}
    if settings.get("fuse_relu") and not fuses_2d_only(layer, family):
        return "it applies a ReLU itself, which torch's layers would leave out"
    if settings.get("fuse_relu") and not (usage and usage.ndims and 2 not in usage.ndims):
        return "it applies a ReLU to input with two dimensions, which torch's layers would leave out"
    if settings.get("channel_last"):
        return "its channels are the last axis, and torch's layers would normalise another"
    if usage and usage.residual:
        return "the model passes it a residual to add, which torch's layers do not take"
    has_saved_group = isinstance(layer.attributes.get("process_group"), tuple)
    if goal.to == "torch-sync" and goal.process_group is None and has_saved_group:
        return "it belongs to a process group, which torch's layer cannot carry in a file"
    return None
