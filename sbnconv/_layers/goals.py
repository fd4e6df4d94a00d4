"""What a caller asks for: which layers, by their names, and what they are to become."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, Self

from sbnconv._caller import option
from sbnconv._checkpoint import limits
from sbnconv._errors import SbnconvError
from sbnconv._layers.families import Kind
from sbnconv._layers.layers import Layer
from sbnconv._layers.wrappers import prefix_remover
from sbnconv._text import join_path, listing

Globs = str | Iterable[str] | None
Target = Kind | Literal["same"]

# In lower case, and without separators.
_TARGET_NAMES: dict[Target, tuple[str, ...]] = {
    "sync": ("sync", "syncbn", "syncbatchnorm"),
    "plain": ("plain", "bn", "batchnorm", "nnbatchnorm", "torchnnbatchnorm"),
    "torch-sync": ("torchsync", "nnsyncbatchnorm", "torchnnsyncbatchnorm"),
    "same": ("same", "keep"),
}


@dataclass(frozen=True)
class Goal:
    """A kind of class, and settings. Where a setting is None, a layer keeps its own."""

    to: Target
    process_group: object = None
    eps_mode: str | None = None
    frozen: bool | None = None


def parse_target(name: object) -> Target:
    """Read `--to`, in any case and under its usual names: `SyncBN`, `torch_sync`, `BatchNorm2d`."""
    # Each layer keeps its own dimensions, so `BatchNorm2d` can only mean the kind.
    word = re.sub(r"[-_. ]|[123]d$", "", str(name).lower())
    for target, names in _TARGET_NAMES.items():
        if word in names:
            return target
    raise SbnconvError(
        f"cannot convert to {name!r}. Choose sync, plain or torch-sync, or same to change no class."
    )


def check_goal(goal: Goal, *, freezes: bool = False) -> None:
    """Refuse a goal that contradicts itself. `freezes` says that some layers are to be frozen too."""
    if goal.eps_mode not in (None, "plus", "clamp"):
        raise SbnconvError(f"{goal.eps_mode!r} is not an eps mode. Choose plus or clamp.")
    if goal.eps_mode == "clamp" and goal.to != "sync":
        raise SbnconvError(f"only the bundled layers have the eps mode clamp. Leave it out for {goal.to}.")
    if goal.process_group is not None and goal.to == "plain":
        raise SbnconvError("plain layers have no process group. Leave process_group out.")
    if freezes and goal.to in ("plain", "torch-sync"):
        raise SbnconvError(
            f"only the bundled layers can be frozen, and {goal.to} ones cannot. "
            f"Leave {option('--freeze', 'freeze')} out, or convert to sync."
        )


@dataclass(frozen=True)
class LayerPatterns:
    """Globs for the names of layers, or of modules that contain them."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    # True stands for every layer that is not left out, and False unfreezes those.
    freeze: Sequence[str] | bool = ()

    @classmethod
    def of(cls, include: Globs = None, exclude: Globs = None, freeze: Globs | bool = None) -> Self:
        """Read a caller's arguments, where each may be one glob, several or None."""
        return cls(
            _as_tuple(include), _as_tuple(exclude), freeze if isinstance(freeze, bool) else _as_tuple(freeze)
        )

    def left_out(self, layers: list[Layer]) -> dict[Layer, str]:
        """Say why each layer is left out, if it is. A pattern that matches no layer is an error."""
        if not (self.include or self.exclude):
            return {}
        names = _names_by_layer(layers)
        reasons = {}
        if self.include:
            included = {layer for pattern in self.include for layer in _matching("include", pattern, names)}
            reasons = {layer: "no include pattern matches it" for layer in layers if layer not in included}
        for pattern in self.exclude:
            reasons |= dict.fromkeys(_matching("exclude", pattern, names), f"excluded by {pattern}")
        return reasons

    def frozen(self, layers: list[Layer]) -> dict[Layer, bool]:
        """Find the layers that are to be frozen (True) or unfrozen (False)."""
        if isinstance(self.freeze, bool):
            left_out = self.left_out(layers)
            return {layer: self.freeze for layer in layers if layer not in left_out}
        if not self.freeze:
            return {}
        names = _names_by_layer(layers)
        return {layer: True for pattern in self.freeze for layer in _matching("freeze", pattern, names)}


def _as_tuple(globs: Globs) -> tuple[str, ...]:
    if globs is None:
        return ()
    if isinstance(globs, str):
        return (globs,)
    if isinstance(globs, Iterable):
        several = tuple(globs)
        if all(isinstance(glob, str) for glob in several):
            return several
    raise SbnconvError("layers are chosen by name. Pass a glob such as 'backbone.*', or a list of them.")


def _names_by_layer(layers: list[Layer]) -> dict[Layer, set[str]]:
    if not all(layer.all_places_listed for layer in layers):
        raise limits.exceeded("its shared modules have too many names", "Leave the patterns out.")
    return {layer: set(_names(layer)) for layer in layers}


def _names(layer: Layer) -> Iterator[str]:
    """Name the layer and every module above it: from the top of the file or the model, wrapped or not."""
    for root, path in layer.places:
        for inside in {path, prefix_remover([f"{path}.weight"])(path)}:
            for name in {inside, join_path(root, inside)}:
                parts = name.split(".")
                yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _matching(kind: str, pattern: str, names: dict[Layer, set[str]]) -> list[Layer]:
    matched = [layer for layer, own in names.items() if any(fnmatchcase(name, pattern) for name in own)]
    if not matched:
        examples = f"The layers are {listing(layer.name for layer in names)}." if names else "There are none."
        raise SbnconvError(f"the {kind} pattern {pattern!r} matches no BatchNorm layer. {examples}")
    return matched
