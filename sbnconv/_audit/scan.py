"""Looks at tensors' values, in flat memory and in time that follows the size of the file."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sbnconv._audit.sweep import Sweep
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
    span_of,
    stored_values,
)

_WHOLE_BYTES = 4 << 20
# Views can overlap without limit, so looking at them one by one has an allowance.
_SPARE_BYTES = 256 << 20
_REREADS = 8
# Enough to pay for sorting a vector, and for the rules that read it again to name channels.
_SORTING = 16
_LONGEST_SORTED_TOGETHER = 1 << 15
_LISTED_CHANNELS = 8
_CHANNELS_UP_TO_BYTES = 64 << 20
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
        sweep = Sweep(readers)
        self.damaged |= sweep.damaged
        for data, by_dtype in readers.items():
            for dtype in sweep.nonfinite.get(data, ()):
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
    return "float" in tensor.dtype and 0 < view.shape[0] <= _LONGEST_SORTED_TOGETHER


def _tensor_extent(tensor: Tensor) -> int:
    return _extent(tensor.view, dtypes.BY_NAME[tensor.dtype].itemsize) if tensor.view else 0


def _extent(view: View, itemsize: int) -> int:
    """The bytes that reading it whole would take: an expanded view is larger than its storage."""
    return max(span_of(view.shape, view.stride), math.prod(max(size, 1) for size in view.shape)) * itemsize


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
