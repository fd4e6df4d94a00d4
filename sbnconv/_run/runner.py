"""Runs a torch model as the reference for a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from sbnconv._data import Array, Arrays, LayerFit
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._log import quiet
from sbnconv._run.arguments import Arguments, named_tensors, to_array
from sbnconv._run.probes import first_layer_fit, table_sizes
from sbnconv._run.state import restoring_data
from sbnconv._runtime.user_traceback import explain
from sbnconv._text import count, listing
from sbnconv._torch_compat import pytree


class OutputsChanged(SbnconvError):
    """A model returned other outputs than before, which a graph cannot. The message is the bare cause."""


class TorchRunner:
    """A `Runner`. Its outputs are known once it has run, and must then stay the same.

    Attributes:
        output_names: What the outputs that are kept are called.
        output_positions: Where those are among the tensors that the model returns. None if all are kept.
        other_outputs: The types of what it returns besides tensors.
    """

    def __init__(self, module: torch.nn.Module, arguments: Arguments) -> None:
        self.module = module
        self.arguments = arguments
        self.output_names: list[str] = []
        self.output_positions: list[int] | None = None
        self.other_outputs: list[str] = []
        self._choose: Callable[[list[str]], dict[str, str]] | None = None
        self._returned: list[str] = []

    @property
    def is_script(self) -> bool:
        return isinstance(self.module, torch.jit.ScriptModule)

    def keep_outputs(self, choose: Callable[[list[str]], dict[str, str]]) -> None:
        """`choose` takes the names of the model's outputs, and returns a new name for each one to keep."""
        self._choose = choose
        self.forget_outputs()

    def forget_outputs(self) -> None:
        """The next run says which outputs the model has."""
        self._returned = []

    def run(
        self, batches: Sequence[Arrays], perturbation: Callable[[Array], Array] | None = None
    ) -> list[Arrays]:
        """The outputs for each batch, with the weights perturbed if asked.

        Raises:
            CannotRun: The model raised an error.
            OutputsChanged: It returned other outputs than at first, with its own weights.
        """
        with quiet(), torch.no_grad(), without_fused_attention(), self._perturbed(perturbation):
            try:
                return [self._run(inputs) for inputs in batches]
            except OutputsChanged as error:
                if perturbation is None:
                    raise
                raise CannotRun(str(error)) from error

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
        if not self._returned:
            self._learn_outputs(result, list(outputs))
        elif list(outputs) != self._returned:
            raise OutputsChanged(
                f"it returns {count(len(self._returned), 'tensor')} for one input "
                f"({listing(self._returned)}) and {len(outputs)} for another ({listing(outputs) or 'none'})"
            )
        return [to_array(tensor).copy() for tensor in self._kept(list(outputs.values()))]

    def _learn_outputs(self, result: object, names: list[str]) -> None:
        if not names:
            raise SbnconvError(
                f"no tensor was found in the {type(result).__name__} that the model returns. "
                "Make it return a tensor, or a tuple, list or dict of tensors."
            )
        if self._choose is None:
            self.output_names = names
            others = (
                leaf for leaf in pytree.tree_leaves(result) if not isinstance(leaf, torch.Tensor | None)
            )
            self.other_outputs = sorted({type(leaf).__name__ for leaf in others})
        else:
            chosen = self._choose(names)
            self.output_names = list(chosen.values())
            self.output_positions = [names.index(name) for name in chosen]
            self.other_outputs = []
        self._returned = names

    def _kept(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return tensors if self.output_positions is None else [tensors[at] for at in self.output_positions]

    @contextmanager
    def returning_tensors(self) -> Iterator[None]:
        """For a while the module returns a flat tuple of the outputs, as the exporters fail on most else."""

        def flatten(module: torch.nn.Module, args: object, result: object) -> tuple[torch.Tensor, ...]:
            leaves = pytree.tree_leaves(_opened(result))
            return tuple(self._kept([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]))

        with nullcontext() if self.is_script else self.module.register_forward_hook(flatten):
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
