"""One pass over every storage, for its checksum and for values that are not finite."""

import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sbnconv import _progress
from sbnconv._checkpoint import Data, dtypes, numpy_dtype

# Reading, checksums and numpy all release the GIL.
_THREADS = 2
_SMALL_BYTES = 32 << 10
_JOINED = 256
# numpy has no fast isfinite for these. With the sign masked off, infinity is the least bad value.
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


class Sweep:
    """Reads the storages as it is made.

    Args:
        read_as: Each storage, and the floating-point dtypes under which tensors read it.

    Attributes:
        damaged: The storages that contradict their checksums.
        nonfinite: For each that holds a NaN or an infinity, the dtypes under which it does.
    """

    def __init__(self, read_as: Mapping[Data, Collection[str]]) -> None:
        self.damaged: set[Data] = set()
        self.nonfinite: dict[Data, set[str]] = {}
        self._read_as = read_as
        small = [data for data in read_as if data.size <= _SMALL_BYTES]
        large = [data for data in read_as if data.size > _SMALL_BYTES]
        with _progress.task("Checking values", sum(data.size for data in read_as)) as advance:
            for start in range(0, len(small), _JOINED):
                self._check_together(small[start : start + _JOINED], advance)
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(lambda data: self._stream(data, advance), large))

    def _check_together(self, batch: list[Data], advance: _progress.Advance) -> None:
        """A call of numpy costs more than a small tensor's values, so many are joined and tested at once."""
        by_dtype: dict[str, dict[Data, bytes]] = {}
        for data in batch:
            content = data.read() if self._read_as[data] or data.crc is not None else b""
            if not data.intact_given(zlib.crc32(content)):
                self.damaged.add(data)
            for dtype in self._read_as[data]:
                spare = len(content) % dtypes.BY_NAME[dtype].itemsize
                by_dtype.setdefault(dtype, {})[data] = content[:-spare] if spare else content
        for dtype, contents in by_dtype.items():
            if _all_finite(b"".join(contents.values()), dtype):
                continue
            for data, content in contents.items():
                if not _all_finite(content, dtype):
                    self.nonfinite.setdefault(data, set()).add(dtype)
        advance(sum(data.size for data in batch))

    def _stream(self, data: Data, advance: _progress.Advance) -> None:
        wanted = set(self._read_as[data])
        found: set[str] = set()
        crc = 0
        for chunk in data.chunks() if wanted or data.crc is not None else ():
            if data.crc is not None:
                crc = zlib.crc32(chunk, crc)
            found |= {dtype for dtype in wanted - found if not _all_finite(chunk, dtype)}
            advance(len(chunk))
        if found:
            self.nonfinite[data] = found
        if not data.intact_given(crc):
            self.damaged.add(data)


def _all_finite(chunk: bytes, dtype: str) -> bool:
    length = len(chunk) // dtypes.BY_NAME[dtype].itemsize
    if dtype in _INFINITY_BITS:
        magnitudes = np.frombuffer(chunk, np.uint16, length) & 0x7FFF
        return bool(magnitudes.max(initial=0) < _INFINITY_BITS[dtype])
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.frombuffer(chunk, numpy_dtype(dtype), length)).all())
