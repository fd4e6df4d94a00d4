"""Compares two runners on the same cases, up to measured rounding noise. Never imports torch."""

from sbnconv._verify.cases import Case, has_nan, make_cases, with_sizes
from sbnconv._verify.check import OutputCheck, Verdict
from sbnconv._verify.onnx_runner import OnnxRunner

__all__ = ["Case", "OnnxRunner", "OutputCheck", "Verdict", "has_nan", "make_cases", "with_sizes"]
