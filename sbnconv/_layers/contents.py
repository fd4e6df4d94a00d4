"""A checkpoint, opened once, with what every command looks for in it."""

from functools import cached_property
from pathlib import Path
from typing import Self

from sbnconv._checkpoint import (
    Fragment,
    Object,
    Tensor,
    WeightSet,
    find_fragment,
    find_weight_sets,
    foreign_layers,
    module_attributes,
    read_checkpoint,
    select,
    select_one,
    walk,
)
from sbnconv._errors import SbnconvError
from sbnconv._layers.layers import Layer, layers_among, layers_from_keys
from sbnconv._layers.modules import FoundModule, Place, find_modules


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
        """The same open checkpoint, looked at under another key."""
        part = object.__new__(type(self))
        part.path, part.key, part.checkpoint = self.path, key, self.checkpoint
        part.all_sets = self.all_sets
        return part

    @cached_property
    def all_sets(self) -> list[WeightSet]:
        """Whatever `key` is."""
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
        return find_modules(self.models)

    @cached_property
    def layers(self) -> list[Layer]:
        """Those of whole models, those that a state_dict's keys show, and those held by other objects."""
        layers = layers_among(self.modules)
        for weights in self.sets:
            if weights.kind == "state_dict":
                layers += layers_from_keys(weights, self.checkpoint.class_names)
        return layers + layers_among(self._modules_inside_other_objects())

    def _modules_inside_other_objects(self) -> list[FoundModule]:
        """Modules that a model or an optimizer reaches only through, say, an EMA holder or a trainer."""
        known = {each.module for each in self.modules}
        holders = {each.name: each.node for each in self.sets if each.kind in ("model", "optimizer")}
        return [
            FoundModule(node, [Place("", path)], registered=False)
            for path, node in walk(holders, lambda node: not isinstance(node, Tensor))
            if module_attributes(node) is not None and node not in known
        ]
