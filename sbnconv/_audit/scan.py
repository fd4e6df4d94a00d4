"""Looks at tensors' values, in flat memory and in time that follows the size of the file."""

import functools
import math
import zlib
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sbnconv import _progress
from sbnconv._checkpoint import (
    CHUNK,
    Data,
    Storage,
    Tensor,
    dtypes,
    numpy_dtype,
    read_array,
    span_of,
    stored_values,
)
from sbnconv._text import listing

# Reading, checksums and numpy all release the GIL.
_THREADS = 2
# Storages up to this size are joined, so many at a time, since a call of numpy costs more than their values.
_SMALL_BYTES, _JOINED = 32 << 10, 256
# numpy has no fast isfinite for these. With the sign masked off, infinity is the least bad value.
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_MAX_VECTOR_BYTES = 4 << 20
_MAX_SORTED_TOGETHER = 1 << 15
# A larger tensor is not read again to name its bad channels.
_MAX_REREAD_BYTES = 16 << 20
_MAX_LISTED_CHANNELS = 8
# Views can overlap without limit, so looking at them one by one has a budget: this, and the file so often.
_SPARE_BYTES, _REREADS = 256 << 20, 8
# Enough to pay for sorting a vector, and for the rules that read it again to name channels.
_SORTING = 16
_TOO_MUCH = "views that overlap too much to read one by one"


class Spread(NamedTuple):
    """The finite values of a vector, in short."""

    low: float
    median: float
    high: float
    all_finite: bool


@dataclass(frozen=True)
class Nonfinite:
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
        self.checksums = 0
        self.nonfinite: dict[Tensor, Nonfinite] = {}
        # Why each of these could not be looked at.
        self.unchecked: dict[Tensor, str] = {}
        self._budget = _SPARE_BYTES

    def run(self, tensors: Iterable[Tensor], storages: Iterable[Storage] = ()) -> None:
        readers: dict[Data, dict[str, list[Tensor]]] = {storage.data: {} for storage in storages}
        for tensor in tensors:
            by_dtype = readers.setdefault(tensor.view.storage.data, {}) if tensor.view else {}
            if reason := _why_unreadable(tensor):
                self.unchecked[tensor] = reason
            elif _is_inexact(tensor.dtype):
                by_dtype.setdefault(tensor.dtype, []).append(tensor)
        total = sum(data.size for data in readers)
        self._budget += _REREADS * total
        self.checksums += sum(data.crc is not None for data in readers)
        small = [data for data in readers if data.size <= _SMALL_BYTES]
        large = [data for data in readers if data.size > _SMALL_BYTES]
        bad: set[tuple[Data, str]] = set()
        with _progress.task("Checking values", total) as advance, ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(small), _JOINED):
                bad |= self._check_together(small[start : start + _JOINED], readers, advance)
            bad = bad.union(*pool.map(lambda data: self._stream(data, readers[data], advance), large))
        for data, by_dtype in readers.items() if bad else ():
            for dtype in (dtype for dtype in by_dtype if (data, dtype) in bad):
                self._locate(by_dtype[dtype])

    def _check_together(
        self, batch: list[Data], read_as: Mapping[Data, Collection[str]], advance: _progress.Advance
    ) -> set[tuple[Data, str]]:
        """Check small storages. Returns each that holds NaN or Inf, with the dtype under which it does."""
        by_dtype: dict[str, dict[Data, bytes]] = {}
        for data in batch:
            content = data.read() if read_as[data] or data.crc is not None else b""
            if not data.intact_given(zlib.crc32(content)):
                self.damaged.add(data)
            for dtype in read_as[data]:
                spare = len(content) % dtypes.BY_NAME[dtype].itemsize
                by_dtype.setdefault(dtype, {})[data] = content[:-spare] if spare else content
        advance(sum(data.size for data in batch))
        return {
            (data, dtype)
            for dtype, contents in by_dtype.items()
            if not _all_finite(b"".join(contents.values()), dtype)
            for data, content in contents.items()
            if not _all_finite(content, dtype)
        }

    def _stream(
        self, data: Data, read_as: Collection[str], advance: _progress.Advance
    ) -> set[tuple[Data, str]]:
        """As `_check_together`, for one large storage."""
        bad, crc = set(), 0
        for chunk in data.chunks() if read_as or data.crc is not None else ():
            if data.crc is not None:
                crc = zlib.crc32(chunk, crc)
            bad |= {(data, dtype) for dtype in read_as if not _all_finite(chunk, dtype)}
            advance(len(chunk))
        if not data.intact_given(crc):
            self.damaged.add(data)
        return bad

    def spreads(self, tensors: list[Tensor]) -> list[Spread | None]:
        """Summarise each tensor. None for one that has no finite value within reach.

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
        """Summarise vectors of `size` bytes each. Empty if they are beyond the budget."""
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

    def _spread(self, tensor: Tensor) -> Spread | None:
        if tensor.device == "meta" or tensor.form == "uninitialised" or tensor in self.unchecked:
            return None
        if not self._afford(_SORTING * min(_extent(tensor), _MAX_VECTOR_BYTES)):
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
        cost = min(_extent(tensor), CHUNK)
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

    def _bad_channels(self, tensor: Tensor) -> str | None:
        size = _extent(tensor)
        is_affordable = tensor.shape and size <= _MAX_REREAD_BYTES and self._afford(size)
        if not is_affordable or (values := read_array(tensor)) is None:
            return None
        with np.errstate(all="ignore"):
            return channel_list(~np.isfinite(values).reshape(len(values), -1).all(axis=1))

    def _afford(self, size: int) -> bool:
        self._budget -= size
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


def _is_small_vector(tensor: Tensor) -> bool:
    """Whether it is real, contiguous, and stored as it reads."""
    view = tensor.view
    if view is None or tensor.form != "dense" or tensor.negated or view.stride != (1,):
        return False
    return "float" in tensor.dtype and 0 < view.shape[0] <= _MAX_SORTED_TOGETHER


def _extent(tensor: Tensor) -> int:
    """Count the bytes that reading it whole would take: an expanded view is larger than its storage."""
    if (view := tensor.view) is None:
        return 0
    elements = max(span_of(view.shape, view.stride), math.prod(max(size, 1) for size in view.shape))
    return elements * dtypes.BY_NAME[tensor.dtype].itemsize


def _all_finite(chunk: bytes, dtype: str) -> bool:
    length = len(chunk) // dtypes.BY_NAME[dtype].itemsize
    if dtype in _INFINITY_BITS:
        magnitudes = np.frombuffer(chunk, np.uint16, length) & 0x7FFF
        return bool(magnitudes.max(initial=0) < _INFINITY_BITS[dtype])
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.frombuffer(chunk, numpy_dtype(dtype), length)).all())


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
