"""torch's own BatchNorm for when there is nothing to synchronise.

TorchScript compiles this file, so it keeps to its subset of Python.
"""

import torch
from torch import Tensor
from torch.nn import functional


def eval_batch_norm(
    x: Tensor,
    z: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    channel_last: bool,
    relu: bool,
) -> Tensor:
    """The layer in eval mode: running statistics if it has them, else those of this batch."""
    if running_mean is not None and running_var is not None and _may_save_for_backward():
        running_mean, running_var = running_mean.clone(), running_var.clone()
    x = x.movedim(-1, 1) if channel_last else x
    y = functional.batch_norm(x, running_mean, running_var, weight, bias, running_mean is None, 0.0, eps)
    return add_and_relu(y.movedim(1, -1) if channel_last else y, z, relu)


def add_and_relu(y: Tensor, z: Tensor | None, relu: bool) -> Tensor:
    y = y if z is None else y + z
    return torch.relu(y) if relu else y


def _may_save_for_backward() -> bool:
    """Whether autograd would keep the buffers, which DDP overwrites in place before the next forward."""
    if torch.jit.is_scripting():
        return False
    else:  # noqa: RET505 (TorchScript skips only a whole branch)
        return torch.is_grad_enabled() and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
