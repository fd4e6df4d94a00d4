"""A lazy tensor's values as numpy arrays. numpy is imported on first use: `convert` does without it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import damaged
from sbnconv._checkpoint.data import CHUNK, Patched
from sbnconv._checkpoint.tree import Tensor, View, span_of
from sbnconv._errors import SbnconvError
from sbnconv._text import byte_size

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_NUMPY = frozenset(
    {
        *("float64", "float32", "float16", "complex128", "complex64", "bool"),
        *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8"),
    }
)


def numpy_dtype(name: str) -> np.dtype[Any] | None:
    """Return None for the dtypes that only torch can interpret: quantized, packed, complex halves."""
    import numpy as np

    if name in _NUMPY:
        return np.dtype(name)
    if name == "bfloat16" or name.startswith("float8_"):
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    return None


def read_array(tensor: Tensor) -> NDArray[Any] | None:
    """Read the whole of a dense tensor. None if its values cannot be read without torch."""
    dtype = numpy_dtype(tensor.dtype)
    if tensor.form != "dense" or tensor.view is None or dtype is None:
        return None
    array = read_view(tensor.view, dtype)
    array = -array if tensor.negated else array
    return array.conj() if tensor.conjugated else array


def stored_values(tensor: Tensor) -> Iterator[NDArray[Any]] | None:
    """Read the stored elements as small flat arrays, in no set order. None if only torch can read them."""
    dtype = numpy_dtype(tensor.dtype)
    if tensor.view is None or dtype is None:
        return None
    view = tensor.view
    if not all(view.shape):
        return iter(())
    axes = [(step, size) for step, size in zip(view.stride, view.shape, strict=True) if step and size > 1]
    return _pieces(view, dtype, view.offset, sorted(axes, reverse=True))


def replace_values(tensor: Tensor, values: NDArray[Any]) -> None:
    """Give a dense tensor new values, rounded to its dtype.

    They go into its storage, which readers and writers share. So tied tensors change too, as in torch.
    """
    import numpy as np

    view, dtype = tensor.view, numpy_dtype(tensor.dtype)
    if tensor.form != "dense" or view is None or dtype is None or tensor.negated or tensor.conjugated:
        raise SbnconvError(f"a {tensor.form} {tensor.dtype} tensor cannot be given new values.")
    if values.shape != view.shape:
        raise SbnconvError(f"a tensor of shape {list(view.shape)} cannot take {list(values.shape)} values.")
    if not values.size:
        return
    if not view.storage.data.intact():  # A new checksum would hide the damage.
        raise damaged("the bytes of a tensor do not match their checksum")
    span = span_of(view.shape, view.stride)
    if span < values.size:
        raise SbnconvError("an expanded tensor cannot be given new values, as its elements share memory.")
    start = view.offset * dtype.itemsize
    content = bytearray(view.storage.data.read(start, start + span * dtype.itemsize))
    strides = [step * dtype.itemsize for step in view.stride]
    np.ndarray(view.shape, dtype, content, strides=strides)[...] = values.astype(dtype)
    view.storage.data = Patched(view.storage.data, start, bytes(content))


def read_view(view: View, dtype: np.dtype[Any]) -> NDArray[Any]:
    import numpy as np

    size = math.prod(max(size, 1) for size in view.shape) * dtype.itemsize
    if size > limits.MAX_VALUES_IN_MEMORY:
        raise limits.exceeded(f"a tensor of {byte_size(size)} would have to be held in memory")
    if not all(view.shape):
        return np.empty(view.shape, dtype)
    stride = [step if size > 1 else 0 for step, size in zip(view.stride, view.shape, strict=True)]
    start = view.offset * dtype.itemsize
    span = span_of(view.shape, stride)
    content = view.storage.data.read(start, start + span * dtype.itemsize)
    return np.ndarray(view.shape, dtype, content, strides=[step * dtype.itemsize for step in stride])


def _pieces(
    view: View, dtype: np.dtype[Any], offset: int, axes: list[tuple[int, int]]
) -> Iterator[NDArray[Any]]:
    """Read a view a piece at a time. `axes` holds (stride, size), widest stride first."""
    import numpy as np

    stride, shape = tuple(step for step, _ in axes), tuple(size for _, size in axes)
    span = span_of(shape, stride)
    if math.prod(shape) >= span:
        # No gaps, as in any permutation of a contiguous tensor: stream the range.
        for chunk in view.storage.data.chunks(offset * dtype.itemsize, (offset + span) * dtype.itemsize):
            yield np.frombuffer(chunk, dtype)
    elif span * dtype.itemsize <= CHUNK:
        yield read_view(View(view.storage, offset, shape, stride), dtype).reshape(-1)
    else:
        (step, size), inner = axes[0], axes[1:]
        for first, rows in ((0, size // 2), (size // 2, size - size // 2)):
            outer = [(step, rows)] if rows > 1 else []
            yield from _pieces(view, dtype, offset + first * step, outer + inner)
