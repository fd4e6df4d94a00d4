"""Export to ONNX: trace, fold, verify, write. torch is imported only for a torch model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sbnconv._caller import option, user_path
from sbnconv._checkpoint import is_onnx_file
from sbnconv._errors import SbnconvError
from sbnconv._export.options import ExportOptions, parse_outputs, parse_precision
from sbnconv._output import Destination, default_output
from sbnconv._report import Report
from sbnconv._source import Source

if TYPE_CHECKING:
    import torch

__all__ = ["ExportOptions", "export_file", "export_onnx", "parse_outputs", "parse_precision"]

# Whatever opens a file of one of these names would not take it for ONNX.
_OTHER_SUFFIXES = (
    *(".pt", ".pth", ".pt2", ".th", ".jit", ".ckpt", ".bin", ".safetensors"),
    *(".pkl", ".pickle", ".tar", ".zip", ".gz"),
    *(".npy", ".npz", ".json", ".py", ".torchscript", ".ptl", ".pte", ".ort", ".tflite", ".engine", ".h5"),
)


def export_onnx(
    model: "torch.nn.Module",
    example_inputs: Any,
    path: str | os.PathLike[str],
    fold: bool = True,
    *,
    opset: int | None = None,
    static: bool = False,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    inputs: str | Sequence[object] | None = None,
    data: Any = None,
    normalize: str | None = None,
    precision: "str | torch.dtype | None" = None,
    outputs: str | Sequence[str] | Mapping[str, str] | None = None,
) -> Report:
    """Write `model` as an ONNX file with BatchNorm folded away, if that file matches the model.

    The model is exported in eval mode, on the CPU and with a dynamic batch if it can take one. It is
    left as it was, but must not be used by another thread meanwhile.

    Args:
        model: Any module, also inside DataParallel, DistributedDataParallel or `torch.compile`.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. The first axis is
            the batch. They are always among the inputs compared. None leaves it to `inputs` or `data`.
        path: The file to write. An existing one is replaced, but only by a verified one.
        fold: With False, BatchNorm layers stay in the graph.
        opset: The ONNX opset, from 9 on. By default torch chooses.
        static: Fixes the batch size at the example's.
        dynamic_axes: Axes that may vary, by the name of the input: `{"x": {2: "height", 3: "width"}}`.
            If one cannot be, the export fails.
        inputs: Shapes as `--input` takes them, such as "Nx3xHxW", or a list with one for each input.
        data: Real inputs to compare on: a tensor, a tuple or dict of tensors, a DataLoader or other
            iterable of batches, or the path of a file of tensors or of a folder of images.
        normalize: How pixels become numbers, as `--normalize` takes it. The file's metadata records it.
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
    from sbnconv._export.from_torch import export_torch_model

    if isinstance(model, str | os.PathLike):
        raise SbnconvError("export_onnx takes a model in memory. For a file, run `sbnconv export`.")
    source = Source.of(model, inputs=inputs, data=data, normalize=normalize, example=example_inputs)
    options = ExportOptions(
        static=static,
        opset=opset,
        precision=parse_precision(precision),
        outputs=parse_outputs(outputs),
        fold=fold,
    )
    destination = Destination(_named_for_onnx(user_path(path)), source, force=True)
    return export_torch_model(source, destination, options, dynamic_axes)


def export_file(source: Source, output: Path | None, options: ExportOptions, *, force: bool) -> Report:
    """Run the `export` command. A failed check raises `VerificationFailed`."""
    path = source.target
    is_onnx = is_onnx_file(path)
    written = output or default_output(path, ".folded" if is_onnx else "", ".onnx")
    if output is None and written == path:
        raise SbnconvError("it is named like an ONNX file but is not one. Name the output with -o.")
    destination = Destination(_named_for_onnx(written), source, force=force, in_place=is_onnx)
    if is_onnx:
        from sbnconv._export.from_onnx import export_onnx_file

        return export_onnx_file(source, destination, options)
    from sbnconv._export.from_torch import export_torch_model

    return export_torch_model(source, destination, options)


def _named_for_onnx(path: Path) -> Path:
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise SbnconvError(
            f"the output {path} is named like another format, but would be ONNX. End its name with .onnx, "
            f"or {option('pass --torch', 'call sbnconv.fold')} for a PyTorch model."
        )
    return path
