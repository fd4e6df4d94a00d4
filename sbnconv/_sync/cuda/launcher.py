"""The `Backend` that launches the kernels. It allocates and launches, and never waits for the device."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from sbnconv._sync.backend import Epsilon, Reduction, Running, Saved, accumulator_dtype
from sbnconv._sync.cuda import kernels
from sbnconv._sync.cuda.tiling import Tiling, Walk, ceil_div

INTERPRETED = not isinstance(kernels.welford, triton.JITFunction)

# The tiles of the per-channel kernels: a rank has up to a thousand splits, while ranks are usually few.
_OVER_SPLITS = (256, 4)
_OVER_RANKS = (8, 32)


class Triton(NamedTuple):
    tiling: Tiling

    def statistics(self, x: Tensor, running: Running) -> tuple[Tensor, Tensor]:
        channels, walk = x.shape[1], Walk.of(x, self.tiling, reduction=True)
        partials = x.new_empty((walk.splits, 2 * channels + 1), dtype=torch.float64)
        packet = partials.new_empty(2 * channels + 1)
        with torch.cuda.device_of(x):
            kernels.welford[(walk.programs,)](x, partials, *walk, channels, *self.tiling)
            _per_channel(kernels.pack_moments, _OVER_SPLITS, channels, partials, packet, running.batches)
        return packet, x

    def normalize(
        self,
        prepared: Tensor,
        packets: Tensor,
        z: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        eps: Epsilon,
        relu: bool,
    ) -> tuple[Tensor, Saved]:
        x = prepared
        channels, walk = x.shape[1], Walk.of(x, self.tiling, reduction=False)
        stats = x.new_empty((kernels.STATS_ROWS, channels), dtype=accumulator_dtype(x.dtype))
        y = torch.empty_like(x)
        batches = running.batches if running.momentum is None else None
        tensors = (packets, stats, weight, bias, running.mean, running.var, batches)
        numbers = (float(running.momentum or 0), float(eps.value), int(eps.clamp))
        with torch.cuda.device_of(x):
            _per_channel(kernels.merge_moments, _OVER_RANKS, channels, *tensors, *numbers)
            kernels.normalize[(walk.programs,)](x, z, y, stats, int(relu), *walk, channels, *self.tiling)
        return y, (stats,)

    def backward_reduce(
        self,
        dy: Tensor,
        x: Tensor,
        relu_output: Tensor | None,
        saved: Saved,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Reduction:
        (stats,) = saved
        channels, walk = x.shape[1], Walk.of(x, self.tiling, reduction=True)
        partials = x.new_empty((walk.splits, 2 * channels), dtype=torch.float64)
        packet = partials.new_empty(2 * channels)
        masked_dy, dweight, dbias = (
            None if tensor is None else torch.empty_like(tensor) for tensor in (relu_output, weight, bias)
        )
        with torch.cuda.device_of(x):
            tensors = (dy, x, relu_output, masked_dy, stats, partials)
            kernels.reduce_gradient[(walk.programs,)](*tensors, *walk, channels, *self.tiling)
            _per_channel(
                kernels.pack_gradient, _OVER_SPLITS, channels, partials, packet, stats, dweight, dbias
            )
        return Reduction(dy if masked_dy is None else masked_dy, packet, dweight, dbias)

    def backward_elementwise(self, dy: Tensor, x: Tensor, packets: Tensor, saved: Saved) -> Tensor:
        (stats,) = saved
        channels, walk = x.shape[1], Walk.of(x, self.tiling, reduction=False)
        line = stats.new_empty((2, channels))
        dx = torch.empty_like(x)
        with torch.cuda.device_of(x):
            _per_channel(kernels.merge_gradient, _OVER_RANKS, channels, packets, stats, line)
            kernels.input_gradient[(walk.programs,)](dy, x, dx, stats, line, *walk, channels, *self.tiling)
        return dx


def _per_channel(kernel: Any, tile: tuple[int, int], channels: int, packets: Tensor, *others: object) -> None:
    """Launches a kernel that pools the rows of `packets`."""
    kernel[(ceil_div(channels, tile[1]),)](packets, *others, packets.shape[0], channels, *tile)
