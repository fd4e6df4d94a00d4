"""The choices that shape an export."""

from dataclasses import dataclass

from sbnconv._inputs import InputSpec


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The fields are the command's options of the same names."""

    inputs: tuple[InputSpec, ...] = ()
    static: bool = False
    opset: int | None = None
    fold: bool = True
    force: bool = False
