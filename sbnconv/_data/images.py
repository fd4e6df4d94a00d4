"""An image, or a folder of them, decoded when they are wanted."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sbnconv._caller import option
from sbnconv._data.batches import Batch, ModelInputs
from sbnconv._data.examples import Array
from sbnconv._errors import SbnconvError, describe

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def find_images(folder: Path) -> list[Path]:
    """At any depth and through links, in a fixed order. Hidden files, such as macOS's `._a.jpg`, are none."""
    images: list[Path] = []
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        images += (
            Path(parent, name)
            for name in sorted(files)
            if name.lower().endswith(SUFFIXES) and not name.startswith(".")
        )
    return images


class ImageStore:
    """Gives pixels from 0 to 255, channels first. Each image is scaled to cover the size, then cropped."""

    def __init__(self, paths: Sequence[Path], inputs: ModelInputs) -> None:
        if inputs.required > 1:
            raise SbnconvError(
                f"the model takes {', '.join(inputs.names[: inputs.required])}, and images are only one "
                f"input. Give {option('--data a .npz file, or file.py:callable', 'batches of tensors')}."
            )
        if inputs.image_shape is None or inputs.image_shape[0] not in _MODES:
            raise SbnconvError(
                "the data is images, but the model is not known to take any with 1, 3 or 4 channels. "
                + option("Pass --input, as in 1x3x224x224, or give --data a .npy file.", "Pass tensors.")
            )
        self._paths = paths
        self._name = inputs.names[0]
        self._shape = inputs.image_shape
        self.groups = [range(len(paths))]
        # Why each file that was tried could not be decoded.
        self.unreadable: dict[Path, str] = {}

    def read(self, numbers: Sequence[int]) -> Batch:
        images = []
        for path in (self._paths[number] for number in numbers):
            try:
                images.append(self._decode(path))
            except Exception as error:  # Each of pillow's decoders has errors of its own.
                self.unreadable[path] = describe(error)
        return {self._name: np.array(images, np.float32).reshape(-1, *self._shape)}

    def _decode(self, path: Path) -> Array:
        from PIL import Image, ImageOps

        channels, height, width = self._shape
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        # Converting would clip all of these to 255. Pillow holds a 16-bit PGM in 32 bits.
        if image.mode.startswith("I;16") or (image.mode, file.format) == ("I", "PPM"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no fixed range, so save them as an array")
        image = ImageOps.fit(image.convert(_MODES[channels]), (width, height), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
