"""What a backend implements, and the bytes that all backends put on the wire.

Activations have channels on axis 1 and are dense (see `layout`). Each rank sends one float64 vector each way:

    forward     [count, mean of each channel..., M2 of each channel...]     M2 = sum((x - mean)^2)
    backward    [sum(dy) of each channel..., sum(dy * (x - mean)) of each channel...]
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Saved = tuple[Tensor, ...]  # a backend's own per-channel notes, from forward to backward


class Running(NamedTuple):
    """The buffers that a training step updates. With `momentum=None` they hold a cumulative average."""

    mean: Tensor | None
    var: Tensor | None
    batches: Tensor | None
    momentum: float | None


class Epsilon(NamedTuple):
    """The variance is divided out as `max(var, value)` if `clamp`, and otherwise as `var + value`."""

    value: float
    clamp: bool


class Reduction(NamedTuple):
    """This rank's part of the backward pass."""

    dy: Tensor  # after the ReLU's mask, so it is also the residual's gradient
    packet: Tensor
    dweight: Tensor | None
    dbias: Tensor | None


class Backend(Protocol):
    def statistics(self, x: Tensor, running: Running) -> tuple[Tensor, Any]:
        """Counts the batch. Returns this rank's forward packet, and `x` in the form `normalize` wants."""

    def normalize(
        self,
        prepared: Any,
        packets: Tensor,
        z: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        eps: Epsilon,
        relu: bool,
    ) -> tuple[Tensor, Saved]:
        """Merges all ranks' packets, updates `running`, and computes the output."""

    def backward_reduce(
        self,
        dy: Tensor,
        x: Tensor,
        relu_output: Tensor | None,
        saved: Saved,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Reduction:
        """Sums over this rank's values."""

    def backward_elementwise(self, dy: Tensor, x: Tensor, packets: Tensor, saved: Saved) -> Tensor:
        """The input's gradient, from all ranks' backward packets."""


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def wire_dtype(device: torch.device) -> torch.dtype:
    """float64 keeps counts exact, and is the same on ranks whose inputs differ in type. MPS lacks it."""
    return torch.float32 if device.type == "mps" else torch.float64
