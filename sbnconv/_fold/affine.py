"""The algebra: a BatchNorm in eval mode is `scale * x + shift`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sbnconv._onnx import Array


class CannotFold(Exception):
    """A fold would be wrong, or is not known to be right. The message completes "kept because ..."."""


class InvalidStatistics(CannotFold):
    """The layer's own numbers are not finite, or lead to a result that is not."""


@dataclass(frozen=True)
class Affine:
    """`scale * x + shift`, in float64.

    Both arrays have one shape, with as many axes as `x`, and size 1 on the axes that the map does not
    depend on. A reshape can spread the channels over several axes.
    """

    scale: Array
    shift: Array

    @classmethod
    def of(cls, scale: Array | float, shift: Array | float, ndim: int) -> "Affine":
        """Build a map from anything that broadcasts against a tensor with `ndim` axes."""
        scale, shift, _ = np.broadcast_arrays(scale, shift, np.empty((1,) * ndim))
        return cls(scale, shift)

    @property
    def ndim(self) -> int:
        return self.scale.ndim

    @property
    def axes(self) -> set[int]:
        """The axes along which the map differs."""
        return {axis for axis, size in enumerate(self.scale.shape) if size != 1}

    def __call__(self, x: Array) -> Array:
        return np.asarray(self.scale * x + self.shift)

    def then(self, after: "Affine") -> "Affine":
        return Affine.of(after.scale * self.scale, after(self.shift), self.ndim)

    def with_shift(self, shift: Array | float) -> "Affine":
        return Affine.of(self.scale, shift, self.ndim)

    def rearranged(self, move: Callable[[Array], Array]) -> "Affine":
        return Affine(move(self.scale), move(self.shift))

    def stretched(self, axis: int, size: int) -> "Affine":
        """Write the map out for each of the `size` positions along `axis`."""
        if self.scale.shape[axis] == size:
            return self
        if self.scale.shape[axis] != 1:
            raise CannotFold("its number of channels does not fit the layer next to it")
        return self.rearranged(lambda array: array.repeat(size, axis))

    def vectors(self, axis: int, size: int) -> tuple[Array, Array]:
        """Return the scale and shift at each position along `axis`, the only one that they may vary on."""
        if self.axes - {axis % self.ndim}:
            raise CannotFold("its channels are not the features of the layer next to it")
        full = self.stretched(axis, size)
        return full.scale.ravel(), full.shift.ravel()


def along(vector: Array, axis: int, ndim: int) -> Array:
    """Shape `vector` to broadcast along one axis of a tensor with `ndim` axes."""
    shape = [1] * ndim
    shape[axis] = -1
    return vector.reshape(shape)
