"""What the user said about a model and its inputs, checked once. Imports neither torch nor numpy."""

import ast
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sbnconv._caller import option, user_path
from sbnconv._errors import SbnconvError
from sbnconv._question import Unknown

# Positional and keyword arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]

# The `--model` that accepts the recognised architecture, unchanged.
AUTO = "auto"

_CALLABLE = re.compile(r"(.+\.py|[A-Za-z_][\w.]+)::?([A-Za-z_]\w*)")
_CODE_FILE = re.compile(r"(.+\.py)(?::.*)?")
_LITERALS = {"true": "True", "false": "False"}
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
_BRACKETS_AND_COMMAS = str.maketrans("()[],", "     ")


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
        """Work out the shape, given the size of each dynamic axis by its name."""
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
    """Read `[NAME=]SHAPE[:dtype]`. `position` counts earlier inputs, so that each `-1` has its own name."""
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
    """Split a shape into its words. With commas, or with spaces alone, an x may be part of a name."""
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
    split = (re.split(_TIMES, word) if _NUMBERS.fullmatch(word) else [word] for word in words)
    return [size for sizes in split for size in sizes]


def dtype_named(text: str) -> str | None:
    """Give `float16` for `half`, `FP16` or `torch.float16`."""
    text = text.strip().lower().rpartition(".")[2]
    return next((dtype for dtype, aliases in _DTYPES.items() if text in (dtype, *aliases)), None)


def default_axis_name(input_name: str, axis: int) -> str:
    """Name an axis that is to be dynamic, but was given no name."""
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
    """Make a call from one input, a tuple or list of inputs, or a dict of keyword inputs."""
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    return (example_inputs,), {}


