"""Input checks, and torch's own BatchNorm for when there is nothing to synchronise.

TorchScript compiles this file, so it keeps to its subset of Python.
"""

import torch
from torch import Tensor
from torch.nn import functional


def check_rank(x: Tensor, name: str, dims: tuple[int, int]) -> None:
    fewest, most = dims
    if x.dim() < fewest or x.dim() > most:
        wanted = f"{fewest}D"
        if most > fewest:
            wanted = f"{fewest}D or {most}D" if most == fewest + 1 else f"at least {fewest}D"
        raise ValueError(f"{name}: expected {wanted} input (got {x.dim()}D input)")


def check_input(
    x: Tensor,
    z: Tensor | None,
    name: str,
    num_features: int,
    vectors: list[Tensor | None],
    channel_last: bool,
) -> None:
    """`vectors` are the layer's parameters and running statistics."""
    if torch.jit.is_tracing():
        return
    axis = x.dim() - 1 if channel_last else 1
    # The layer's tensors count for more than `num_features`, which pruning tools leave out of date.
    lengths: list[int] = []
    for vector in vectors:
        if vector is not None:
            lengths.append(vector.size(0))
    for channels in lengths if len(lengths) > 0 else [num_features]:
        if x.size(axis) != channels:
            raise ValueError(f"{name}: expected {channels} channels on axis {axis}, got {list(x.shape)}")
    if not x.is_floating_point():
        raise ValueError(f"{name}: expected floating-point input, got {x.dtype}")
    if z is not None and z.shape != x.shape:
        raise ValueError(f"{name}: z must have the input's shape {list(x.shape)}, got {list(z.shape)}")


def local_batch_norm(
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
