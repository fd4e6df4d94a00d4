"""What the user said about a model and its inputs, checked once. Imports neither torch nor numpy."""

from sbnconv._source.preprocessing import IMAGENET, USUAL_NORMALIZATIONS, InputConfig, Normalization
from sbnconv._source.source import AUTO, Source
from sbnconv._source.specs import (
    Call,
    InputSpec,
    as_call,
    batch_axis_name,
    default_axis_name,
    dtype_named,
    parse_inputs,
)

__all__ = [
    "AUTO",
    "IMAGENET",
    "USUAL_NORMALIZATIONS",
    "Call",
    "InputConfig",
    "InputSpec",
    "Normalization",
    "Source",
    "as_call",
    "batch_axis_name",
    "default_axis_name",
    "dtype_named",
    "parse_inputs",
]
