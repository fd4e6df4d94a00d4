"""Looks at tensors' values, in flat memory and in time that follows the size of the file."""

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
_LISTED_CHANNELS = 8
_CHANNELS_UP_TO_BYTES = 64 << 20
# numpy has no fast isfinite for these. With the sign masked off, infinity is the least bad value.
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_TOO_MUCH = "views that overlap too much to read one by one"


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
        readers: dict[Data, dict[str, list[Tensor]]] = {storage.data: {} for storage in storages}
        for tensor in tensors:
            by_dtype = readers.setdefault(tensor.view.storage.data, {}) if tensor.view else {}
            if reason := _why_unreadable(tensor):
                self.unchecked[tensor] = reason
            elif _is_inexact(tensor.dtype):
                by_dtype.setdefault(tensor.dtype, []).append(tensor)
        total = sum(data.size for data in readers)
        self._allowance += _REREADS * total
        self.checksums += sum(data.crc is not None for data in readers)
        with _progress.task("Checking values", total) as advance, ThreadPoolExecutor(_THREADS) as pool:
            results = list(pool.map(lambda data: self._stream(data, set(readers[data]), advance), readers))
        for by_dtype, dirty in zip(readers.values(), results, strict=True):
            for dtype in dirty:
                self._locate(by_dtype[dtype])

    def spread(self, tensor: Tensor) -> Spread | None:
        """None if there is no finite value, or the values are out of reach."""
        if tensor.device == "meta" or tensor.form == "uninitialised" or tensor in self.unchecked:
            return None
        # Enough to pay for sorting, and for the rules that read it again to name channels.
        if not self._afford(16 * min(_tensor_extent(tensor), _WHOLE_BYTES)):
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
    return tensor.dtype if _is_inexact(tensor.dtype) and numpy_dtype(tensor.dtype) is None else None


def _all_finite(chunk: bytes, dtype: str) -> bool:
    length = len(chunk) // dtypes.BY_NAME[dtype].itemsize
    if dtype in _INFINITY_BITS:
        magnitudes = np.frombuffer(chunk, np.uint16, length) & 0x7FFF
        return bool(magnitudes.max(initial=0) < _INFINITY_BITS[dtype])
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.frombuffer(chunk, numpy_dtype(dtype), length)).all())
