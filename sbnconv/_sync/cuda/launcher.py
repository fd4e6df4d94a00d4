"""The `Backend` that launches the kernels. It allocates and launches, and never waits for the device."""

import functools

import torch
import triton
from torch import Tensor

from sbnconv._sync import identity, moments, running
from sbnconv._sync.backend import Reduction, Saved, Signature, State, Table
from sbnconv._sync.cuda import channel_kernels, kernels
from sbnconv._sync.cuda.launch import Launch
from sbnconv._sync.cuda.tiling import PoolTile, Schedule, Tiling, Walk, ceil_div
from sbnconv._sync.layout import accumulator_dtype, values_per_channel
from sbnconv._torch_compat import disable_dispatch_modes

INTERPRETED = not isinstance(kernels.welford, triton.JITFunction)

_TABLE_ROWS = len(Table._fields)
_STORED_CHANNELS = 128  # by each program of `store_finite`
_ALIGNMENT = 16  # bytes: what Triton assumes of an address, if the first that it sees allows


class _Launches:
    """The kernels of one variant. Each is compiled when it is first launched, and some never are."""

    def __init__(self, signature: Signature, schedule: Schedule, device: torch.device) -> None:
        def walking(kernel: object, tiling: Tiling, *constants: object) -> Launch:
            tile = (tiling.planar, tiling.vector, tiling.rows, tiling.cols)
            return Launch(kernel, device, tiling.warps, (*tile, *constants))

        def pooling(kernel: object, tile: PoolTile) -> Launch:
            return Launch(kernel, device, tile.warps, (tile.rows, tile.cols))

        relu, recompute = signature.relu, signature.relu and not signature.residual
        self.splits, self.ranks = PoolTile.of(schedule.splits), PoolTile.of(signature.world_size)
        self.welford = walking(kernels.welford, schedule.reduction)
        self.pack_moments = pooling(channel_kernels.pack_moments, self.splits)
        self.merge_moments = pooling(channel_kernels.merge_moments, self.ranks)
        self.normalize = walking(kernels.normalize, schedule.elementwise, relu)
        self.merge_and_normalize = walking(
            kernels.merge_and_normalize, schedule.elementwise, relu, self.ranks.rows
        )
        self.reduce_gradient = walking(kernels.reduce_gradient, schedule.reduction, recompute)
        self.pack_gradient = pooling(channel_kernels.pack_gradient, self.splits)
        self.input_gradient = walking(kernels.input_gradient, schedule.elementwise, recompute)


_launches = functools.cache(_Launches)


