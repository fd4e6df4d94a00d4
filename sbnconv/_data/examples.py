"""Example inputs: what a model takes, and which of its sizes may change."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = list[Array]
Sizes = dict[str, int]  # by the name of an open axis

BATCH = "batch"


@dataclass(frozen=True)
class Examples:
    """One call of a model, as a flat list of arrays.

    Attributes:
        arrays: One for each input. They give the shapes and types.
        axes: For each input, the name of each open axis, as in `{0: BATCH, 2: "height"}`. Axes of one
            name always have one size. By default none is open.
        names: What the model calls its inputs, if that is known.
        is_given: Whether `arrays` hold the caller's own values, rather than placeholders.
        data: Batches of real inputs, each in the order and the types of `arrays`. Read more than once.
    """

    arrays: Arrays
    axes: Sequence[Mapping[int, str]] = ()
    _: KW_ONLY
    names: Sequence[str] = ()
    is_given: bool = False
    data: Iterable[Arrays] = ()

    def __post_init__(self) -> None:
        if not self.axes:
            object.__setattr__(self, "axes", [{} for _ in self.arrays])

    @property
    def sizes(self) -> Sizes:
        return self.sizes_of(self.arrays)

    @property
    def batched(self) -> list[bool]:
        """For each input, whether its first axis is an open batch."""
        return [axes.get(0) == BATCH for axes in self.axes]

    @property
    def batch_size(self) -> int:
        return batch_size_of(self.arrays, self.sizes)

    def sizes_of(self, arrays: Arrays) -> Sizes:
        """The size of each open axis in another call of the same model."""
        sizes: Sizes = {}
        for array, axes in zip(arrays, self.axes, strict=True):
            for axis, name in axes.items():
                sizes.setdefault(name, array.shape[axis])
        return sizes

    def shapes_at(self, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
        """Each input's shape. An open axis that `sizes` leaves out keeps the example's size."""
        shapes = []
        for array, axes in zip(self.arrays, self.axes, strict=True):
            shape = list(array.shape)
            for axis, name in axes.items():
                shape[axis] = sizes.get(name, shape[axis])
            shapes.append(tuple(shape))
        return shapes

    def at(self, sizes: Mapping[str, int]) -> Arrays:
        """The arrays, repeated or cut along their open axes to these sizes."""
        pairs = zip(self.arrays, self.shapes_at(sizes), strict=True)
        return [repeat_to(array, shape) for array, shape in pairs]

    def fixed(self, *names: str) -> "Examples":
        """With the axes of these names closed, or all of them if none is named."""
        still_open = set(self.sizes) - set(names) if names else set()
        axes = [{axis: name for axis, name in each.items() if name in still_open} for each in self.axes]
        return replace(self, axes=axes)

    def with_batch(self, batched: Sequence[bool]) -> "Examples":
        """With an open batch as the first axis of just these inputs. Other open axes stay."""
        axes = [
            {**each, 0: BATCH} if is_batched else each
            for each, is_batched in zip(self.fixed(BATCH).axes, batched, strict=True)
        ]
        return replace(self, axes=axes)


def batch_size_of(arrays: Arrays, sizes: Mapping[str, int]) -> int:
    """The size of the open batch, or else of the first axis that there is."""
    if BATCH in sizes:
        return sizes[BATCH]
    return next((len(array) for array in arrays if array.ndim), 1)


def repeat_to(array: Array, shape: Sequence[int]) -> Array:
    """`array`, repeated or cut along each axis to this shape."""
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array
