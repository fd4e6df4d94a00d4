"""What a backend implements, and the bytes that all backends put on the wire.

Activations have channels on axis 1 and are dense (see `layout`). Each rank sends one packet each way, a
single row of float64 that ends in the layer's tag (see `identity`). Forward packets are gathered, and
backward packets are summed:

    forward     [count, mean of each channel..., M2 of each channel..., tag]     M2 = sum((x - mean)^2)
    backward    [sum(dy) of each channel..., sum(dy * (x - mean)) of each channel..., tag]
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sbnconv._sync.running import Running

Saved = tuple[Tensor, ...]  # a backend's own notes, from one primitive to a later one


class Epsilon(NamedTuple):
    """The variance is divided out as `max(var, value)` if `clamp`, and otherwise as `var + value`."""

    value: float
    clamp: bool


class State(NamedTuple):
    """The layer's part in a call."""

    weight: Tensor | None
    bias: Tensor | None
    running: Running
    eps: Epsilon

    def vectors(self) -> tuple[Tensor | None, ...]:  # torch 2.9 cannot compile a named tuple's property.
        return self.weight, self.bias, self.running.mean, self.running.var, self.running.batches


class KernelSignature(NamedTuple):
    """A kind of call, whatever its input's shape. An absent tensor has the type None."""

    dtype: torch.dtype
    weight: torch.dtype | None
    bias: torch.dtype | None
    running_mean: torch.dtype | None
    running_var: torch.dtype | None
    batches: torch.dtype | None
    residual: bool
    relu: bool
    world_size: int

    @classmethod
    def of(cls, x: Tensor, z: Tensor | None, state: State, relu: bool, world_size: int) -> "KernelSignature":
        weight, bias, mean, var, batches = (None if each is None else each.dtype for each in state.vectors())
        return cls(x.dtype, weight, bias, mean, var, batches, z is not None, relu, world_size)


class Table(NamedTuple):
    """The per-channel vectors that forward leaves for backward, in the type that sums are taken in.

        y  = (x - origin) * scale + shift
        dx = dy * scale + (x - origin - rest) * per_sum * through_var * sum(dy * (x - mean))
                        + per_sum * sum(dy)

    The mean is `origin + rest`, so that one far larger than the spread loses nothing in float32.
    """

    origin: Tensor
    rest: Tensor
    invstd: Tensor
    scale: Tensor
    shift: Tensor
    per_sum: Tensor  # -scale / count
    through_var: Tensor  # invstd^2, or 0 where the variance is clamped
    tag: Tensor  # only the first entry counts


class Reduction(NamedTuple):
    """This rank's part of the backward pass."""

    packet: Tensor
    dweight: Tensor | None
    dbias: Tensor | None
    masked_dy: Tensor | None  # after the ReLU. With a residual it is always written out, as its gradient.


class Backend(Protocol):
    """The four primitives, made for one signature. From packets whose tags differ they compute NaN."""

    def statistics(self, x: Tensor, tag: Tensor) -> tuple[Tensor, Saved]:
        """Return this rank's forward packet, and work that `normalize` can reuse."""

    def normalize(
        self, x: Tensor, z: Tensor | None, packets: Tensor, state: State, reusable: Saved
    ) -> tuple[Tensor, Saved]:
        """Merge all ranks' packets, update the running statistics, and compute the output."""

    def backward_reduce(self, dy: Tensor, x: Tensor, y: Tensor | None, saved: Saved) -> Reduction:
        """Sum over this rank's values. `y` is given for a ReLU after a residual; else `x` tells the mask."""

    def backward_elementwise(self, dy: Tensor, masked: bool, x: Tensor, sums: Tensor, saved: Saved) -> Tensor:
        """Compute `dx` from the sum of all backward packets. `masked` says that `dy` is a `masked_dy`."""
