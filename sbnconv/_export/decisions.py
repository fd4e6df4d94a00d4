"""Finds where a model's Python code reads a tensor, which the TorchScript tracer takes for a constant.

`if scores.max() > 0.5` and `int(x.shape[2])` leave no mark in the traced graph. Here the model is traced
once more, and each such read is followed back to the input's values or to sizes.
"""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sbnconv._export.original import Original
from sbnconv._export.reads import BRANCHES, NUMBERS, TEXTS, is_check, reading_frame
from sbnconv._export.trace import tracing
from sbnconv._runtime import Batch
from sbnconv._runtime.user_traceback import SourceLine, users_line
from sbnconv._torch_compat import base_of, run_under_tracer, traced_value

# torchvision writes its two-stage detectors for this tracer. The first of these functions reads a number that
# it then does not use, and the second skips a reshape only where there is no box at all.
_REVIEWED = {
    ("torchvision.ops.poolers", "_multiscale_roi_align"),
    ("torchvision.models.detection._utils", "decode"),
}
_IN_PLACE = re.compile(r"__setitem__|__i(add|sub|mul|truediv|or|and)__|[a-z]\w*[a-z]_")
_SIZE_OPERATORS = ("aten::size", "aten::numel", "aten::_shape_as_tensor")
# The shape of their result, or of whatever is made with it, depends on the values that they are given.
_SHAPED_BY_VALUES = (
    *("nonzero", "argwhere", "masked_select", "unique", "bincount", "repeat_interleave", "nms"),
    *("aten::Int", "aten::ScalarImplicit", "prim::CallFunction", "prim::If", "prim::Loop"),
)


@dataclass(frozen=True)
class _Origin:
    """What a traced tensor was computed from."""

    data: bool = False  # the input's values, or a size that they decide, such as the number of detections
    sizes: tuple[int, ...] = ()  # sizes that they do not decide
    is_ragged: bool = False  # whether they decide its own shape


@dataclass(frozen=True)
class Decision:
    """One read. `answer` is which way a branch went, or the number as text."""

    line: SourceLine | None
    origin: _Origin
    answer: bool | str

    @property
    def depends_on_data(self) -> bool:
        return self.origin.data

    def __str__(self) -> str:
        what = "a branch" if isinstance(self.answer, bool) else "a number"
        cause = "the values in a tensor" if self.depends_on_data else "a size"
        return f"{what} depends on {cause}, at {self.line}" if self.line else f"{what} depends on {cause}"


def record_decisions(original: Original, batch: Batch) -> list[Decision]:
    """List the reads that depend on `batch` and could change the result, in order. Raises `CannotExport`."""
    recorder = _Recorder(original, list(batch))
    with tracing(original):
        run_under_tracer(recorder, tuple(map(torch.tensor, batch.values())))
    return recorder.decisions


class _Recorder(torch.nn.Module):
    """Runs the model on a flat list of tensors, as the tracer needs, and keeps its decisions."""

    def __init__(self, original: Original, names: list[str]) -> None:
        super().__init__()
        self.model = original.module  # The tracer must know its parameters.
        self.call_with, self.names = original.call_with, names
        self.decisions: list[Decision] = []

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.call_with(dict(zip(self.names, tensors, strict=True)))
        with _Reads(tensors, self.decisions):
            self.model(*args, **kwargs)
        return tensors


class _Reads(TorchFunctionMode):
    """Adds to `decisions` each read of a tensor that came from `inputs` or from a size."""

    def __init__(self, inputs: Sequence[torch.Tensor], decisions: list[Decision]) -> None:
        self._decisions = decisions
        self._origins = {traced_value(tensor).unique(): _Origin(data=True) for tensor in inputs}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if _IN_PLACE.fullmatch(name) and args and isinstance(args[0], torch.Tensor):
            self._inherit([args[0], base_of(args[0])], args)  # The graph shows no write through a view.
        if name == "__len__" and isinstance(args[0], torch.Tensor):
            self._record(self._origin_of([args[0].size(0)]), str(result))
        elif name == "unbind" and args[1:] == (0,) and self._origin_of(args).is_ragged:  # a loop over it
            self._record(_Origin(data=True), str(len(args[0])))  # type: ignore[arg-type]
        elif name in (*BRANCHES, *NUMBERS, *TEXTS):
            self._record(self._origin_of(args), bool(result) if name in BRANCHES else reprlib.repr(result))
        return result

    def _inherit(self, targets: Sequence[object], sources: Sequence[object]) -> None:
        written = replace(self._origin_of(sources), is_ragged=self._origin_of(sources[:1]).is_ragged)
        for target in targets:
            if isinstance(target, torch.Tensor):
                self._origins[traced_value(target).unique()] = _merged([written, self._origin_of([target])])

    def _record(self, origin: _Origin, answer: bool | str) -> None:
        if origin == _Origin():
            return
        frame = reading_frame()
        is_reviewed = (frame.f_globals.get("__name__"), frame.f_code.co_name) in _REVIEWED
        is_harmless = answer is not False if is_reviewed else is_check(frame)
        if not is_harmless:
            self._decisions.append(Decision(users_line(frame), origin, answer))

    def _origin_of(self, args: Sequence[object]) -> _Origin:
        """Walk up the traced graph, without recursion, as that may be thousands of nodes deep."""
        values = [traced_value(arg) for arg in args if isinstance(arg, torch.Tensor)]
        pending = values.copy()
        while pending:
            value = pending.pop()
            if value.unique() in self._origins:
                continue
            operands = list(value.node().inputs())
            if unknown := [each for each in operands if each.unique() not in self._origins]:
                pending += [value, *unknown]
            else:
                sources = [self._origins[each.unique()] for each in operands]
                self._origins[value.unique()] = _origin_of_result(value.node(), sources)
        return _merged([self._origins[value.unique()] for value in values])


def _origin_of_result(node: torch.Node, sources: Sequence[_Origin]) -> _Origin:
    if node.kind() in _SIZE_OPERATORS:
        return _Origin(data=True) if sources[0].is_ragged else _Origin(sizes=_sizes_read(node))
    origin = _merged(sources)
    if origin.data and _is_shaped_by_values(node):
        return replace(origin, is_ragged=True)
    return origin


def _sizes_read(node: torch.Node) -> tuple[int, ...]:
    tensor: Any
    tensor, *axes = node.inputs()
    shape = (tensor.isCompleteTensor() and tensor.type().sizes()) or ()
    axis = axes[0].toIValue() if axes else None
    return (shape[axis],) if shape and isinstance(axis, int) else tuple(shape)


def _is_shaped_by_values(node: torch.Node) -> bool:
    operands: list[Any] = list(node.inputs())
    if node.kind() == "aten::index":
        indices = (each for each in operands[1].node().inputs() if each.isCompleteTensor())
        return any(index.type().scalarType() in ("Bool", "Byte") for index in indices)
    if node.kind() == "aten::where":
        return len(operands) == 1
    return any(word in node.kind() for word in _SHAPED_BY_VALUES)


def _merged(origins: Sequence[_Origin]) -> _Origin:
    return _Origin(
        data=any(origin.data for origin in origins),
        sizes=tuple(sorted({size for origin in origins for size in origin.sizes})),
        is_ragged=any(origin.is_ragged for origin in origins),
    )
