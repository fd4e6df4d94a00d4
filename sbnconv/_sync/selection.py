"""Which backend runs a call."""

import functools
import importlib
import logging
import warnings
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from sbnconv._errors import describe
from sbnconv._sync.backend import Backend, Signature
from sbnconv._sync.cuda import native, self_check
from sbnconv._sync.cuda.tiling import Schedule
from sbnconv._sync.portable import Portable
from sbnconv._torch_compat import disable_dispatch_modes

logger = logging.getLogger(__name__)

Vectors = tuple[Tensor | None, ...]  # the weight, the bias, the running mean and variance, and the counter

_GPU = "cuda"  # tests and benchmarks let the CPU stand in
_MOST_CHOICES = 4096  # as for plans
_in_graphs: dict[tuple[object, ...], Backend] = {}
_verdicts: dict[tuple[object, ...], bool] = {}  # of the self-check


class _CapturingError(Exception):
    """A self-check is due, but it reads values back, which the capture of a CUDA graph forbids."""


def choose(
    backend_name: str, layer: str, x: Tensor, z: Tensor | None, vectors: Vectors, relu: bool, world_size: int
) -> tuple[Backend, bool]:
    """The backend for these tensors, and whether such a call will always get it.

    Args:
        backend_name: The value of SBNCONV_BACKEND.
        layer: How errors name the layer.
        x, z: The dense input, and a residual of the same shape, type and layout.
        vectors: The layer's own tensors.
        relu: Whether ReLU is applied last.
        world_size: How many ranks exchange packets.
    """
    backend_name = check_tensors(backend_name, layer, x, z, vectors)
    for tensor in (x, z, *vectors):
        if tensor is not None and type(tensor) not in (Tensor, torch.nn.Parameter):
            _refuse_if_named(backend_name, f"the kernels cannot read a {type(tensor).__name__}")
            return Portable(relu), True
    if backend_name == "torch" or (backend_name == "auto" and torch.jit.is_tracing()):
        return Portable(relu), True
    signature = signature_of(x, z, vectors, relu, world_size)
    try:
        return _kernels(backend_name, signature, x) or _native(signature, x) or Portable(relu), True
    except _CapturingError:
        return Portable(relu), False


def choose_in_graph(backend_name: str, signature: Signature, x: Tensor) -> Backend:
    """For an operator in a compiled graph, whose tensors were checked while tracing.

    Never `native`: the graph fixes what forward leaves for backward, and that is a `Table`.
    """
    key = (backend_name, signature, x.shape, x.is_contiguous(), x.device)
    backend = _in_graphs.get(key)
    if backend is None:
        try:
            backend = _kernels(backend_name, signature, x) or Portable(signature.relu)
        except _CapturingError:
            return Portable(signature.relu)
        if len(_in_graphs) >= _MOST_CHOICES:
            _in_graphs.clear()
        _in_graphs[key] = backend
    return backend


def signature_of(x: Tensor, z: Tensor | None, vectors: Vectors, relu: bool, world_size: int) -> Signature:
    weight, bias, mean, var, batches = (None if vector is None else vector.dtype for vector in vectors)
    return Signature(x.dtype, weight, bias, mean, var, batches, z is not None, relu, world_size)


def check_tensors(backend_name: str, layer: str, x: Tensor, z: Tensor | None, vectors: Vectors) -> str:
    """Raises if the tensors cannot be used. Returns `backend_name`, or "torch" if no other can read them."""
    for tensor in (z, *vectors):
        if tensor is not None and tensor.device != x.device:
            raise RuntimeError(
                f"{layer}: the input is on {x.device}, but z or the layer is on {tensor.device}"
            )
    if all(vector is None or vector.is_contiguous() for vector in vectors):
        return backend_name
    _refuse_if_named(backend_name, "the layer's parameters and buffers are not contiguous")
    return "torch"


def _refuse_if_named(backend_name: str, obstacle: str) -> None:
    if backend_name == "triton":
        raise RuntimeError(f"SBNCONV_BACKEND=triton, but {obstacle}")


def _kernels(backend_name: str, signature: Signature, x: Tensor) -> Backend | None:
    """The Triton backend, if it is wanted and can be trusted."""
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
    if backend_name == "triton" or _passes("sbnconv's Triton kernels", build, signature, schedule, x.device):
        return build(x)
    return None


def _native(signature: Signature, x: Tensor) -> Backend | None:
    """torch's own CUDA primitives, if they take this input."""
    if x.device.type != _GPU or not native.takes(x, signature.world_size):
        return None
    backend = native.Native(signature.relu)
    schedule = Schedule.simplest(x)
    passes = _passes("torch's BatchNorm primitives", lambda _: backend, signature, schedule, x.device)
    return backend if passes else None


@functools.cache
def _launcher() -> ModuleType | str:
    """The module that launches the kernels, or why it cannot be imported."""
    try:
        return importlib.import_module("sbnconv._sync.cuda.launcher")
    except Exception as error:  # a broken or too old Triton raises all sorts
        logger.debug("Triton cannot be imported", exc_info=True)
        return describe(error)


def _passes(
    what: str,
    build: Callable[[Tensor], Backend],
    signature: Signature,
    schedule: Schedule,
    device: torch.device,
) -> bool:
    """Whether the backend that `build` makes for an input passes the self-check, which runs only once."""
    key = (what, signature, schedule, device)
    if key in _verdicts:
        return _verdicts[key]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise _CapturingError
    try:
        # Dispatch modes that record operators, as selective checkpointing does, must not see a one-off.
        with torch.no_grad(), disable_dispatch_modes():
            self_check.compare(build, signature, schedule, device)
    except torch.OutOfMemoryError:  # no verdict on the backend, and a search for a batch size expects it
        raise
    except Exception as error:
        _verdicts[key] = False
        warnings.warn(
            f"{what} failed their self-check for {signature.dtype} on {device} ({describe(error)}). "
            "A slower backend takes over. SBNCONV_BACKEND=torch skips the check and this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
    else:
        _verdicts[key] = True
        logger.debug("%s passed their self-check on %s: %s, %s", what, device, signature, schedule)
    return _verdicts[key]
