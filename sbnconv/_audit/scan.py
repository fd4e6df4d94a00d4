"""Looks at tensors' values, in flat memory and in time that follows the size of the file."""

import functools
import math
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sbnconv import _progress
from sbnconv._checkpoint import (
    CHUNK,
    Data,
    Storage,
    Tensor,
    View,
    dtypes,
    numpy_dtype,
    read_array,
    read_view,
    stored_values,
)

# Reading, checksums and numpy all release the GIL.
_THREADS = 2
_WHOLE_BYTES = 4 << 20
# Views can overlap without limit, so looking at them one by one has an allowance.
_SPARE_BYTES = 256 << 20
_REREADS = 8
# Enough to pay for sorting a vector, and for the rules that read it again to name channels.
_SORTING = 16
_SMALL_BYTES = 32 << 10
_JOINED = 256
_LISTED_CHANNELS = 8
_CHANNELS_UP_TO_BYTES = 64 << 20
# numpy has no fast isfinite for these. With the sign masked off, infinity is the least bad value.
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_TOO_MUCH = "views that overlap too much to read one by one"

# The tensors that look at each storage, by their dtype.
Readers = dict[Data, dict[str, list[Tensor]]]


class Spread(NamedTuple):
    """The finite values of a vector, in short."""

    low: float
    median: float
    high: float
    all_finite: bool


class Channels(NamedTuple):
    """Indices along a tensor's first axis: the first few, and how many there are."""

    first: list[int]
    total: int

    @classmethod
    def where(cls, masks: Iterable[NDArray[np.bool_]]) -> "Channels":
        """`masks` are consecutive stretches of the axis."""
        first: list[int] = []
        start = total = 0
        for mask in masks:
            indices = np.flatnonzero(mask)
            first += (start + indices[: _LISTED_CHANNELS - len(first)]).tolist()
            start, total = start + len(mask), total + len(indices)
        return cls(first, total)


@dataclass(frozen=True)
class Nonfinite:
    nans: int
    infinities: int
    # The finite values are all alike, as in an additive mask.
    otherwise_constant: bool
    # None if it has no channels, or is too large to read again for them.
    channels: Channels | None


