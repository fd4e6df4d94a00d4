"""Plausible values for inputs that are lengths, masks, indices or pixels.

Nothing declares what such an input means, so each gets a list of guesses. The first that the model
accepts is used.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import numpy as np

from sbnconv._data import BATCH, Array, Examples, natural_like, repeat_to

_LENGTH_NAME = re.compile(r"(^|_|i|o|x)(len|lens|length|lengths)($|_)", re.IGNORECASE)
_MASK_NAME = re.compile(r"masks?($|_|\d)")
_SHORTEST_SEQUENCE = 8
_SMALL_TABLE = 16


class Padding(Enum):
    """Which sequences of a batch end before their axis does."""

    ALL = auto()
    ALL_BUT_ONE = auto()  # as when a batch is padded to its longest
    NONE = auto()


@dataclass(frozen=True)
class Slot:
    """The place of one input in one call."""

    example: Array
    shape: tuple[int, ...]
    shapes: Sequence[tuple[int, ...]]  # of all inputs
    random: np.random.Generator
    padding: Padding


Draw = Callable[[Slot], Array]


def guesses(examples: Examples, index: int, table_sizes: Callable[[], Sequence[int]]) -> list[Draw]:
    """Ways to fill one input, from the most telling to the safest. Empty for an ordinary float input.

    Args:
        examples: The model's inputs.
        index: Which of them to fill.
        table_sizes: Gives the number of rows in each of the model's embedding tables.
    """
    example = examples.arrays[index]
    name = examples.names[index].lower() if examples.names else ""
    is_float = example.dtype.kind not in "biu"
    is_one_per_sample = example.ndim == 1 and len(example) == examples.batch_size
    is_named_length = bool(_LENGTH_NAME.search(name)) and example.size <= examples.batch_size

    if example.dtype.kind == "b" or (_MASK_NAME.search(name) and np.isin(example, (0, 1)).all()):
        masks: list[Draw] = [partial(_mask, keep=True), partial(_mask, keep=False)]
        return [*(masks[::-1] if "pad" in name else masks), _resampled, _unchanged]
    if is_float and not is_named_length:
        return []
    if is_float and examples.is_given and example.max(initial=0) <= 1:
        return [_relative_lengths, _unchanged]
    if example.dtype == np.uint8 and example.ndim >= 3:
        return [_pixels, _resampled, _unchanged]
    if example.dtype == np.int16 and example.ndim >= 2:
        return [_sound, _resampled, _unchanged]

    draws: list[Draw] = []
    if is_named_length or is_one_per_sample:
        draws += [partial(_lengths, axis=axis) for axis in _sequence_axes(examples, index)]
    if is_float:
        return [*draws, _relative_lengths, _unchanged]
    most = np.iinfo(example.dtype).max
    limits = {size for size in table_sizes() if size <= most}
    if not examples.is_given:  # The caller's own numbers are a better guide than a guess.
        limits.add(_SMALL_TABLE)
    draws += [partial(_indices, limit=limit) for limit in sorted(limits, reverse=True)]
    return [*draws, _resampled, _unchanged]


def _sequence_axes(examples: Examples, index: int) -> list[tuple[int, int]]:
    """The axes of other inputs that a length might count along, the likeliest first."""
    longest = examples.arrays[index].max(initial=0) if examples.is_given else None
    ranked = {}
    for other, (array, names) in enumerate(zip(examples.arrays, examples.axes, strict=True)):
        for axis, size in enumerate(array.shape):
            is_batch = names.get(axis) == BATCH or (axis == 0 and size == examples.batch_size)
            if other != index and size > 1 and not is_batch:
                ranked[other, axis] = (axis in names, size == longest, size, axis)
    return sorted(ranked, key=ranked.__getitem__, reverse=True)[:3]


def _lengths(slot: Slot, axis: tuple[int, int]) -> Array:
    """The longest first, as packing needs."""
    shape = slot.shapes[axis[0]]
    full = shape[axis[1]]
    lengths = np.full(slot.shape, full).ravel()
    if slot.padding is not Padding.NONE:
        # If time is really a shorter axis, some lengths must end inside that one too.
        ends = sorted({size for size in shape[1:] if _SHORTEST_SEQUENCE <= size < full} | {full})
        first = 1 if len(lengths) > 1 and slot.padding is Padding.ALL_BUT_ONE else 0
        for row in range(first, len(lengths)):
            lengths[row] = max(1, ends[(row - first) % len(ends)] * slot.random.uniform(0.5, 0.9))
    return np.sort(lengths)[::-1].reshape(slot.shape)


def _relative_lengths(slot: Slot) -> Array:
    shares = np.sort(slot.random.uniform(0.5, 0.9, slot.shape), axis=None)[::-1]
    if shares.size > 1 and slot.padding is Padding.ALL_BUT_ONE:
        shares[0] = 1
    return shares.reshape(slot.shape) if slot.padding is not Padding.NONE else np.ones(slot.shape)


def _mask(slot: Slot, keep: bool) -> Array:
    """`keep` at the start of the last axis, and its opposite on the padding at the end."""
    if not slot.shape or slot.padding is Padding.NONE:
        return np.full(slot.shape, keep)
    *leading, length = slot.shape
    one_per_sample = [size if axis == 0 else 1 for axis, size in enumerate(leading)]
    ends = np.ceil(length * slot.random.uniform(0.5, 0.9, (*one_per_sample, 1)))
    return np.broadcast_to((np.arange(length) < ends) == keep, slot.shape)


def _indices(slot: Slot, limit: int) -> Array:
    indices = np.asarray(slot.random.integers(limit, size=slot.shape))
    if indices.size > 1:
        indices.flat[-1] = limit - 1  # So that too high a limit fails at once, and not by chance.
    return indices


def _pixels(slot: Slot) -> Array:
    return np.asarray(np.clip(115 + 58 * natural_like(slot.shape, slot.random), 0, 255))


def _sound(slot: Slot) -> Array:
    return np.asarray(np.clip(3000 * natural_like(slot.shape, slot.random), -(2**15), 2**15 - 1))


def _resampled(slot: Slot) -> Array:
    if not slot.example.size:
        return _unchanged(slot)
    return np.asarray(slot.random.choice(slot.example.ravel(), slot.shape))


def _unchanged(slot: Slot) -> Array:
    return repeat_to(slot.example, slot.shape)
