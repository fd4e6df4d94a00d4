"""What the check asks of a model, whichever library runs it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sbnconv._data import Array, Arrays, LayerFit

_SIGN_PERIOD = 8191  # A prime, so that the pattern never lines up with a tensor's rows.


@dataclass(frozen=True)
class Perturbation:
    """Moves each number by `steps` units in its last place, up or down at random."""

    seed: int
    steps: int = 1
    least_unit: float = 0.0  # as a share of the number

    def __call__(self, array: Array) -> Array:
        if array.dtype.kind != "f":
            return array
        # Rounding moves a number by less than a unit. In half precision that matters, so few numbers move.
        choices = [-1, 1] + [0] * (14 if array.dtype == np.float16 else 0)
        # Seeded by the contents too. Layers of one shape that all moved alike would overstate the noise.
        random = np.random.default_rng([self.seed, array.size, zlib.crc32(array.flat[:16].tobytes())])
        signs = random.choice(choices, min(array.size, _SIGN_PERIOD))
        unit = max(float(np.finfo(array.dtype).eps), self.least_unit)
        factors = (1 + signs * self.steps * unit).astype(array.dtype)
        moved = np.resize(factors, array.shape)
        with np.errstate(over="ignore"):
            moved *= array
        return moved

    def inputs(self, arrays: Arrays) -> Arrays:
        """Whole numbers stay, since they may be masks or indices."""
        floats = [array for array in arrays if array.dtype.kind == "f" and array.size]
        is_blank = all((array == array.flat[0]).all() for array in floats)
        return [self._input(array, is_blank) if array.dtype.kind == "f" else array for array in arrays]

    def _input(self, array: Array, is_blank: bool) -> Array:
        if is_blank and array.ndim > 1:  # Every position of a blank image ties with every other.
            return np.where(array == 0, self(np.ones_like(array)) - 1, self(array))
        return np.where(array == np.round(array), array, self(array))


class Runner(Protocol):
    """A model under comparison. Inputs and outputs are flat lists."""

    @property
    def output_names(self) -> list[str]: ...

    def run(self, batches: Sequence[Arrays], perturbation: Perturbation | None = None) -> list[Arrays]:
        """The outputs for each batch, with the weights perturbed if asked. Raises `CannotRun`."""

    def first_layer_fit(self, inputs: Arrays) -> LayerFit | None:
        """What the first BatchNorm receives from these inputs, if there is one and the model gets there."""

    def table_sizes(self) -> list[int]:
        """The number of rows of each embedding table."""
