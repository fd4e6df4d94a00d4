"""Holds batches so that any of their samples can be read again, without holding them all in memory."""

import math
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from sbnconv._checkpoint import Tensor, entries_of, numpy_dtype, read_array, read_checkpoint
from sbnconv._errors import SbnconvError, describe
from sbnconv._report import Note
from sbnconv._runtime.drift import Array

_SPOOL_IN_MEMORY = 64 << 20


@dataclass(frozen=True)
class Stored:
    """One batch. Its arrays may be on disk: each has a shape and a type, and gives the rows in a list."""

    inputs: dict[str, Any]
    labels: Any = None

    @cached_property
    def is_ragged(self) -> bool:
        """Whether its inputs differ in length, as a graph's nodes and edges do. It is then one sample."""
        return len({array.shape[0] for array in self.inputs.values() if array.shape}) != 1

    def __len__(self) -> int:
        return 1 if self.is_ragged else next(int(a.shape[0]) for a in self.inputs.values() if a.shape)

    @property
    def kind(self) -> object:
        """Equal for batches whose samples can share a batch."""
        arrays = {**self.inputs, "": self.labels}.items()
        return tuple(
            (name, array.dtype, array.shape[1:] if array.shape else np.asarray(array).tobytes())
            for name, array in arrays
            if array is not None
        )


@dataclass(frozen=True)
class Store:
    """Batches, whose samples are numbered from 0 through all of them.

    Attributes:
        is_batched: The user made these batches. Otherwise there is one, which holds a whole data set.
        is_cut_short: Reading a loader stopped at a limit, so there may have been more.
    """

    batches: Sequence[Stored] = ()
    is_batched: bool = False
    is_cut_short: bool = False
    class_names: Sequence[str] = ()
    notes: Sequence[Note] = ()

    @property
    def holds_files(self) -> bool:
        """Whether the first input is the paths of images."""
        return bool(next(iter(self.batches[0].inputs.values())).dtype == object)

    @cached_property
    def starts(self) -> Array:
        """The number of each batch's first sample, and then the total."""
        return np.cumsum([0, *map(len, self.batches)])

    @cached_property
    def kinds(self) -> Array:
        """For each batch, a number that it shares with those whose samples it can mix with."""
        seen: dict[object, int] = {}
        keys = (index if batch.is_ragged else batch.kind for index, batch in enumerate(self.batches))
        return np.array([seen.setdefault(key, len(seen)) for key in keys], int)

    def batch_of(self, numbers: Array) -> Array:
        return np.searchsorted(self.starts, numbers, "right") - 1

    def holding(self, number: int) -> Stored:
        return self.batches[int(np.searchsorted(self.starts, number, "right")) - 1]

    def read(self, numbers: Array) -> Stored:
        """Read samples of one kind, in this order."""
        first = self.holding(numbers[0])
        labels = None if first.labels is None else self.column(numbers, None)
        return Stored({name: self.column(numbers, name) for name in first.inputs}, labels)

    def column(self, numbers: Array, name: str | None) -> Array:
        """Read one input of those samples, or with None their labels."""
        order = np.argsort(numbers)
        indices, firsts = np.unique(self.batch_of(numbers[order]), return_index=True)
        parts = []
        for index, own in zip(indices, np.split(numbers[order], firsts[1:]), strict=True):
            batch = self.batches[index]
            array = batch.labels if name is None else batch.inputs[name]
            if batch.is_ragged or not array.shape:
                return np.asarray(array)
            parts.append(array[(own - self.starts[index]).tolist()])
        return np.concatenate(parts)[np.argsort(order)]


def spool(batches: Iterable[Stored], max_samples: int | None, max_bytes: int | None) -> Store:
    """Copy batches that can be read only once, such as a DataLoader's, to a temporary file."""
    file = tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY, prefix="sbnconv-")  # noqa: SIM115
    lock = threading.Lock()
    weakref.finalize(lock, file.close)
    held: list[Stored] = []
    samples = 0
    for batch in batches:
        if any(math.prod(array.shape) for array in batch.inputs.values()):
            inputs = {name: _SpooledArray(array, file, lock) for name, array in batch.inputs.items()}
            held.append(
                Stored(inputs, None if batch.labels is None else _SpooledArray(batch.labels, file, lock))
            )
            samples += len(batch)
        if samples >= (max_samples or math.inf) or file.tell() >= (max_bytes or math.inf):
            return Store(held, is_batched=True, is_cut_short=True)
    return Store(held, is_batched=True)


class _SpooledArray:
    def __init__(self, values: Any, file: IO[bytes], lock: threading.Lock) -> None:
        array = np.asarray(values)
        self.shape, self.dtype = array.shape, array.dtype
        self._file, self._lock, self._start = file, lock, file.tell()
        try:
            file.write(array.tobytes())
            file.flush()
        except OSError as error:
            raise SbnconvError(
                f"the data does not fit in {tempfile.gettempdir()} ({error.strerror}). Use fewer samples, or "
                "set TMPDIR to a larger folder."
            ) from error

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return self._read([0], self.shape).reshape(self.shape)

    def __getitem__(self, rows: list[int]) -> Array:
        return self._read(rows, self.shape[1:])

    def _read(self, rows: list[int], shape: tuple[int, ...]) -> Array:
        size, content = math.prod(shape) * self.dtype.itemsize, bytearray()
        with self._lock:
            for row in rows:
                self._file.seek(self._start + row * size)
                content += self._file.read(size)
        return np.frombuffer(content, self.dtype).reshape(len(rows), *shape)


def read_tensor_file(path: Path) -> object:
    """Read an array, or a tuple, list or dict of them, lazily where the format allows. Nothing is run."""
    if not path.is_file():
        raise SbnconvError("it is not a regular file.")
    if path.suffix.lower() not in (".npy", ".npz"):
        return _with_lazy_arrays(read_checkpoint(path).root)
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return content
        with content:
            is_unnamed = list(content) == [f"arr_{number}" for number in range(len(content))]
            return tuple(content.values()) if is_unnamed else dict(content)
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
