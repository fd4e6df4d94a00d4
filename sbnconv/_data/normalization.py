"""How pixels become a model's numbers: `--normalize`."""

import math
from dataclasses import dataclass, field

import numpy as np

from sbnconv._data.examples import Array
from sbnconv._errors import SbnconvError


@dataclass(frozen=True)
class Normalization:
    """`(pixel / 255 - mean) / std`, with one number for all channels or one for each."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    name: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        """As `--normalize` takes it."""
        usual = next((each.name for each in USUAL_NORMALIZATIONS if each == self), None)
        return usual or "/".join(",".join(f"{n:g}" for n in side) for side in (self.mean, self.std))

    def apply(self, pixels: Array) -> Array:
        """`pixels` are samples x channels x height x width, from 0 to 255."""
        channels = pixels.shape[1]
        mean, std = (self._for_channels(side, channels) for side in (self.mean, self.std))
        return np.asarray((pixels.astype(np.float32) / 255 - mean) / std)

    def _for_channels(self, numbers: tuple[float, ...], channels: int) -> Array:
        vector = np.array(numbers, np.float32)
        if len(vector) not in (1, channels):
            if self not in USUAL_NORMALIZATIONS:
                raise SbnconvError(
                    f"--normalize {self} is for {len(vector)} channels, but the model takes {channels}. "
                    "Give one number, or one for each channel."
                )
            vector = vector.mean(keepdims=True)
        return vector.reshape(-1, 1, 1)


IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "imagenet")
USUAL_NORMALIZATIONS = (
    IMAGENET,
    Normalization((0.0,), (1.0,), "0..1"),
    Normalization((0.5,), (0.5,), "-1..1"),
    Normalization((0.0,), (1 / 255,), "0..255"),
)


def parse_normalization(text: str) -> Normalization:
    """A usual name, or `MEAN/STD`. Large numbers, as in `0/255`, are on the scale of 0 to 255."""
    bare = "".join(char for char in text.lower() if char not in " ()[]")
    for usual in USUAL_NORMALIZATIONS:
        if bare == usual.name:
            return usual
    try:
        mean, std = (tuple(float(number) for number in side.split(",")) for side in bare.split("/"))
    except ValueError:
        names = ", ".join(map(str, USUAL_NORMALIZATIONS))
        raise SbnconvError(
            f"--normalize {text!r} is not understood. Write {names}, or MEAN/STD such as "
            "0.5,0.5,0.5/0.25,0.25,0.25."
        ) from None
    if not all(map(math.isfinite, (*mean, *std))) or min(std) <= 0:
        raise SbnconvError(f"--normalize {text!r} needs finite numbers, and a STD above zero.")
    if max(mean) > 1 or min(std) > 10:
        mean, std = (tuple(number / 255 for number in side) for side in (mean, std))
    return Normalization(mean, std)
