"""The choices that shape an export, and how they are read from what a user wrote."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sbnconv._caller import option
from sbnconv._data import DataOptions
from sbnconv._errors import SbnconvError
from sbnconv._source import InputSpec, dtype_named
from sbnconv._text import listing

Precision = Literal["float32", "float16"]


@dataclass(frozen=True)
class OutputSpec:
    """An output to keep: what the model calls it, and what the file will."""

    name: str
    new_name: str


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The fields are the command's options of the same names."""

    inputs: tuple[InputSpec, ...] = ()
    data: DataOptions | None = None
    static: bool = False
    opset: int | None = None
    precision: Precision | None = None
    outputs: tuple[OutputSpec, ...] = ()
    fold: bool = True
    force: bool = False

    @property
    def rounded_to(self) -> type[np.float16] | None:
        """The type whose rounding the check must allow for, if the original may be more exact."""
        return np.float16 if self.precision == "float16" else None


def parse_precision(value: object) -> Precision | None:
    """From a name such as `float16` or `fp16`, or from torch's dtype."""
    if value is None:
        return None
    match dtype_named(str(value)):
        case "float32":
            return "float32"
        case "float16":
            return "float16"
    raise SbnconvError(f"{option('--precision', 'precision')} is {value}, but must be float32 or float16.")


def parse_outputs(value: str | Iterable[str] | Mapping[str, str] | None) -> tuple[OutputSpec, ...]:
    """From `[NEW=]OLD,...`, from several such strings, or from `{NEW: OLD}`."""
    if value is None:
        return ()
    if isinstance(value, Mapping):
        pairs = [(str(new), str(old)) for new, old in value.items()]
    else:
        text = value if isinstance(value, str) else ",".join(map(str, value))
        items = [item.split("=", 1) for item in text.split(",") if item.strip()]
        pairs = [(item[0].strip(), item[-1].strip()) for item in items]
    what = option("--outputs", "outputs")
    if not pairs or not all(new and old for new, old in pairs):
        example = option("logits,mask=output_1", '["logits", "mask=output_1"]')
        raise SbnconvError(f"{what} lacks a name. Write each as OLD or NEW=OLD, as in {example}.")
    for names in zip(*pairs, strict=True):
        if twice := [name for name in names if names.count(name) > 1]:
            raise SbnconvError(f"{what} names {twice[0]} twice. Give each output once.")
    return tuple(OutputSpec(old, new) for new, old in pairs)


def chosen_outputs(
    specs: Sequence[OutputSpec], outputs: Sequence[str], inputs: Sequence[str]
) -> dict[str, str]:
    """The new name of each output to keep, in the file's order, given the names that the model has."""
    what = option("--outputs", "outputs")
    for spec in specs:
        if spec.name not in outputs:
            hint = " The new name comes first." if spec.new_name in outputs else ""
            raise SbnconvError(
                f"{what} names {spec.name!r}, but the model's outputs are {listing(outputs, 20)}.{hint}"
            )
        if spec.new_name in inputs and spec.new_name != spec.name:
            raise SbnconvError(
                f"{what} would name an output {spec.new_name}, as an input is. Choose another."
            )
    return {spec.name: spec.new_name for spec in specs} or {name: name for name in outputs}
