"""The zip container that `torch.save`, TorchScript and `.pt2` files share.

`zipfile` is not used for reading. It is slow over a long directory, and refuses harmless
irregularities that torch accepts.
"""

import io
import itertools
import struct
import zlib
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import IO

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import damaged, parsing, truncated, unsupported
from sbnconv._checkpoint.data import CHUNK, Data, Memory, inflated

MAGIC = b"PK\x03\x04"
_STORED, _DEFLATED = 0, 8
_IN_ZIP64 = 0xFFFFFFFF
# Each starts with its signature. The fields that are not needed are skipped.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END = struct.Struct("<4s6xHII2x")
_ZIP64_END = struct.Struct("<4s28xQQQ20x")  # with the locator that follows it
_MAX_COMMENT = 0xFFFF
_MAX_IN_MEMORY = 32 << 20

# The offset of its header, its size, its size as stored, its compression and its CRC-32.
_Member = tuple[int, int, int, int, int]


class Archive:
    """The records under an archive's top folder, whatever that is called, or at its top."""

    def __init__(self, data: Data, *, has_top_folder: bool = True) -> None:
        self._data = data
        self._records: dict[str, Data] = {}
        with parsing("its zip directory"):
            count, directory, self._start = _find_directory(data)
            entries = _read_directory(directory, count)
        # Only the last of several archives in one file can be found.
        self.is_concatenated = self._start > 0
        self.paths = [path for path, _ in entries]
        if len(set(self.paths)) < len(self.paths):
            raise unsupported("two of its zip records have the same name")
        if sum(member[2] for _, member in entries) > data.size:
            raise damaged("its zip records claim more bytes than the file has")
        folder = self.paths[0][: self.paths[0].find("/") + 1] if entries and has_top_folder else ""
        self._members = {path[len(folder) :]: member for path, member in entries if path.startswith(folder)}

    def __contains__(self, name: str) -> bool:
        return name in self._members

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def record(self, name: str) -> Data:
        """Return the same object each time, so that tensors which share a record can tell."""
        record = self._records.get(name)
        if record is None:
            if name not in self._members:
                raise damaged(f"its record {name} is missing")
            is_stored = self._members[name][3] == _STORED
            record = self._records[name] = self._as_stored(name) if is_stored else self._inflated[name]
        return record

    def checked(self, name: str) -> Data:
        """Return a record that describes the others, and so cannot be used if it is corrupt."""
        record = self.record(name)
        if not record.intact():
            raise damaged(f"its record {name} does not match its checksum")
        return record

    def open(self, name: str) -> IO[bytes]:
        """Open a checked record as a file. Unpickling is much quicker from memory."""
        record = self.checked(name)
        return io.BytesIO(record.read()) if record.size <= _MAX_IN_MEMORY else record.stream()

    def require_little_endian(self) -> None:
        if "byteorder" in self and self.checked("byteorder").read() != b"little":
            raise unsupported(
                "it was saved on a big-endian machine", "Load it with torch on this one, and save it again."
            )

    def _as_stored(self, name: str) -> Data:
        offset, size, stored_size, compression, crc = self._members[name]
        offset += self._start
        start = offset + _LOCAL_HEADER.size
        if start <= self._data.size and (compression != _STORED or size == stored_size):
            magic, name_size, extra_size = _LOCAL_HEADER.unpack(self._data.read(offset, start))
            if magic == MAGIC:
                return self._data.part(start + name_size + extra_size, stored_size, crc or None)
        raise damaged(f"its record {name} is not where, or as large as, the zip directory says")

    @cached_property
    def _inflated(self) -> dict[str, Data]:
        members = {name: member for name, member in self._members.items() if member[3] != _STORED}
        if any(member[3] != _DEFLATED for member in members.values()):
            raise unsupported("a zip record is compressed in a way that torch does not read either")
        remedy = "If it is genuine, load and save it again with torch."
        sizes = [member[1] for member in members.values()]
        limits.check_decompressed(sum(sizes), self._data.size, remedy)
        chunks = itertools.chain.from_iterable(map(self._inflate, members))
        with parsing("a compressed record"):
            is_small = sum(sizes) <= _MAX_IN_MEMORY
            whole = Memory(b"".join(chunks)) if is_small else inflated(chunks, self._data.size, remedy)
        starts = itertools.accumulate(sizes, initial=0)
        return {
            name: whole.part(start, member[1], member[4] or None)
            for (name, member), start in zip(members.items(), starts, strict=False)
        }

    def _inflate(self, name: str) -> Iterator[bytes]:
        remaining = self._members[name][1]
        decoder = zlib.decompressobj(-zlib.MAX_WBITS)
        for pending in self._as_stored(name).chunks():
            while remaining >= 0 and not decoder.eof and (chunk := decoder.decompress(pending, CHUNK)):
                remaining -= len(chunk)
                pending = decoder.unconsumed_tail
                yield chunk
        if remaining:
            raise damaged(f"its record {name} is not as large as the zip directory says")


def _find_directory(data: Data) -> tuple[int, bytes, int]:
    """Return the number of entries, their bytes, and where in `data` the archive starts."""
    tail_start = max(0, data.size - _MAX_COMMENT - _END.size - _ZIP64_END.size)
    tail = data.read(tail_start)
    end = tail.rfind(b"PK\x05\x06", 0, max(0, len(tail) - _END.size + 4))
    if end < 0:
        raise truncated("the directory that ends a zip is missing")
    _, count, size, offset = _END.unpack_from(tail, end)
    if end >= _ZIP64_END.size and tail.startswith(b"PK\x06\x06", end - _ZIP64_END.size):
        end -= _ZIP64_END.size
        _, count, size, offset = _ZIP64_END.unpack_from(tail, end)
    start = tail_start + end - size
    if start < offset or count * _ENTRY.size > size:
        raise damaged("its zip directory is not where, or as large as, it should be")
    if count > limits.MAX_TENSORS or size > limits.MAX_JSON_BYTES:
        raise limits.exceeded(f"its zip directory lists more than {limits.MAX_TENSORS:,} records")
    return count, data.read(start, start + size), start - offset


# A file is usually opened twice: to recognise it, then to read it.
@lru_cache(maxsize=1)
def _read_directory(directory: bytes, count: int) -> tuple[tuple[str, _Member], ...]:
    entries = []
    at = 0
    for _ in range(count):
        magic, flags, compression, crc, stored_size, size, name_size, extra_size, comment_size, offset = (
            _ENTRY.unpack_from(directory, at)
        )
        if magic != b"PK\x01\x02":
            raise ValueError("an entry has no signature")
        if flags & 1:
            raise unsupported("it is an encrypted zip", "Unpack it, and pass the checkpoint inside.")
        at += _ENTRY.size + name_size
        path = directory[at - name_size : at].decode("utf-8", "replace")
        if _IN_ZIP64 in (size, stored_size, offset):
            size, stored_size, offset = _widened(directory[at : at + extra_size], size, stored_size, offset)
        at += extra_size + comment_size
        if not path.endswith("/"):
            entries.append((path, (offset, size, stored_size, compression, crc)))
    return tuple(entries)


def _widened(extra: bytes, *numbers: int) -> list[int]:
    """Read the numbers that do not fit in 32 bits, which are in the extra field whose tag is 1."""
    at = 0
    while (header := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + header[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", extra, at + 4))
    return [next(wide) if number == _IN_ZIP64 else number for number in numbers]
