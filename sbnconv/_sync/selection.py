"""Which backend runs a call."""

import functools
import importlib
import logging
import warnings
from types import ModuleType

import torch
from torch import Tensor

from sbnconv._errors import describe
from sbnconv._sync.backend import Backend, Epsilon, Running
from sbnconv._sync.cuda import self_check
from sbnconv._sync.cuda.self_check import Variant
from sbnconv._sync.cuda.tiling import Tiling
from sbnconv._sync.portable import Portable
from sbnconv._torch_compat import disable_dispatch_modes

logger = logging.getLogger(__name__)

_AUTO_DEVICE = "cuda"
_PORTABLE = Portable()
_checked: dict[Variant, Backend] = {}


def choose(
    name: str,
    x: Tensor,
    z: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    eps: Epsilon,
    relu: bool,
) -> Backend:
    """`name` is the value of SBNCONV_BACKEND."""
    if name == "torch" or torch.compiler.is_compiling() or (name == "auto" and x.device.type != _AUTO_DEVICE):
        return _PORTABLE
    vectors = (weight, bias, running.mean, running.batches)
    obstacle = _obstacle(x, z, (*vectors, running.var))
    if obstacle and name == "triton":
        raise RuntimeError(f"SBNCONV_BACKEND=triton, but {obstacle}")
    launcher = _launcher()
    if obstacle or isinstance(launcher, str):
        return _PORTABLE

    tiling = Tiling.of(x)
    kernels: Backend = launcher.Triton(tiling)
    if name == "triton":
        return kernels
    dtypes = [None if vector is None else vector.dtype for vector in vectors]
    flags = (running.momentum is None, eps.clamp, z is not None, relu)
    variant = Variant._make((x.device, tiling, x.dtype, *dtypes, *flags))
    if variant not in _checked:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return _PORTABLE  # the check reads values back, which a capture forbids
        _checked[variant] = kernels if _passes(kernels, variant) else _PORTABLE
    return _checked[variant]


def _obstacle(x: Tensor, z: Tensor | None, vectors: tuple[Tensor | None, ...]) -> str:
    """Why the kernels cannot take these tensors, if they cannot."""
    launcher = _launcher()
    if isinstance(launcher, str):
        return f"Triton cannot be imported ({launcher}). Install it with: pip install triton"
    if not (x.is_cuda or (x.is_cpu and launcher.INTERPRETED)):
        return f"the input is on {x.device}. Use CUDA, or the CPU with TRITON_INTERPRET=1 set from the start"
    for tensor in (x, z, *vectors):
        if tensor is not None and type(tensor) not in (Tensor, torch.nn.Parameter):
            return f"the kernels cannot read a {type(tensor).__name__}"
    if not all(vector is None or vector.is_contiguous() for vector in vectors):
        return "the layer's parameters and buffers are not contiguous"
    return ""


@functools.cache
def _launcher() -> ModuleType | str:
    """The module that launches the kernels, or why it cannot be imported."""
    try:
        return importlib.import_module("sbnconv._sync.cuda.launcher")
    except Exception as error:  # a broken or too old Triton raises all sorts
        logger.debug("Triton cannot be imported", exc_info=True)
        return describe(error)


def _passes(kernels: Backend, variant: Variant) -> bool:
    try:
        # Dispatch modes that record operators, as selective checkpointing does, must not see a one-off.
        with torch.no_grad(), disable_dispatch_modes():
            self_check.compare(kernels, variant)
    except Exception as error:
        warnings.warn(
            f"sbnconv's Triton kernels failed their self-check for {variant.dtype} on {variant.device} "
            f"({describe(error)}). The slower portable backend takes over; results are not affected. "
            "SBNCONV_BACKEND=torch skips the kernels and this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    logger.debug("The kernels passed their self-check for %s", variant)
    return True
