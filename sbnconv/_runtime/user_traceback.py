"""Finds the line of the user's code behind an error from deep inside torch."""

import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from sbnconv._errors import describe

_NOT_THE_MODEL = {
    "torch",
    "sbnconv",
    "onnxscript",
    "onnx_ir",
    "onnx",
    "sympy",
    "numpy",
    "typing_extensions.py",
}
_FRAME = re.compile(r'File "([^"<][^"]*)", line (\d+), in \S+\n\s*(.*)')
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_PACKAGES = {Path(torch.__file__).parents[1], Path(__file__).parents[2]}

_NEED_VALUES = ("GuardOnDataDependentSymNode", "DataDependentOutputException")


class SourceLine(NamedTuple):
    file: str
    number: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number} (`{self.code}`)" if self.code else f"{self.file}:{self.number}"


def explain(error: BaseException) -> str:
    """`RuntimeError: what went wrong, at model.py:12 (y = f(x))`, from the error at the root of the chain."""
    chain = _chain(error)
    if is_data_dependence(error):
        what = "the code's path depends on the values in a tensor, which a graph cannot record"
    else:
        what = _script_error(chain[-1]) or describe(chain[-1]).rstrip(". ")
    for each in reversed(chain):
        if lines := [line for line in _lines(each) if is_users(line.file)]:
            return f"{what}, at {lines[-1]}"
    return what


def is_data_dependence(error: BaseException) -> bool:
    """Whether torch.export failed because the code needs the values in a tensor."""
    return type(_chain(error)[-1]).__name__ in _NEED_VALUES


def users_line(frame: FrameType | None) -> SourceLine | None:
    """The innermost line of the user's code that is running at `frame`."""
    for caller, number in traceback.walk_stack(frame):
        file = caller.f_code.co_filename
        if is_users(file):
            return SourceLine(file, number, linecache.getline(file, number).strip())
    return None


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    return chain


def _script_error(error: BaseException) -> str | None:
    """TorchScript puts the cause last, after two tracebacks."""
    text = str(error).strip()
    return text.splitlines()[-1][:300].rstrip(". ") if "TorchScript interpreter" in text else None


def _lines(error: BaseException) -> Iterator[SourceLine]:
    """Outermost first. After capture the user's code is gone, but the node at fault remembers it."""
    for summary in traceback.extract_tb(error.__traceback__):
        if not summary.filename.startswith("<"):
            yield SourceLine(summary.filename, summary.lineno or 0, summary.line or "")
    for frame, _ in traceback.walk_tb(error.__traceback__):
        node = frame.f_locals.get("node")
        if isinstance(node, torch.fx.Node):
            for file, number, code in _FRAME.findall(node.stack_trace or ""):
                yield SourceLine(file, int(number), code)


def is_users(filename: str) -> bool:
    """Whether a source file may hold a model's code, and is not part of Python or of what runs the model."""
    if filename.startswith("<"):
        return False
    file = Path(filename)
    for folder in _PACKAGES:
        if file.is_relative_to(folder) and file.relative_to(folder).parts[0] in _NOT_THE_MODEL:
            return False
    return not file.is_relative_to(_STANDARD_LIBRARY) or "site-packages" in file.parts
