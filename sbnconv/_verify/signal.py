"""How much an output shows. One that is empty, constant or saturated would look the same after a fault."""

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from sbnconv._data import Array, Arrays
from sbnconv._verify.case import Case
from sbnconv._verify.parts import finite, largest
from sbnconv._verify.rankings import find_rankings

_LEAST_VARIATION = {2: 2**-8, 4: 2**-15, 8: 2**-40}  # as a share of the output, by bytes in its type
_FAINT_SCORE = 1e-3
_EDGE = 1e-3  # Within this share of its range from an end, a value counts as saturated.
_ENOUGH_VALUES = 32


class Signal(IntEnum):
    NONE = 0
    FAINT = 1
    CLEAR = 2


def signals(cases: Sequence[Case]) -> list[Signal]:
    """For each output, over all the cases."""
    return [_signal(cases, index) for index in range(len(cases[0].expected))]


def variation(cases: Sequence[Case], index: int) -> float:
    """The most that an element of this output differs from one sample to another.

    It is infinite where the input decides which rows there are, as that is a signal in itself.
    """
    arrays = [case.expected[index] for case in cases if case.expected[index].size]
    if _has_rows_chosen(cases, index):
        return float("inf")
    has_batch = all(case.expected[index].shape[:1] == (case.batch_size,) for case in cases)
    alike: dict[tuple[int, ...], Arrays] = defaultdict(list)
    for array in arrays:
        for sample in array[:, None] if has_batch else [array]:
            alike[sample.shape].append(sample)
    if all(len(samples) == 1 for samples in alike.values()):
        return max((_difference(array, array.flat[:1]) for array in arrays), default=0.0)
    return max(_difference(samples[0], other) for samples in alike.values() for other in samples)


def liveliness(case: Case) -> tuple[int, int]:
    """How many of the outputs are not empty, and how many hold more than one value."""
    filled = [array for array in case.expected if array.size]
    return len(filled), sum(bool((array != array.flat[0]).any()) for array in filled)


def _has_rows_chosen(cases: Sequence[Case], index: int) -> bool:
    shapes = defaultdict(set)
    for case in cases:
        shapes[tuple(sorted(case.sizes.items()))].add(case.expected[index].shape)
    if any(len(each) > 1 for each in shapes.values()):
        return True
    # The labels of a detector with one class, beside scores that do vary.
    return cases[0].expected[index].dtype.kind != "f" and any(
        index in ranking.outputs for case in cases for ranking in find_rankings(case)
    )


def _difference(one: Array, other: Array) -> float:
    if one.dtype.kind != "f":
        return float(np.any(one != other))
    with np.errstate(invalid="ignore"):
        return largest(finite(np.subtract(one, other, dtype=np.promote_types(one.dtype, np.float32))))


def _signal(cases: Sequence[Case], index: int) -> Signal:
    arrays = [case.expected[index] for case in cases if case.expected[index].size]
    if not arrays or not (varies := variation(cases, index)):
        return Signal.NONE
    enough = min(_ENOUGH_VALUES, sum(array.size for array in arrays) // 16)
    if arrays[0].dtype.kind != "f":
        unusual = sum(map(_unlike_most, arrays))
        return Signal.CLEAR if unusual >= enough or varies > 1 else Signal.FAINT
    arrays = [finite(array) for array in arrays]
    low, high = min(float(array.min()) for array in arrays), max(float(array.max()) for array in arrays)
    if varies <= _LEAST_VARIATION[arrays[0].dtype.itemsize] * max(-low, high):
        return Signal.NONE
    edge = _EDGE * (high - low)
    unsaturated = sum(np.count_nonzero((low + edge < array) & (array < high - edge)) for array in arrays)
    is_faint = unsaturated < min(enough, 8) or (low >= 0 and high < _FAINT_SCORE)
    return Signal.FAINT if is_faint else Signal.CLEAR


def _unlike_most(array: Array) -> int:
    others = int(np.count_nonzero(array != array.flat[0]))
    return min(others, array.size - others)
