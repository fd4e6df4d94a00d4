"""Checks of a layer's input, and torch's own BatchNorm for eval.

TorchScript compiles this file, so it keeps to its subset of Python.
"""

import torch
from torch import Tensor
from torch.nn import functional


def check_eps_mode(eps_mode: str) -> None:
    if eps_mode not in ("plus", "clamp"):
        raise ValueError(f"eps_mode must be 'plus' or 'clamp', not {eps_mode!r}")


def check_ndim(x: Tensor, name: str, bounds: tuple[int, int]) -> None:
    """`bounds` are the fewest and the most dimensions that the layer `name` takes."""
    fewest, most = bounds
    if x.dim() < fewest or x.dim() > most:
        if most == fewest:
            wanted = f"{fewest}D"
        elif most == fewest + 1:
            wanted = f"{fewest}D or {most}D"
        else:
            wanted = f"at least {fewest}D"
        raise ValueError(f"{name}: expected {wanted} input (got {x.dim()}D input)")


def check_input(
    x: Tensor,
    z: Tensor | None,
    name: str,
    num_features: int,
    vectors: list[Tensor | None],
    channel_last: bool,
) -> None:
    """Check `x` and the residual `z` against `vectors`, the layer's parameters and running statistics."""
    if torch.jit.is_tracing():
        return
    axis = x.dim() - 1 if channel_last else 1
    # The layer's tensors count for more than `num_features`, which pruning tools leave out of date.
    lengths: list[int] = []
    for vector in vectors:
        if vector is not None:
            lengths.append(vector.size(0))
    if len(lengths) == 0:
        lengths.append(num_features)
    for channels in lengths:
        if x.size(axis) != channels:
            raise ValueError(f"{name}: expected {channels} channels on axis {axis}, got {list(x.shape)}")
    if not x.is_floating_point():
        raise ValueError(f"{name}: expected floating-point input, got {x.dtype}")
    if z is not None and z.shape != x.shape:
        raise ValueError(f"{name}: z must have the input's shape {list(x.shape)}, got {list(z.shape)}")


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
    """Normalise with the running statistics if there are any, and else with those of this batch."""
    if running_mean is not None and running_var is not None:
        if _may_save_for_backward():
            running_mean, running_var = running_mean.clone(), running_var.clone()
        if weight is not None and weight.dtype != running_mean.dtype:  # FSDP casts only the parameters
            weight, bias = widened(weight), None if bias is None else widened(bias)
            running_mean, running_var = widened(running_mean), widened(running_var)
    x = x.movedim(-1, 1) if channel_last else x
    y = functional.batch_norm(x, running_mean, running_var, weight, bias, running_mean is None, 0.0, eps)
    return add_and_relu(y.movedim(1, -1) if channel_last else y, z, relu)


def widened(vector: Tensor) -> Tensor:
    """Cast half precision to float32, which torch's BatchNorm takes beside half-precision input."""
    return vector if vector.dtype == torch.float64 else vector.float()


def add_and_relu(y: Tensor, z: Tensor | None, relu: bool) -> Tensor:
    y = y if z is None else y + z
    return torch.relu(y) if relu else y


def _may_save_for_backward() -> bool:
    """Whether autograd would keep the buffers, which DDP overwrites in place before the next forward."""
    if torch.jit.is_scripting():
        return False
    else:  # noqa: RET505 (TorchScript skips only a whole branch)
        return torch.is_grad_enabled() and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
