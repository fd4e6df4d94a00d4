"""The `--input` option, `[NAME=]SHAPE[:dtype]`, and the example inputs of a Python caller."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sbnconv._caller import option
from sbnconv._errors import SbnconvError

# Positional and keyword arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]

_DTYPES = {
    "float16": ("half", "fp16", "f16"),
    "bfloat16": ("bf16",),
    "float32": ("float", "fp32", "f32", "single"),
    "float64": ("double", "fp64", "f64"),
    "int8": ("i8",),
    "int16": ("short", "i16"),
    "int32": ("int", "i32"),
    "int64": ("long", "i64"),
    "uint8": ("byte", "u8"),
    "bool": ("boolean",),
}
_BRACKETED = re.compile(r"(?:torch\.size\s*)?[\[(](.*)[\])]", re.IGNORECASE)
# As in 1x3, 1 * 3 and, pasted from a paper, with a multiplication sign.
_TIMES = r"\s*[xX*\u00d7]\s*"
_NUMBERS = re.compile(rf"-?\d+(?:{_TIMES}-?\d+)*", re.ASCII)
_AXIS_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_ANY_SIZE = ("-1", "?", "none")
_BATCH_NAMES = ("batch", "n", "b", "bs", "batch_size")


@dataclass(frozen=True)
class InputSpec:
    """One input of a model. A name in its shape is a dynamic axis. Without a dtype it has the model's."""

    shape: tuple[int | str, ...]
    name: str | None = None
    dtype: str | None = None

    def __str__(self) -> str:
        text = "x".join(map(str, self.shape)) or "[]"
        if any("x" in name.lower() for name in self.dynamic_axes.values()):
            text = ",".join(map(str, self.shape))
        if self.name:
            text = f"{self.name}={text}"
        return f"{text}:{self.dtype}" if self.dtype else text

    @property
    def dynamic_axes(self) -> dict[int, str]:
        return {axis: size for axis, size in enumerate(self.shape) if isinstance(size, str)}

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """The shape, given the size of each dynamic axis by its name."""
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)

    def at(self, sizes: Mapping[str, int]) -> "InputSpec":
        return replace(self, shape=self.shape_at(sizes))


def parse_inputs(given: str | Sequence[object] | None) -> tuple[InputSpec, ...]:
    """Read every `--input` of a command. In Python a shape may be a tuple, and one needs no list."""
    if isinstance(given, str | int) or (given and any(isinstance(each, int) for each in given)):
        given = [given]
    texts = (str(each).replace("'", "") for each in given or ())
    specs = tuple(parse_input(text, position) for position, text in enumerate(texts))
    # One input may have no columns, as a table without categories has.
    if specs and (all(0 in spec.shape for spec in specs) or any(spec.shape[:1] == (0,) for spec in specs)):
        empty = next(spec for spec in specs if 0 in spec.shape)
        raise SbnconvError(f"{option('--input', 'inputs')} {empty} is empty. Make every size at least 1.")
    return specs


def parse_input(text: str, position: int = 0) -> InputSpec:
    """`position` counts the inputs before this one, so that each `-1` gets a name of its own."""
    given = option(f"--input {text!r}", f"inputs={text!r}")
    name, _, rest = text.rpartition("=")
    written, colon, suffix = rest.partition(":")
    if not name and colon and len(_sizes(suffix)) > 1:  # images:1x3x640x640, as trtexec has it
        name, (written, colon, suffix) = written, suffix.partition(":")
    dtype = dtype_named(suffix)
    if colon and dtype is None:
        raise SbnconvError(f"{given} has an unknown dtype. Use one of {', '.join(_DTYPES)}.")
    name = name.strip()
    shape: list[int | str] = []
    for axis, size in enumerate(_sizes(written)):
        if size.lower() in _ANY_SIZE:
            shape.append(default_axis_name(name or f"input{position or ''}", axis))
        elif size.isascii() and size.isdigit():
            shape.append(int(size))
        elif _AXIS_NAME.fullmatch(size):
            shape.append(size)
        else:
            raise SbnconvError(
                f"{given} is not a shape. Write it as [NAME=]SHAPE[:dtype], such as 1x3x224x224, "
                "Nx3xHxW, ids=1x128:int64 or, where a name has an x in it, 1,max_length."
            )
    return InputSpec(tuple(shape), name or None, dtype)


def _sizes(text: str) -> list[str]:
    """The words of a shape. With commas, or with spaces alone, an x may be part of a name."""
    text = text.strip()
    while match := _BRACKETED.fullmatch(text):
        text = match[1].strip().removesuffix(",")
        if not text:
            return []
    if "," in text:
        words = [word.strip() for word in text.split(",")]
    elif " " in text and not re.search(rf"[\d ]{_TIMES}[\d ]|\*", text):
        words = text.split()
    else:
        return re.split(r"\s*\*\s*" if "*" in text else _TIMES, text)
    return [
        size for word in words for size in (re.split(_TIMES, word) if _NUMBERS.fullmatch(word) else [word])
    ]


def dtype_named(text: str) -> str | None:
    """`float16` for `half`, `FP16` or `torch.float16`."""
    text = text.strip().lower().rpartition(".")[2]
    return next((dtype for dtype, aliases in _DTYPES.items() if text in (dtype, *aliases)), None)


def default_axis_name(input_name: str, axis: int) -> str:
    """For an axis that is to be dynamic, but was given no name."""
    stem = re.sub(r"\W+", "_", input_name)
    return "batch" if axis == 0 else f"{stem}_dim{axis}"


def batch_axis_name(specs: Iterable[InputSpec]) -> str | None:
    """Find the batch: a dynamic first axis that is called so, or else that of an image or a volume."""
    leading = [(spec.dynamic_axes[0], len(spec.shape)) for spec in specs if 0 in spec.dynamic_axes]
    for usual in _BATCH_NAMES:
        for name, _ in leading:
            if name.lower() == usual:
                return name
    return next((name for name, ndim in leading if ndim in (4, 5)), None)


def as_call(example_inputs: object) -> Call:
    """The arguments of a call, from one input, a tuple or list of inputs, or a dict of keyword inputs."""
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    return (example_inputs,), {}
