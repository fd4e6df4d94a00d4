"""Runs a torch model as the reference for a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from sbnconv._data import Array, Arrays, LayerFit
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._log import quiet
from sbnconv._run.arguments import Arguments, named_tensors, to_array
from sbnconv._run.probes import first_layer_fit, table_sizes
from sbnconv._run.state import restoring_data
from sbnconv._run.user_traceback import explain
from sbnconv._torch_compat import pytree


class TorchRunner:
    """A `Runner`. Its outputs are known once it has run."""

    def __init__(self, module: torch.nn.Module, arguments: Arguments) -> None:
        self.module = module
        self.arguments = arguments
        self.output_names: list[str] = []
        self.other_outputs: list[str] = []  # the types of what it returns besides tensors

    def run(
        self, batches: Sequence[Arrays], perturbation: Callable[[Array], Array] | None = None
    ) -> list[Arrays]:
        with quiet(), torch.no_grad(), without_fused_attention(), self._perturbed(perturbation):
            return [self._run(inputs) for inputs in batches]

    def first_layer_fit(self, inputs: Arrays) -> LayerFit | None:
        return first_layer_fit(self.module, self.arguments.call_with(inputs))

    def table_sizes(self) -> list[int]:
        return table_sizes(self.module)

    def _run(self, inputs: Arrays) -> Arrays:
        args, kwargs = self.arguments.call_with(inputs)
        try:
            result = self.module(*args, **kwargs)
        except Exception as error:  # The user's code can raise anything.
            raise CannotRun(explain(error)) from error
        result = _opened(result)
        outputs = named_tensors(result, "output", taken=self.arguments.names)
        if not outputs:
            raise SbnconvError(
                f"no tensor was found in the {type(result).__name__} that the model returns. "
                "Make it return a tensor, or a tuple, list or dict of tensors."
            )
        self.output_names = list(outputs)
        others = (leaf for leaf in pytree.tree_leaves(result) if not isinstance(leaf, torch.Tensor | None))
        self.other_outputs = sorted({type(leaf).__name__ for leaf in others})
        return [to_array(tensor).copy() for tensor in outputs.values()]

    @contextmanager
    def returning_tensors(self) -> Iterator[None]:
        """For a while the module returns a flat tuple, as the exporters fail on most else."""
        if isinstance(self.module, torch.jit.ScriptModule):
            yield
            return
        with self.module.register_forward_hook(_only_tensors):
            yield

    @contextmanager
    def _perturbed(self, perturbation: Callable[[Array], Array] | None) -> Iterator[None]:
        if perturbation is None:
            yield
            return
        # Other buffers may be masks or sizes, where the last digit is not noise.
        statistics = [buffer for name, buffer in self.module.named_buffers() if "running_" in name]
        weights = [
            tensor for tensor in (*self.module.parameters(), *statistics) if tensor.is_floating_point()
        ]
        with restoring_data(weights):
            for tensor in weights:
                tensor.data = torch.from_numpy(perturbation(to_array(tensor)))
            yield


@contextmanager
def without_fused_attention() -> Iterator[None]:
    """torch's shortcut for transformers has no ONNX form, and puts zeros at padded positions."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def _opened(result: Any) -> Any:
    """With dataclasses as dicts, so that torch's tree functions look inside them."""
    return pytree.tree_map(lambda leaf: _opened(_fields(leaf)) if is_dataclass(leaf) else leaf, result)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _only_tensors(module: torch.nn.Module, args: Any, result: Any) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in pytree.tree_leaves(_opened(result)) if isinstance(leaf, torch.Tensor))
