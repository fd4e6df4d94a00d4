"""Folds a file that is ONNX already. Never imports torch."""

from functools import partial
from pathlib import Path

import onnx_ir as ir

from sbnconv._data import Examples
from sbnconv._errors import CannotRun, SbnconvError, describe
from sbnconv._export.onnx_inputs import examples_for
from sbnconv._export.options import ExportOptions
from sbnconv._export.pipeline import UnfoldedGraph, fold_verify_write
from sbnconv._onnx import (
    external_data_path,
    external_files,
    forget_inner_shapes,
    load_onnx,
    needs_external_data,
    set_input_shapes,
)
from sbnconv._progress import task
from sbnconv._report import FileReport, Report
from sbnconv._verify import OnnxRunner, OutputCheck, make_cases

_OLDEST_OPSET = 7


def export_onnx_file(path: Path, destination: Path, options: ExportOptions) -> Report:
    report = Report(command="export", input=FileReport(str(path), "onnx"))
    with task("Reading the graph"):
        model = load_onnx(path)
    if model.opset_imports.get("", _OLDEST_OPSET) < _OLDEST_OPSET:
        raise SbnconvError(
            f"it uses opset {model.opset_imports['']}, and onnxruntime needs {_OLDEST_OPSET} or later. "
            "Upgrade it with onnx.version_converter."
        )
    _protect_weights(model, path, destination)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    names = [str(value.name) for value in inputs]
    examples = examples_for(inputs, options, report)

    original = OnnxRunner(path, names)
    with task("Running the original"):
        output_check = _check_against(original, examples, report)
    forget_inner_shapes(model)
    shapes = {name: array.shape for name, array in zip(names, examples.arrays, strict=True)}
    finish = partial(_finish, shapes=shapes if options.static else {}, opset=options.opset)
    finish_name = (
        f"the conversion to opset {options.opset}" if options.opset else "the computing of constants"
    )
    return fold_verify_write(
        UnfoldedGraph(model, names, finish, finish_name, is_traced=False),
        output_check,
        destination,
        options,
        report,
    )


def _protect_weights(model: ir.Model, path: Path, destination: Path) -> None:
    if destination.exists() and destination.samefile(path):
        return
    written = [destination]
    if needs_external_data(model):
        written.append(external_data_path(destination.resolve()))
    for file in written:
        if file.exists() and any(map(file.samefile, external_files(model))):
            raise SbnconvError(
                f"its own weights are in {file}, which would be replaced. Name another output."
            )


def _check_against(original: OnnxRunner, examples: Examples, report: Report) -> OutputCheck:
    try:
        try:
            return OutputCheck(original, make_cases(original, examples))
        except CannotRun:
            if not any(examples.batched):
                raise
        output_check = OutputCheck(original, make_cases(original, examples.fixed()))
    except CannotRun as error:
        raise SbnconvError(
            f"onnxruntime cannot run it, so no fold could be verified: {error}. If the input's size is the "
            "trouble, pass --input."
        ) from error
    report.notes.append(
        f"The file declares a dynamic batch, but runs only at batch size {examples.batch_size}."
    )
    return output_check


def _finish(model: ir.Model, *, shapes: dict[str, tuple[int, ...]], opset: int | None) -> None:
    if shapes:
        set_input_shapes(model, shapes)
    if opset is None or opset == model.opset_imports.get(""):
        return
    from onnxscript import version_converter

    advice = f"Leave --opset out to keep opset {model.opset_imports.get('')}."
    try:
        version_converter.convert_version(model, opset, fallback=True)
    except Exception as error:
        raise SbnconvError(
            f"it cannot be converted to opset {opset} ({describe(error)}). {advice}"
        ) from error
    if model.opset_imports.get("") != opset:
        raise SbnconvError(f"ONNX cannot convert some of its operators to opset {opset}. {advice}")
