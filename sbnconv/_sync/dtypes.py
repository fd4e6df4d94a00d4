"""The types that sums are taken in and that ranks exchange."""

import torch
from torch import Tensor


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def wire_dtype(tensor: Tensor) -> torch.dtype:
    """float64 keeps counts exact, and is the same on ranks whose inputs differ in type. MPS lacks it."""
    return torch.float32 if tensor.is_mps else torch.float64


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, in a tenth of the time when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype=dtype)
