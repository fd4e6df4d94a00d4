"""A file whose format is still to be recognised."""

import itertools
import json
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from sbnconv import _progress
from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import damaged, truncated
from sbnconv._checkpoint.data import CHUNK, Data, File, inflated
from sbnconv._checkpoint.formats.archive import MAGIC, Archive
from sbnconv._errors import SbnconvError
from sbnconv._text import byte_size


class OpenedFile:
    def __init__(self, file: File) -> None:
        self.file = file
        self.path = file.path
        self.head = file.read(0, min(file.size, 1024))

    @cached_property
    def archive(self) -> Archive:
        return Archive(self.file)

    @cached_property
    def tar_members(self) -> dict[str, tuple[int, int]]:
        """The offset and size of each of the first members, if it is a tar archive."""
        if self.head[257:262] != b"ustar":
            return {}
        import tarfile

        members = {}
        with suppress(tarfile.TarError), tarfile.open(self.path, "r:") as archive:
            for member in itertools.islice(archive, 1000):
                members[member.name] = member.offset_data, member.size
        return members

    def has_record(self, name: str) -> bool:
        return self.head.startswith(MAGIC) and name in self.archive

    @property
    def text(self) -> str:
        """The start of the file, as text in whichever Unicode encoding an editor saved it."""
        return self.head.decode(json.detect_encoding(self.head), errors="ignore").lstrip()

    def gunzipped(self) -> "OpenedFile":
        import gzip

        try:
            with _progress.task("Decompressing"), gzip.open(self.path) as stream:
                chunks = iter(lambda: stream.read(CHUNK), b"")
                return OpenedFile(inflated(chunks, self.file.size, "If it is genuine, gunzip it first."))
        except EOFError as error:
            raise truncated("its gzip stream stops in the middle") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise damaged(f"its gzip stream is corrupt ({error})") from error

    def sibling(self, name: Any) -> File:
        """Open a shard that this file names. It must lie in this file's folder."""
        if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
            raise SbnconvError(
                f"it names the shard {name!r:.200}, outside its own folder. Correct the index."
            )
        path = self.path.parent / name
        if not path.is_file():
            raise SbnconvError(f"the shard {name} is missing. Copy every shard into {self.path.parent}.")
        return File(path)


def read_json(data: Data, name: str) -> dict[str, Any]:
    """Read a JSON object. `name` is what to call the file in an error."""
    if data.size > limits.MAX_JSON_BYTES:
        raise limits.exceeded(f"{name} is larger than {byte_size(limits.MAX_JSON_BYTES)}")
    try:
        value = json.loads(data.read())
    except (ValueError, RecursionError) as error:
        raise SbnconvError(
            f"{name} is not valid JSON ({error}). Correct it, or download it again."
        ) from error
    if not isinstance(value, dict):
        raise SbnconvError(f"{name} does not hold a JSON object. Correct it, or download it again.")
    return value
