"""Exports a torch model: a caller's live one, or one loaded from a file."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.export import ExportedProgram

from sbnconv._caller import option
from sbnconv._data import BATCH
from sbnconv._errors import SbnconvError
from sbnconv._export.attempts import ModuleExport
from sbnconv._export.from_program import export_program, runnable
from sbnconv._export.model_inputs import (
    DynamicAxes,
    ExportInputs,
    guess_input,
    inputs_from_call,
    inputs_from_specs,
    with_dynamic_axes,
)
from sbnconv._export.options import ExportOptions, chosen_outputs
from sbnconv._export.prepare import prepare
from sbnconv._export.real_inputs import inputs_from_data, with_data
from sbnconv._export.trace import check_opset
from sbnconv._layers import find_layers, unwrap
from sbnconv._model import Model
from sbnconv._output import Destination
from sbnconv._report import FileReport, Report
from sbnconv._run import preserved_state, unshadowed
from sbnconv._source import InputSpec, as_call
from sbnconv._text import listing


def export_live(
    model: object,
    example_inputs: object,
    dynamic_axes: DynamicAxes | None,
    destination: Destination,
    options: ExportOptions,
) -> Report:
    """`export_onnx`. The model is left as it was."""
    check_opset(options.opset)
    report = Report(command="export", input=FileReport(None, "module"))

    def inputs_for(module: torch.nn.Module, widened: set[np.dtype]) -> ExportInputs:
        inputs = _completed(inputs_from_call(module, as_call(example_inputs)), widened, options)
        if dynamic_axes is not None:
            inputs = with_dynamic_axes(inputs, dynamic_axes)
        return with_data(inputs, options.data) if options.data else inputs

    if isinstance(model, ExportedProgram):
        return _export(model, inputs_for(runnable(model), set()), destination, options, report)
    if not isinstance(model, torch.nn.Module):
        raise SbnconvError(f"export_onnx needs a torch.nn.Module, not a {type(model).__name__}.")
    module = unwrap(model)
    with unshadowed(module), preserved_state(module, "cpu"):
        widened = prepare(module, options.precision, report.notes)
        return _export(module, inputs_for(module, widened), destination, options, report)


def export_loaded(loaded: Model, path: Path, destination: Destination, options: ExportOptions) -> Report:
    """The command, on the model that was loaded from `path`."""
    check_opset(options.opset)
    report = loaded.report("export")
    if isinstance(loaded.module, ExportedProgram):
        inputs = _program_inputs(loaded.module, options)
        return _export(loaded.module, inputs, destination, options, report)
    module = unwrap(loaded.module)
    with unshadowed(module):
        widened = prepare(module, options.precision, report.notes)
        specs = tuple(_widened(spec, widened) for spec in options.inputs)
        inputs = _module_inputs(module, loaded, replace(options, inputs=specs), report.notes)
        return _export(module, _completed(inputs, set(), options), destination, options, report)


def _module_inputs(
    module: torch.nn.Module, loaded: Model, options: ExportOptions, notes: list[str]
) -> ExportInputs:
    if options.data:
        return inputs_from_data(
            module, options.data, options.inputs, loaded.config.shape, loaded.config.normalization
        )
    if options.inputs:
        return inputs_from_specs(module, options.inputs, loaded.config.shape)
    if loaded.config.shape:
        spec, origin = InputSpec(loaded.config.shape), "is from the model's config"
    else:
        spec, origin = guess_input(module), "was guessed from the first layer"
    notes.append(f"The input, {spec}, {origin}. --input sets another.")
    return inputs_from_specs(module, [spec])


def _program_inputs(program: ExportedProgram, options: ExportOptions) -> ExportInputs:
    module = runnable(program)
    if options.inputs:
        shape = (
            program.example_inputs[0][0].shape
            if program.example_inputs and program.example_inputs[0]
            else None
        )
        inputs = inputs_from_specs(module, options.inputs, shape)
    elif program.example_inputs:
        inputs = inputs_from_call(module, program.example_inputs)
    else:
        raise SbnconvError("the program records no example inputs. Pass --input for each input.")
    inputs = _completed(inputs, set(), options)
    return with_data(inputs, options.data) if options.data else inputs


def _widened(spec: InputSpec, widened: set[np.dtype]) -> InputSpec:
    return replace(spec, dtype="float32") if spec.dtype in {dtype.name for dtype in widened} else spec


def _completed(inputs: ExportInputs, widened: set[np.dtype], options: ExportOptions) -> ExportInputs:
    """With the chosen outputs, and in float32 where the model now is."""
    examples = inputs.examples
    if options.outputs:
        inputs.original.keep_outputs(partial(chosen_outputs, options.outputs, inputs=examples.names))
    arrays = [array.astype(np.float32) if array.dtype in widened else array for array in examples.arrays]
    return replace(inputs, examples=replace(examples, arrays=arrays))


def _export(
    model: torch.nn.Module | ExportedProgram,
    inputs: ExportInputs,
    destination: Destination,
    options: ExportOptions,
    report: Report,
) -> Report:
    if options.static and BATCH in inputs.examples.sizes:
        static, axes = option("--static", "static=True"), option("--input", "dynamic_axes")
        raise SbnconvError(
            f"{static} fixes the batch size, but {axes} leaves it open as {inputs.batch_name}. Choose one."
        )
    if isinstance(model, ExportedProgram):
        report = export_program(model, inputs, destination, options, report)
    else:
        layers = find_layers({"": model})
        if training := [layer.name for layer in layers if getattr(layer.module, "training", False)]:
            report.notes.append(
                f"A train() method of the model keeps {listing(training)} in training mode, even after "
                "eval(). The graph does the same."
            )
        report = ModuleExport(inputs, layers, destination, options).run(report)
    if inputs.samples is not None:
        report.notes += inputs.samples.notes()
    return report
