"""What each BatchNorm layer of a live model really receives."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sbnconv._data import Array, Batch, Drift, Moments, drift, pooled
from sbnconv._layers import Layer, find_layers
from sbnconv._run.batches import run_batch
from sbnconv._run.state import preserved_state

STATISTICS = ("running_mean", "running_var")

# Called before a layer normalises, with its input, channels second. It may change the layer's statistics.
Watcher = Callable[[Layer, torch.Tensor], None]


class StopForward(BaseException):
    """A watcher raises it once it has seen enough. It passes any `except Exception` in the model."""


@dataclass
class LayerInput:
    """What one layer received, beside its own statistics."""

    layer: Layer
    running_mean: Array
    running_var: Array
    # One for each time that it ran.
    parts: list[Moments] = field(default_factory=list)

    @property
    def moments(self) -> Moments:
        return pooled(self.parts)

    @property
    def drift(self) -> Drift:
        return drift(self.moments, self.running_mean, self.running_var)


def layers_with_statistics(model: torch.nn.Module) -> list[Layer]:
    """The layers that have a running mean and variance, and that Python can watch."""
    return [
        layer
        for layer in find_layers({"": model})
        if layer.has_statistics and not isinstance(layer.module, torch.jit.ScriptModule)
    ]


def statistics_of(layer: Layer) -> tuple[Array, Array]:
    """The running mean and variance of a live layer, as float64 vectors."""
    mean, variance = (_vector(layer.tensors[role]) for role in STATISTICS)
    return mean, variance


def set_statistics(layer: Layer, mean: Array, variance: Array) -> None:
    for role, values in zip(STATISTICS, (mean, variance), strict=True):
        tensor = layer.tensors[role]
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
def watching(model: torch.nn.Module, layers: Sequence[Layer], watcher: Watcher) -> Iterator[None]:
    """Puts `model` in eval mode without gradients, and shows `watcher` each input of `layers`.

    Use it inside `preserved_state`. In eval mode no layer communicates, whatever its class.
    """
    with ExitStack() as stack:
        with suppress(Exception):  # A model's own eval() may prepare something, or be broken.
            model.eval()
        for module in model.modules():
            module.training = False
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                module.require_forward_param_sync = False  # or it broadcasts its buffers
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:  # A compiled child would hide its layers.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        mode = _Interceptor(layers, watcher)
        for layer in layers:
            if not mode.covers(layer):
                stack.enter_context(layer.module.register_forward_pre_hook(_hook(layer, watcher)))
        stack.enter_context(mode)
        yield


def measure_layers(
    model: torch.nn.Module,
    batches: Iterable[Batch],
    *,
    layers: Sequence[Layer] | None = None,
    batch_statistics: Callable[[Layer], bool] | bool = False,
    most_calls: int | None = None,
    on_output: Callable[[object], None] | None = None,
) -> list[LayerInput]:
    """Run `model` without dropout, leave it as it was, and return the layers that ran, in that order.

    Args:
        layers: Those to watch. By default `layers_with_statistics(model)`.
        batch_statistics: Whether watched layers normalise by each batch's own statistics, as in training.
        most_calls: Ends each forward after this many calls of watched layers.
        on_output: Is given the model's result for each batch.

    Raises:
        CannotRun: The model fails on a batch.
    """
    layers = layers_with_statistics(model) if layers is None else layers
    before = {layer: statistics_of(layer) for layer in layers}
    seen: dict[Layer, LayerInput] = {}
    calls = 0

    def record(layer: Layer, x: torch.Tensor) -> None:
        nonlocal calls
        moments = moments_of(x)
        seen.setdefault(layer, LayerInput(layer, *before[layer])).parts.append(moments)
        if batch_statistics(layer) if callable(batch_statistics) else batch_statistics:
            set_statistics(layer, moments.mean, moments.variance)
        calls += 1
        if calls == most_calls:
            raise StopForward

    with preserved_state(model), watching(model, layers, record):
        for batch in batches:
            calls = 0
            with suppress(StopForward):
                output = run_batch(model, batch)
                if on_output is not None:
                    on_output(output)
    return list(seen.values())


class _Interceptor(TorchFunctionMode):
    """Sees the tensor that is really normalised, where a hook would miss what a subclass does to it first."""

    def __init__(self, layers: Sequence[Layer], watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher
        self._by_statistics = {
            id(layer.tensors["running_mean"]): layer for layer in layers if self.covers(layer)
        }

    @staticmethod
    def covers(layer: Layer) -> bool:
        return isinstance(layer.module, torch.nn.modules.batchnorm._BatchNorm)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is functional.batch_norm
            and (layer := self._by_statistics.get(id(args[1])))
            and args[0].numel()
        ):
            self._watcher(layer, args[0])
        return func(*args, **(kwargs or {}))


def _hook(layer: Layer, watcher: Watcher) -> Callable[[torch.nn.Module, tuple[Any, ...]], None]:
    """For a layer that does its own arithmetic, as frozen ones do."""

    def hook(_: torch.nn.Module, args: tuple[Any, ...]) -> None:
        x = args[0] if args else None
        if isinstance(x, torch.Tensor) and x.dim() > 1 and x.shape[1] == layer.channels and x.numel():
            watcher(layer, x)

    return hook


def _vector(tensor: torch.Tensor) -> Array:
    return tensor.detach().to("cpu", copy=True).double().reshape(-1).numpy()
