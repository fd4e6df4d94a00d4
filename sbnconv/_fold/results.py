"""What the pass did, as records."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from sbnconv._text import listing

Direction = Literal["backwards", "forwards"]
_SIDES = {"backwards": "before it", "forwards": "after it"}


@dataclass(frozen=True)
class Folded:
    into: tuple[str, ...]  # the layers whose weights took it; none if it became part of a constant


@dataclass(frozen=True)
class Kept:
    obstacles: Mapping[Direction | None, str]  # One without a direction lies in the layer itself.

    def __str__(self) -> str:
        sides = (f"{_SIDES[side]}, {reason}" for side, reason in self.obstacles.items() if side)
        return self.obstacles.get(None) or "; ".join(sides) or "folding is turned off"


@dataclass(frozen=True)
class Unused:
    """No output depends on the layer, so it is not in the graph."""


@dataclass(frozen=True)
class LayerUse:
    """One place where a layer runs."""

    name: str
    class_name: str | None
    channels: int | None
    outcome: Folded | Kept | Unused


@dataclass(frozen=True)
class Step:
    """One change to the graph. It prints as what was being done: `folding bn1 into conv1`."""

    action: Literal["fold", "merge", "remove"]
    layer: str | None = None
    into: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.action == "remove":
            return f"removing {self.layer}, of whose result only the shape is used"
        doing = "merging parallel branches" if self.action == "merge" else f"folding {self.layer}"
        return f"{doing} into {listing(self.into) or 'a constant'}"


@dataclass(frozen=True)
class FoldResult:
    uses: list[LayerUse]
    steps: list[Step]  # in the order in which they were made
    invalid: list[str]  # the layers whose own numbers give NaN
    merged_convolutions: int  # how many now stand for parallel branches
    dropped_inputs: int  # how many weights the file listed as inputs
