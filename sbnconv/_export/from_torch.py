"""Exports a torch model: a caller's live one, or one loaded from a file."""

from pathlib import Path

import torch

from sbnconv._errors import SbnconvError
from sbnconv._export.attempts import export_first_that_works
from sbnconv._export.from_program import export_program
from sbnconv._export.model_inputs import guess_input, runner_for_call, runner_for_specs
from sbnconv._export.options import ExportOptions
from sbnconv._export.trace import check_opset
from sbnconv._inputs import InputSpec, as_call
from sbnconv._layers import find_layers, unwrap
from sbnconv._load import LoadedModel
from sbnconv._log import quiet
from sbnconv._report import FileReport, Report
from sbnconv._run import TorchRunner, example_tensors, preserved_state, tensors_of
from sbnconv._text import listing


def export_live(model: object, example_inputs: object, destination: Path, options: ExportOptions) -> Report:
    """`export_onnx`. The model is left as it was."""
    report = Report(command="export", input=FileReport(None, "module"))
    if isinstance(model, torch.export.ExportedProgram):
        return export_program(model, as_call(example_inputs), destination, options, report)
    if not isinstance(model, torch.nn.Module):
        raise SbnconvError(f"export_onnx needs a torch.nn.Module, not a {type(model).__name__}.")
    module = unwrap(model)
    with preserved_state(module, "cpu"):
        converted = _prepare(module, report)
        original = runner_for_call(module, as_call(example_inputs))
        if torch.float64 in converted:
            original = TorchRunner(module, original.arguments.in_float32())
        return _export_module(original, destination, options, report)


def export_loaded(loaded: LoadedModel, path: Path, destination: Path, options: ExportOptions) -> Report:
    """The command, on the model that was loaded from `path`."""
    check_opset(options.opset)
    report = Report(
        command="export",
        input=FileReport(str(path), loaded.format),
        devices=loaded.devices,
        notes=loaded.notes,
    )
    if isinstance(program := loaded.module, torch.export.ExportedProgram):
        call = example_tensors(program, options.inputs) if options.inputs else program.example_inputs
        return export_program(program, call, destination, options, report)
    module = unwrap(loaded.module)
    _prepare(module, report)
    specs = options.inputs
    if not specs and loaded.input_shape:
        specs = (InputSpec(loaded.input_shape),)
        report.notes.append(f"The input, {specs[0]}, is from the model's config. --input sets another.")
    elif not specs:
        specs = (guess_input(module),)
        report.notes.append(f"The input, {specs[0]}, was guessed from the first layer. --input sets another.")
    return _export_module(runner_for_specs(module, specs), destination, options, report)


def _prepare(module: torch.nn.Module, report: Report) -> set[torch.dtype]:
    """Eval mode, and types that onnxruntime can run. Returns the types that became float32."""
    with quiet():
        module.eval()
    tensors = tensors_of(module)
    unusable = {torch.bfloat16} & {tensor.dtype for tensor in tensors}
    # It has no float64 convolution.
    unusable |= {torch.float64} & {tensor.dtype for tensor in module.parameters() if tensor.dim() > 2}
    for tensor in tensors:
        if tensor.dtype in unusable:
            tensor.data = tensor.data.float()
    for dtype in sorted(str(dtype).removeprefix("torch.") for dtype in unusable):
        report.notes.append(f"onnxruntime cannot run this model in {dtype}, so it was exported in float32.")
    return unusable


def _export_module(
    original: TorchRunner, destination: Path, options: ExportOptions, report: Report
) -> Report:
    layers = find_layers({"": original.module})
    if training := [layer.name for layer in layers if getattr(layer.module, "training", False)]:
        report.notes.append(
            f"A train() method of the model keeps {listing(training)} in training mode, even after eval(). "
            "The graph does the same."
        )
    return export_first_that_works(original, layers, destination, options, report)
