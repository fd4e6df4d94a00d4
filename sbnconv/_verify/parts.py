"""Splits an output into parts of like magnitude, such as boxes in pixels and scores from 0 to 1."""

import numpy as np

from sbnconv._data import Array

_RATIO = 8  # between the magnitudes of one part and the next
_MOST_PARTS = 8


def find_parts(output: Array) -> Array:
    """For each element, the number of its part. Part 0 has the largest values.

    An element belongs with the quietest slice that it lies in, along any axis. So it is never small
    merely by chance, unless its slices are. Slices of zeros tell no scale. They go with values
    of 1, as scores that were cut off should, or with the last part if that is smaller.
    """
    parts = np.zeros(output.shape, np.int8)
    magnitudes = np.abs(finite(output))
    whole = largest(magnitudes)
    if not whole:
        return parts
    is_in_empty_slice = np.zeros(output.shape, bool)
    for axis in range(output.ndim):
        others = tuple(each for each in range(output.ndim) if each != axis)
        slices = magnitudes.max(others, keepdims=True).astype(float)
        np.maximum(parts, _part_of(np.where(slices > 0, slices, whole) / whole), out=parts)
        is_in_empty_slice |= slices == 0
    parts[is_in_empty_slice] = max(parts.max(), _part_of(np.array(1 / max(whole, 1))))
    return parts


def _part_of(shares: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.asarray(np.clip(np.floor(-np.log(shares) / np.log(_RATIO)), 0, _MOST_PARTS - 1), np.int8)


def largest_by_part(values: Array, parts: Array) -> Array:
    """The largest of `values`, which are not negative, in each part. 0 for a part that has none."""
    result = np.zeros(_MOST_PARTS)
    for part in range(int(parts.max(initial=0)) + 1):
        result[part] = values.max(initial=0, where=parts == part)
    return result


def finite(array: Array) -> Array:
    """With 0 in place of NaN and infinities."""
    is_finite = np.isfinite(array)
    return array if is_finite.all() else np.where(is_finite, array, 0)


def largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0))
