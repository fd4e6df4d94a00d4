"""Example inputs: the shapes, types and range that a model takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


Arrays = list[Array]


@dataclass(frozen=True)
class Examples:
    """Inputs that show the shapes, types and range that a model takes, and which of them hold the batch."""

    arrays: Arrays
    batched: list[bool]

    @property
    def batch_size(self) -> int:
        return next((len(array) for array in self.arrays if array.ndim), 1)

    def fixed(self) -> "Examples":
        return Examples(self.arrays, [False] * len(self.arrays))

    def at(self, batch_size: int) -> Arrays:
        """The examples, with their rows repeated or cut to that many."""
        return [
            array[np.arange(batch_size) % len(array)] if batched else array
            for array, batched in zip(self.arrays, self.batched, strict=True)
        ]
