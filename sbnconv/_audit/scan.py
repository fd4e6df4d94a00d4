"""Looks at tensors' values, in flat memory and in time that follows the size of the file."""

import functools
import math
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sbnconv import _progress
from sbnconv._checkpoint import (
    CHUNK,
    Data,
    Tensor,
    View,
    dtypes,
    numpy_dtype,
    read_array,
    span_of,
    stored_values,
)
from sbnconv._text import listing

# Reading, checksums and numpy all release the GIL. For a small storage, a thread costs more than it saves.
_THREADS, _SMALL_BYTES = 2, 32 << 10
# numpy has no fast isfinite for these. With the sign masked off, infinity is the least bad value.
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_MAX_VECTOR_BYTES = 4 << 20
# A larger tensor is not read again to name its bad channels.
_MAX_REREAD_BYTES = 16 << 20
_MAX_LISTED_CHANNELS = 8
# Views can overlap without limit, so looking at them one by one has a budget: this, and the file so often.
_SPARE_BYTES, _REREADS = 256 << 20, 8
# Enough to pay for sorting a vector, and for the rules that read it again to name channels.
_SORTING = 16


class Spread(NamedTuple):
    """The finite values of a vector, in short."""

    low: float
    median: float
    high: float
    all_finite: bool = True


class Nonfinite(NamedTuple):
    """The values of a tensor that are not finite."""

    nans: int
    infinities: int
    # The finite values are all alike, as in an additive mask.
    otherwise_constant: bool
    # As `channel_list` gives them. None if it has no channels, or is too large to read again for them.
    channels: str | None


