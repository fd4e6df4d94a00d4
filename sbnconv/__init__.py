"""Convert, fold and audit the BatchNorm layers of PyTorch models and checkpoints.

Importing this package does not import torch. The layers are in `sbnconv.nn`.
"""

import importlib as _importlib
import os as _os
import typing as _typing

if _typing.TYPE_CHECKING:
    from sbnconv._audit import audit
    from sbnconv._convert import convert
    from sbnconv._errors import SbnconvError
    from sbnconv._export import export_onnx
    from sbnconv._export.to_torch import fold
    from sbnconv._recalibrate import recalibrate
    from sbnconv._report import Finding, Report

# onnxruntime reads this once, as it is imported, and the caller may import it before we do.
_os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
__all__ = ["Finding", "Report", "SbnconvError", "audit", "convert", "export_onnx", "fold", "recalibrate"]

_HOMES = {
    "Finding": "_report",
    "Report": "_report",
    "SbnconvError": "_errors",
    "audit": "_audit",
    "convert": "_convert",
    "export_onnx": "_export",
    "fold": "_export.to_torch",
    "recalibrate": "_recalibrate",
}


def __getattr__(name: str) -> object:
    if name == "nn":
        return _importlib.import_module("sbnconv.nn")
    if name in _HOMES:
        return getattr(_importlib.import_module(f"sbnconv.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'sbnconv' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
