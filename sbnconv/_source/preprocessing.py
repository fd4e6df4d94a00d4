"""How an image becomes a model's numbers: `--normalize`, and what a config says."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sbnconv._caller import option
from sbnconv._errors import SbnconvError

_BRACKETS_AND_COMMAS = str.maketrans("()[],", "     ")


@dataclass(frozen=True)
class Normalization:
    """`(pixel / white - mean) / std`, with one number for all channels or one for each."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    name: str | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, text: str) -> "Normalization":
        """Read a usual name, or `MEAN/STD`. Large numbers, as in `0/255`, are on the scale of 0 to 255."""
        if not isinstance(text, str):  # In Python, people write `(mean, std)`.
            text = "/".join(map(str, text)) if isinstance(text, tuple | list) else str(text)
        for usual in USUAL_NORMALIZATIONS:
            if "".join(text.lower().split()).strip("()[]") == usual.name:
                return usual
        given = option(f"--normalize {text!r}", f"normalize={text!r}")
        try:
            sides = text.translate(_BRACKETS_AND_COMMAS).split("/")
            mean, std = (tuple(map(float, side.split())) for side in sides)
        except ValueError:
            mean = std = ()
        if not (mean and std):
            raise SbnconvError(
                f"{given} is not understood. Write {', '.join(map(str, USUAL_NORMALIZATIONS))}, or MEAN/STD "
                "such as 0.5,0.5,0.5/0.25,0.25,0.25."
            )
        if not all(map(math.isfinite, (*mean, *std))) or min(std) <= 0:
            raise SbnconvError(f"{given} needs finite numbers, and a STD above zero.")
        return cls(mean, std)._scaled(1 / 255) if _is_in_levels(mean, std) else cls(mean, std)

    def __str__(self) -> str:
        """As `--normalize` takes it."""
        usual = next((each.name for each in USUAL_NORMALIZATIONS if each == self), None)
        shown = self._scaled(255) if _is_in_levels(self.mean, self.std) else self
        return usual or "/".join(",".join(f"{n:.7g}" for n in side) for side in (shown.mean, shown.std))

    def _scaled(self, factor: float) -> "Normalization":
        return Normalization(tuple(n * factor for n in self.mean), tuple(n * factor for n in self.std))


def _is_in_levels(mean: Sequence[float], std: Sequence[float]) -> bool:
    return max(mean) > 1 or min(std) > 10


IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "imagenet")
USUAL_NORMALIZATIONS = (
    IMAGENET,
    Normalization((0.0,), (1.0,), "0..1"),
    Normalization((0.5,), (0.5,), "-1..1"),
    Normalization((0.0,), (1 / 255,), "0..255"),
)


@dataclass(frozen=True)
class InputConfig:
    """What a config, or a model's library, says about its first input.

    Attributes:
        shape: Of one sample, with its batch axis.
        normalization: Of an image's pixels. Beside a processor, only if that does exactly this.
        processor: The library's own preparation. Takes a Pillow image and whether to resize it, and gives
            an array of channels x height x width.
        class_names: Of the outputs, in order.
        is_saved: It was saved with these very weights, so it is known. Otherwise it only proposes.
    """

    shape: tuple[int, ...] | None = None
    normalization: Normalization | None = None
    processor: Callable[[Any, bool], Any] | None = None
    class_names: Sequence[str] = ()
    is_saved: bool = False