class Scan:
    """One pass over each storage checks its checksum and its values. Only a bad one is read again."""

    def __init__(self) -> None:
        self.damaged: set[Data] = set()
        self.has_checksums = False
        self.nonfinite: dict[Tensor, Nonfinite] = {}
        # Why each of these could not be looked at.
        self.unchecked: dict[Tensor, str] = {}
        self._budget = _SPARE_BYTES

    def run(self, tensors: Iterable[Tensor], storages: Iterable[Data]) -> None:
        """Check the tensors, and also the storages that hold no tensor's values, such as sparse indices."""
        readers: dict[Data, list[Tensor]] = {data: [] for data in storages}
        for tensor in tensors:
            sharing = readers.setdefault(tensor.view.storage.data, []) if tensor.view else []
            if reason := _why_unreadable(tensor):
                self.unchecked[tensor] = reason
            elif _is_inexact(tensor.dtype):
                sharing.append(tensor)
        total = sum(data.size for data in readers)
        self._budget += _REREADS * total
        self.has_checksums = any(data.crc is not None for data in readers)
        with _progress.task("Checking values", total) as advance, ThreadPoolExecutor(_THREADS) as pool:

            def suspects_in(data: Data) -> list[Tensor]:
                return (
                    []
                    if self._check(data, {each.dtype for each in readers[data]}, advance)
                    else readers[data]
                )

            suspects = [suspects_in(data) for data in readers if data.size <= _SMALL_BYTES]
            suspects += pool.map(suspects_in, [data for data in readers if data.size > _SMALL_BYTES])
        for sharing in filter(None, suspects):
            self._locate(sharing)

    def _check(self, data: Data, read_as: set[str], advance: _progress.Advance) -> bool:
        """Compare a storage with its checksum, and tell whether it is finite under each of these dtypes."""
        is_finite, crc = True, 0
        for chunk in data.chunks() if read_as or data.crc is not None else ():
            if data.crc is not None:
                crc = zlib.crc32(chunk, crc)
            for dtype in read_as:
                is_finite = is_finite and _all_finite(chunk, dtype)
            advance(len(chunk))
        if not data.intact_given(crc):
            self.damaged.add(data)
        return is_finite

    def spread(self, tensor: Tensor) -> Spread | None:
        """Summarise a vector. None if it has no finite value within reach."""
        if tensor.device == "meta" or tensor.form == "uninitialised" or tensor in self.unchecked:
            return None
        if not self._afford(tensor, _SORTING * min(_extent(tensor), _MAX_VECTOR_BYTES)):
            return None
        if (values := vector(tensor)) is None:
            self.unchecked[tensor] = "not a plain vector of statistics"
            return None
        values.sort()  # What is not finite goes to the ends.
        all_finite = values.size > 0 and math.isfinite(values[0]) and math.isfinite(values[-1])
        if not all_finite and not (values := values[np.isfinite(values)]).size:
            return None
        return Spread(values.item(0), values.item(values.size // 2), values.item(-1), all_finite)

    def _locate(self, tensors: list[Tensor]) -> None:
        """Find which of the tensors that share a storage hold its bad values. Tied ones are read once."""
        seen: dict[tuple[View | None, str], Nonfinite | None] = {}
        for tensor in tensors:
            key = tensor.view, tensor.dtype
            found = seen[key] if key in seen else self._count_nonfinite(tensor)
            if tensor not in self.unchecked:
                seen[key] = found
            if found:
                self.nonfinite[tensor] = found

    @np.errstate(all="ignore")
    def _count_nonfinite(self, tensor: Tensor) -> Nonfinite | None:
        nans = infinities = 0
        extremes: set[complex] = set()
        size, pieces = _extent(tensor), stored_values(tensor) or iter(())
        while self._afford(tensor, min(size, CHUNK)) and (piece := next(pieces, None)) is not None:
            nans += int(np.isnan(piece).sum())
            infinities += int((np.isinf(piece) & ~np.isnan(piece)).sum())
            if len(extremes) < 2 and (finite := piece[np.isfinite(piece)]).size:
                extremes |= {complex(finite.min()), complex(finite.max())}
        if tensor in self.unchecked or not (nans or infinities):
            return None
        channels = None
        if tensor.shape and size <= _MAX_REREAD_BYTES and (values := read_array(tensor)) is not None:
            self._budget -= size
            channels = channel_list(~np.isfinite(values).reshape(len(values), -1).all(axis=1))
        return Nonfinite(nans, infinities, len(extremes) < 2, channels)

    def _afford(self, tensor: Tensor, size: int) -> bool:
        """Pay for reading so many bytes of a tensor, or else record it as unchecked."""
        self._budget -= size
        if self._budget < 0:
            self.unchecked[tensor] = "views that overlap too much to read one by one"
        return self._budget >= 0


def channel_list(mask: NDArray[np.bool_] | np.bool_) -> str:
    """Name the channels that a mask picks: `channels 3, 7`."""
    indices = np.flatnonzero(mask)
    return f"channel{'s' * (len(indices) > 1)} {listing(map(str, indices), _MAX_LISTED_CHANNELS)}"


def vector(tensor: Tensor) -> NDArray[np.float64] | None:
    """Read all values of a small, dense, real tensor."""
    if tensor.dtype.startswith("complex") or _extent(tensor) > _MAX_VECTOR_BYTES:
        return None
    values = read_array(tensor)
    with np.errstate(all="ignore"):
        return None if values is None else values.astype(np.float64).reshape(-1)


def _extent(tensor: Tensor) -> int:
    """Count the bytes that reading it whole would take: an expanded view is larger than its storage."""
    if (view := tensor.view) is None:
        return 0
    elements = max(span_of(view.shape, view.stride), math.prod(filter(None, view.shape)))
    return elements * dtypes.BY_NAME[tensor.dtype].itemsize


def _all_finite(chunk: bytes, dtype: str) -> bool:
    length = len(chunk) // dtypes.BY_NAME[dtype].itemsize
    if dtype in _INFINITY_BITS:
        magnitudes = np.frombuffer(chunk, np.uint16, length) & 0x7FFF
        return bool(magnitudes.max(initial=0) < _INFINITY_BITS[dtype])
    return bool(np.count_nonzero(np.isfinite(np.frombuffer(chunk, _numpy_dtype(dtype), length))) == length)


def _is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def _why_unreadable(tensor: Tensor) -> str | None:
    if tensor.device == "meta" or tensor.form == "uninitialised":
        return None
    if tensor.form == "quantized":
        return "quantized"
    if tensor.view is None:
        return tensor.subclass or "stored in a form that only torch can read"
    return tensor.dtype if _is_inexact(tensor.dtype) and _numpy_dtype(tensor.dtype) is None else None


_numpy_dtype = functools.cache(numpy_dtype)
