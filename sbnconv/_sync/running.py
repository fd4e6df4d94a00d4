"""The running statistics: when a batch enters them, and how. Nothing here reads a value on the host."""

import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync.layout import accumulator_dtype, cast
from sbnconv._torch_compat import current_graph_task_id


class Running(NamedTuple):
    """The buffers that a training step updates. With `momentum=None` they hold a cumulative average."""

    mean: Tensor | None
    var: Tensor | None
    batches: Tensor | None
    momentum: float | None
    increment: int = 1  # of `batches`

    def paused(self) -> "Running":
        """For a batch that has been counted. The same operators still run, as checkpointing compares them."""
        return self._replace(momentum=None if self.momentum is None else 0.0, increment=0)


UNTRACKED = Running(None, None, None, 0.0)
Store = Callable[[Running, Tensor, Tensor], None]

# For each layer, how many first passes ran with tracking switched off and may yet be recomputed.
_uncounted: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def is_recomputation() -> bool:
    """Whether this forward pass runs inside a backward pass, which is how activation checkpointing works."""
    return current_graph_task_id() != -1


def note_untracked_pass(layer: object) -> None:
    """Remember a first pass that was not counted. fairscale arranges that, and counts on the second."""
    if is_recomputation():
        is_uncounted(layer)
    elif not torch.is_grad_enabled():
        _uncounted[layer] = _uncounted.get(layer, 0) + 1


def is_uncounted(layer: object) -> bool:
    """Whether this recomputation repeats such a pass. Each answers yes once."""
    # Without gradients it is itself a first pass, that of a nested checkpoint.
    if not (torch.is_grad_enabled() and _uncounted.get(layer)):
        return False
    _uncounted[layer] -= 1
    return True


def update(running: Running, mean: Tensor, unbiased_var: Tensor) -> None:
    """Move the buffers towards a batch's statistics, and count it. Call this outside autograd."""
    if running.mean is None or running.var is None:
        if running.batches is not None:
            running.batches.add_(running.increment)
    else:
        store(running, _blend(running.mean, mean, running), _blend(running.var, unbiased_var, running))


def store(running: Running, mean: Tensor, var: Tensor, enabled: Tensor | None = None) -> None:
    """Count a batch and write the new running statistics, except in channels where they are not finite.

    A cumulative average takes a batch whole or not at all, because its one counter weights every channel.
    torch.compile and torch.func handle `out=` poorly, and give `enabled`, a boolean scalar, instead.
    """
    assert running.mean is not None
    assert running.var is not None
    mean, var = cast(mean, running.mean.dtype), cast(var, running.var.dtype)
    finite = torch.maximum(mean.abs(), var) < math.inf  # false for NaN too
    counted = enabled
    if enabled is not None:
        finite = finite & enabled
    if running.momentum is None:
        counted = finite = finite.all()
    if running.batches is not None:
        running.batches.add_(running.increment if counted is None else counted * running.increment)
    for buffer, new in ((running.mean, mean), (running.var, var)):
        if enabled is None:
            torch.where(finite, new, buffer, out=buffer)
        else:
            buffer.copy_(torch.where(finite, new, buffer))


def _blend(buffer: Tensor, statistic: Tensor, running: Running) -> Tensor:
    dtype = accumulator_dtype(buffer.dtype)
    old, new = cast(buffer, dtype), cast(statistic, dtype)
    if running.momentum is not None:
        return old.lerp(new, running.momentum)
    assert running.batches is not None
    return old.lerp(new, running.increment / (cast(running.batches, dtype) + 1))
