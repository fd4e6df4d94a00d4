"""Stands in for what a graph computes from sizes at run time, such as the target of a Reshape.

A fold passes such a node only if it is right whatever those arguments are, so any that fit will do.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._errors import CannotRun
from sbnconv._onnx import Dim, dims_of, operator

# After their first input, these take no data.
_TAKE_ARGUMENTS = frozenset(
    {"Reshape", "Squeeze", "Unsqueeze", "Resize", "Upsample", "Slice", "Gather", "Split", "Pad", "Dropout"}
    | {"ReduceMean", "ReduceMax", "ReduceMin"}
)
_TO_THE_END = 2**31 - 1
# The key under which a probe records the size of any other open axis.
ANY_SIZE = ""


def is_argument(node: ir.Node, index: int) -> bool:
    return index > 0 and operator(node) in _TAKE_ARGUMENTS


def size_of(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    if not all(symbol in sizes for symbol in dim.symbols):
        return None
    return dim.factor * math.prod(sizes[symbol] for symbol in dim.symbols)


def reshaped(array: Array, result: ir.Value, sizes: Mapping[str, int]) -> Array:
    """`array` in the shape of `result`. Its last unknown axis takes up what the others leave."""
    known = [size_of(dim, sizes) for dim in dims_of(result) or ()]
    shape = [1 if size is None else size for size in known]
    unknown = [axis for axis, size in enumerate(known) if size is None]
    if unknown:
        shape[unknown[-1]] = -1
        # Height and width come out equal, as the probe has them.
        side = sizes[ANY_SIZE]
        for axis in unknown[:-1]:
            if axis > 0 and array.size % (-math.prod(shape) * side or 1) == 0:
                shape[axis] = side
    try:
        return array.reshape(shape)
    except ValueError as error:
        raise CannotRun(f"the shape of {result.name} is not known well enough") from error


def stand_ins(node: ir.Node, arrays: list[Array | None], sizes: Mapping[str, int]) -> list[Array | None]:
    """`arrays`, with something that fits in place of each argument that is computed at run time."""
    filled = list(arrays)
    for index, value in enumerate(node.inputs):
        if value is not None and arrays[index] is None:
            dtype = (value.dtype or ir.DataType.INT64).numpy()
            filled[index] = np.asarray(_stand_in(node, index, value, arrays, sizes), dtype)
    return filled


def _stand_in(
    node: ir.Node, index: int, value: ir.Value, arrays: list[Array | None], sizes: Mapping[str, int]
) -> Array:
    data = arrays[0]
    assert data is not None
    result = [size_of(dim, sizes) for dim in dims_of(node.outputs[0]) or ()] or [None] * data.ndim
    if operator(node) in ("Resize", "Upsample") and index == len(node.inputs) - 1:
        unknown = [*data.shape[:2], *[sizes[ANY_SIZE]] * (data.ndim - 2)]
        shape = np.array([size or other for size, other in zip(result, unknown, strict=True)])
        wanted = shape if index == 3 else shape / data.shape
        return np.asarray(wanted[list(node.attributes.get_ints("axes", range(data.ndim)))])
    axes = arrays[3] if operator(node) == "Slice" and len(arrays) > 3 else None
    if axes is not None:
        ends = [result[axis] or _TO_THE_END for axis in axes]
        return np.array({1: [0] * len(axes), 2: ends, 4: [1] * len(axes)}[index])
    return np.zeros([size_of(dim, sizes) or sizes[ANY_SIZE] for dim in dims_of(value) or ()])
