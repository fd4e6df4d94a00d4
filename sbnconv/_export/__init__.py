"""Export to ONNX: trace, fold, verify, write. torch is imported only for a torch model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sbnconv._caller import user_path
from sbnconv._checkpoint import is_onnx_file
from sbnconv._data import DataOptions
from sbnconv._errors import SbnconvError
from sbnconv._export.from_onnx import export_onnx_file
from sbnconv._export.options import ExportOptions, parse_outputs, parse_precision
from sbnconv._export.pipeline import VerificationFailed
from sbnconv._load_options import LoadOptions
from sbnconv._output import Destination, default_output
from sbnconv._report import Report
from sbnconv._source import Source

if TYPE_CHECKING:
    import torch

__all__ = [
    "ExportOptions",
    "VerificationFailed",
    "export_file",
    "export_onnx",
    "parse_outputs",
    "parse_precision",
]


def export_onnx(
    model: "torch.nn.Module",
    example_inputs: Any,
    path: str | os.PathLike[str],
    fold: bool = True,
    *,
    opset: int | None = None,
    static: bool = False,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    data: Any = None,
    precision: "str | torch.dtype | None" = None,
    outputs: str | Sequence[str] | Mapping[str, str] | None = None,
) -> Report:
    """Write `model` as an ONNX file with BatchNorm folded away, if that file matches the model.

    The model is exported in eval mode, on the CPU and with a dynamic batch if it can take one. It is
    left as it was, but must not be used by another thread meanwhile.

    Args:
        model: Any module, also inside DataParallel, DistributedDataParallel or `torch.compile`.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. The first axis is
            the batch. They are always among the inputs compared.
        path: The file to write. An existing one is replaced, but only by a verified one.
        fold: With False, BatchNorm layers stay in the graph.
        opset: The ONNX opset, from 9 on. By default torch chooses.
        static: Fixes the batch size at the example's.
        dynamic_axes: Axes to keep open, by the name of the input: `{"x": {2: "height", 3: "width"}}`.
            If one cannot be, the export fails.
        data: Real inputs to compare on: a tensor, a tuple or dict of tensors, a DataLoader or other
            iterable of batches, or the path of a file of tensors or of a folder of images.
        precision: "float32" or "float16", for the file's weights, inputs and outputs. By default the
            model's own.
        outputs: The outputs to keep, in order, each as "OLD" or "NEW=OLD"; or a dict `{NEW: OLD}`.

    Returns:
        A report whose `layers` say what each layer was folded into, or why it was kept. Its
        `verification.unchecked` names any output that the comparison could say nothing about.

    Raises:
        SbnconvError: The model cannot be exported, or the graph does not match it. In the second case
            the error has a `report`.
    """
    from sbnconv._export.from_torch import export_live

    options = ExportOptions(
        data=DataOptions.of(data),
        static=static,
        opset=opset,
        precision=parse_precision(precision),
        outputs=parse_outputs(outputs),
        fold=fold,
        force=True,
    )
    destination = Destination(user_path(path), Source(model, data=data), force=True)
    return export_live(model, example_inputs, dynamic_axes, destination, options)


def export_file(source: Source, output: Path | None, load: LoadOptions, options: ExportOptions) -> Report:
    """The `export` command. A failed check raises `VerificationFailed`."""
    path = source.target
    is_onnx = is_onnx_file(path)
    written = output or default_output(path, ".folded" if is_onnx else "", ".onnx")
    if output is None and written == path:
        raise SbnconvError("it is named like an ONNX file but is not one. Name the output with -o.")
    destination = Destination(written, source, force=options.force, in_place=is_onnx)
    if not is_onnx:
        from sbnconv._export.from_torch import export_loaded
        from sbnconv._model import load_model
        from sbnconv._question import Question

        loaded = load_model(source)
        if loaded.unknowns:
            raise Question(loaded.unknowns)
        return export_loaded(loaded, path, destination, options)
    if load.model or load.model_args or load.key:
        raise SbnconvError("it is an ONNX graph already, so --model, --model-arg and --key do not apply.")
    return export_onnx_file(path, destination, options)
