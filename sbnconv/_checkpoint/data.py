"""Bytes that stay on disk until they are wanted."""

import io
import os
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import truncated, unreadable
from sbnconv._errors import SbnconvError
from sbnconv._scratch import Scratch, using_temporary_space

CHUNK = 1 << 20
# A smaller read fetches this much, for the next: a file may hold many thousands of tiny tensors.
_READ_AHEAD = 1 << 15


class Data(ABC):
    """A run of bytes, and the CRC-32 that the file records for it, if any."""

    size: int
    crc: int | None = None

    @abstractmethod
    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """Read the bytes in pieces of `CHUNK`, so that memory stays flat."""

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        return b"".join(self.chunks(start, stop))

    def intact(self) -> bool:
        """Whether the bytes match their checksum, if they have one."""
        if self.crc is None:
            return True
        crc = 0
        for chunk in self.chunks():
            crc = zlib.crc32(chunk, crc)
        return crc == self.crc

    def intact_given(self, crc: int) -> bool:
        """`intact`, for a caller that has just read all the bytes and found this CRC-32."""
        # Data with no checksum of its own may be made of parts that have one.
        return self.intact() if self.crc is None else crc == self.crc

    def part(self, start: int, size: int, crc: int | None = None) -> "Data":
        if start < 0 or size < 0 or start + size > self.size:
            raise truncated(f"it should have {size:,} bytes at offset {start:,}, but ends at {self.size:,}")
        return _Part(self, start, size, crc)

    def stream(self) -> IO[bytes]:
        """Open a seekable file object, for the standard parsers."""
        return io.BufferedReader(_Stream(self))


class Memory(Data):
    """Bytes that are in memory already. Old pickles hold them as text, with one character for each."""

    def __init__(self, content: bytes | bytearray | str) -> None:
        self._content = content
        self.size = len(content)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = self.size if stop is None else stop
        return (self.read(at, min(at + CHUNK, stop)) for at in range(start, stop, CHUNK))

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        content = self._content[start:stop]
        return content.encode("latin-1", "replace") if isinstance(content, str) else bytes(content)


class File(Data):
    """A whole file. It is opened for each read: a checkpoint may have more shards than we have handles."""

    def __init__(self, path: Path) -> None:
        self.path = path
        status = path.stat()
        self.size, self._modified = status.st_size, status.st_mtime_ns
        self._read_ahead = (0, b"")

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = self.size if stop is None else stop
        if 0 < stop - start <= _READ_AHEAD:
            return iter((self.read(start, stop),))
        return self._from_disk(start, stop)

    def _from_disk(self, start: int, stop: int) -> Iterator[bytes]:
        try:
            with self.stream() as file:
                file.seek(start)
                for at in range(start, stop, CHUNK):
                    wanted = min(CHUNK, stop - at)
                    chunk = file.read(wanted)
                    if len(chunk) < wanted:
                        raise _changed()
                    yield chunk
        except OSError as error:
            raise unreadable(error) from error

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        stop = self.size if stop is None else stop
        if not 0 < stop - start <= _READ_AHEAD:
            return b"".join(self._from_disk(start, stop))
        at, content = self._read_ahead
        if start < at or stop > at + len(content):
            end = max(stop, min(start + _READ_AHEAD, self.size))
            at, content = self._read_ahead = start, b"".join(self._from_disk(start, end))
        return content[start - at : stop - at]

    def stream(self) -> IO[bytes]:
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise unreadable(error) from error
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            file.close()
            raise _changed()
        return file

    def require_unchanged(self) -> None:
        self.stream().close()


def inflated(chunks: Iterable[bytes], compressed_size: int, remedy: str) -> File:
    """Gather what is being decompressed in a temporary file, which lasts as long as the result."""
    with using_temporary_space() as parent, ExitStack() as stack:
        path = stack.enter_context(closing(Scratch(parent))).path / "inflated"
        with path.open("wb") as out:
            for chunk in chunks:
                limits.check_decompressed(out.tell() + len(chunk), compressed_size, remedy)
                out.write(chunk)
        file = File(path)
        weakref.finalize(file, stack.pop_all().close)
    return file


class _Part(Data):
    def __init__(self, whole: Data, start: int, size: int, crc: int | None) -> None:
        self._whole = whole
        self._start = start
        self.size = size
        self.crc = crc

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        return self._whole.chunks(self._start + start, self._start + (self.size if stop is None else stop))

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        return self._whole.read(self._start + start, self._start + (self.size if stop is None else stop))


class Patched(Data):
    """`original`, with `content` in place of its bytes from `start`."""

    def __init__(self, original: Data, start: int, content: bytes) -> None:
        # One list for all patches, since a flat buffer may get one for each layer.
        self._original: Data = original._original if isinstance(original, Patched) else original
        self._patches: list[tuple[int, bytes]] = [*getattr(original, "_patches", ()), (start, content)]
        self.size = original.size

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        for chunk in self._original.chunks(start, stop):
            edited = bytearray(chunk)
            for at, content in self._patches:
                first, end = max(at, start), min(at + len(content), start + len(chunk))
                if first < end:
                    edited[first - start : end - start] = content[first - at : end - at]
            yield bytes(edited)
            start += len(chunk)


class _Stream(io.RawIOBase):
    def __init__(self, data: Data) -> None:
        self._data = data
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._data.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._data.read(self._position, min(self._position + len(buffer), self._data.size))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _changed() -> SbnconvError:
    return SbnconvError("the file changed while it was being read. Wait until it is written, then try again.")
