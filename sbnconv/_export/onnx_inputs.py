"""Example inputs for an ONNX file, from what it declares and from what the user gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from sbnconv._data import BATCH, Examples, ModelInputs, Samples, open_data, placeholder
from sbnconv._errors import SbnconvError
from sbnconv._export.options import ExportOptions
from sbnconv._source import InputSpec, default_axis_name, usual_sizes
from sbnconv._text import count, listing

_COLOURS = (1, 3, 4)
_MOST_SAMPLES = 256  # The check takes a few batches, so a loader need not be read to its end.

Shape = tuple[int, ...]


@dataclass(frozen=True)
class GraphInputs:
    """What a graph is tested on.

    Attributes:
        examples: Every axis that the file or the user leaves open is open in them.
        asked: The open axes that the user named. Each must work, or the export fails.
        opened: The new shape of each input in which the user opens an axis that the file fixes.
        guessed: The inputs for whose open sizes nothing told a number.
        samples: The real inputs, if any were given.
    """

    examples: Examples
    asked: set[str]
    opened: dict[str, list[int | str | None]]
    guessed: list[InputSpec]
    samples: Samples | None


def graph_inputs(model: ir.Model, options: ExportOptions) -> GraphInputs:
    values = [value for value in model.graph.inputs if not value.is_initializer()]
    dtypes = [_dtype(value) for value in values]
    given = _assign(options.inputs, values)
    for value in given:
        _check_fits(given[value], value)
    wanted = _wanted_shapes(values, given)
    samples = _open_samples(values, wanted[0], options) if values else None
    real = samples.first() if samples is not None else {}

    shapes, guessed = [], []
    for value, spec in zip(values, wanted, strict=True):
        if str(value.name) in real:
            shapes.append(_shape_of_data(real[str(value.name)].shape, spec, value))
            continue
        if spec is None:
            raise SbnconvError(
                f"its input {value.name} has no shape. Pass one, as in --input {value.name}=1x3x224x224."
            )
        shapes.append(spec.shape_at(_guessed_sizes(spec)))
        if value not in given and set(spec.dynamic_axes) - {0}:
            guessed.append(InputSpec(shapes[-1], value.name))

    axes = _open_axes(values, given, shapes)
    asked = {axes[values.index(value)][axis] for value, spec in given.items() for axis in spec.dynamic_axes}
    arrays = [placeholder(shape, dtype.numpy()) for shape, dtype in zip(shapes, dtypes, strict=True)]
    examples = Examples(arrays, axes, names=[str(value.name) for value in values])
    if options.static and (unasked := set(examples.sizes) - asked):
        examples = examples.fixed(*unasked)
    return GraphInputs(examples, asked, _opened(given), guessed, samples)


def _dtype(value: ir.Value) -> ir.DataType:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (
        ir.DataType.UNDEFINED,
        ir.DataType.STRING,
    ):
        raise SbnconvError(f"its input {value.name} is not a tensor of numbers, so it cannot be tested.")
    return value.type.dtype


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


def _check_fits(spec: InputSpec, value: ir.Value) -> None:
    if not _agree(spec.shape, value.shape) or spec.dtype not in (None, _dtype(value).numpy().name):
        raise SbnconvError(
            f"--input {spec} does not fit the graph's input {value.name}, which is {_declared(value)}. "
            "A size that the file fixes can be opened, with a name, but not changed."
        )


def _agree(shape: Sequence[int | str], other: ir.Shape | Sequence[int | str] | None) -> bool:
    if other is None:
        return True
    pairs = zip(shape, other, strict=False)
    return len(shape) == len(other) and all(
        a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int)
    )


def _declared(value: ir.Value) -> str:
    sizes = [str(dim if isinstance(dim, int) else dim.value or "?") for dim in value.shape or ()]
    return f"{'x'.join(sizes)}:{_dtype(value).numpy().name}"


def _name_of(value: ir.Value, axis: int) -> str | None:
    """What the file calls an open axis, unless that only says "any size"."""
    dim = None if value.shape is None else value.shape[axis]
    name = dim.value if isinstance(dim, ir.SymbolicDim) else None
    return name if isinstance(name, str) and name.isidentifier() and name != "None" else None


def _wanted_shapes(values: list[ir.Value], given: Mapping[ir.Value, InputSpec]) -> list[InputSpec | None]:
    """Each input's sizes as far as the user or the file says, also by way of another input's axis."""
    known = {
        _name_of(value, axis): size
        for value, spec in given.items()
        for axis, size in enumerate(spec.shape)
        if isinstance(size, int) and _name_of(value, axis)
    }
    wanted: list[InputSpec | None] = []
    for value in values:
        if value.shape is None:
            wanted.append(given.get(value))
            continue
        shape: list[int | str] = []
        for axis, dim in enumerate(value.shape):
            size = given[value].shape[axis] if value in given else None
            if isinstance(dim, int):
                shape.append(dim)
            elif isinstance(size, int):
                shape.append(size)
            else:
                shape.append(known.get(_name_of(value, axis), f"axis{axis}"))
        wanted.append(InputSpec(tuple(shape)))
    return wanted


def _guessed_sizes(spec: InputSpec) -> dict[str, int]:
    return usual_sizes([spec]) | ({spec.dynamic_axes[0]: 1} if 0 in spec.dynamic_axes else {})


def _open_samples(values: list[ir.Value], first: InputSpec | None, options: ExportOptions) -> Samples | None:
    if options.data is None:
        return None
    image_shape, channels_last = None, False
    if first is not None and len(first.shape) == 4:
        _, *sizes = first.shape_at(_guessed_sizes(first))
        channels_last = first.shape[3] in _COLOURS and first.shape[1] not in _COLOURS
        image_shape = (sizes[2], sizes[0], sizes[1]) if channels_last else (sizes[0], sizes[1], sizes[2])
    dtypes = {str(value.name): _dtype(value).numpy() for value in values}
    inputs = ModelInputs(
        list(dtypes), len(values), dtypes, image_shape=image_shape, channels_last=channels_last
    )
    return open_data(options.data, inputs, limit=_MOST_SAMPLES)


def _shape_of_data(shape: Shape, wanted: InputSpec | None, value: ir.Value) -> Shape:
    """`shape` is that of one sample. Samples are grouped into whatever batch the graph takes."""
    if wanted is None:
        return shape
    if shape[:1] == (1,) and wanted.shape and isinstance(wanted.shape[0], int):
        shape = (wanted.shape[0], *shape[1:])
    if not _agree(shape, wanted.shape):
        takes = "x".join(str(size) if isinstance(size, int) else "?" for size in wanted.shape)
        raise SbnconvError(f"the data for {value.name} is {InputSpec(shape)}, but the graph takes {takes}.")
    return shape


def _open_axes(
    values: list[ir.Value], given: Mapping[ir.Value, InputSpec], shapes: list[Shape]
) -> list[dict[int, str]]:
    """Names each open axis. Like axes of different inputs change together, whatever the file calls them.

    Exporters give an image and its mask different names, or none, for sizes that have to be equal.
    """
    by_place: dict[tuple[int, int], str] = {}  # by the axis and its size
    sizes: dict[str, int] = {}
    named = []
    for value, shape in zip(values, shapes, strict=True):
        asked = given[value].dynamic_axes if value in given else {}
        axes = {}
        for axis, size in enumerate(shape):
            is_open = axis == 0 if value.shape is None else value.shape.is_dynamic(axis)
            if not is_open and axis not in asked:
                continue
            own = default_axis_name(str(value.name), axis or len(shape))
            name = asked.get(axis) or _name_of(value, axis) or own
            if axis == 0 and sizes.get(BATCH, size) == size:
                name = BATCH
            elif name == BATCH or sizes.get(name, size) != size:
                name = own
            axes[axis] = by_place.setdefault((axis - len(shape) if axis else 0, size), name)
            sizes[axes[axis]] = size
        named.append(axes)
    return named


def _opened(given: Mapping[ir.Value, InputSpec]) -> dict[str, list[int | str | None]]:
    opened = {}
    for value, spec in given.items():
        if value.shape is not None and any(value.shape.is_static(axis) for axis in spec.dynamic_axes):
            declared = [dim if isinstance(dim, int) else dim.value for dim in value.shape]
            opened[str(value.name)] = [spec.dynamic_axes.get(axis, dim) for axis, dim in enumerate(declared)]
    return opened
