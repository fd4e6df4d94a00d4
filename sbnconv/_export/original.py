"""Runs a torch model as the reference for its graph, and refuses one that remembers earlier calls.

State inside the model is undone after each trial, and shows in a few calls in a row. State outside it, such
as a global cache, cannot be undone, so it is found by following each call's inputs through the model.
"""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.options import check_outputs
from sbnconv._export.reads import BRANCHES, NUMBERS, TEXTS, is_check, may_be_caught, reading_frame
from sbnconv._inputs import Inputs, repeat_to
from sbnconv._log import quiet
from sbnconv._runtime import Batch, Outputs
from sbnconv._runtime.drift import Array, LayerFit
from sbnconv._runtime.state import attributes_of, changed_attributes, replace_tensors
from sbnconv._runtime.torch_runner import (
    TorchRunner,
    outputs_of,
    without_dataclasses,
    without_shortcuts,
)
from sbnconv._runtime.user_traceback import SourceLine, users_line
from sbnconv._source import Call
from sbnconv._text import listing
from sbnconv._torch_compat import DispatchMode, pytree
from sbnconv._verify import Case

Result = TypeVar("Result")

_CALLS_IN_A_ROW = 4
_READING_NUMBERS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
# Operators that do not read the values of their first argument.
_IGNORING_FIRST = re.compile(r"aten\.(\w+_like|new_\w+|copy_|fill_|zero_)\.")


class Original(TorchRunner):
    """A `TorchRunner` that gives only the chosen outputs, and notices the state that the model keeps.

    Attributes:
        program: What the module was made from, if that is a program of torch.export's.
        kept: The new name of each output to keep, by the model's own. Empty keeps all.
        positions: Where the outputs of the last run were among all the tensors that the model returned.
        non_tensors: The types of what it returned besides.
    """

    def __init__(self, module: torch.nn.Module, example: Call | None, *, is_owned: bool) -> None:
        super().__init__(module, example, is_owned=is_owned)
        self.program: torch.export.ExportedProgram | None = None
        self.kept: Mapping[str, str] = {}
        self.positions: list[int] = []
        self.non_tensors: list[str] = []
        self._provenance = _Provenance()
        self._reads = _ValueReads(self._provenance)
        self._read_each_time: set[SourceLine | None] = set()
        self._changed: dict[str, None] = {}
        self._widened: set[str] = set()
        self._may_write_parameters = True

    @property
    def is_script(self) -> bool:
        return isinstance(self.module, torch.jit.ScriptModule)

    def opened(self, device: torch.device | str | None = None) -> AbstractContextManager[Self]:  # type: ignore[override]
        """Copy the parameters too, until a trial has shown that running leaves them alone."""
        return super().opened("cpu" if self._is_open and self._may_write_parameters else device)

    def call_with(self, batch: Mapping[str, Array | torch.Tensor]) -> Call:
        call = super().call_with({name: self._in_float32(values) for name, values in batch.items()})
        self._provenance.start_call(call)
        self._reads.numbers = set()
        return call

    def run(self, batch: Batch) -> Outputs:
        with quiet(), without_shortcuts(), _StableTies(), self._provenance, self._reads:
            result = without_dataclasses(self.result(batch))
        self._provenance.end_call(result)
        outputs = outputs_of(result, taken=list(batch))
        if not self.kept:
            others = (
                leaf for leaf in pytree.tree_leaves(result) if not isinstance(leaf, torch.Tensor | None)
            )
            self.non_tensors = sorted({type(leaf).__name__ for leaf in others})
            return outputs
        check_outputs(self.kept, list(outputs), list(batch))
        self.positions = [list(outputs).index(name) for name in self.kept]
        return {new: outputs[name] for name, new in self.kept.items()}

    def trial(self, batch: Batch) -> Outputs:
        return self._refusing_cached_numbers(partial(self._trial, batch))

    def first_layer_fit(self, batch: Batch) -> LayerFit | None:
        with self._provenance, self._reads:
            return self._refusing_cached_numbers(partial(super().first_layer_fit, batch))

    def require_repeatable(self, cases: Sequence[Case]) -> None:
        """Refuse a model whose answer depends on what earlier calls changed in it.

        A cache of what depends on no input's values is harmless, so the model is called a few times in a row.
        """
        if not self._changed:
            return
        case, other = cases[0], cases[1]
        earlier = {name: repeat_to(other.inputs[name], array.shape) for name, array in case.inputs.items()}
        with self.opened(), suppress(CannotRun):
            for _ in range(_CALLS_IN_A_ROW):
                self.run(earlier)
                if not _are_close(self.run(case.inputs), case.expected):
                    raise _remembers(f"running it changes {listing(self._changed)}")

    def read_missing_from(self, program: torch.export.ExportedProgram) -> SourceLine | None:
        """Find a read of values that torch.export got past without a trace of it in `program`.

        A number that is neither in the graph nor stored in the model may have gone into text or a cache.
        """
        graphs = (each.graph for each in program.graph_module.modules() if hasattr(each, "graph"))
        has_numbers = any(node.target in _READING_NUMBERS for graph in graphs for node in graph.nodes)
        lost = () if has_numbers or self._changed else self._read_each_time
        return self._reads.unnoticed or min(filter(None, lost), default=None)

    def widen(self, dtypes: Collection[torch.dtype]) -> None:
        """Cast the tensors of these types to float32, and inputs from now on. The runner must be open."""
        replace_tensors(self.module, lambda tensor: tensor.float() if tensor.dtype in dtypes else None)
        self._widened |= {str(dtype).removeprefix("torch.") for dtype in dtypes}

    def widened(self, inputs: Inputs) -> Inputs:
        """Describe `inputs` in the types that the model takes since `widen`."""
        example = {name: self._in_float32(array) for name, array in inputs.example.items()}
        dtypes = {name: array.dtype for name, array in example.items()}
        specs = tuple(replace(spec, dtype=dtypes[str(spec.name)].name) for spec in inputs.signature.specs)
        signature, samples = replace(inputs.signature, specs=specs), replace(inputs.samples, dtypes=dtypes)
        return replace(inputs, example=example, signature=signature, samples=samples)

    def _trial(self, batch: Batch) -> Outputs:
        before = attributes_of(self.module)
        with self.opened():
            outputs = self.run(batch)
            self._changed.update(dict.fromkeys(changed_attributes(self.module, before)))
        self._may_write_parameters = any(name in self._changed for name, _ in self.module.named_parameters())
        if self._provenance.has_remembered:
            raise _remembers(f"a tensor from one is read at {self._provenance.first_read}")
        return outputs

    def _refusing_cached_numbers(self, run: Callable[[], Result]) -> Result:
        try:
            result = run()
        except CannotRun:  # It may have filled a cache on its way.
            self._require_same_reads(run)
            raise
        self._require_same_reads(run)
        return result

    def _require_same_reads(self, run: Callable[[], object]) -> None:
        """Repeat a run that read a new number. One that the repeat does not read was kept somewhere."""
        first = self._reads.numbers
        if first - self._read_each_time:
            with suppress(CannotRun):
                run()
            if once := first - self._reads.numbers:
                raise _remembers(f"only the first one reads a number at {once.pop()}")
            self._read_each_time |= first

    def _in_float32(self, values: Any) -> Any:
        is_widened = isinstance(values, np.ndarray) and values.dtype.name in self._widened
        return values.astype(np.float32) if is_widened else values


