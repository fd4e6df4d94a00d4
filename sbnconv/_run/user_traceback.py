"""Finds the line of the user's code behind an error from deep inside torch."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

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

Line = tuple[str, int, str]


def explain(error: BaseException) -> str:
    """`RuntimeError: what went wrong, at model.py:12 (y = f(x))`, from the error at the root of the chain."""
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    root = chain[-1]
    what = _data_dependence(root) or _script_error(root) or describe(root).rstrip(". ")
    for each in reversed(chain):
        lines = [line for line in _lines(each) if _is_users(Path(line[0]))]
        if lines:
            file, number, code = lines[-1]
            return f"{what}, at {file}:{number}" + (f" (`{code}`)" if code else "")
    return what


def _data_dependence(error: BaseException) -> str | None:
    if type(error).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException"):
        return "the code's path depends on the values in a tensor, which a graph cannot record"
    return None


def _script_error(error: BaseException) -> str | None:
    """TorchScript puts the cause last, after two tracebacks."""
    text = str(error).strip()
    return text.splitlines()[-1][:300].rstrip(". ") if "TorchScript interpreter" in text else None


def _lines(error: BaseException) -> Iterator[Line]:
    """Outermost first. After capture the user's code is gone, but the node at fault remembers it."""
    for summary in traceback.extract_tb(error.__traceback__):
        if not summary.filename.startswith("<"):
            yield summary.filename, summary.lineno or 0, summary.line or ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        node = frame.f_locals.get("node")
        if isinstance(node, torch.fx.Node):
            yield from (
                (file, int(number), code) for file, number, code in _FRAME.findall(node.stack_trace or "")
            )


def _is_users(file: Path) -> bool:
    for folder in _PACKAGES:
        if file.is_relative_to(folder) and file.relative_to(folder).parts[0] in _NOT_THE_MODEL:
            return False
    return not file.is_relative_to(_STANDARD_LIBRARY) or "site-packages" in file.parts
