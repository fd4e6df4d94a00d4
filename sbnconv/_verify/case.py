"""One call of the original model, which another runner must answer in the same way."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sbnconv._data import BATCH, Arrays, Sizes, batch_size_of

CALLERS_EXAMPLE = "the example inputs"


@dataclass(frozen=True, eq=False)
class Case:
    """Inputs, and what the original answers to them.

    Attributes:
        sizes: The size of each open axis.
        origin: Where the inputs came from, to follow "on" in a message.
        real_samples: How many different samples of real data the inputs hold.
        at: Makes a case like this one at other sizes. Raises `CannotRun`.
    """

    inputs: Arrays
    expected: Arrays
    sizes: Sizes
    origin: str
    real_samples: int = 0
    at: Callable[[Sizes], "Case"] | None = field(default=None, repr=False)

    @property
    def batch_size(self) -> int:
        return batch_size_of(self.inputs, self.sizes)

    def __str__(self) -> str:
        others = [f"{name}={size}" for name, size in self.sizes.items() if name != BATCH]
        return " and ".join([f"at batch size {self.batch_size}", *others])


def has_nan(arrays: Arrays) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays)


def count_infinite(arrays: Arrays) -> int:
    """How many of the arrays hold an infinity."""
    return sum(array.dtype.kind == "f" and bool(np.isinf(array).any()) for array in arrays)
