"""Puts a module in eval mode, and in the type that it is to be traced in."""

import numpy as np
import torch

from sbnconv._export.options import Precision
from sbnconv._log import quiet
from sbnconv._run import tensors_of
from sbnconv._torch_compat import base_of


def prepare(module: torch.nn.Module, precision: Precision | None, notes: list[str]) -> set[np.dtype]:
    """Changes `module` and adds to `notes`. Returns the types that its inputs must now trade for float32.

    A float16 file that was asked for is traced and folded in float32 too, and rounded last.
    """
    with quiet():
        module.eval()
    if precision is not None:
        _to_float32(module, {torch.float16, torch.bfloat16, torch.float64})
        return {np.dtype(np.float16), np.dtype(np.float64)}
    unusable = {torch.bfloat16} & {tensor.dtype for tensor in tensors_of(module)}
    # onnxruntime has no float64 convolution.
    unusable |= {torch.float64} & {tensor.dtype for tensor in module.parameters() if tensor.dim() > 2}
    _to_float32(module, unusable)
    for dtype in sorted(str(dtype).removeprefix("torch.") for dtype in unusable):
        notes.append(f"onnxruntime cannot run this model in {dtype}, so it was exported in float32.")
    return {np.dtype(np.float64)} if torch.float64 in unusable else set()


def _to_float32(module: torch.nn.Module, dtypes: set[torch.dtype]) -> None:
    """Swapping `.data` keeps ties. But a view's base would stay in the old type, so views are replaced."""
    replacements = {}
    for tensor in tensors_of(module):
        if tensor.dtype in dtypes:
            tensor.data = tensor.data.float()
            if base_of(tensor) is not None:
                replacements[id(tensor)] = tensor.data
    for child in module.modules():
        for name, value in (
            *child.named_buffers(recurse=False, remove_duplicate=False),
            *vars(child).items(),
        ):
            if id(value) in replacements:
                setattr(child, name, replacements[id(value)])
