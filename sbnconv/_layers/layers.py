"""Finds the BatchNorm layers of a live model, a pickled one, a state_dict or a whole checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sbnconv import _subclasses
from sbnconv._checkpoint import (
    VECTORS,
    Fragment,
    Global,
    Object,
    Tensor,
    WeightSet,
    find_fragment,
    find_weight_sets,
    foreign_layers,
    outside_tensors,
    read_checkpoint,
    select,
    select_one,
    walk,
)
from sbnconv._errors import SbnconvError
from sbnconv._layers import modules
from sbnconv._layers.families import ANY_NDIM, FROZEN, SCRIPTED, SPATIAL_DIMS, Family, family_of
from sbnconv._layers.modules import AnyModule, FoundModule, Place
from sbnconv._report import Action, LayerReport

COUNTER = "num_batches_tracked"
ROLES = (*VECTORS, COUNTER)
BLANK_LAYER = Global(_subclasses.__name__, _subclasses.blank_layer.__name__)


@dataclass(eq=False)
class Layer(FoundModule):
    """A BatchNorm layer. One inferred from a state_dict's keys has no `module`, and usually no class."""

    module: Any
    class_name: str | None = None
    # None for a class that only looks like BatchNorm. A subclass has the family of its base.
    family: Family | None = None
    # By role, those that it has: live tensors or stand-ins.
    tensors: dict[str, Any] = field(default_factory=dict)
    # The user's own class, if it is not the family's: a live class, or its Global.
    subclass: type | Global | None = None
    # It has been converted, and is `subclass` and the family's class at once.
    blended: bool = False

    @property
    def attributes(self) -> dict[Any, Any]:
        """The module's `__dict__`. Changing it changes the module."""
        return {} if self.module is None else modules.attributes(self.module)

    @property
    def channels(self) -> int | None:
        declared = self.attributes.get("num_features")
        if isinstance(declared, int) and 0 < declared < 1 << 63:
            return declared
        for role in ("running_mean", "running_var", "weight", "bias"):
            tensor = self.tensors.get(role)
            lazy = type(tensor).__name__.startswith("Uninitialized")
            if tensor is not None and not lazy and len(tensor.shape) == 1:
                return int(tensor.shape[0]) or None
        return None

    @property
    def has_statistics(self) -> bool:
        return {"running_mean", "running_var"} <= self.tensors.keys()

    @property
    def is_frozen(self) -> bool:
        """Whether training leaves its running statistics alone, whatever `train()` says.

        That is so for a bundled layer with `frozen` set, for the `FrozenBatchNorm` classes of other packages,
        and for a layer that has statistics but is told not to track them, which is how Lightning freezes one.
        """
        if self.family and self.family.frozen:
            return True
        if self.module is None or "running_mean" not in self.tensors:
            return False
        is_bundled = self.family is SCRIPTED or (self.family is not None and self.family.kind == "sync")
        if is_bundled and self._setting("frozen", False):
            return True
        return not self._setting("track_running_stats", True)

    @property
    def has_own_forward(self) -> bool:
        """Whether a subclass or the instance replaces the `forward` of its family."""
        if "forward" in self.attributes:
            return True
        subclass = self.subclass
        if not isinstance(subclass, type):
            return False
        return any(
            "forward" in vars(cls) for cls in subclass.__mro__[: subclass.__mro__.index(known_base(subclass))]
        )

    @property
    def normalises_itself(self) -> bool:
        """Whether its own `forward` may normalise other than through `super().forward`."""
        if "forward" in self.attributes:
            return True
        subclass = self.subclass
        return isinstance(subclass, type) and not _subclasses.delegates_forward(
            subclass, known_base(subclass)
        )

    @property
    def synchronised(self) -> bool | None:
        """Whether its class shares statistics between devices. None if that is not known."""
        if self.family is None or self.family is SCRIPTED or self.normalises_itself:
            return None
        return self.family.synchronised

    @property
    def takes_any_ndim(self) -> bool:
        """Whether it, and the original that it was converted from, take input of any number of dimensions."""
        if self.attributes.get(ANY_NDIM):
            return True
        if self.family is None or SPATIAL_DIMS in self.attributes:
            return False
        return self.family.unchecked_ndim or self.family.spatial_dims is None

    def _setting(self, name: str, default: bool) -> bool:
        if isinstance(self.module, Object):
            return bool(self.attributes.get(name, default))
        return bool(getattr(self.module, name, default))

    def report(self, action: Action | None = None, reason: str | None = None) -> LayerReport:
        return LayerReport(self.name, self.class_name, self.channels, action, reason)


