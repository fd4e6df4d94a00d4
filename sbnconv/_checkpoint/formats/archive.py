"""The zip container that `torch.save`, TorchScript and `.pt2` files share."""

import itertools
import struct
import zipfile
from functools import cached_property

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import damaged, parsing, truncated
from sbnconv._checkpoint.data import Data, inflated
from sbnconv._errors import SbnconvError

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Archive:
    """The records under an archive's top folder, whatever that is called."""

    def __init__(self, data: Data) -> None:
        self._data = data
        with parsing("its zip directory"):
            try:
                self._zip = zipfile.ZipFile(data.stream())
            except zipfile.BadZipFile as error:
                raise truncated("the directory that ends a zip is missing or unreadable") from error
        members = [member for member in self._zip.infolist() if not member.is_dir()]
        self.paths = [member.filename for member in members]
        folder = self.paths[0].partition("/")[0] + "/" if members else ""
        self._members = {m.filename.removeprefix(folder): m for m in members if m.filename.startswith(folder)}
        if len(set(self.paths)) < len(self.paths):
            raise damaged("two of its zip records have the same name")
        if sum(member.compress_size for member in members) > data.size:
            raise damaged("its zip records claim more bytes than the file has")
        # zipfile skips whatever comes before the last archive in a file.
        self.is_concatenated = bool(members) and min(m.header_offset for m in self._zip.infolist()) > 0

    def __contains__(self, name: str) -> bool:
        return name in self._members

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def record(self, name: str) -> Data:
        member = self._members.get(name)
        if member is None:
            raise damaged(f"its record {name} is missing")
        if member.compress_type != zipfile.ZIP_STORED:
            return self._inflated[name]
        with parsing("its zip directory"):
            header = self._data.part(member.header_offset, _LOCAL_HEADER.size).read()
            magic, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        if magic != MAGIC or member.file_size != member.compress_size:
            raise damaged(f"its record {name} is not where, or as large as, the zip directory says")
        start = member.header_offset + _LOCAL_HEADER.size + name_size + extra_size
        return self._data.part(start, member.file_size, member.CRC or None)

    def checked(self, name: str) -> Data:
        """A record that describes the others, and so cannot be used if it is corrupt."""
        record = self.record(name)
        if not record.intact():
            raise damaged(f"its record {name} does not match its checksum")
        return record

    def require_little_endian(self) -> None:
        if "byteorder" in self and self.checked("byteorder").read() != b"little":
            raise SbnconvError(
                "it was saved on a big-endian machine. Load it with torch on this one, and save it again."
            )

    @cached_property
    def _inflated(self) -> dict[str, Data]:
        members = {name: m for name, m in self._members.items() if m.compress_type != zipfile.ZIP_STORED}
        if any(member.compress_type != zipfile.ZIP_DEFLATED for member in members.values()):
            raise damaged("a zip record is compressed in a way that torch does not read")
        remedy = "If it is genuine, load and save it again with torch."
        limits.check_decompressed(
            sum(member.file_size for member in members.values()), self._data.size, remedy
        )
        with parsing("a compressed record"):
            streams = (self._zip.open(member) for member in members.values())
            whole = inflated(streams, self._data.size, remedy)
        starts = itertools.accumulate((member.file_size for member in members.values()), initial=0)
        return {
            name: whole.part(start, member.file_size, member.CRC or None)
            for (name, member), start in zip(members.items(), starts, strict=False)
        }
