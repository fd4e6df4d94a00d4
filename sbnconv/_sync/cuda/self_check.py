"""Tries a variant of the kernels against the portable backend, before `auto` trusts it with real data."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync.backend import Backend, Epsilon, Running
from sbnconv._sync.cuda.tiling import Tiling
from sbnconv._sync.portable import Portable

_SAMPLE_TILES = 5  # enough for two splits, with several tiles in each


class Variant(NamedTuple):
    """Everything that decides which compiled kernels a call runs. An absent tensor has the type None."""

    device: torch.device
    tiling: Tiling
    dtype: torch.dtype
    weight: torch.dtype | None
    bias: torch.dtype | None
    running: torch.dtype | None
    counter: torch.dtype | None
    cumulative: bool
    clamp: bool
    residual: bool
    relu: bool


class MismatchError(Exception):
    """The kernels ran, and gave a wrong answer."""


def compare(backend: Backend, variant: Variant) -> None:
    """Raises unless `backend` agrees with the portable one. Draws no random number and never communicates."""
    expected, actual = _run(Portable(), variant), _run(backend, variant)
    for name, wanted in expected.items():
        if wanted is None:
            continue
        precision = torch.finfo(wanted.dtype if wanted.is_floating_point() else torch.float32).eps
        tolerance = max(2 * precision, 1e-10 if variant.dtype == torch.float64 else 1e-4)
        found = actual[name]
        assert found is not None
        error = float((found.double() - wanted.double()).abs().max() / wanted.double().abs().max())
        if not error <= tolerance:
            raise MismatchError(f"{name} is off by {error:.2g} of its size")


def _run(backend: Backend, variant: Variant) -> dict[str, Tensor | None]:
    def wave(shape: tuple[int, ...], rate: float, level: float, dtype: torch.dtype) -> Tensor:
        steps = torch.arange(math.prod(shape), dtype=torch.float64, device=variant.device)
        return (torch.sin(steps * steps * rate) + level).to(dtype).view(shape)

    def vector(rate: float, dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else wave(shape[1:2], rate, 1.5, dtype)

    shape = _sample_shape(variant.tiling)
    x, z, dy, gate = (
        wave(shape, rate, level, variant.dtype)
        for rate, level in ((0.7, 3.0), (1.1, 0.0), (1.3, 0.2), (1.7, 0.0))
    )
    x[:, 0] /= 64  # one channel's variance is under eps, so that clamping shows
    weight, bias = vector(0.3, variant.weight), vector(0.5, variant.bias)
    batches = None if variant.counter is None else x.new_ones((), dtype=variant.counter)
    momentum = None if variant.cumulative else 0.25
    running = Running(vector(0.2, variant.running), vector(0.4, variant.running), batches, momentum)

    # The peer is made up, so that the merge has something to do.
    packet, prepared = backend.statistics(x, running)
    packets, eps = torch.stack([packet, packet * 1.25]), Epsilon(0.01, variant.clamp)
    residual = z if variant.residual else None
    y, saved = backend.normalize(prepared, packets, residual, weight, bias, running, eps, variant.relu)
    # A stand-in for the output: a last-place difference near zero must not flip the ReLU's mask.
    local = backend.backward_reduce(dy, x, gate if variant.relu else None, saved, weight, bias)
    dx = backend.backward_elementwise(local.dy, x, torch.stack([local.packet] * 2), saved)
    return {
        "the output": y,
        "the running mean": running.mean,
        "the running variance": running.var,
        "the batch counter": running.batches,
        "the input's gradient": dx,
        "the residual's gradient": local.dy,
        "the weight's gradient": local.dweight,
        "the bias's gradient": local.dbias,
    }


def _sample_shape(tiling: Tiling) -> tuple[int, ...]:
    """A small contiguous shape that `tiling` fits, with ragged edges."""
    rows = _SAMPLE_TILES * tiling.rows + 1
    if tiling.planar:
        return (rows // 7 + 1, 2, 7 * tiling.vector)
    return (rows, tiling.cols + tiling.vector)
