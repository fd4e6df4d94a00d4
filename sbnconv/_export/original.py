"""Runs a torch model as the reference for its graph, and prepares it for torch's tracers."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.options import check_outputs
from sbnconv._inputs import Inputs, repeat_to
from sbnconv._log import quiet
from sbnconv._runtime import Batch, Outputs
from sbnconv._runtime.drift import Array, LayerFit
from sbnconv._runtime.state import attributes_of, changed_attributes, replace_tensors
from sbnconv._runtime.torch_runner import (
    TorchRunner,
    outputs_of,
    without_dataclasses,
    without_fused_attention,
)
from sbnconv._runtime.user_traceback import SourceLine, users_line
from sbnconv._source import Call
from sbnconv._text import listing
from sbnconv._torch_compat import DispatchMode, pytree
from sbnconv._verify import Case

Result = TypeVar("Result")

_CALLS_IN_A_ROW = 4
# Operators that do not read the values of their first argument.
_IGNORING_FIRST = re.compile(r"aten\.(\w+_like|new_\w+|copy_|fill_|zero_)\.")


class Original(TorchRunner):
    """A `TorchRunner` that gives only the chosen outputs, and notices the state that the model keeps.

    Attributes:
        kept: The new name of each output to keep, by the model's own. Empty keeps all.
        positions: Where the outputs of the last run were among all the tensors that the model returned.
        non_tensors: The types of what it returned besides.
    """

    def __init__(self, module: torch.nn.Module, example: Call | None, *, is_owned: bool) -> None:
        super().__init__(module, example, is_owned=is_owned)
        self.kept: Mapping[str, str] = {}
        self.positions: list[int] = []
        self.non_tensors: list[str] = []
        self._changed: dict[str, None] = {}
        self._widened: set[str] = set()
        self._provenance = _Provenance()
        self._read_each_time: set[SourceLine | None] = set()
        self._may_write_parameters = True

    @property
    def is_script(self) -> bool:
        return isinstance(self.module, torch.jit.ScriptModule)

    def opened(self, device: torch.device | str | None = None) -> AbstractContextManager[Self]:  # type: ignore[override]
        """Copy the parameters too, until a trial has shown that running leaves them alone."""
        return super().opened("cpu" if self._is_open and self._may_write_parameters else device)

    def run(self, batch: Batch) -> Outputs:
        with quiet(), without_fused_attention(), _StableTies(), self._provenance:
            result = without_dataclasses(self.result(batch))
        self._provenance.note_outputs(result)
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
        return self._without_memory(lambda: self._trial(batch))

    def first_layer_fit(self, batch: Batch) -> LayerFit | None:
        with self._provenance:
            return self._without_memory(functools.partial(super().first_layer_fit, batch))

    def _without_memory(self, run: Callable[[], Result]) -> Result:
        """A number that one call takes from its input, and its repeat does not, was kept somewhere."""
        result, first = run(), self._provenance.numbers_read
        if first - self._read_each_time:
            run()
            if once := first - self._provenance.numbers_read:
                raise _remembers(f"only the first one reads a number at {once.pop()}")
            self._read_each_time |= first
        return result

    def _trial(self, batch: Batch) -> Outputs:
        before = attributes_of(self.module)
        with self.opened():
            outputs = self.run(batch)
            self._changed.update(dict.fromkeys(changed_attributes(self.module, before)))
        self._may_write_parameters = any(name in self._changed for name, _ in self.module.named_parameters())
        if self._provenance.has_remembered:  # in a place that is not undone, such as a global
            raise _remembers(f"a tensor from one is read at {self._provenance.first_read}")
        return outputs

    def call_with(self, batch: Mapping[str, Array | torch.Tensor]) -> Call:
        call = super().call_with({name: self._in_float32(values) for name, values in batch.items()})
        self._provenance.note_inputs(call)
        return call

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

    def require_repeatable(self, cases: Sequence[Case]) -> None:
        """Refuse a model whose answer depends on earlier calls, since a graph remembers none.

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

    @contextmanager
    def traceable(self) -> Iterator[None]:
        """Let the module return a flat tuple of its outputs, and undo what tracing leaves in it."""

        def flatten(module: torch.nn.Module, args: object, result: object) -> tuple[torch.Tensor, ...]:
            leaves = pytree.tree_leaves(without_dataclasses(result))
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            return tuple(tensors[at] for at in self.positions) if self.kept else tuple(tensors)

        own_forward = self.module.forward

        @functools.wraps(own_forward)
        def forward(*args: object, **kwargs: object) -> object:
            with _DataAsDetach():
                return own_forward(*args, **kwargs)

        with self.opened():
            if not self.is_script:
                vars(self.module)["forward"] = forward
                self.module.register_forward_hook(flatten)
            yield

    def _in_float32(self, values: Any) -> Any:
        is_widened = isinstance(values, np.ndarray) and values.dtype.name in self._widened
        return values.astype(np.float32) if is_widened else values


class _Provenance(DispatchMode):
    """Follows which call's inputs each tensor was computed from, for as long as the tensor lives.

    Attributes:
        has_remembered: The last outputs came partly from the inputs of an earlier call.
        first_read: Where the last call first used a value from an earlier one.
        numbers_read: Where it made a Python float or an array of values from its inputs.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.has_remembered = False
        self.first_read: SourceLine | None = None
        self.numbers_read: set[SourceLine | None] = set()
        self._call = 0
        self._earliest: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()

    def note_inputs(self, call: Call) -> None:
        self._call, self.first_read, self.numbers_read = self._call + 1, None, set()
        self._earliest.update(dict.fromkeys(_storages(call), self._call))

    def note_outputs(self, result: object) -> None:
        self.has_remembered = min(self._calls_behind(result), default=self._call) < self._call

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if calls := self._calls_behind(args[1:] if _IGNORING_FIRST.match(str(func)) else args):
            self._earliest.update(dict.fromkeys(_storages(result), min(calls)))
            if min(calls) < self._call and self.first_read is None:
                self.first_read = users_line(inspect.currentframe())
            if isinstance(result, float) or func is torch.ops.aten.detach.default:  # as in `numpy()`
                self.numbers_read.add(users_line(inspect.currentframe()))
        return result

    def _calls_behind(self, tree: object) -> list[int]:
        return [self._earliest[storage] for storage in _storages(tree) if storage in self._earliest]


def _storages(tree: object) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in pytree.tree_leaves(tree) if type(leaf) is torch.Tensor)
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


def _remembers(how: str) -> SbnconvError:
    return SbnconvError(
        f"the model's answer depends on earlier calls, which a graph cannot hold: {how}. Make such state an "
        "input and an output of the model, and remove what is random in eval mode."
    )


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


class _DataAsDetach(TorchFunctionMode):
    """Both tracers lose track of `x.data`, and take it for a constant. `x.detach()` means the same."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        if getattr(func, "__self__", None) is torch.Tensor.data and func.__name__ == "__get__":
            return args[0].detach()
        return func(*args, **(kwargs or {}))


def _are_close(outputs: Outputs, expected: Outputs) -> bool:
    """One kernel gives one answer, so only a cache's own rounding needs any room."""
    return list(outputs) == list(expected) and all(
        array.shape == expected[name].shape and np.allclose(array, expected[name], 1e-6, 0, equal_nan=True)
        for name, array in outputs.items()
    )
