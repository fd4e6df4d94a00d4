"""Finds where a model's Python code reads a tensor, which the TorchScript tracer takes for a constant.

`if scores.max() > 0.5` and `int(x.shape[2])` leave no mark in the traced graph. Here the model is traced
once more, and each such read is followed back to the input's values or to sizes.
"""

import ast
import dis
import inspect
import linecache
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sbnconv._export.original import Original
from sbnconv._export.trace import tracing
from sbnconv._runtime import Batch
from sbnconv._runtime.user_traceback import SourceLine, users_line
from sbnconv._torch_compat import base_of, run_under_tracer, traced_value

_BRANCHES = ("__bool__", "is_nonzero", "equal", "allclose", "__contains__")
_NUMBERS = ("item", "tolist", "numpy", "__array__", "__int__", "__index__", "__float__")
# As in torchvision's `if boxes.numel() > 4000 and not torchvision._is_tracing():`.
_UNLESS_TRACING = re.compile(r"not [\w.]*(is_tracing|is_in_onnx_export)\(\)")
_REPORTS = re.compile(r"print|(.*\.)?(warn|warning|warning_once|debug|info|error)")
# torchvision writes its two-stage detectors for this tracer. The first of these functions reads a number that
# it then does not use, and the second skips a reshape only where there is no box at all.
_REVIEWED = {
    ("torchvision.ops.poolers", "_multiscale_roi_align"),
    ("torchvision.models.detection._utils", "decode"),
}
# Their frames lie between the code that reads a tensor and the record of that.
_PASSING_MODULES = (__name__, Original.__module__, "torch._tensor", "torch.overrides")
_IN_PLACE = re.compile(r"__setitem__|__i(add|sub|mul|truediv|or|and)__|[a-z]\w*[a-z]_")
_SIZE_OPERATORS = ("aten::size", "aten::numel", "aten::_shape_as_tensor")
# The shape of their result, or of whatever is made with it, depends on the values that they are given.
_SHAPED_BY_VALUES = (
    *("nonzero", "argwhere", "masked_select", "unique", "bincount", "repeat_interleave", "nms"),
    *("aten::Int", "aten::ScalarImplicit", "prim::CallFunction", "prim::If", "prim::Loop"),
)


@dataclass(frozen=True)
class Origin:
    """What a traced tensor was computed from."""

    values: bool = False  # the input's values
    count: bool = False  # a size that those values decide, such as the number of detections
    sizes: tuple[int, ...] = ()  # sizes that they do not decide
    is_ragged: bool = False  # whether they decide its own shape


@dataclass(frozen=True)
class Decision:
    """One read. `answer` is which way a branch went, or the number as text."""

    line: SourceLine | None
    origin: Origin
    answer: bool | str

    @property
    def depends_on_data(self) -> bool:
        return self.origin.values or self.origin.count

    def __str__(self) -> str:
        what = "a branch" if isinstance(self.answer, bool) else "a number"
        cause = "the values in a tensor" if self.depends_on_data else "a size"
        return f"{what} depends on {cause}, at {self.line}" if self.line else f"{what} depends on {cause}"


def record_decisions(original: Original, batch: Batch) -> list[Decision]:
    """List the reads that depend on `batch` and could change the result, in order. Raises `CannotTrace`."""
    recorder = _Recorder(original, list(batch))
    with tracing(original):
        run_under_tracer(recorder, tuple(map(torch.tensor, batch.values())))
    return recorder.decisions


def first_difference(first: Sequence[Decision], second: Sequence[Decision]) -> Decision | None:
    """Find the first read of sizes that is not the same in both runs."""
    one, other = ([each for each in run if not each.depends_on_data] for run in (first, second))
    for mine, theirs in zip(one, other, strict=False):
        if mine != theirs:
            return mine
    extra = one[len(other) :] or other[len(one) :]
    return extra[0] if extra else None