def find_layers(models: Mapping[str, AnyModule]) -> list[Layer]:
    """Find the layers of whole models, live or pickled, given by path: `find_layers({"": model})`."""
    return layers_among(modules.find_modules(models))


def layers_among(found: Iterable[FoundModule]) -> list[Layer]:
    """Keep the modules that are BatchNorm layers, by their class or by their buffers."""
    return [layer for candidate in found if (layer := _as_layer(candidate))]


def layers_from_keys(weights: WeightSet, class_names: Mapping[str, str]) -> list[Layer]:
    """Find the layers that a state_dict's keys show, and `class_names` if the file's format records those.

    Keys cannot tell BatchNorm from a tracking InstanceNorm, nor show a layer without statistics.
    """
    by_path: dict[str, dict[str, Tensor]] = {}
    named = weights.tensors
    for key, tensor in named.items():
        path, _, role = key.rpartition(".")
        if role in ROLES:
            by_path.setdefault(path, {})[role] = tensor
    for path, keys in foreign_layers(named).items():  # Paddle's `_variance`, and the like
        by_path[path] = {role: named[key] for role, key in keys.items()}
    layers = []
    for path, tensors in by_path.items():
        place = Place(weights.name, path)
        name = class_names.get(str(place))
        family = family_of(name) if name else None
        if (family or tensors.keys() - {"weight", "bias"}) and "InstanceNorm" not in (name or ""):
            layers.append(Layer(None, [place], class_name=name, family=family, tensors=tensors))
    return layers


def _as_layer(found: FoundModule) -> Layer | None:
    module = found.module
    layer = Layer(module, found.places, found.registered, found.all_places_listed, modules.class_name(module))
    lineage = _identify_pickled(layer) if isinstance(module, Object) else _identify_live(layer)
    buffers = modules.registry(module, "_buffers")
    members = buffers | modules.registry(module, "_parameters")
    recognised = layer.family is not None and (layer.family is not SCRIPTED or "BatchNorm" in lineage)
    if "InstanceNorm" in lineage or not (recognised or {"running_mean", "running_var"} <= members.keys()):
        return None
    if layer.family is None and buffers.get("weight") is not None and COUNTER not in buffers:
        layer.family = FROZEN
    members = layer.attributes | members  # pruning leaves `weight` as a plain attribute
    layer.tensors = {role: members[role] for role in ROLES if hasattr(members.get(role), "dtype")}
    return layer


def _identify_pickled(layer: Layer) -> str:
    """Set the family. Returns the names of the class and of whatever bases are known."""
    node = layer.module
    if node.func == BLANK_LAYER and len(node.args) == 2 and all(isinstance(a, Global) for a in node.args):
        subclass, synchronised = node.args
        layer.subclass = subclass
        layer.blended = True
        layer.family = family_of(str(synchronised))
        layer.class_name = f"{subclass.module}.Sync{subclass.name}"
    else:
        layer.family = family_of(node.class_name)
    return layer.class_name or ""


def _identify_live(layer: Layer) -> str:
    """As `_identify_pickled`, for a live module."""
    cls = own_class(layer.module)
    if blend := vars(cls).get("_sbnconv_blend"):
        layer.subclass, cls = blend
        layer.blended = True
    lineage = [modules.class_path(base) for base in cls.__mro__]
    layer.family = next(filter(None, map(family_of, lineage)), None)
    if layer.family is SCRIPTED:
        return str(layer.module.original_name)
    if layer.family and family_of(lineage[0]) is None:
        layer.subclass = cls
    return " ".join(lineage)


