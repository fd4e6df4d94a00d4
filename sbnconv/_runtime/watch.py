"""Watches what each BatchNorm layer of a torch model really receives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sbnconv._checkpoint import STATISTICS
from sbnconv._layers import Layer, find_layers
from sbnconv._runtime.drift import Array, Moments
from sbnconv._torch_compat import DispatchMode, argument_names

# Called before a layer normalises, with its input, channels second. It may change the layer's statistics,
# or return another input.
Watcher = Callable[[Layer, torch.Tensor], torch.Tensor | None]


class StopForward(BaseException):
    """A watcher raises it once it has seen enough. It passes any `except Exception` in the model."""


def layers_with_statistics(model: torch.nn.Module) -> list[Layer]:
    """The layers that have a running mean and variance, and that Python can watch."""
    return [
        layer
        for layer in find_layers({"": model})
        if layer.has_statistics and not isinstance(layer.module, torch.jit.ScriptModule)
    ]


def statistics_of(layer: Layer) -> tuple[Array, Array]:
    """The running mean and variance of a live layer, as float64 vectors."""
    mean, variance = (_vector(getattr(layer.module, role)) for role in STATISTICS)
    return mean, variance


def eps_of(layer: Layer) -> float:
    eps = layer.attributes.get("eps")
    return eps if isinstance(eps, float) and eps > 0 else 1e-5


def set_statistics(layer: Layer, mean: Array, variance: Array) -> None:
    """Write into the buffers that the layer has now, which are copies while a runner is open."""
    for role, values in zip(STATISTICS, (mean, variance), strict=True):
        tensor = getattr(layer.module, role)
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(torch.from_numpy(values).reshape(tensor.shape))


def moments_of(x: torch.Tensor) -> Moments:
    """Of each channel, which is axis 1."""
    axes = [0, *range(2, x.dim())]
    x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    count = x.numel() // x.shape[1]
    # Two passes: var_mean is several times slower on the CPU. Slices keep the temporary small.
    mean = x.mean(axes, keepdim=True)
    squares = [(part - mean).square_().sum(axes) for part in x.split(max(1, (1 << 20) // x[0].numel()))]
    return Moments(count, _vector(mean), _vector(torch.stack(squares).sum(0)) / count)


@contextmanager
def watching(
    model: torch.nn.Module, layers: Sequence[Layer], watcher: Watcher
) -> Iterator[TorchFunctionMode]:
    """Show `watcher` each input of `layers`. Use it while the model's runner is open.

    Meanwhile every module is in eval mode, in which no layer communicates, whatever its class. Another
    thread that runs the model must enter the mode that this gives.
    """
    with ExitStack() as stack:
        for module in torch.nn.Module.modules(model):
            if getattr(module, "training", False):  # A model's own eval() may insist on that.
                module.training = False
                stack.callback(setattr, module, "training", True)
        mode = _Interceptor(layers, watcher)
        for layer in layers:
            if not mode.covers(layer):
                stack.enter_context(layer.module.register_forward_pre_hook(_hook(layer, watcher)))
        with mode:
            yield mode


class _Interceptor(TorchFunctionMode):
    """Sees the tensor that is really normalised, where a hook would miss what a subclass does to it first."""

    def __init__(self, layers: Sequence[Layer], watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher
        self._by_statistics = {id(layer.module.running_mean): layer for layer in layers if self.covers(layer)}

    @staticmethod
    def covers(layer: Layer) -> bool:
        return isinstance(layer.module, torch.nn.modules.batchnorm._BatchNorm)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is functional.batch_norm
            and (layer := self._by_statistics.get(id(args[1])))
            and args[0].numel()
        ):
            x = self._watcher(layer, args[0])
            args = args if x is None else (x, *args[1:])
        return func(*args, **(kwargs or {}))


class BatchNormCalls(DispatchMode):
    """Shows `record` the input and statistics of each batch_norm operator, for a model without layers."""

    def __init__(self, record: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]) -> None:
        super().__init__()
        self._record = record

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if "batch_norm" in str(func):
            named = dict(zip(argument_names(func), args, strict=False))
            if named.get("running_mean") is not None:
                self._record(args[0], named["running_mean"], named["running_var"])
        return func(*args, **(kwargs or {}))


def _hook(layer: Layer, watcher: Watcher) -> Callable[[torch.nn.Module, tuple[Any, ...]], Any]:
    """For a layer that does its own arithmetic, as frozen ones do."""

    def hook(_: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        x = args[0] if args else None
        if isinstance(x, torch.Tensor) and x.dim() > 1 and x.shape[1] == layer.channels and x.numel():
            x = watcher(layer, x)
            return None if x is None else (x, *args[1:])
        return None

    return hook


def _vector(tensor: torch.Tensor) -> Array:
    return tensor.detach().to("cpu", copy=True).double().reshape(-1).numpy()
