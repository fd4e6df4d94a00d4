"""Exports a live torch model, with a dynamic batch if it can take one."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sbnconv._data import Examples
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.guards import batch_limit, refused_batch_size
from sbnconv._export.layer_reports import KnownLayer
from sbnconv._export.options import ExportOptions
from sbnconv._export.pipeline import TracedWrongly, UnfoldedGraph, fold_verify_write
from sbnconv._export.trace import CannotTrace, Traced, check_opset, trace_module, trace_program
from sbnconv._export.training import layers_in_training
from sbnconv._inputs import Call, InputSpec, as_call
from sbnconv._layers import find_layers, unwrap
from sbnconv._load import LoadedModel
from sbnconv._log import quiet
from sbnconv._progress import task
from sbnconv._report import FileReport, Report
from sbnconv._run import (
    Arguments,
    TorchRunner,
    example_tensors,
    guessed_inputs,
    parameter_names,
    preserved_state,
    tensors_of,
)
from sbnconv._text import listing
from sbnconv._verify import Case, OutputCheck, make_cases, with_batch_sizes


def export_live(model: Any, example_inputs: Any, destination: Path, options: ExportOptions) -> Report:
    report = Report(command="export", input=FileReport(None, "module"))
    if isinstance(model, torch.export.ExportedProgram):
        return _export_program(model, as_call(example_inputs), destination, options, report)
    if not isinstance(model, torch.nn.Module):
        raise SbnconvError(f"export_onnx needs a torch.nn.Module, not a {type(model).__name__}.")
    module = unwrap(model)
    with preserved_state(module, "cpu"):
        converted = _prepare(module, report)
        original = _subject(module, as_call(example_inputs))
        if torch.float64 in converted:
            original = TorchRunner(module, original.arguments.in_float32())
        return _export_module(original, destination, options, report)


def export_loaded(loaded: LoadedModel, path: Path, destination: Path, options: ExportOptions) -> Report:
    check_opset(options.opset)
    report = Report(
        command="export",
        input=FileReport(str(path), loaded.format),
        devices=loaded.devices,
        notes=loaded.notes,
    )
    if isinstance(loaded.module, torch.export.ExportedProgram):
        call = (
            example_tensors(loaded.module, options.inputs) if options.inputs else loaded.module.example_inputs
        )
        return _export_program(loaded.module, call, destination, options, report)
    module = unwrap(loaded.module)
    _prepare(module, report)
    if options.inputs:
        original = _with_inputs(module, options.inputs)
    elif loaded.input_shape:
        original = _with_inputs(module, (InputSpec(loaded.input_shape),))
        report.notes.append(
            f"The input, {InputSpec(loaded.input_shape)}, is from the model's config. --input sets another."
        )
    else:
        original = _with_guessed_input(module, report)
    return _export_module(original, destination, options, report)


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


def _subject(module: torch.nn.Module, call: Call) -> TorchRunner:
    arguments = Arguments.of(module, call)
    if not arguments.names:
        raise SbnconvError("the example inputs hold no tensor. Pass a tensor, or a tuple or dict of them.")
    if all(array.size == 0 for array in arguments.arrays):
        raise SbnconvError(
            "the example inputs are empty, so nothing could be verified. Pass one sample or more."
        )
    return TorchRunner(module, arguments)


def _with_inputs(module: torch.nn.Module, specs: tuple[InputSpec, ...]) -> TorchRunner:
    args, kwargs = example_tensors(module, specs)
    if args or kwargs.keys() & set(parameter_names(module)) or len(kwargs) > len(parameter_names(module)):
        return _subject(module, (args, kwargs))
    # None of the names is the model's, so they are what the user wants the graph's inputs to be called.
    original = _subject(module, (tuple(kwargs.values()), {}))
    return TorchRunner(module, replace(original.arguments, names=list(kwargs)))


def _with_guessed_input(module: torch.nn.Module, report: Report) -> TorchRunner:
    failure = ""
    with task("Guessing the input"):
        for single in guessed_inputs(module):
            # A BatchNorm without running statistics may need two samples.
            for spec in (single, replace(single, shape=(2, *single.shape[1:]))):
                original = _with_inputs(module, (spec,))
                try:
                    original.run([original.arguments.arrays])
                except CannotRun as error:
                    failure = failure or f" With {spec} it gives {error}."
                    continue
                report.notes.append(
                    f"The input, {spec}, was guessed from the first layer. --input sets another."
                )
                return original
    raise SbnconvError(
        f"the model's input could not be guessed.{failure} Pass --input for each input, "
        "as in --input 1x3x224x224."
    )


def _export_module(
    original: TorchRunner, destination: Path, options: ExportOptions, report: Report
) -> Report:
    found = find_layers({"": original.module})
    layers = [KnownLayer(layer.report(), tuple(map(str, layer.places))) for layer in found]
    if training := [layer.name for layer in found if getattr(layer.module, "training", False)]:
        report.notes.append(
            f"A train() method of the model keeps {listing(training)} in training mode, even after eval(). "
            "The graph does the same."
        )

    def export(examples: Examples, cases: list[Case], report: Report) -> Report:
        with task("Tracing the model"):
            traced = trace_module(original, examples, cases[0].batch_size, options.opset)
        cases = with_batch_sizes(cases, traced.doubtful_batch_sizes, original, examples)
        report = replace(report, notes=[*report.notes, *traced.notes])
        if original.other_outputs:
            note = f"Outputs that are not tensors were left out: {listing(original.other_outputs)}."
            report = replace(report, notes=[*report.notes, note])
        return fold_verify_write(
            _source(traced, layers), OutputCheck(original, cases), destination, options, report
        )

    arrays = original.arguments.arrays
    fixed = Examples(arrays, [False] * len(arrays))
    obstacle = None
    for examples in () if options.static else _ways_to_batch(fixed):
        try:
            return export(examples, _run_cases(original, examples), report)
        except CannotRun as error:
            obstacle = f"at another batch size it gives {error}"
        except CannotTrace as error:
            obstacle = str(error)
            break
        except TracedWrongly:
            obstacle = "a graph with a dynamic batch did not match it"
            break
    if obstacle:
        note = (
            f"The batch size is fixed at {fixed.batch_size}, as the model cannot take a dynamic one: "
            f"{obstacle}."
        )
        report = replace(report, notes=[*report.notes, note])
    try:
        return export(fixed, _run_cases(original, fixed), report)
    except CannotRun as error:
        raise _does_not_run(original, error) from error
    except CannotTrace as error:
        raise _cannot_trace(error) from error


def _ways_to_batch(fixed: Examples) -> Iterator[Examples]:
    """Every input that starts with the batch size, or else, as that may be chance, the first alone."""
    alike = [array.ndim > 0 and len(array) == fixed.batch_size > 0 for array in fixed.arrays]
    if any(alike):
        yield Examples(fixed.arrays, alike)
    if sum(alike) > 1:
        yield Examples(fixed.arrays, [index == alike.index(True) for index in range(len(alike))])


def _export_program(
    program: torch.export.ExportedProgram,
    call: Call | None,
    destination: Path,
    options: ExportOptions,
    report: Report,
) -> Report:
    """Its graph is fixed already, and with it the mode, the shapes and which of them are dynamic."""
    if call is None:
        raise SbnconvError("the program records no example inputs. Pass --input for each input.")
    if training := layers_in_training(program):
        raise SbnconvError(
            f"the program was captured in training mode (BatchNorm in {listing(training)}), which cannot be "
            "undone. Call model.eval() before torch.export.export, or pass --model to take only its tensors."
        )
    with quiet():
        original = _subject(program.module(), call)
    try:
        with task("Translating the program"):
            model = trace_program(program, options.opset)
        names = [str(value.name) for value in model.graph.inputs]
        if len(names) != len(original.arguments.names):
            raise SbnconvError(f"the program takes {listing(names, 8)}. Pass one tensor for each.")
        dynamic = [
            bool(value.shape and value.shape.is_dynamic(0)) and not options.static
            for value in model.graph.inputs
        ]
        examples = _within_program(program, original, Examples(original.arguments.arrays, dynamic), report)
        cases = _run_cases(original, examples)
    except CannotRun as error:
        raise _does_not_run(original, error) from error
    except CannotTrace as error:
        raise _cannot_trace(error) from error
    fixes = options.static or examples.batched != dynamic
    shapes = {name: array.shape for name, array in zip(names, examples.arrays, strict=True) if fixes}
    if not any(dynamic) and not options.static:
        report.notes.append(f"The batch size is fixed at {examples.batch_size}, as it is in the program.")
    traced = Traced(model, names, original.output_names, is_modern=True, input_shapes=shapes)
    return fold_verify_write(_source(traced, []), OutputCheck(original, cases), destination, options, report)


def _within_program(
    program: torch.export.ExportedProgram, original: TorchRunner, examples: Examples, report: Report
) -> Examples:
    """A program refuses the batch sizes that it is wrong for. An ONNX file would answer."""
    with quiet():
        refused = refused_batch_size(program, original.arguments, examples)
    if refused is not None:
        report.notes.append(
            f"The batch size is fixed at {examples.batch_size}, as the program holds only one path through "
            f"code that takes another at batch size {refused}."
        )
        return examples.fixed()
    if (limit := batch_limit(program, examples.batched)) is not None:
        report.notes.append(f"The program is for batch sizes up to {limit}. The graph does not check that.")
    return examples


def _run_cases(original: TorchRunner, examples: Examples) -> list[Case]:
    with task("Running the model"):
        return make_cases(original, examples)


def _source(traced: Traced, layers: list[KnownLayer]) -> UnfoldedGraph:
    return UnfoldedGraph(
        traced.model,
        traced.input_names,
        traced.finish,
        "onnxscript's optimiser",
        is_traced=True,
        layers=layers,
    )


def _does_not_run(original: TorchRunner, error: CannotRun) -> SbnconvError:
    arguments = original.arguments
    inputs = (
        str(InputSpec(array.shape, name, array.dtype.name))
        for name, array in zip(arguments.names, arguments.arrays, strict=True)
    )
    return SbnconvError(
        f"the model does not run on {listing(inputs, 8)}: {error}. Give the inputs that it takes, "
        "with --input or as example_inputs."
    )


def _cannot_trace(error: CannotTrace) -> SbnconvError:
    return SbnconvError(f"torch cannot export the model: {error}. Rewrite that step, or try another --opset.")
