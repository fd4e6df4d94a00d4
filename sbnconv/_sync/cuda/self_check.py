"""Tries a variant of a CUDA backend against the portable one, before `auto` trusts it with real data.

The backend is built as training builds it, so the check runs the same compiled kernels by the same launches.
It draws no random number and never communicates.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync.backend import Backend, Epsilon, Signature
from sbnconv._sync.cuda.tiling import Schedule
from sbnconv._sync.portable import Portable
from sbnconv._sync.running import Running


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

    momentum: float | None
    eps: Epsilon
    offset: int  # of each tensor in its memory, in elements


def compare(
    build: Callable[[Tensor], Backend], signature: Signature, schedule: Schedule, device: torch.device
) -> None:
    """Raises unless the backend that `build` makes for an input agrees with the portable one."""
    cumulative = 0.5 if signature.batches is None else None
    sample = _sample(signature, schedule, device)
    for options in (_Options(0.25, Epsilon(0.01, False), 0), _Options(cumulative, Epsilon(0.01, True), 1)):
        if signature.relu:
            # Where the ReLU's input is near zero, a difference in the last place would flip its mask.
            before_relu = _run(Portable(relu=False), sample, signature.world_size, options)["the output"]
            sample.dy.masked_fill_(before_relu.abs() < 0.1, 0)
        expected = _run(Portable(signature.relu), sample, signature.world_size, options, signature.relu)
        actual = _run(build(sample.x), sample, signature.world_size, options, signature.relu)
        for name, wanted in expected.items():
            _assert_close(name, actual[name], wanted, signature.dtype)


def _assert_close(name: str, found: Tensor, wanted: Tensor, dtype: torch.dtype) -> None:
    if not torch.equal(found.isnan(), wanted.isnan()):
        raise MismatchError(f"{name} is NaN in the wrong places")
    rounding = 2 * torch.finfo(wanted.dtype).eps if wanted.is_floating_point() else 0.0
    found, wanted = found.double().nan_to_num(), wanted.double().nan_to_num()
    error = float((found - wanted).abs().max() / wanted.abs().max())
    if not error <= max(rounding, 1e-10 if dtype == torch.float64 else 1e-4):
        raise MismatchError(f"{name} is off by {error:.2g} of its size")


def _sample(signature: Signature, schedule: Schedule, device: torch.device) -> _Sample:
    def wave(shape: tuple[int, ...], rate: float, level: float, dtype: torch.dtype) -> Tensor:
        steps = torch.arange(math.prod(shape), dtype=torch.float64, device=device)
        return (torch.sin(steps * steps * rate) + level).to(dtype).view(shape)

    def vector(rate: float, dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else wave(shape[1:2], rate, 1.5, dtype)

    shape = _sample_shape(schedule)
    x = wave(shape, 0.7, 3.0, signature.dtype)
    x[:, 0] /= 64  # one channel's variance is under eps, so that clamping shows
    x[-1, 1].fill_(math.nan)  # and one must stay out of the running statistics
    return _Sample(
        x,
        wave(shape, 1.1, 0.0, signature.dtype) if signature.residual else None,
        wave(shape, 1.3, 0.2, signature.dtype),
        vector(0.3, signature.weight),
        None if signature.bias is None else wave(shape[1:2], 0.5, 0.0, signature.bias),
        vector(0.2, signature.running_mean),
        vector(0.4, signature.running_var),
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
    backend: Backend, sample: _Sample, world_size: int, options: _Options, relu: bool = False
) -> dict[str, Tensor]:
    copy = _Sample._make(None if tensor is None else _copy(tensor, options.offset) for tensor in sample)
    x, z, dy, weight, bias, mean, var, batches = copy
    running = Running(mean, var, batches, options.momentum)
    packet, reusable = backend.statistics(x, running)
    packets = _with_peers(packet, world_size)
    y, saved = backend.normalize(x, reusable, packets, z, weight, bias, running, options.eps)
    local = backend.backward_reduce(dy, x, y if relu and z is not None else None, saved, weight, bias)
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
    """Made-up peers, so that the merge has something to do. Among three or more, the first is empty."""
    factors = torch.linspace(1, 1.125, world_size, dtype=packet.dtype, device=packet.device)
    packets = packet * factors.unsqueeze(1)
    packets[:, 0] = packets[:, 0].round()
    if world_size > 2:
        packets[0].zero_()
    return packets
