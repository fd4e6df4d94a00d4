"""What a live model tells about the inputs that it expects."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch

from sbnconv._data import LayerFit
from sbnconv._layers import Layer
from sbnconv._log import quiet
from sbnconv._run.arguments import to_array
from sbnconv._run.statistics import StopForward, layers_with_statistics, watching
from sbnconv._source import Call
from sbnconv._torch_compat import DispatchMode, argument_names

Record = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


def first_layer_fit(module: torch.nn.Module, call: Call) -> LayerFit | None:
    """Runs `module` until a BatchNorm with running statistics is called. None if that never happens."""
    seen: list[LayerFit | None] = []

    def record(x: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor) -> None:
        seen.append(LayerFit.of(to_array(x), to_array(mean), to_array(variance)))
        raise StopForward

    def watcher(layer: Layer, x: torch.Tensor) -> None:
        record(x, layer.tensors["running_mean"], layer.tensors["running_var"])

    watch: AbstractContextManager[object]
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):  # They have no layers to watch.
        watch = _Operators(record)
    elif layers := layers_with_statistics(module):
        watch = watching(module, layers, watcher)
    else:
        return None
    in_training = [child for child in torch.nn.Module.modules(module) if getattr(child, "training", False)]
    # Whatever else the model raises, it raises again when it is run in earnest.
    with quiet(), torch.no_grad(), suppress(StopForward, Exception), watch:
        module(*call[0], **call[1])
    for child in in_training:  # Watching ends training mode, even where a model insists on it.
        child.training = True
    return seen[0] if seen else None


def table_sizes(module: torch.nn.Module) -> list[int]:
    """The number of rows of each embedding table."""
    sizes = []
    for layer in torch.nn.Module.modules(module):  # A model may have an attribute called `modules`.
        weight = getattr(layer, "weight", None)
        is_table = hasattr(layer, "num_embeddings") or getattr(layer, "original_name", None) == "Embedding"
        if is_table and isinstance(weight, torch.Tensor):
            sizes.append(len(weight))
    return sizes


class _Operators(DispatchMode):
    """Sees each call of a batch_norm operator, also from TorchScript."""

    def __init__(self, record: Record) -> None:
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
