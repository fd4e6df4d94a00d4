"""Try a variant of a CUDA backend against the portable one in float64, before `auto` trusts it.

The backend is built as training builds it, so the check runs the same compiled kernels by the same launches.
It draws no random number and never communicates.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync import running
from sbnconv._sync.backend import Backend, Epsilon, KernelSignature, State
from sbnconv._sync.cuda.tiling import Schedule
from sbnconv._sync.portable import Portable

_TAG = 12345
# Where each term of a sum is rounded to half precision, errors of three times its epsilon are usual.
_ROUNDED_SUMS = 8


class MismatchError(Exception):
    """The backend ran, and gave a wrong answer."""


class _Sample(NamedTuple):
    x: Tensor
    z: Tensor | None
    dy: Tensor
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor | None
    var: Tensor | None
    batches: Tensor | None


class _Options(NamedTuple):
    """What may change between two calls of one variant."""

    momentum: float
    eps: Epsilon
    offset: int  # of each tensor in its memory, in elements


def compare(
    build: Callable[[Tensor], Backend],
    signature: KernelSignature,
    schedule: Schedule,
    device: torch.device,
    rounds_sums: bool = False,
) -> None:
    """Raise unless the backend that `build` makes for an input agrees with the reference.

    `rounds_sums` allows for a backend that rounds the terms of its backward sums to the input's type.
    """
    sample = _sample(signature, schedule, device)
    # In a narrower type the reference would depend on how torch's kernels for this device round.
    exact = _Sample._make(
        each.double() if each is not None and each.is_floating_point() else each for each in sample
    )
    wide = signature._replace(
        weight=signature.weight and torch.float64, bias=signature.bias and torch.float64
    )
    tolerance = 1e-10 if signature.dtype == torch.float64 else 1e-4
    for_gradients = max(tolerance, rounds_sums * _ROUNDED_SUMS * torch.finfo(signature.dtype).eps)
    for options in (_Options(0.25, Epsilon(0.01, False), 0), _Options(0.5, Epsilon(0.01, True), 1)):
        if signature.relu:
            # Where the ReLU's input is near zero, a difference in the last place would flip its mask.
            without_relu = wide._replace(relu=False)
            is_near = _run(Portable(without_relu), exact, without_relu, options)["the output"].abs() < 0.1
            sample.dy.masked_fill_(is_near, 0)
            exact.dy.masked_fill_(is_near, 0)
        actual = _run(build(sample.x), sample, signature, options)
        for name, wanted in _run(Portable(wide), exact, wide, options).items():
            _assert_close(name, actual[name], wanted, for_gradients if "gradient" in name else tolerance)


def compare_store(store: running.Store, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    """Raise unless `store` does what `running.store` does. `dtypes` are the new values' and the buffers'."""
    mean, var = (_wave((300,), rate, 1.5, dtypes[0], device) for rate in (0.2, 0.4))
    mean[1], var[-1] = math.nan, math.inf
    results = []
    for function in (store, running.store):
        old = torch.ones(300, device=device)
        buffers = [
            each.to(dtype, copy=True) for each, dtype in zip((old, old, old[0]), dtypes[1:], strict=True)
        ]
        function(running.Running(buffers[0], buffers[1], buffers[2], 0.1), mean, var)
        results.append(buffers)
    for found, wanted in zip(*results, strict=True):
        _assert_close("a running statistic", found, wanted, 0.0)


def _assert_close(name: str, found: Tensor, wanted: Tensor, tolerance: float) -> None:
    if not torch.equal(found.isnan(), wanted.isnan()):
        raise MismatchError(f"{name} is NaN in the wrong places")
    rounding = 2 * torch.finfo(found.dtype).eps if found.is_floating_point() else 0.0
    found, wanted = found.double().nan_to_num(), wanted.double().nan_to_num()
    error = float((found - wanted).abs().max() / wanted.abs().max())
    if not error <= max(rounding, tolerance):
        raise MismatchError(f"{name} is off by {error:.2g} of its size")


def _wave(
    shape: tuple[int, ...], rate: float, level: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    steps = torch.arange(math.prod(shape), dtype=torch.float64, device=device)
    return (torch.sin(steps * steps * rate) + level).to(dtype).view(shape)


def _sample(signature: KernelSignature, schedule: Schedule, device: torch.device) -> _Sample:
    def vector(rate: float, level: float, dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else _wave(shape[1:2], rate, level, dtype, device)

    shape = _sample_shape(schedule)
    x = _wave(shape, 0.7, 3.0, signature.dtype, device)
    x[:, 0] /= 64  # one channel's variance is under eps, so that clamping shows
    x[-1, 1].fill_(math.nan)  # and one must stay out of the running statistics
    return _Sample(
        x,
        _wave(shape, 1.1, 0.0, signature.dtype, device) if signature.residual else None,
        _wave(shape, 1.3, 0.2, signature.dtype, device),
        vector(0.3, 1.5, signature.weight),
        vector(0.5, 0.0, signature.bias),
        vector(0.2, 1.5, signature.running_mean),
        vector(0.4, 1.5, signature.running_var),
        None if signature.batches is None else x.new_ones((), dtype=signature.batches),
    )


def _sample_shape(schedule: Schedule) -> tuple[int, ...]:
    """A contiguous shape with ragged edges, in which every split has a tile and some have several."""
    tiling = schedule.reduction
    rows = (schedule.splits + 1) * tiling.rows + 1
    if tiling.planar:
        return (rows // 7 + 1, 3, 7 * tiling.vector)
    return (rows, max(tiling.cols, schedule.elementwise.cols) + tiling.vector)


def _run(
    backend: Backend, sample: _Sample, signature: KernelSignature, options: _Options
) -> dict[str, Tensor]:
    copy = _Sample._make(None if tensor is None else _copy(tensor, options.offset) for tensor in sample)
    x, z, dy, weight, bias, mean, var, batches = copy
    state = State(weight, bias, running.Running(mean, var, batches, options.momentum), options.eps)
    world_size = signature.world_size
    packet, reusable = backend.statistics(x, x.new_full((1,), _TAG, dtype=torch.float64))
    y, saved = backend.normalize(x, z, _with_peers(packet, world_size), state, reusable)
    local = backend.backward_reduce(dy, x, y if signature.relu and z is not None else None, saved)
    if local.masked_dy is not None:
        dy = local.masked_dy
    dx = backend.backward_elementwise(dy, local.masked_dy is not None, x, local.packet * world_size, saved)
    results = {
        "the output": y,
        "the running mean": mean,
        "the running variance": var,
        "the batch counter": batches,
        "the input's gradient": dx,
        "the residual's gradient": None if z is None else dy,
        "the weight's gradient": local.dweight,
        "the bias's gradient": local.dbias,
    }
    return {name: result for name, result in results.items() if result is not None}


def _copy(tensor: Tensor, offset: int) -> Tensor:
    return tensor.new_empty(tensor.numel() + offset)[offset:].view(tensor.shape).copy_(tensor)


def _with_peers(packet: Tensor, world_size: int) -> Tensor:
    """Add synthetic peers, so that the merge has something to do. Among three or more, the first is empty."""
    factors = torch.linspace(1, 1.125, world_size, dtype=packet.dtype, device=packet.device)
    packets = packet * factors.unsqueeze(1)
    packets[:, 0] = packets[:, 0].round()
    if world_size > 2:
        packets[0].zero_()
    packets[:, -1] = packet[0, -1]
    return packets
