"""Export to ONNX: trace, fold, verify, write. torch is imported only for a torch model."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sbnconv._checkpoint import is_onnx_file
from sbnconv._errors import SbnconvError
from sbnconv._export.from_onnx import export_onnx_file
from sbnconv._export.options import ExportOptions
from sbnconv._export.pipeline import VerificationFailed
from sbnconv._load_options import LoadOptions
from sbnconv._output import check_destination, default_output
from sbnconv._report import Report

if TYPE_CHECKING:
    import torch

__all__ = ["ExportOptions", "VerificationFailed", "export_file", "export_onnx"]


def export_onnx(
    model: "torch.nn.Module", example_inputs: Any, path: str | os.PathLike[str], fold: bool = True
) -> Report:
    """Write `model` as an ONNX file with BatchNorm folded away, if that file matches the model.

    The model is exported in eval mode, on the CPU and with a dynamic batch if it can take one. It is
    left as it was, but must not be used by another thread meanwhile.

    Args:
        model: Any module, also inside DataParallel, DistributedDataParallel or `torch.compile`.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. The first axis is
            the batch.
        path: The file to write. An existing one is replaced, but only by a verified one.
        fold: With False, BatchNorm layers stay in the graph.

    Returns:
        A report whose `layers` say what each layer was folded into, or why it was kept.

    Raises:
        SbnconvError: The model cannot be exported, or the graph does not match it. In the second case
            the error has a `report`.
    """
    from sbnconv._export.from_torch import export_live

    destination = Path(path)
    check_destination(destination, force=True)
    return export_live(model, example_inputs, destination, ExportOptions(fold=fold, force=True))


def export_file(path: Path, output: Path | None, load: LoadOptions, options: ExportOptions) -> Report:
    """The `export` command. A failed check raises `VerificationFailed`."""
    is_onnx = is_onnx_file(path)
    destination = output or default_output(path, ".folded" if is_onnx else "", ".onnx")
    if output is None and destination == path:
        raise SbnconvError("it is named like an ONNX file but is not one. Name the output with -o.")
    check_destination(destination, force=options.force)
    if not is_onnx:
        from sbnconv._export.from_torch import export_loaded
        from sbnconv._load import load_model

        return export_loaded(load_model(path, load), path, destination, options)
    if load.model or load.model_args or load.key:
        raise SbnconvError("it is an ONNX graph already, so --model, --model-arg and --key do not apply.")
    return export_onnx_file(path, destination, options)
