"""Which backend runs a call: the fastest that can, and that has passed its self-check."""

import functools
import importlib
import logging
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sbnconv._errors import describe
from sbnconv._sync import running
from sbnconv._sync.backend import Backend, KernelSignature, State
from sbnconv._sync.cuda import native, self_check
from sbnconv._sync.cuda.tiling import Schedule
from sbnconv._sync.portable import Portable
from sbnconv._torch_compat import disable_dispatch_modes

logger = logging.getLogger(__name__)

_GPU = "cuda"  # tests and benchmarks let the CPU stand in
_MAX_CHOICES = 4096  # as for plans
_KERNELS = "sbnconv's Triton kernels"
_PLAIN = (Tensor, torch.nn.Parameter)

_in_graphs: dict[tuple[object, ...], Backend] = {}
_verdicts: dict[tuple[object, ...], bool] = {}  # of the self-check


class _CapturingError(Exception):
    """A self-check is due, but it reads values back, which the capture of a CUDA graph forbids."""


def check_tensors(backend_name: str, layer: str, x: Tensor, z: Tensor | None, state: State) -> str:
    """Raise if the tensors cannot be used. Return `backend_name`, or "torch" if no other can read them."""
    for tensor in (z, *state.vectors()):
        if tensor is not None and tensor.device != x.device:
            raise RuntimeError(
                f"{layer}: the input is on {x.device}, but z or the layer is on {tensor.device}"
            )
    if all(vector is None or vector.is_contiguous() for vector in state.vectors()):
        return backend_name
    _refuse_if_named(backend_name, "the layer's parameters and buffers are not contiguous")
    return "torch"


def choose(
    backend_name: str, signature: KernelSignature, x: Tensor, z: Tensor | None, state: State
) -> tuple[Backend, bool]:
    """Return the backend for an eager call on the dense `x`, and whether such a call will always get it."""
    for tensor in (x, z, *state.vectors()):
        if tensor is not None and type(tensor) not in _PLAIN:
            _refuse_if_named(backend_name, f"the kernels cannot read a {type(tensor).__name__}")
            return Portable(signature), True
    if backend_name == "torch" or (backend_name == "auto" and torch.jit.is_tracing()):
        return Portable(signature), True
    try:
        return _kernels(backend_name, signature, x) or _native(signature, x) or Portable(signature), True
    except _CapturingError:
        return Portable(signature), False


def choose_in_graph(backend_name: str, signature: KernelSignature, x: Tensor) -> Backend:
    """Return the backend for an operator in a compiled graph, whose tensors were checked while tracing.

    Never `native`: the graph fixes what forward leaves for backward, and that is a `Table`.
    """
    key = (backend_name, signature, x.shape, x.is_contiguous(), x.device)
    backend = _in_graphs.get(key)
    if backend is None:
        try:
            backend = _kernels(backend_name, signature, x) or Portable(signature)
        except _CapturingError:
            return Portable(signature)
        if len(_in_graphs) >= _MAX_CHOICES:
            _in_graphs.clear()
        _in_graphs[key] = backend
    return backend


def choose_store(buffers: running.Running, new: Tensor) -> running.Store | None:
    """Return `running.store`, or the kernel that does the same in one launch. None means: ask again."""
    tensors = (new, *buffers[:3])
    is_usual = all(type(each) is Tensor and each.is_contiguous() for each in tensors)
    if new.device.type != _GPU or not is_usual or isinstance(launcher := _launcher(), str):
        return running.store
    dtypes = tuple(each.dtype for each in tensors if each is not None)
    store: running.Store = launcher.store_kernel(dtypes, new.device)
    check = functools.partial(self_check.compare_store, store, dtypes, new.device)
    try:
        return store if _passes(_KERNELS, (new.dtype, new.device, dtypes), check) else running.store
    except _CapturingError:
        return None


def _refuse_if_named(backend_name: str, obstacle: str) -> None:
    if backend_name == "triton":
        raise RuntimeError(f"SBNCONV_BACKEND=triton, but {obstacle}")


def _kernels(backend_name: str, signature: KernelSignature, x: Tensor) -> Backend | None:
    """Return the Triton backend, if it is wanted and can be trusted."""
    if backend_name == "torch" or (backend_name == "auto" and x.device.type != _GPU):
        return None
    launcher = _launcher()
    if isinstance(launcher, str):
        advice = "Install it with: pip install triton"
        _refuse_if_named(backend_name, f"Triton cannot be imported ({launcher}). {advice}")
        return None
    if x.device.type != _GPU and not (x.is_cpu and launcher.INTERPRETED):
        advice = "Use CUDA, or the CPU with TRITON_INTERPRET=1 set from the start"
        _refuse_if_named(backend_name, f"the input is on {x.device}. {advice}")
    schedule = Schedule.of(x, signature.world_size)
    build: Callable[[Tensor], Backend] = functools.partial(launcher.Triton, signature, schedule)
    check = functools.partial(self_check.compare, build, signature, schedule, x.device)
    variant = (x.dtype, x.device, signature, schedule)
    return build(x) if backend_name == "triton" or _passes(_KERNELS, variant, check) else None


def _native(signature: KernelSignature, x: Tensor) -> Backend | None:
    """Return the backend of torch's own CUDA primitives, if they take this input."""
    if x.device.type != _GPU or not native.takes(x, signature.world_size):
        return None
    backend, schedule = native.Native(signature), Schedule.simplest(x)
    check = functools.partial(
        self_check.compare, lambda _: backend, signature, schedule, x.device, rounds_sums=True
    )
    variant = (x.dtype, x.device, signature, schedule)
    return backend if _passes("torch's BatchNorm primitives", variant, check) else None


@functools.cache
def _launcher() -> ModuleType | str:
    """The module that launches the kernels, or why it cannot be imported."""
    try:
        return importlib.import_module("sbnconv._sync.cuda.launcher")
    except Exception as error:  # a broken or too old Triton raises all sorts
        logger.debug("Triton cannot be imported", exc_info=True)
        return describe(error)


def _passes(what: str, variant: tuple[Any, ...], check: Callable[[], None]) -> bool:
    """Run `check` once for each `variant`, which begins with a type and a device. Warn if it raises."""
    key, (dtype, device, *_) = (what, *variant), variant
    if key in _verdicts:
        return _verdicts[key]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise _CapturingError
    try:
        # Dispatch modes that record operators, as selective checkpointing does, must not see a one-off.
        with torch.no_grad(), disable_dispatch_modes():
            check()
    except torch.OutOfMemoryError:  # no verdict on the backend, and a search for a batch size expects it
        raise
    except Exception as error:
        _verdicts[key] = False
        warnings.warn(
            f"{what} failed their self-check for {dtype} on {device} ({describe(error)}). "
            "A slower backend takes over. SBNCONV_BACKEND=torch skips the check and this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
    else:
        _verdicts[key] = True
        logger.debug("%s passed their self-check: %s", what, variant)
    return _verdicts[key]
