"""The `Backend` that launches the kernels. It allocates and launches, and never waits for the device."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from sbnconv._sync import identity, moments, running
from sbnconv._sync.backend import KernelSignature, Reduction, Saved, State, Table
from sbnconv._sync.cuda import channel_kernels, kernels
from sbnconv._sync.cuda.tiling import PoolTile, Schedule, Tiling, Walk, ceil_div
from sbnconv._sync.layout import accumulator_dtype, values_per_channel
from sbnconv._torch_compat import disable_dispatch_modes

logger = logging.getLogger(__name__)

_TRIED_VERSIONS = ("3.5.", "3.6.", "3.7.", "3.8.", "3.9.")

INTERPRETED = not isinstance(kernels.welford, triton.JITFunction)

_TABLE_ROWS = len(Table._fields)
_STORED_CHANNELS = 128  # by each program of `store_finite`
_ALIGNMENT = 16  # bytes: what Triton assumes of an address, if the first that it sees allows


class Launch:
    """Launches one compiled form of a kernel on one device, in a fifth of the time of Triton's own look-up.

    This is the only use of what Triton keeps private. Versions that it has not been tried on, a profiler's
    hooks, and any surprise get the public `kernel[grid](...)` instead. So does ROCm, where Triton also picks
    a compiled form by whether each tensor is under 2 GiB.

    Nothing checks that later arguments fit the form that the first ones selected, and a misaligned load ends
    the process's use of the GPU. So every call must pass the same types, and activations that are aligned.
    """

    # Takes the number of programs, and the kernel's arguments up to its constants.
    run: Callable[..., None]

    def __init__(self, kernel: Any, device: torch.device, warps: int, constants: tuple[object, ...]) -> None:
        self._kernel, self._constants = kernel, constants
        self._device = device.index if device.type == "cuda" else -1  # for which torch.cuda.device is idle
        self._options = {"num_warps": warps, "enable_fp_fusion": False}
        is_tried = isinstance(kernel, triton.JITFunction) and triton.__version__.startswith(_TRIED_VERSIONS)
        self.run = self._run_first if is_tried and not torch.version.hip else self._run_publicly

    def _run_publicly(self, programs: int, *args: object) -> None:
        with torch.cuda.device(self._device):
            self._kernel[(programs,)](*args, *self._constants, **self._options)

    def _run_first(self, programs: int, *args: object) -> None:
        """Compiles the kernel, and already launches it as later calls will, for the self-check to see."""
        try:
            with torch.cuda.device(self._device):
                options = {"grid": (programs,), "warmup": True, **self._options}
                run = self._bind(self._kernel.run(*args, *self._constants, **options))
                run(programs, *args)
        except (AttributeError, TypeError):  # both are raised before anything is launched
            logger.debug("%s cannot be launched directly", self._kernel, exc_info=True)
            run = self._run_publicly
            run(programs, *args)
        self.run = run

    def _bind(self, compiled: Any) -> Callable[..., None]:
        self._compiled = compiled  # Triton unloads the code once nothing holds this
        launch, fixed = _launch_function(compiled)
        driver, runtime, constants = triton.runtime.driver.active, triton.knobs.runtime, self._constants
        current_device, current_stream = driver.get_current_device, driver.get_current_stream
        device = current_device()

        def run_directly(programs: int, *args: object) -> None:
            hooks = runtime.launch_enter_hook  # a chain of functions, unless one was assigned
            if current_device() != device or getattr(hooks, "calls", hooks):
                self._run_publicly(programs, *args)
            else:
                launch(programs, 1, 1, current_stream(device), *fixed, args + constants)

        return run_directly


def _launch_function(compiled: Any) -> tuple[Callable[..., None], tuple[object, ...]]:
    """A function of the grid, the stream, some fixed values and a tuple of arguments; and those values."""
    launcher = compiled.run  # first, as it loads the code and so sets `function`
    metadata, no_profiler = compiled.metadata, (None, None, None)
    if hasattr(launcher, "kernel_signature") and not (  # from Triton 3.7 on
        metadata.global_scratch_size or metadata.profile_scratch_size or metadata.instrumentation_mode
    ):
        # With no scratch memory to allocate, the launcher would only pass these on to its C function.
        code = (compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl)
        layout = (launcher.arg_annotations, launcher.kernel_signature)
        return launcher.launch, (*code, compiled.packed_metadata, *no_profiler, None, None, *layout)

    def launch(*values: Any) -> None:
        launcher(*values[:-1], *values[-1])

    return launch, (compiled.function, compiled.packed_metadata, *no_profiler)


class _Launches:
    """The kernels of one variant. Each is compiled when it is first launched, and some never are."""

    def __init__(self, signature: KernelSignature, schedule: Schedule, device: torch.device) -> None:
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

    def __init__(self, signature: KernelSignature, schedule: Schedule, x: Tensor) -> None:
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