def known_base(subclass: type) -> type:
    """Find the nearest base of a user's class that is in the table of families."""
    return next(cls for cls in subclass.__mro__ if family_of(modules.class_path(cls)))


def own_class(module: AnyModule) -> type:
    """Return the class under the one that `torch.nn.utils.parametrize` injects."""
    cls = type(module)
    return cls.__bases__[0] if "parametrizations" in modules.registry(module, "_modules") else cls


class Contents:
    """The sets of weights, models and layers of a file or folder. Each is found when first asked for.

    Args:
        path: The checkpoint.
        key: Looks only at this part of it, as `--key` does.
    """

    def __init__(self, path: Path, key: str | None = None) -> None:
        self.path = path
        self.key = key
        self.checkpoint = read_checkpoint(path)

    def part(self, key: str | None) -> Self:
        """Look at the same open checkpoint under another key."""
        part = object.__new__(type(self))
        part.path, part.key, part.checkpoint = self.path, key, self.checkpoint
        part.all_sets = self.all_sets
        return part

    @cached_property
    def all_sets(self) -> list[WeightSet]:
        """The sets of weights in the whole file, whatever `key` is."""
        return find_weight_sets(self.checkpoint.root)

    @cached_property
    def sets(self) -> list[WeightSet]:
        return select(self.all_sets, self.key)

    @cached_property
    def weights(self) -> WeightSet:
        """The one set to make a model from. Raises SbnconvError if there is no one whole set."""
        if self.fragment:
            raise SbnconvError(f"it is {self.fragment.description}. {self.fragment.remedy}")
        return select_one(self.all_sets, self.key)

    @cached_property
    def fragment(self) -> Fragment | None:
        return find_fragment(self.checkpoint, self.sets)

    @property
    def has_only_weights(self) -> bool:
        """Whether keys show its layers, and no whole model does."""
        return not self.models and any(layer.module is None for layer in self.layers)

    @property
    def is_from_another_framework(self) -> bool:
        """Whether its weights are numpy arrays, or its layers are not named as torch names them."""
        foreign = any(foreign_layers(each.tensors) for each in self.sets if each.kind == "state_dict")
        return bool(self.checkpoint.arrays) or (foreign and not self.models)

    def require_torch_statistics(self) -> None:
        """Refuse weights whose statistics cannot be given new values."""
        if self.is_from_another_framework:
            raise SbnconvError(
                "its weights are numpy arrays, or are named as Paddle or another framework names them. "
                "Estimate the statistics again in that framework, or port the weights to torch first."
            )

    @cached_property
    def models(self) -> dict[str, Object]:
        """The models that were pickled whole, by their paths."""
        return {found.name: found.node for found in self.sets if found.kind == "model"}

    @cached_property
    def modules(self) -> list[FoundModule]:
        return modules.find_modules(self.models)

    @cached_property
    def layers(self) -> list[Layer]:
        """Those of whole models, those that a state_dict's keys show, and those held by other objects."""
        layers = layers_among(self.modules)
        for weights in self.sets:
            if weights.kind == "state_dict":
                layers += layers_from_keys(weights, self.checkpoint.class_names)
        return layers + layers_among(self._modules_inside_other_objects())

    def _modules_inside_other_objects(self) -> list[FoundModule]:
        """Find modules that a model or an optimizer reaches only through, say, an EMA holder."""
        known = {each.module for each in self.modules}
        holders = {each.name: each.node for each in self.sets if each.kind in ("model", "optimizer")}
        return [
            FoundModule(node, [Place("", path)], registered=False)
            for path, node in walk(holders, outside_tensors)
            if modules.is_module(node) and node not in known
        ]
