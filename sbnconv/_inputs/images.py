"""Turns images into a model's numbers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._runtime.drift import Array
from sbnconv._source import USUAL_NORMALIZATIONS, Normalization
from sbnconv._text import count

# The order of a batch's axes: samples, channels, height, width.
ImageLayout = Literal["NCHW", "NHWC", "NHW"]

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# EPS starts Ghostscript. Pillow recognises the others, but cannot decode them.
_NOT_DECODED = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
_LEVELS_IN_16_BITS = 257
# With no value above this, a 16-bit file holds 14 bits or fewer.
_DIM = 63


@functools.cache
def _formats() -> dict[str, str]:
    """Name the formats that Pillow decodes, by suffix."""
    registered = Image.registered_extensions().items()
    return {suffix: name for suffix, name in registered if name in Image.OPEN and name not in _NOT_DECODED}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _formats()


def open_image(path: Path) -> Image.Image:
    """Read the header. Use the result as a context manager."""
    return Image.open(path, formats=sorted(set(_formats().values())))


@dataclass(frozen=True)
class ImageFormat:
    """How an image becomes a model's input.

    Attributes:
        channels: 1, 3 or 4 for image files, and 0 without data.
        size: Height and width. None if arrays or the processor decide.
        normalization: None if the model takes the pixels as they are, or only the processor knows.
        processor: A library's own preparation, in place of `normalization`.
    """

    channels: int
    size: tuple[int, int] | None = None
    normalization: Normalization | None = None
    processor: Callable[[Any, bool], Any] | None = None

    @property
    def is_scaled(self) -> bool:
        return self.normalization is not None or self.processor is not None

    def decode(self, file: Image.Image) -> Array:
        """Turn an image upright, scale it to cover the size, crop it and normalise it, channels first."""
        is_deep = ";16" in str([tile[3] for tile in getattr(file, "tile", ())])
        image, mode = ImageOps.exif_transpose(file), MODES[self.channels]
        # Converting would clip these to 255. Pillow holds a 16-bit PGM in 32 bits.
        if image.mode.startswith("I;16") or (image.mode, file.format) == ("I", "PPM"):
            image = Image.fromarray(np.asarray(image, np.float32) / _LEVELS_IN_16_BITS)
        elif image.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no fixed range, so save them as an array")
        else:
            image = image.convert(mode)
        keeps_all_bits = image.mode == "F" and self.processor is None
        if is_deep and not keeps_all_bits and np.asarray(image.convert("RGB")).max() <= _DIM:
            raise SbnconvError(
                f"{getattr(file, 'filename', 'an image')} uses few of its 16 bits, and only the top 8 would "
                "be read. Save the images as one array."
            )
        if self.size is not None:
            image = ImageOps.fit(image, self.size[::-1], Image.Resampling.BILINEAR)
        if self.processor is not None:
            return np.asarray(self.processor(image.convert(mode), self.size is None), np.float32)
        pixels = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1)
        if image.mode == "F":
            pixels = pixels.repeat(self.channels, 0)
            pixels[3:] = 255  # opaque
        return np.asarray(self.normalize(pixels[None])[0])

    def normalize(self, pixels: Array) -> Array:
        """Scale a batch of pixels from 0 to 255, with its channels on axis 1."""
        if self.processor is not None and pixels.ndim == 4 and self.channels in MODES:
            images = (Image.fromarray(np.moveaxis(each, 0, -1).squeeze()) for each in pixels)
            images = (image.convert(MODES[self.channels]) for image in images)
            return np.array([self.processor(image, False) for image in images], np.float32)
        if self.normalization is None:
            return pixels
        mean, std = (np.array(side, np.float32) for side in (self.normalization.mean, self.normalization.std))
        if not {len(mean), len(std)} <= {1, self.channels}:
            if self.normalization not in USUAL_NORMALIZATIONS:
                raise SbnconvError(
                    f"{option('--normalize', 'normalize')} {self.normalization} does not suit images with "
                    f"{count(self.channels, 'channel')}. Give one number, or one for each channel."
                )
            mean, std = mean.mean(keepdims=True), std.mean(keepdims=True)
        mean, std = (side.reshape(-1, *(1 for _ in pixels.shape[2:])) for side in (mean, std))
        return np.asarray((pixels.astype(np.float32) / 255 - mean) / std)


def layout_of(shape: Sequence[int | str], channels: int | None) -> ImageLayout:
    """Tell how a batch of images is laid out, given the channels that the model is thought to take."""
    if len(shape) != 4:
        return "NHW" if len(shape) == 3 else "NCHW"
    if channels in (shape[1], shape[3]):
        return "NCHW" if shape[1] == channels else "NHWC"
    return "NHWC" if shape[3] in MODES and shape[1] not in MODES else "NCHW"


def rearranged(images: Array, source: ImageLayout, target: ImageLayout) -> Array:
    if source == "NHW":
        images = images[:, None]
    elif source == "NHWC":
        images = np.moveaxis(images, -1, 1)
    return images[:, 0] if target == "NHW" else np.moveaxis(images, 1, -1) if target == "NHWC" else images
