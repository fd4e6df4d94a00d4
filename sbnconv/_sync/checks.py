"""Checks of a layer's input and settings. TorchScript compiles them, so they keep to its subset of Python."""

import torch
from torch import Tensor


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
    """Checks `x` and the residual `z` against `vectors`, the layer's parameters and running statistics."""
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
