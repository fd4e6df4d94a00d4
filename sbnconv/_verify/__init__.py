"""Compares two runners on the same cases, up to measured rounding noise. Imports neither torch nor ONNX."""

from sbnconv._verify.cases import (
    CALLERS_EXAMPLE,
    Case,
    FixedAxis,
    OutputsChanged,
    case_at,
    make_cases,
    most_informative,
)
from sbnconv._verify.check import OutputCheck, Verdict, VerificationFailed

__all__ = [
    "CALLERS_EXAMPLE",
    "Case",
    "FixedAxis",
    "OutputCheck",
    "OutputsChanged",
    "Verdict",
    "VerificationFailed",
    "case_at",
    "make_cases",
    "most_informative",
]
