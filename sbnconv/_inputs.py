"""The `--input` option: `[NAME=]1x3x224x224[:dtype]`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sbnconv._errors import SbnconvError

# Positional and keyword arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]

_DTYPES = (
    *("float16", "bfloat16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "bool"),
)
_TORCH_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "int": "int32", "long": "int64"}
_SYNTAX = re.compile(r"(?:(?P<name>.+)=)?(?P<shape>[0-9]+(?:[x,][0-9]+)*)(?::(?P<dtype>[\w.]+))?")


@dataclass(frozen=True)
class InputSpec:
    """One input of a model. Without a dtype it takes the model's own."""

    shape: tuple[int, ...]
    name: str | None = None
    dtype: str | None = None

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{self.name + '=' if self.name else ''}{shape}{':' + self.dtype if self.dtype else ''}"


def parse_input(text: str) -> InputSpec:
    match = _SYNTAX.fullmatch(text.replace(" ", ""))
    if not match:
        raise SbnconvError(
            f"--input {text!r} is not a shape. Write it as [NAME=]SHAPE[:dtype], "
            "such as 1x3x224x224 or ids=1x128:int64."
        )
    shape = tuple(int(size) for size in re.split("[x,]", match["shape"]))
    if 0 in shape:
        raise SbnconvError(f"--input {text!r} is empty. Make every size at least 1.")
    dtype = match["dtype"] and match["dtype"].removeprefix("torch.")
    dtype = _TORCH_ALIASES.get(dtype, dtype)
    if dtype and dtype not in _DTYPES:
        raise SbnconvError(f"--input {text!r} has an unknown dtype. Use one of {', '.join(_DTYPES)}.")
    return InputSpec(shape, match["name"], dtype)


def as_call(example_inputs: object) -> Call:
    """The arguments of a call, from one input, a tuple or list of inputs, or a dict of keyword inputs."""
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return (tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)), {}
