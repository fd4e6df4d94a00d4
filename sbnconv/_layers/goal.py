"""What layers are asked to become."""

import re
from dataclasses import dataclass
from typing import Literal

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._layers.families import Kind

Target = Kind | Literal["same"]

# In lower case, and without separators.
_TARGET_NAMES: dict[Target, tuple[str, ...]] = {
    "sync": ("sync", "syncbn", "syncbatchnorm", "synced", "synchronised", "synchronized", "sbn", "sbnconv"),
    "plain": ("plain", "bn", "batchnorm", "nnbatchnorm", "torchnnbatchnorm", "normal", "regular", "standard"),
    "torch-sync": (
        "torchsync",
        "torchsyncbn",
        "torchsyncbatchnorm",
        "pytorchsync",
        "nnsyncbatchnorm",
        "torchnnsyncbatchnorm",
    ),
    "same": ("same", "keep", "unchanged"),
}


@dataclass(frozen=True)
class Goal:
    """A kind of class, and settings. Where a setting is None, a layer keeps its own."""

    to: Target
    process_group: object = None
    eps_mode: str | None = None
    frozen: bool | None = None


def parse_target(name: object) -> Target:
    """`--to`, in any case and under its usual names: `SyncBN`, `torch_sync`, `BatchNorm2d`."""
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
