"""Judges a model's reads of a tensor into Python, such as `if x.max() > 1` or `x.item()`.

A graph holds no trace of a read. That is safe only in a check: a statement that can do nothing but raise or
log, and whose exception leaves the model. A read counts as one only if its source code shows both.
"""

import ast
import inspect
import linecache
import re
from collections.abc import Iterable, Sequence
from functools import cache
from traceback import walk_stack
from types import FrameType

import torch

# The methods that read a tensor, by what they give.
BRANCHES = ("__bool__", "is_nonzero", "equal", "allclose", "__contains__")
NUMBERS = ("item", "tolist", "numpy", "__array__", "__int__", "__index__", "__float__")
TEXTS = ("__format__", "__repr__")

# Their frames lie between the code that reads a tensor and the mode that sees it.
_DISPATCHERS = re.compile(r"sbnconv\._export\..*|torch\._tensor|torch\.overrides")
_REPORTS = re.compile(
    r"print|(warnings\.)?warn|(?i:.*log.*)\.(debug|info|warn\w*|error|log)"
    r"|(torch\.)?_assert|torch_compilable_check|KORNIA_CHECK\w*"  # The last are transformers' and kornia's.
)
# Functions that only compute. Left out are those that work in place, and methods that a container has too.
_PURE_FUNCTIONS = re.compile(r"(torch|torchvision|np|numpy|math)\.[\w.]*[^_]")
_PURE_NAMES = {
    *(name for name in dir(torch.Tensor) if not name.endswith("_")),
    *("len", "str", "repr", "tuple", "list", "set", "range", "zip", "isinstance", "hasattr"),
    *("format", "join", "is_tracing", "is_in_onnx_export"),
} - {*dir(list), *dir(set), *dir(dict)}
# As in `assert is_valid(x)`. Whatever the function does, it does before the read and on either answer.
_HELPER = re.compile(r"(not )?[\w.]+\([\w.,= ]*\)")
# As in torchvision's `if boxes.numel() > 4000 and not torchvision._is_tracing():`.
_UNLESS_TRACING = re.compile(r"not [\w.]*(is_tracing|is_in_onnx_export)\(\)")
# Context managers that let every exception through.
_PASSING = re.compile(r"torch\.|autocast|_grad|inference_mode|record_function|nullcontext|catch_warnings")


def reading_frame() -> FrameType:
    """Find the frame that makes the read which the caller, a torch function mode, is handling."""
    stack = walk_stack(inspect.currentframe())
    frames = (frame for frame, _ in stack if frame.f_code.co_name != "__torch_function__")  # other modes
    return next(frame for frame in frames if not _DISPATCHERS.fullmatch(_module_of(frame)))


def is_check(frame: FrameType) -> bool:
    """Tell whether the read that `frame` is making can only stop the model or go into a message."""
    # sbnconv only measures the model, and a logger formats its arguments in a frame of its own.
    if _module_of(frame).startswith("sbnconv._") or _module_of(frame) == "logging":
        return True
    return frame.f_lineno in _check_lines(frame.f_code.co_filename) and not may_be_caught(frame)


def may_be_caught(frame: FrameType) -> bool:
    """Tell whether the model's own code might go on after an exception in `frame`."""
    for caller, line in walk_stack(frame):
        if _module_of(caller).startswith("sbnconv._"):
            break
        if not _module_of(caller).startswith("torch.") and line in _caught_lines(caller.f_code.co_filename):
            return True
    return False


@cache
def _check_lines(file: str) -> set[int]:
    """Find the lines that hold only checks, or only set a variable that nothing but checks read."""
    statements = {node for node in _nodes_of(file) if isinstance(node, ast.stmt)}
    checks = set(filter(_only_checks, statements))
    # A helper might keep the variable that it is given.
    without_helpers = (each for each in checks if not hasattr(each, "test") or _is_pure(each.test))
    safe_lines = _own_lines(without_helpers) - _caught_lines(file)
    for function in (each for each in statements if isinstance(each, ast.FunctionDef)):
        assignments, needed = {}, set[str]()
        for node in ast.walk(function):
            match node:
                case ast.Assign([ast.Name(name)], value) if _is_pure(value):
                    assignments[node] = name
                case ast.Name(name, ast.Load()) if node.lineno not in safe_lines:
                    needed.add(name)
                case ast.Global(names) | ast.Nonlocal(names):
                    needed.update(names)
        checks.update(node for node, name in assignments.items() if name not in needed)
    return _own_lines(checks) - _own_lines(statements - checks)


def _only_checks(statement: ast.stmt) -> bool:
    """Tell whether the values that a statement reads can decide nothing but an exception or a message."""
    match statement:
        case ast.Raise() | ast.Pass():
            return True
        case ast.Expr(ast.Call(function, arguments, keywords)) if _REPORTS.fullmatch(ast.unparse(function)):
            return all(map(_is_pure, (*arguments, *keywords)))
        case ast.Assert(test) | ast.If(test) if not (_is_pure(test) or _HELPER.fullmatch(ast.unparse(test))):
            return False
        case ast.If(test, body, orelse):
            terms = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else []
            return (
                _always_raises(body)
                or _always_raises(orelse)
                or all(map(_only_checks, (*body, *orelse)))
                or any(_UNLESS_TRACING.fullmatch(ast.unparse(term)) for term in terms)
            )
    return isinstance(statement, ast.Assert)


def _is_pure(expression: ast.AST) -> bool:
    """Tell whether an expression stores nothing, and calls only functions that have no effect."""
    nodes = list(ast.walk(expression))
    functions = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
    return not any(isinstance(node, ast.NamedExpr | ast.Lambda) for node in nodes) and all(
        _PURE_FUNCTIONS.fullmatch(name) or name.rpartition(".")[2] in _PURE_NAMES for name in functions
    )


@cache
def _caught_lines(file: str) -> set[int]:
    """Find the lines inside a `try` or a `with` that might swallow an exception."""
    lines = set[int]()
    for node in _nodes_of(file):
        if isinstance(node, ast.Try | ast.TryStar):
            passes = all(_always_raises(each.body) for each in node.handlers) and not _jumps(node.finalbody)
        elif isinstance(node, ast.With):
            passes = all(_PASSING.search(ast.unparse(item)) for item in node.items)
        else:
            continue
        if not passes:
            lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return lines


def _always_raises(block: Sequence[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Raise) and not _jumps(block)


def _jumps(block: Sequence[ast.stmt]) -> bool:
    nodes = (node for statement in block for node in ast.walk(statement))
    return any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in nodes)


def _own_lines(statements: Iterable[ast.stmt]) -> set[int]:
    """Collect the lines of these statements, without those of the blocks in them."""
    lines = set[int]()
    for each in statements:
        end = each.body[0].lineno if hasattr(each, "body") else (each.end_lineno or each.lineno) + 1
        lines.update((each.lineno, *range(each.lineno, end)))
    return lines


@cache
def _nodes_of(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # The file has changed since it was imported.
        return []


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
