"""Seeded synthetic values, for inputs of which only the shape and the type are known."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from sbnconv._errors import SbnconvError
from sbnconv._runtime.drift import Array

# A 512x512x512 volume. A model's activations are tens of times larger than its input.
MAX_NUMBERS = 2**27
_PATCHES = 48
_MAX_COLOURS = 4


def natural(shape: Sequence[int], random: np.random.Generator) -> Array:
    """Float32 images, volumes or signals with the statistics of natural ones, at mean 0 and spread 1.

    Patches of every size hide one another, as objects do, under noise whose amplitude falls as 1/f.
    Colour channels mostly move together.

    Args:
        shape: `(samples, channels, *sizes)`, with one size or more.
        random: The source of all choices.
    """
    samples, channels, *sizes = shape
    values = np.zeros(tuple(shape), np.float32)
    if values.size == 0:
        return values
    for sample in range(samples):
        texture = _mixed(_pink_noise(channels, sizes, random))
        values[sample] = _patches(channels, sizes, random) + random.uniform(0.2, 0.5) * texture
    return _standardised(values)


def natural_like(shape: Sequence[int], random: np.random.Generator) -> Array:
    """`natural` for an input of any shape, whose layout is guessed from its sizes."""
    match tuple(shape):
        case (samples, first, *others, last) if others and last <= _MAX_COLOURS < first:
            return np.moveaxis(natural((samples, last, first, *others), random), 1, -1).copy()
        case (samples, height, width) if height > _MAX_COLOURS:  # a spectrogram, or one image's colours
            return natural((1, samples, height, width), random).reshape(shape)
        case (_, _, _, *_):
            return natural(shape, random)
        case (samples, length):
            return natural((samples, 1, length), random)[:, 0]
    return noise(shape, random)


def noise(shape: Sequence[int], random: np.random.Generator) -> Array:
    """Float32 white noise, which has the fine detail that natural inputs are short of."""
    return np.asarray(random.standard_normal(tuple(shape), np.float32))


def _pink_noise(channels: int, sizes: Sequence[int], random: np.random.Generator) -> Array:
    axes = tuple(range(1, 1 + len(sizes)))
    frequencies = [*map(np.fft.fftfreq, sizes[:-1]), np.fft.rfftfreq(sizes[-1])]
    squared = sum(each**2 for each in np.meshgrid(*frequencies, indexing="ij", sparse=True))
    # Equal power in every octave, whatever the number of axes.
    amplitude = np.maximum(squared, max(sizes) ** -2.0) ** (-len(sizes) / 4)
    spectrum = np.fft.rfftn(random.standard_normal((channels, *sizes), np.float32), axes=axes)
    return _standardised(np.fft.irfftn(spectrum * amplitude.astype(np.float32), sizes, axes))


def _patches(channels: int, sizes: Sequence[int], random: np.random.Generator) -> Array:
    """Boxes and ellipses of one colour each, the small ones on top."""
    colours = _mixed(random.standard_normal((channels, 1 + _PATCHES))).T
    canvas = np.empty((*sizes, channels), np.float32)
    canvas[...] = colours[0]
    for index, reach in enumerate(np.geomspace(0.4, 0.02, _PATCHES)):
        window, distances = [], []
        for size in sizes:
            centre, radius = random.uniform(0, size), max(size * reach * random.uniform(0.5, 1.5), 0.5)
            start, stop = max(int(centre - radius), 0), min(int(centre + radius) + 1, size)
            window.append(slice(start, stop))
            distances.append((np.arange(start, stop) + 0.5 - centre) / radius)
        inside = sum(each**2 for each in np.meshgrid(*distances, indexing="ij", sparse=True)) <= 1
        canvas[tuple(window)][inside if index % 2 else ...] = colours[1 + index]
    return np.moveaxis(canvas, -1, 0)


def _mixed(channels: Array) -> Array:
    """Independent channels, made to share most of their variance if they are few enough to be colours."""
    if len(channels) > _MAX_COLOURS:
        return channels
    brightness: Array = channels.sum(0) / math.sqrt(len(channels))
    return 0.7 * brightness + 0.4 * channels


def _standardised(values: Array) -> Array:
    if values.size > 1:
        values -= values.mean()
        values /= values.std() or 1
    return values


def placeholder(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """An example that stands for a shape and a type. Refuses a shape too large to test with."""
    if math.prod(shape) > MAX_NUMBERS:
        raise SbnconvError(
            f"an input of {'x'.join(map(str, shape))} holds {math.prod(shape):,} numbers, which is too many "
            f"to run the model on. Choose a size with at most {MAX_NUMBERS:,}."
        )
    dtype = np.dtype(dtype)
    if dtype.kind not in "biu":
        return np.zeros(shape, dtype)
    # Bytes are pixels. Other integers may be indices, and every table has rows 0 and 1.
    count_of_values = 256 if dtype == np.uint8 else 2
    return np.resize((np.arange(1, 1 + count_of_values) % count_of_values).astype(dtype), tuple(shape))