class _Provenance(DispatchMode):
    """Follows which call's inputs each tensor was computed from, for as long as the tensor lives.

    Attributes:
        has_remembered: The last outputs came partly from the inputs of an earlier call.
        first_read: Where the last call first used a value from an earlier one.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.has_remembered = False
        self.first_read: SourceLine | None = None
        self._call = 0
        self._earliest: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()

    def start_call(self, call: Call) -> None:
        self._call, self.first_read = self._call + 1, None
        self._earliest.update(dict.fromkeys(_storages(call), self._call))

    def end_call(self, result: object) -> None:
        self.has_remembered = min(self.calls_behind(result), default=self._call) < self._call

    def calls_behind(self, tree: object) -> list[int]:
        """Give the earliest call behind each tensor in `tree` that came from any call's inputs."""
        return [self._earliest[storage] for storage in _storages(tree) if storage in self._earliest]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if calls := self.calls_behind(args[1:] if _IGNORING_FIRST.match(str(func)) else args):
            self._earliest.update(dict.fromkeys(_storages(result), min(calls)))
            if min(calls) < self._call and self.first_read is None:
                self.first_read = users_line(inspect.currentframe())
        return result


class _ValueReads(TorchFunctionMode):
    """Notes where the model reads values from its inputs into Python, other than in a check.

    Attributes:
        numbers: Where the last call read a number.
        unnoticed: A read that torch.export would get wrong without failing. Its tensors have no values, so
            their text is always the same, and the error of any other read may be caught by the model.
    """

    def __init__(self, provenance: _Provenance) -> None:
        self._provenance = provenance
        self.numbers: set[SourceLine | None] = set()
        self.unnoticed: SourceLine | None = None

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        name = getattr(func, "__name__", "")
        is_read = name in (*BRANCHES, *NUMBERS, *TEXTS) and self._provenance.calls_behind(args)
        if is_read and not is_check(frame := reading_frame()):
            if name in NUMBERS:
                self.numbers.add(users_line(frame))
            if name in TEXTS or may_be_caught(frame):
                self.unnoticed = self.unnoticed or users_line(frame)
        return func(*args, **(kwargs or {}))


class _StableTies(DispatchMode):
    """Ranks equal values by their position, as ONNX does. torch leaves their order open."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.topk.default and args[0].dim():
            func = _stable_top
        elif func in (torch.ops.aten.sort.default, torch.ops.aten.sort.stable):
            options = dict(zip(("dim", "descending"), args[1:], strict=False)) | (kwargs or {})
            func, args, kwargs = torch.ops.aten.sort.stable, args[:1], options | {"stable": True}
        return func(*args, **(kwargs or {}))


def _stable_top(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[torch.Tensor, ...]:
    ranked = torch.sort(x, dim=dim, descending=largest, stable=True)
    return tuple(each.narrow(dim, 0, k).clone(memory_format=torch.contiguous_format) for each in ranked)


def _storages(tree: object) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in pytree.tree_leaves(tree) if type(leaf) is torch.Tensor)
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


def _remembers(how: str) -> SbnconvError:
    return SbnconvError(
        f"the model's answer depends on earlier calls, which a graph cannot hold: {how}. Make such state an "
        "input and an output of the model, and remove what is random in eval mode."
    )


def _are_close(outputs: Outputs, expected: Outputs) -> bool:
    """Compare two runs of the model. One kernel gives one answer, so only a cache's rounding needs room."""
    return list(outputs) == list(expected) and all(
        array.shape == expected[name].shape and np.allclose(array, expected[name], 1e-6, 0, equal_nan=True)
        for name, array in outputs.items()
    )