class Scan:
    """One pass over each storage checks its checksum and its values. Only a bad one is read again."""

    def __init__(self) -> None:
        self.damaged: set[Data] = set()
        self.checksums = 0
        self.nonfinite: dict[Tensor, Nonfinite] = {}
        # Why each of these could not be looked at.
        self.unchecked: dict[Tensor, str] = {}
        self._allowance = _SPARE_BYTES

    def run(self, tensors: Iterable[Tensor], storages: Iterable[Storage] = ()) -> None:
        readers: Readers = {storage.data: {} for storage in storages}
        for tensor in tensors:
            by_dtype = readers.setdefault(tensor.view.storage.data, {}) if tensor.view else {}
            if reason := _why_unreadable(tensor):
                self.unchecked[tensor] = reason
            elif _is_inexact(tensor.dtype):
                by_dtype.setdefault(tensor.dtype, []).append(tensor)
        total = sum(data.size for data in readers)
        self._allowance += _REREADS * total
        self.checksums += sum(data.crc is not None for data in readers)
        with _progress.task("Checking values", total) as advance:
            dirty = self._check(readers, advance)
        for data, by_dtype in readers.items():
            for dtype in dirty.get(data, ()):
                self._locate(by_dtype[dtype])

    def spreads(self, tensors: list[Tensor]) -> list[Spread | None]:
        """For each tensor, or None if it has no finite value within reach.

        Plain vectors of one kind are sorted together. One that is listed twice is paid for twice, since rules
        read it again for each layer.
        """
        found: list[Spread | None] = [None] * len(tensors)
        alike: dict[tuple[str, int], list[int]] = {}
        for index, tensor in enumerate(tensors):
            if _is_small_vector(tensor) and tensor not in self.nonfinite and tensor not in self.unchecked:
                alike.setdefault((tensor.dtype, tensor.shape[0]), []).append(index)
            else:
                found[index] = self._spread(tensor)
        for (dtype, length), indices in alike.items():
            size = length * dtypes.BY_NAME[dtype].itemsize
            for start in range(0, len(indices), CHUNK // size):
                batch = indices[start : start + CHUNK // size]
                spreads = self._spreads_of_alike([tensors[index] for index in batch], size)
                for index, spread in zip(batch, spreads, strict=False):
                    found[index] = spread
        return found

    def _spreads_of_alike(self, tensors: list[Tensor], size: int) -> list[Spread]:
        """Empty if they are beyond the allowance. Each has `size` bytes."""
        if not self._afford(_SORTING * size * len(tensors)):
            self.unchecked |= dict.fromkeys(tensors, _TOO_MUCH)
            return []
        dtype, (length,) = tensors[0].dtype, tensors[0].shape
        views = (tensor.view for tensor in tensors if tensor.view)
        starts = ((view.storage.data, view.offset * size // length) for view in views)
        content = b"".join([data.read(start, start + size) for data, start in starts])
        rows = np.frombuffer(content, numpy_dtype(dtype)).astype(np.float64).reshape(-1, length)
        figures = np.sort(rows)[:, [0, length // 2, -1]].tolist()
        return [Spread(low, median, high, True) for low, median, high in figures]

    def _check(self, readers: Readers, advance: _progress.Advance) -> dict[Data, set[str]]:
        """For each storage that holds a NaN or an infinity, the dtypes under which it does."""
        large = [data for data in readers if data.size > _SMALL_BYTES]
        dirty = self._check_small([data for data in readers if data.size <= _SMALL_BYTES], readers, advance)
        if large:
            with ThreadPoolExecutor(_THREADS) as pool:
                results = pool.map(lambda data: self._stream(data, set(readers[data]), advance), large)
                dirty |= dict(zip(large, results, strict=True))
        return dirty

    def _check_small(
        self, small: list[Data], readers: Readers, advance: _progress.Advance
    ) -> dict[Data, set[str]]:
        """A call of numpy costs more than a small tensor's values, so many are joined and tested at once."""
        dirty: dict[Data, set[str]] = {}
        for start in range(0, len(small), _JOINED):
            batch = small[start : start + _JOINED]
            by_dtype: dict[str, dict[Data, bytes]] = {}
            for data in batch:
                content = data.read() if readers[data] or data.crc is not None else b""
                if not data.intact_given(zlib.crc32(content)):
                    self.damaged.add(data)
                for dtype in readers[data]:
                    spare = len(content) % dtypes.BY_NAME[dtype].itemsize
                    by_dtype.setdefault(dtype, {})[data] = content[:-spare] if spare else content
            for dtype, contents in by_dtype.items():
                if _all_finite(b"".join(contents.values()), dtype):
                    continue
                for data, content in contents.items():
                    if not _all_finite(content, dtype):
                        dirty.setdefault(data, set()).add(dtype)
            advance(sum(data.size for data in batch))
        return dirty

    def _spread(self, tensor: Tensor) -> Spread | None:
        """None if there is no finite value, or the values are out of reach."""
        if tensor.device == "meta" or tensor.form == "uninitialised" or tensor in self.unchecked:
            return None
        if not self._afford(_SORTING * min(_tensor_extent(tensor), _WHOLE_BYTES)):
            self.unchecked[tensor] = _TOO_MUCH
            return None
        values = vector(tensor)
        if values is None:
            self.unchecked[tensor] = "not a plain vector of statistics"
            return None
        finite = np.sort(values[np.isfinite(values)])
        if not finite.size:
            return None
        low, median, high = finite[[0, finite.size // 2, -1]].tolist()
        return Spread(low, median, high, finite.size == values.size)

    def _stream(self, data: Data, clean: set[str], advance: _progress.Advance) -> set[str]:
        """Returns the dtypes under which the bytes hold a NaN or an infinity."""
        dirty: set[str] = set()
        crc = 0
        for chunk in data.chunks() if clean or data.crc is not None else ():
            if data.crc is not None:
                crc = zlib.crc32(chunk, crc)
            dirty |= {dtype for dtype in clean - dirty if not _all_finite(chunk, dtype)}
            advance(len(chunk))
        if not data.intact_given(crc):
            self.damaged.add(data)
        return dirty

    def _locate(self, tensors: list[Tensor]) -> None:
        seen: dict[object, Nonfinite | None] = {}
        for tensor in tensors:
            if tensor.view not in seen:
                found = self._count_nonfinite(tensor)
                if tensor in self.unchecked:
                    continue
                seen[tensor.view] = found
            if found := seen[tensor.view]:
                self.nonfinite[tensor] = found

    def _count_nonfinite(self, tensor: Tensor) -> Nonfinite | None:
        nans = infinities = 0
        extremes: set[complex] = set()
        cost = min(_tensor_extent(tensor), CHUNK)
        pieces = stored_values(tensor) or iter(())
        while True:
            if not self._afford(cost):
                self.unchecked[tensor] = _TOO_MUCH
                return None
            if (piece := next(pieces, None)) is None:
                break
            with np.errstate(all="ignore"):
                finite = piece[np.isfinite(piece)]
                piece_nans = int(np.count_nonzero(np.isnan(piece)))
                if finite.size and len(extremes) < 2:
                    extremes |= {complex(finite.min()), complex(finite.max())}
            nans += piece_nans
            infinities += piece.size - finite.size - piece_nans
        if not (nans or infinities):
            return None
        return Nonfinite(nans, infinities, len(extremes) < 2, self._bad_channels(tensor))

    def _bad_channels(self, tensor: Tensor) -> Channels | None:
        view, dtype = tensor.view, numpy_dtype(tensor.dtype)
        if tensor.form != "dense" or view is None or dtype is None or not view.shape:
            return None
        row = _extent(replace(view, shape=(1, *view.shape[1:])), dtype.itemsize)
        rows = _WHOLE_BYTES // max(row, view.stride[0] * dtype.itemsize) or 1
        size = max(row * view.shape[0], _tensor_extent(tensor))
        if row > _WHOLE_BYTES or size > _CHANNELS_UP_TO_BYTES or not self._afford(size):
            return None

        def bad_rows(start: int) -> NDArray[np.bool_]:
            shape = (min(rows, view.shape[0] - start), *view.shape[1:])
            block = read_view(replace(view, offset=view.offset + start * view.stride[0], shape=shape), dtype)
            with np.errstate(all="ignore"):
                return np.asarray(~np.isfinite(block).all(axis=tuple(range(1, block.ndim))))

        return Channels.where(map(bad_rows, range(0, view.shape[0], rows)))

    def _afford(self, size: int) -> bool:
        self._allowance -= size
        return self._allowance >= 0


def vector(tensor: Tensor) -> NDArray[np.float64] | None:
    """All values of a small, dense, real tensor."""
    if tensor.dtype.startswith("complex") or _tensor_extent(tensor) > _WHOLE_BYTES:
        return None
    values = read_array(tensor)
    with np.errstate(all="ignore"):
        return None if values is None else values.astype(np.float64).reshape(-1)


def _is_small_vector(tensor: Tensor) -> bool:
    """Real, contiguous, and stored as it reads."""
    view = tensor.view
    if view is None or tensor.form != "dense" or tensor.negated or view.stride != (1,):
        return False
    return "float" in tensor.dtype and 0 < view.shape[0] <= _SMALL_BYTES


def _tensor_extent(tensor: Tensor) -> int:
    return _extent(tensor.view, dtypes.BY_NAME[tensor.dtype].itemsize) if tensor.view else 0


def _extent(view: View, itemsize: int) -> int:
    """The bytes that reading it whole would take: an expanded view is larger than its storage."""
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(view.shape, view.stride, strict=True))
    return max(span, math.prod(max(size, 1) for size in view.shape)) * itemsize


def _is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def _why_unreadable(tensor: Tensor) -> str | None:
    if tensor.device == "meta" or tensor.form == "uninitialised":
        return None
    if tensor.form == "quantized":
        return "quantized"
    if tensor.view is None:
        return tensor.subclass or "stored in a form that only torch can read"
    return tensor.dtype if _only_torch_reads(tensor.dtype) else None


@functools.cache
def _only_torch_reads(dtype: str) -> bool:
    return _is_inexact(dtype) and numpy_dtype(dtype) is None


def _all_finite(chunk: bytes, dtype: str) -> bool:
    length = len(chunk) // dtypes.BY_NAME[dtype].itemsize
    if dtype in _INFINITY_BITS:
        magnitudes = np.frombuffer(chunk, np.uint16, length) & 0x7FFF
        return bool(magnitudes.max(initial=0) < _INFINITY_BITS[dtype])
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.frombuffer(chunk, numpy_dtype(dtype), length)).all())
