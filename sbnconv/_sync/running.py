"""The running statistics: when a batch enters them, and how. Nothing here reads a value on the host."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync.dtypes import accumulator_dtype, cast
from sbnconv._torch_compat import current_graph_task_id


class Running(NamedTuple):
    """The buffers that a training step updates. With `momentum=None` they hold a cumulative average."""

    mean: Tensor | None
    var: Tensor | None
    batches: Tensor | None
    momentum: float | None
    increment: int = 1  # of `batches`, and so the batch's weight in a cumulative average


UNTRACKED = Running(None, None, None, 0.0)


def is_recomputation() -> bool:
    """Whether this forward pass runs inside a backward pass, which is how activation checkpointing works."""
    return current_graph_task_id() != -1


def paused(running: Running) -> Running:
    """For a batch that has been counted. The same operators still run, as checkpointing compares them."""
    return running._replace(momentum=None if running.momentum is None else 0.0, increment=0)


def count_batch(running: Running) -> None:
    if running.batches is not None:
        running.batches.add_(running.increment)


def update(running: Running, mean: Tensor, unbiased_var: Tensor) -> None:
    """Moves the buffers towards a batch's statistics. Call it outside autograd, after `count_batch`."""
    assert running.mean is not None
    assert running.var is not None
    mean, var = _blend(running.mean, mean, running), _blend(running.var, unbiased_var, running)
    store_if_finite(running, mean, var)


def store_if_finite(running: Running, mean: Tensor, var: Tensor, traced: bool = False) -> None:
    """Writes new running statistics, except in channels where the buffers could not hold both as numbers.

    `traced` avoids `out=`, which torch.compile and torch.func handle poorly.
    """
    assert running.mean is not None
    assert running.var is not None
    mean, var = cast(mean, running.mean.dtype), cast(var, running.var.dtype)
    finite = torch.maximum(mean.abs(), var) < math.inf  # false for NaN too
    for buffer, new in ((running.mean, mean), (running.var, var)):
        if traced:
            buffer.copy_(torch.where(finite, new, buffer))
        else:
            torch.where(finite, new, buffer, out=buffer)


def _blend(buffer: Tensor, statistic: Tensor, running: Running) -> Tensor:
    dtype = accumulator_dtype(buffer.dtype)
    old, new = cast(buffer, dtype), cast(statistic, dtype)
    if running.momentum is not None:
        return old.lerp(new, running.momentum)
    assert running.batches is not None
    return old.lerp(new, running.increment / cast(running.batches, dtype))
