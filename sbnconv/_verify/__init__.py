"""Compares two runners on the same cases, up to measured rounding noise. Never imports torch."""

from sbnconv._verify.case import Case, has_nan
from sbnconv._verify.cases import FixedAxis, make_cases, most_informative, with_sizes
from sbnconv._verify.check import OutputCheck, Verdict
from sbnconv._verify.onnx_runner import OnnxRunner

__all__ = [
    "Case",
    "FixedAxis",
    "OnnxRunner",
    "OutputCheck",
    "Verdict",
    "has_nan",
    "make_cases",
    "most_informative",
    "with_sizes",
]
