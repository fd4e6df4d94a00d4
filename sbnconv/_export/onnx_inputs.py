"""Example inputs for an ONNX file, from what it declares and what the user says."""

import onnx_ir as ir

from sbnconv._data import Examples, placeholder
from sbnconv._errors import SbnconvError
from sbnconv._export.options import ExportOptions
from sbnconv._inputs import InputSpec, usual_sizes
from sbnconv._report import Report
from sbnconv._text import count, listing

_IMAGE_SIZE, _OTHER_SIZE = 224, 16


def examples_for(inputs: list[ir.Value], options: ExportOptions, report: Report) -> Examples:
    given = _assign(options.inputs, inputs)
    sizes = {
        dim.value: size
        for value, spec in given.items()
        for dim, size in zip(value.shape or (), spec.shape_at(usual_sizes([spec])), strict=False)
        if not isinstance(dim, int) and dim.value and dim.value.isidentifier()
    }
    arrays, batched = [], []
    for value in inputs:
        if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING):
            raise SbnconvError(f"its input {value.name} is not a tensor of numbers, so it cannot be tested.")
        shape = _checked(given[value], value) if value in given else _guess_shape(value, sizes, report)
        arrays.append(placeholder(shape, value.type.dtype.numpy()))
        batched.append(
            bool(shape) and not options.static and (value.shape is None or _is_free(value.shape[0]))
        )
    return Examples(arrays).with_batch(batched)


def _assign(specs: tuple[InputSpec, ...], inputs: list[ir.Value]) -> dict[ir.Value, InputSpec]:
    by_name = {value.name: value for value in inputs}
    offered = f"{count(len(inputs), 'input')}: {listing(map(str, by_name), 8)}"
    for spec in specs:
        if spec.name is not None and spec.name not in by_name:
            raise SbnconvError(f"--input names {spec.name!r}, but the graph has {offered}.")
    named = {by_name[spec.name]: spec for spec in specs if spec.name is not None}
    rest = [value for value in inputs if value not in named]
    unnamed = [spec for spec in specs if not spec.name]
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
    return spec.shape_at(usual_sizes([spec]))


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
            shape.append(_usual_size(value.shape, axis))
            guessed = True
    if guessed:
        spec = InputSpec(tuple(shape), value.name)
        report.notes.append(
            f"The graph leaves sizes open, so the input was guessed: {spec}. Pass --input to choose."
        )
    return tuple(shape)


def _usual_size(shape: ir.Shape, axis: int) -> int:
    if len(shape) != 4:
        return _OTHER_SIZE
    is_colour = axis == 1 and _is_free(shape[3])
    return 3 if is_colour else _IMAGE_SIZE


def _is_free(dim: int | ir.SymbolicDim) -> bool:
    return not isinstance(dim, int) or dim < 0
