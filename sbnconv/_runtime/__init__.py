"""Runs a model in torch or onnxruntime, and measures what its layers receive.

This module imports neither. The runners are in `torch_runner` and `onnx_runner`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sbnconv._runtime.drift import Array, LayerFit

# A model's inputs by name, in the model's order.
Batch = dict[str, Array]
# Its output tensors by name, in the order in which it returns them.
Outputs = dict[str, Array]


def rows_of(batch: Batch) -> int:
    """Count a batch's samples, along the first axis that there is."""
    return next((len(array) for array in batch.values() if array.ndim), 1)


@dataclass(frozen=True)
class Parameter:
    """One input that a model accepts. A graph, or a caller's example, also gives its type and shape."""

    name: str
    is_required: bool = True
    dtype: np.dtype | None = None
    # A dynamic axis has its name, or None.
    shape: tuple[int | str | None, ...] | None = None


@dataclass(frozen=True)
class FirstWeights:
    """What a model's first layer with weights takes. The model itself may take something else."""

    # Without the batch axis. None is a size that the weights do not show.
    shape: tuple[int | None, ...]
    takes_indices: bool = False
    # It is a transposed convolution, so its input is small.
    upsamples: bool = False


class Runner(Protocol):
    """A model that can be run on arrays, whichever library runs it."""

    @property
    def parameters(self) -> Sequence[Parameter]: ...

    @property
    def example(self) -> Batch | None:
        """The tensors of a caller's own call, if it came with one."""

    @property
    def float_dtype(self) -> np.dtype:
        """The type for floating-point inputs that declare none."""

    def run(self, batch: Batch) -> Outputs:
        """Run the model once. Raises `CannotRun`."""

    def trial(self, batch: Batch) -> Outputs:
        """Run the model once, and undo whatever that changed in it. Raises `CannotRun`."""

    def perturbed(self, perturbation: Callable[[Array], Array]) -> AbstractContextManager["Runner"]:
        """Give a runner whose weights have been through `perturbation`."""

    def first_layer_fit(self, batch: Batch) -> LayerFit | None:
        """Measure what the first BatchNorm receives, if there is one and the model gets there."""

    def first_weights(self) -> FirstWeights | None:
        """Describe the first layer's input, for a model that declares none."""

    def table_sizes(self) -> list[int]:
        """Count the rows of each embedding table."""
