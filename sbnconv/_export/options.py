"""The choices that shape an export, and how they are read from what a user wrote."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._source import dtype_named
from sbnconv._text import listing

Precision = Literal["float32", "float16"]

# The check takes a few batches, so a loader need not be read to its end.
MAX_SAMPLES, MAX_DATA_BYTES = 256, 2**28


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The command's options of the same names. `outputs` has the new name of each to keep, by its old one."""

    static: bool = False
    opset: int | None = None
    precision: Precision | None = None
    outputs: Mapping[str, str] = field(default_factory=dict)
    fold: bool = True

    @property
    def becomes_half(self) -> bool:
        return self.precision == "float16"


def parse_precision(value: object) -> Precision | None:
    """Read a name such as `float16` or `fp16`, or torch's dtype."""
    if value is None:
        return None
    match dtype_named(str(value)):
        case "float32":
            return "float32"
        case "float16":
            return "float16"
    raise SbnconvError(f"{option('--precision', 'precision')} is {value}, but must be float32 or float16.")


def parse_outputs(value: str | Iterable[str] | Mapping[str, str] | None) -> dict[str, str]:
    """Read `[NEW=]OLD,...`, several such strings, or `{NEW: OLD}`, into `{OLD: NEW}`."""
    if value is None:
        return {}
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
    return {old: new for new, old in pairs}


def check_outputs(kept: Mapping[str, str], outputs: Sequence[str], inputs: Sequence[str]) -> None:
    """Refuse a choice of outputs that a model with these names cannot follow."""
    what = option("--outputs", "outputs")
    for old, new in kept.items():
        if old not in outputs:
            hint = " The new name comes first." if new in outputs else ""
            raise SbnconvError(
                f"{what} names {old!r}, but the model's outputs are {listing(outputs, 20)}.{hint}"
            )
        if new in inputs and new != old:
            raise SbnconvError(f"{what} would name an output {new}, as an input is. Choose another.")