class Triton:
    """For inputs with the shape, layout and device of `x`. All sizes are worked out here, once."""

    def __init__(self, signature: Signature, schedule: Schedule, x: Tensor) -> None:
        self._launch = _launches(signature, schedule, x.device)
        self._splits, self._merges_inline = schedule.splits, schedule.merges_inline
        self._world_size = signature.world_size
        self._wire, self._sums = _empty(torch.float64, x.device), _empty(accumulator_dtype(x.dtype), x.device)
        self._gradients = [
            _empty(dtype, x.device) if dtype else None for dtype in (signature.weight, signature.bias)
        ]
        self._alarm = identity.alarm_of(x.device).codes
        self._channels, self._count = x.shape[1], values_per_channel(x)
        self._reduction = Walk.of(x, schedule.reduction, schedule.splits)
        self._elementwise = Walk.of(x, schedule.elementwise)
        self._reduction_programs = self._reduction.programs
        self._elementwise_programs = self._elementwise.programs
        self._pack_programs = ceil_div(self._channels, self._launch.splits.cols)
        self._merge_programs = ceil_div(self._channels, self._launch.ranks.cols)

    def statistics(self, x: Tensor, tag: Tensor) -> tuple[Tensor, Saved]:
        x, launch, length = _aligned(x), self._launch, 2 * self._channels + 2
        packet = self._wire.new_empty(1, length)
        if self._splits == 1:
            launch.welford.run(self._reduction_programs, x, packet, None, tag, *self._reduction)
        else:
            partials = self._sums.new_empty(self._splits + 1, length)
            launch.welford.run(self._reduction_programs, x, None, partials, None, *self._reduction)
            launch.pack_moments.run(self._pack_programs, partials, packet, tag, self._channels, self._count)
        return packet, (x,)

    def normalize(
        self, x: Tensor, z: Tensor | None, packets: Tensor, state: State, reusable: Saved
    ) -> tuple[Tensor, Saved]:
        x, z = reusable[0] if reusable else _aligned(x), None if z is None else _aligned(z)
        y, table = torch.empty_like(x), self._sums.new_empty(_TABLE_ROWS, self._channels)
        weight, bias, (mean, var, batches, momentum, increment), (eps, clamp) = state
        if momentum is None:  # It takes a batch whole or not at all, and no program sees every channel.
            moments.merge(identity.open_packets(packets)[0]).enter(state.running)
            momentum, increment = 0.0, 0
        numbers = (float(momentum), increment, float(eps), int(clamp))
        merging = (packets, table, self._alarm, weight, bias, mean, var, batches, *numbers)
        launch, programs, walk = self._launch, self._elementwise_programs, self._elementwise
        if self._merges_inline:
            launch.merge_and_normalize.run(programs, x, z, y, *merging, *walk, self._world_size)
        else:
            launch.merge_moments.run(self._merge_programs, *merging, self._channels, self._world_size)
            if self._count:
                launch.normalize.run(programs, x, z, y, table, *walk)
        return y, (table,)

    def backward_reduce(self, dy: Tensor, x: Tensor, y: Tensor | None, saved: Saved) -> Reduction:
        launch, table, length = self._launch, saved[0], 2 * self._channels
        packet, (dweight, dbias) = self._wire.new_empty(length + 1), self._gradients
        dweight = None if dweight is None else dweight.new_empty(self._channels)
        dbias = None if dbias is None else dbias.new_empty(self._channels)
        masked_dy = None if y is None else torch.empty_like(x)
        if (dy.data_ptr() | x.data_ptr()) % _ALIGNMENT:
            dy, x = _aligned(dy), _aligned(x)
        sources = (dy, x, None if y is None else _aligned(y), masked_dy, table)
        programs, walk = self._reduction_programs, self._reduction
        if self._splits == 1:
            launch.reduce_gradient.run(programs, *sources, packet, None, dweight, dbias, *walk)
        else:
            partials = self._sums.new_empty(self._splits, length)
            launch.reduce_gradient.run(programs, *sources, None, partials, None, None, *walk)
            launch.pack_gradient.run(
                self._pack_programs, partials, packet, table, dweight, dbias, self._channels
            )
        return Reduction(packet, dweight, dbias, masked_dy)

    def backward_elementwise(self, dy: Tensor, masked: bool, x: Tensor, sums: Tensor, saved: Saved) -> Tensor:
        if (dy.data_ptr() | x.data_ptr()) % _ALIGNMENT:
            dy, x = _aligned(dy), _aligned(x)
        dx = torch.empty_like(x)
        if self._count:
            tensors = (dy, x, dx, saved[0], sums, self._alarm, self._world_size)
            self._launch.input_gradient.run(self._elementwise_programs, *tensors, *self._elementwise)
        return dx


@functools.cache
def store_kernel(dtypes: tuple[torch.dtype, ...], device: torch.device) -> running.Store:
    """Return `running.store` in one launch, for tensors of these types."""
    launch = Launch(channel_kernels.store_finite, device, 4, (_STORED_CHANNELS,))

    def store(buffers: running.Running, mean: Tensor, var: Tensor) -> None:
        if buffers.momentum is None:
            running.store(buffers, mean, var)
        else:
            channels = mean.numel()
            launch.run(
                ceil_div(channels, _STORED_CHANNELS), mean, var, *buffers[:3], buffers.increment, channels
            )

    return store


@functools.cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    """To allocate from: `new_empty` takes half as long if it need not be told a type."""
    with disable_dispatch_modes():
        return torch.empty(0, dtype=dtype, device=device)


def _aligned(activation: Tensor) -> Tensor:
    """Copy the rare one that starts at an odd address, so that each kernel has a single compiled form."""
    return activation.clone() if activation.data_ptr() % _ALIGNMENT else activation
