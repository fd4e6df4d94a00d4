"""Folds a file that is ONNX already. Never imports torch."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from sbnconv._data import Array, Examples
from sbnconv._errors import CannotRun, SbnconvError, describe
from sbnconv._export.options import ExportOptions
from sbnconv._export.pipeline import UnfoldedGraph, fold_verify_write
from sbnconv._inputs import InputSpec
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
from sbnconv._text import count, listing
from sbnconv._verify import OnnxRunner, OutputCheck, make_cases

_OLDEST_OPSET = 7
_IMAGE_SIZE, _OTHER_SIZE = 224, 16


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
    examples = _examples(inputs, options, report)

    original = OnnxRunner(path, names)
    with task("Running the original"):
        output_check = _prove_against(original, examples, report)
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
    written = [destination, external_data_path(destination.resolve())][: 1 + needs_external_data(model)]
    for file in written:
        if file.exists() and any(map(file.samefile, external_files(model))):
            raise SbnconvError(
                f"its own weights are in {file}, which would be replaced. Name another output."
            )


def _prove_against(original: OnnxRunner, examples: Examples, report: Report) -> OutputCheck:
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


def _examples(inputs: list[ir.Value], options: ExportOptions, report: Report) -> Examples:
    given = _assign(options.inputs, inputs)
    sizes = {
        dim.value: size
        for value, spec in given.items()
        for dim, size in zip(value.shape or (), spec.shape, strict=False)
        if not isinstance(dim, int) and dim.value and dim.value.isidentifier()
    }
    arrays, batched = [], []
    for value in inputs:
        if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING):
            raise SbnconvError(f"its input {value.name} is not a tensor of numbers, so it cannot be tested.")
        shape = _checked(given[value], value) if value in given else _guess_shape(value, sizes, report)
        arrays.append(_example(shape, value.type.dtype))
        batched.append(
            bool(shape) and not options.static and (value.shape is None or _is_free(value.shape[0]))
        )
    return Examples(arrays, batched)


def _assign(specs: tuple[InputSpec, ...], inputs: list[ir.Value]) -> dict[ir.Value, InputSpec]:
    by_name = {value.name: value for value in inputs}
    offered = f"{count(len(inputs), 'input')}: {listing(map(str, by_name), 8)}"
    for spec in specs:
        if spec.name is not None and spec.name not in by_name:
            raise SbnconvError(f"--input names {spec.name!r}, but the graph has {offered}.")
    named = {by_name[spec.name]: spec for spec in specs if spec.name is not None}
    rest, unnamed = (
        [value for value in inputs if value not in named],
        [spec for spec in specs if not spec.name],
    )
    if len(unnamed) > len(rest):
        raise SbnconvError(f"--input was given {count(len(specs), 'time')}, but the graph has {offered}.")
    return named | dict(zip(rest, unnamed, strict=False))


def _checked(spec: InputSpec, value: ir.Value) -> tuple[int, ...]:
    dtype = value.dtype.numpy().name if value.dtype else None
    fits = value.shape is None or (
        len(value.shape) == len(spec.shape)
        and all(_is_free(dim) or dim == size for dim, size in zip(value.shape, spec.shape, strict=True))
    )
    if not fits or spec.dtype not in (None, dtype):
        declared = "x".join(map(str, value.shape or ()))
        raise SbnconvError(
            f"--input {spec} does not fit the graph's input {value.name}, which is {declared}:{dtype}. "
            "Only its dynamic sizes can be chosen."
        )
    return spec.shape


def _guess_shape(value: ir.Value, sizes: dict[str, int], report: Report) -> tuple[int, ...]:
    if value.shape is None:
        raise SbnconvError(
            f"its input {value.name} has no shape. Pass one, as in --input {value.name}=1x3x224x224."
        )
    shape, guessed = [], False
    for axis, dim in enumerate(value.shape):
        if not _is_free(dim):
            shape.append(int(str(dim)))
        elif str(dim) in sizes or axis == 0:
            shape.append(sizes.get(str(dim), 1))
        else:
            shape.append(
                _OTHER_SIZE
                if len(value.shape) != 4
                else 3
                if axis == 1 and _is_free(value.shape[3])
                else _IMAGE_SIZE
            )
            guessed = True
    if guessed:
        spec = InputSpec(tuple(shape), value.name)
        report.notes.append(
            f"The graph leaves sizes open, so the input was guessed: {spec}. Pass --input to choose."
        )
    return tuple(shape)


def _is_free(dim: int | ir.SymbolicDim) -> bool:
    return not isinstance(dim, int) or dim < 0


def _example(shape: tuple[int, ...], dtype: ir.DataType) -> Array:
    if dtype.is_floating_point():
        return np.zeros(shape, dtype.numpy())
    # Bytes are pixels. Other integers may be indices, and every table has rows 0 and 1.
    count_of_values = 256 if dtype == ir.DataType.UINT8 else 2
    return (np.arange(1, 1 + int(np.prod(shape))) % count_of_values).reshape(shape).astype(dtype.numpy())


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
