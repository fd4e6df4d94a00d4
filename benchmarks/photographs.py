"""Crops of the colour photographs that ship inside scikit-learn and scikit-image."""

from pathlib import Path

import numpy as np
import skimage.data
import skimage.io
import sklearn.datasets
import torch
from torch.nn import functional

MEAN, STD = (torch.tensor(side)[:, None, None] for side in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))

_NAMES = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "ihc.png")


def crops(number: int, size: int, *, sources: int = 8, close: bool = False) -> torch.Tensor:
    """Seeded random squares, normalised as for ImageNet, and grouped by photograph.

    Args:
        sources: How many photographs to take them from. scikit-learn's two come first.
        close: Cut squares of `size` pixels, rather than large ones that are scaled down.
    """
    arrays = [*sklearn.datasets.load_sample_images().images]
    arrays += [skimage.io.imread(Path(skimage.data.data_dir, name))[..., :3] for name in _NAMES]
    photos = [torch.tensor(array).permute(2, 0, 1) / 255 for array in arrays[:sources]]
    random = np.random.default_rng(0)
    squares = []
    for index in range(number):
        photo = photos[index * len(photos) // number]
        side = size if close else int(min(photo.shape[1:]) * random.uniform(0.5, 1))
        top, left = (random.integers(length - side + 1) for length in photo.shape[1:])
        square = photo[None, :, top : top + side, left : left + side]
        squares.append(functional.interpolate(square, size, mode="bilinear", antialias=True))
    return (torch.cat(squares) - MEAN) / STD