class _Recorder(torch.nn.Module):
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
    def __init__(self, inputs: Sequence[torch.Tensor], decisions: list[Decision]) -> None:
        self._decisions = decisions
        self._origins = {traced_value(tensor).unique(): Origin(values=True) for tensor in inputs}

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
            self._record(Origin(count=True), str(len(args[0])))  # type: ignore[arg-type]
        elif name in _BRANCHES or name in _NUMBERS:
            self._record(self._origin_of(args), bool(result) if name in _BRANCHES else reprlib.repr(result))
        return result

    def _inherit(self, targets: Sequence[object], sources: Sequence[object]) -> None:
        written = replace(self._origin_of(sources), is_ragged=self._origin_of(sources[:1]).is_ragged)
        for target in targets:
            if isinstance(target, torch.Tensor):
                self._origins[traced_value(target).unique()] = _merged([written, self._origin_of([target])])

    def _record(self, origin: Origin, answer: bool | str) -> None:
        if origin == Origin():
            return
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals.get("__name__") in _PASSING_MODULES:
            frame = frame.f_back
        if frame is None or not _is_harmless(frame, answer):
            self._decisions.append(Decision(users_line(frame), origin, answer))

    def _origin_of(self, args: Sequence[object]) -> Origin:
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


def _origin_of_result(node: torch.Node, sources: Sequence[Origin]) -> Origin:
    if node.kind() in _SIZE_OPERATORS:
        return Origin(count=True) if sources[0].is_ragged else Origin(sizes=_sizes_read(node))
    origin = _merged(sources)
    if (origin.values or origin.count) and _is_shaped_by_values(node):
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


def _merged(origins: Sequence[Origin]) -> Origin:
    return Origin(
        values=any(origin.values for origin in origins),
        count=any(origin.count for origin in origins),
        sizes=tuple(sorted({size for origin in origins for size in origin.sizes})),
        is_ragged=any(origin.is_ragged for origin in origins),
    )


def _is_harmless(frame: FrameType, answer: bool | str) -> bool:
    """Tell whether the read that `frame` is making only goes into a message, or cannot change the result."""
    if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _REVIEWED:
        return answer is not False
    if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("FORMAT_"):
        return True
    code = frame.f_code
    is_check = code.co_name != "<lambda>" and frame.f_lineno in _lines_without_choice(code.co_filename)
    return is_check and not _is_caught(frame)


def _is_caught(frame: FrameType) -> bool:
    """Tell whether the model's own code would go on after an exception in `frame`."""
    callers = takewhile(lambda each: each[0].f_globals is not globals(), walk_stack(frame))
    return any(line in _forgiving_lines(caller.f_code.co_filename) for caller, line in callers)


@cache
def _forgiving_lines(file: str) -> frozenset[int]:
    blocks = (node for node in ast.walk(_parsed(file)) if isinstance(node, ast.Try))
    forgiving = (each for each in blocks if any(not isinstance(h.body[-1], ast.Raise) for h in each.handlers))
    return frozenset(line for block in forgiving for each in block.body for line in _lines_of(each))


@cache
def _parsed(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has changed since it was imported.
        return ast.Module([], [])


@cache
def _lines_without_choice(file: str) -> frozenset[int]:
    """Find the lines of checks that only raise or warn, and of the variables that only such checks read."""
    tree, lines = _parsed(file), set[int]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and _offers_no_choice(node)):
            lines.update(_lines_of(node if isinstance(node, ast.Assert) else node.test))
        elif isinstance(node, ast.stmt) and (isinstance(node, ast.Raise) or _only_reports(node)):
            lines.update(_lines_of(node))
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        inside = list(ast.walk(function))
        reads = [node for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
        checked = {each.id for each in reads} - {each.id for each in reads if each.lineno not in lines}
        for node in inside:
            match node:
                case ast.Assign(targets=[ast.Name(id=name)]) if name in checked:
                    lines.update(_lines_of(node))
    return frozenset(lines)


def _lines_of(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _offers_no_choice(branch: ast.If) -> bool:
    """Tell whether a side always raises, or neither does anything, or tracing is meant to skip it."""
    for side in filter(None, (branch.body, branch.orelse)):
        leaves = (
            isinstance(node, ast.Return | ast.Break | ast.Continue)
            for each in side
            for node in ast.walk(each)
        )
        if isinstance(side[-1], ast.Raise) and not any(leaves):
            return True
    match branch.test:
        case ast.BoolOp(ast.And(), terms) if any(_UNLESS_TRACING.fullmatch(ast.unparse(t)) for t in terms):
            return True
    return all(map(_only_reports, (*branch.body, *branch.orelse)))


def _only_reports(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=function)):
            return bool(_REPORTS.fullmatch(ast.unparse(function)))
    return False
