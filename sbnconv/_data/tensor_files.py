"""The arrays in a `.npy`, `.npz`, `.pt` or `.safetensors` file, left on disk where the format allows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sbnconv._checkpoint import Tensor, entries_of, numpy_dtype, read_array, read_checkpoint
from sbnconv._data.examples import Array
from sbnconv._errors import SbnconvError, describe


def read_tensor_file(path: Path) -> object:
    """An array, or a tuple, list or dict of them. Nothing in the file is run."""
    if path.suffix.lower() not in (".npy", ".npz"):
        return _with_lazy_arrays(read_checkpoint(path).root)
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return content
        with content:
            return dict(content)
    except Exception as error:  # numpy, zipfile and zlib each have errors of their own.
        raise SbnconvError(
            f"numpy cannot read it as arrays of numbers ({describe(error)}). Save it with numpy.save or "
            "numpy.savez, without Python objects."
        ) from error


def _with_lazy_arrays(node: object, depth: int = 3) -> object:
    if isinstance(node, Tensor):
        return _LazyArray(node)
    if depth and (entries := entries_of(node)) is not None:
        return {key: _with_lazy_arrays(value, depth - 1) for key, value in entries.items()}
    if depth and isinstance(node, tuple | list):
        return type(node)(_with_lazy_arrays(item, depth - 1) for item in node)
    return node


class _LazyArray:
    """A checkpoint's tensor, of which only the rows that are asked for are read."""

    def __init__(self, tensor: Tensor) -> None:
        dtype = numpy_dtype(tensor.dtype)
        if tensor.form != "dense" or dtype is None:
            raise SbnconvError(
                f"it holds a {tensor.form} {tensor.dtype} tensor. Save dense tensors of numbers."
            )
        self._tensor = tensor
        self.shape = tensor.shape
        self.dtype = np.dtype(np.float32) if dtype.kind == "V" else dtype  # numpy has no bfloat16 of its own

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return np.asarray(read_array(self._tensor), self.dtype)

    def __getitem__(self, rows: Sequence[int] | None) -> Array:
        if not isinstance(rows, list):
            return np.asarray(self)[rows]
        view = self._tensor.view
        assert view is not None
        row = replace(view, shape=view.shape[1:], stride=view.stride[1:])
        views = (replace(row, offset=view.offset + number * view.stride[0]) for number in rows)
        return np.array([read_array(replace(self._tensor, view=each)) for each in views], self.dtype)