@dataclass(frozen=True)
class Normalization:
    """`(pixel / white - mean) / std`, with one number for all channels or one for each."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    name: str | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, text: str) -> "Normalization":
        """Read a usual name, or `MEAN/STD`. Large numbers, as in `0/255`, are on the scale of 0 to 255."""
        if not isinstance(text, str):  # In Python, people write `(mean, std)`.
            text = "/".join(map(str, text)) if isinstance(text, tuple | list) else str(text)
        for usual in USUAL_NORMALIZATIONS:
            if "".join(text.lower().split()).strip("()[]") == usual.name:
                return usual
        given = option(f"--normalize {text!r}", f"normalize={text!r}")
        try:
            sides = text.translate(_BRACKETS_AND_COMMAS).split("/")
            mean, std = (tuple(map(float, side.split())) for side in sides)
        except ValueError:
            mean = std = ()
        if not (mean and std):
            raise SbnconvError(
                f"{given} is not understood. Write {', '.join(map(str, USUAL_NORMALIZATIONS))}, or MEAN/STD "
                "such as 0.5,0.5,0.5/0.25,0.25,0.25."
            )
        if not all(map(math.isfinite, (*mean, *std))) or min(std) <= 0:
            raise SbnconvError(f"{given} needs finite numbers, and a STD above zero.")
        return cls(mean, std)._scaled(1 / 255) if _is_in_levels(mean, std) else cls(mean, std)

    def __str__(self) -> str:
        """Spell it as `--normalize` takes it."""
        usual = next((each.name for each in USUAL_NORMALIZATIONS if each == self), None)
        shown = self._scaled(255) if _is_in_levels(self.mean, self.std) else self
        return usual or "/".join(",".join(f"{n:.7g}" for n in side) for side in (shown.mean, shown.std))

    def _scaled(self, factor: float) -> "Normalization":
        return Normalization(tuple(n * factor for n in self.mean), tuple(n * factor for n in self.std))


def _is_in_levels(mean: Sequence[float], std: Sequence[float]) -> bool:
    return max(mean) > 1 or min(std) > 10


IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "imagenet")
USUAL_NORMALIZATIONS = (
    IMAGENET,
    Normalization((0.0,), (1.0,), "0..1"),
    Normalization((0.5,), (0.5,), "-1..1"),
    Normalization((0.0,), (1 / 255,), "0..255"),
)


@dataclass(frozen=True)
class InputConfig:
    """What a config, or a model's library, says about its first input.

    Attributes:
        shape: Of one sample, with its batch axis.
        normalization: Of an image's pixels. Beside a processor, only if that does exactly this.
        processor: The library's own preparation. Takes a Pillow image and whether to resize it, and gives
            an array of channels x height x width.
        class_names: Of the outputs, in order.
        is_saved: It was saved with these very weights, so it is known. Otherwise it only proposes.
    """

    shape: tuple[int, ...] | None = None
    normalization: Normalization | None = None
    processor: Callable[[Any, bool], Any] | None = None
    class_names: Sequence[str] = ()
    is_saved: bool = False


@dataclass(frozen=True, eq=False)
class Source:
    """The part of a call that every job shares.

    Attributes:
        target: A path, or a live object such as a module.
        model: How to build the model for a file of weights, as `--model` spells it.
        model_args: Keyword arguments for its constructor.
        key: Which weights to take from a file with several.
        trust: Whether the file's own code may be imported and run.
        inputs: Each `--input`.
        data: A path, `file.py:callable`, a tensor, a tuple or dict of them, a Dataset, or batches.
        normalize: How pixels become numbers.
        metric: A function of the model that says how good it is, or `file.py:callable`.
        example: A Python caller's example inputs.
    """

    target: Any
    model: str | None = None
    model_args: Mapping[str, object] = field(default_factory=dict)
    key: str | None = None
    trust: bool = False
    inputs: tuple[InputSpec, ...] = ()
    data: object = None
    normalize: Normalization | None = None
    metric: Callable[[Any], Any] | str | None = None
    example: object = None

    @classmethod
    def of(
        cls,
        target: object,
        *,
        model_args: Mapping[str, object] | Iterable[str] | None = None,
        inputs: str | Sequence[object] | None = None,
        normalize: str | None = None,
        **others: Any,
    ) -> "Source":
        """Read the attributes as users write them, and refuse what is wrong before anything is loaded."""
        source = cls(
            user_path(target) if isinstance(target, str | os.PathLike) else target,
            model_args=_parse_model_args(model_args or ()),
            inputs=parse_inputs(inputs),
            normalize=None if normalize is None else Normalization.parse(normalize),
            **others,
        )
        data, metric = source.data, source.metric
        if not (metric is None or callable(metric) or _CALLABLE.fullmatch(str(metric))):
            given = option(f"--metric {metric}", f"metric={metric}")
            raise SbnconvError(f"{given} does not name a function. Write it like evaluate.py:accuracy.")
        if source.path is None and (source.model is not None or model_args):
            raise SbnconvError("model= and model_args= build a model for a file. This one is built already.")
        if (path := source.data_path) is not None:
            if not os.path.exists(path):  # noqa: PTH110 (never raises)
                raise SbnconvError(f"the data {data} does not exist. Check the path.")
            if path.suffix == ".py":
                flag = option("--data ", "data=")
                raise SbnconvError(f"{flag}{data} does not say what to call. Write {data}:NAME.")
        return source

    @property
    def path(self) -> Path | None:
        """None for a live object."""
        return self.target if isinstance(self.target, Path) else None

    @property
    def data_path(self) -> Path | None:
        """The file or folder that `data` names, if it names one."""
        if not isinstance(self.data, str | os.PathLike):
            return None
        path = user_path(self.data)
        return None if _CALLABLE.fullmatch(str(self.data)) and not os.path.lexists(path) else path

    @property
    def data_callable(self) -> tuple[str, str] | None:
        """The file or module, and the name in it, if `data` is `file.py:callable`."""
        parts = _CALLABLE.fullmatch(self.data) if isinstance(self.data, str) else None
        return (parts[1], parts[2]) if parts and self.data_path is None else None

    @property
    def files(self) -> list[Path]:
        """The files and folders that were named. No output may replace one, or anything in one."""
        named = (each for each in (self.model, self.data, self.metric) if isinstance(each, str))
        code = (user_path(parts[1]) for parts in map(_CODE_FILE.fullmatch, named) if parts)
        return [path for path in (self.path, self.data_path, *code) if path is not None]

    def answered(self, unknowns: Iterable[Unknown]) -> "Source":
        """Return this source as if each proposal had been given."""
        values: dict[str, list[str]] = {}
        for unknown in unknowns:
            if unknown.proposal is not None:
                flag, value = unknown.words
                values.setdefault(flag, []).append(value)
        scaling = values.get("--normalize")
        return replace(
            self,
            model=values.get("--model", [self.model])[-1],
            model_args={**self.model_args, **_parse_model_args(values.get("--model-arg", ()))},
            key=values.get("--key", [self.key])[-1],
            inputs=parse_inputs(values.get("--input")) or self.inputs,
            normalize=Normalization.parse(scaling[-1]) if scaling else self.normalize,
        )

    def command(self, name: str, *words: str) -> list[str]:
        """Spell out a command on this source's file, with `words` at its end.

        It never gains `--trust`, so that a line to paste runs no code that this call kept from running.
        """
        assert self.path is not None
        flags = [("--key", self.key), ("--model", self.model)]
        flags += [("--model-arg", f"{argument}={value!r}") for argument, value in self.model_args.items()]
        if name != "convert":
            flags += [("--data", str(self.data) if isinstance(self.data, str | os.PathLike) else None)]
            flags += [("--normalize", str(self.normalize) if self.normalize else None)]
        if name in ("audit", "recalibrate") and isinstance(self.metric, str):
            flags += [("--metric", self.metric)]
        flags += [("--input", str(spec)) for spec in self.inputs]
        given = [word for flag, value in flags if value is not None for word in (flag, value)]
        path = f"./{self.path}" if str(self.path).startswith("-") else str(self.path)
        return ["sbnconv", name, path, *given, *(["--trust"] if self.trust else []), *words]


def _parse_model_args(given: Mapping[str, object] | Iterable[str]) -> dict[str, object]:
    """Read each `NAME=VALUE`, where the value is a Python literal, or else a string."""
    if isinstance(given, Mapping):
        return dict(given)
    arguments: dict[str, object] = {}
    for text in [given] if isinstance(given, str) else given:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and name.isidentifier()):
            flag = option("--model-arg", "model_args")
            raise SbnconvError(f"{flag} {text!r} is not NAME=VALUE. Write it like num_classes=10.")
        try:
            # As a string, "false" would be true.
            arguments[name] = ast.literal_eval(_LITERALS.get(value.lower(), value))
        except (ValueError, SyntaxError, TypeError):
            arguments[name] = value
    return arguments
