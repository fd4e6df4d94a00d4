"""Any single-file format inside gzip."""

import zlib

from sbnconv import _progress
from sbnconv._checkpoint.damage import damaged, truncated
from sbnconv._checkpoint.data import CHUNK, inflated
from sbnconv._checkpoint.formats.source import OpenedFile


def matches(source: OpenedFile) -> bool:
    return source.head.startswith(b"\x1f\x8b\x08")


def unwrap(source: OpenedFile) -> OpenedFile:
    import gzip

    try:
        with _progress.task("Decompressing"), gzip.open(source.path) as stream:
            chunks = iter(lambda: stream.read(CHUNK), b"")
            return OpenedFile(inflated(chunks, source.file.size, "If it is genuine, gunzip it first."))
    except EOFError as error:
        raise truncated("its gzip stream stops in the middle") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise damaged(f"its gzip stream is corrupt ({error})") from error
