"""What `torch.save` has written since torch 1.6."""

import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sbnconv import _progress
from sbnconv._checkpoint import dtypes, repickle
from sbnconv._checkpoint.damage import damaged, unsupported
from sbnconv._checkpoint.data import Data, Memory
from sbnconv._checkpoint.formats.archive import Archive
from sbnconv._checkpoint.formats.opened import OpenedFile
from sbnconv._checkpoint.tree import Checkpoint, Global, Storage, walk
from sbnconv._checkpoint.unpickle import unpickle
from sbnconv._errors import SbnconvError

if TYPE_CHECKING:
    import zipfile

_ALIGNMENT = 64
# These describe the exact bytes of the original, and `torch.load(mmap=True)` may believe them.
_STALE_RECORDS = (".format_version", ".storage_alignment", ".data/serialization_id")


def matches(opened: OpenedFile) -> bool:
    return opened.has_record("data.pkl")


def read(opened: OpenedFile) -> Checkpoint:
    archive = opened.archive
    checkpoint = read_archive(archive)
    others = [name for name in archive.names if not name.startswith("data/") and name != "data.pkl"]
    checkpoint.records = {name: archive.record(name) for name in others if name not in _STALE_RECORDS}
    return checkpoint


def read_archive(archive: Archive, pickle_name: str = "data") -> Checkpoint:
    """Read `<pickle_name>.pkl`, whose storages are the records under `<pickle_name>/`."""
    with archive.open(f"{pickle_name}.pkl") as file:
        return unpickle(file, storage_loader(archive, f"{pickle_name}/{{}}"))


def storage_loader(archive: Archive, record_name: str) -> Callable[[Any], Storage]:
    """Make what turns persistent ids into storages. `record_name` has `{}` for a storage's key."""
    archive.require_little_endian()
    storages: dict[tuple[Any, str | None], Storage] = {}

    def load(identifier: Any) -> Storage:
        if isinstance(identifier, str):
            raise SbnconvError("it was saved with pickle protocol 0, which torch itself cannot load again.")
        # TorchScript added an unused sixth field until torch 1.4.
        _, storage_type, key, device, length = identifier[:5]
        dtype, size = storage_size(storage_type, key, device, length)
        if storage := storages.get((key, dtype)):
            return storage
        name = record_name.format(key)
        # TorchScript need not write a record for a storage that has no bytes.
        data = Memory(b"") if device == "meta" or (not size and name not in archive) else archive.record(name)
        if data.size != size and device != "meta":
            raise damaged(f"its record {name} has {data.size:,} bytes where {size:,} are expected")
        storage = storages[key, dtype] = Storage(dtype, device, data)
        return storage

    return load


def storage_size(storage_type: Any, key: Any, device: Any, length: Any) -> tuple[str | None, int]:
    """Return the dtype and byte count of the storage in a persistent id."""
    if not (isinstance(key, (str, int)) and isinstance(device, str) and isinstance(length, int)):
        raise unsupported("a storage is described in an unknown way")
    if dtype := dtypes.BY_STORAGE.get(storage_type.name):
        return dtype.name, length * dtype.itemsize
    if storage_type.name in ("UntypedStorage", "_UntypedStorage"):
        return None, length
    if scripted := dtypes.BY_NAME.get(storage_type.name.removesuffix("Storage").lower()):
        return scripted.name, length * scripted.itemsize  # TorchScript has a type for each: `UInt16Storage`
    raise unsupported(f"a storage has the unknown type {storage_type}")


def write(checkpoint: Checkpoint, path: Path, substitutes: Mapping[Any, Any]) -> None:
    import zipfile

    keys: dict[Data, str] = {}
    types = {dtype.name: Global("torch", name) for name, dtype in dtypes.BY_STORAGE.items()}
    untyped = Global("torch.storage", "UntypedStorage")

    def storage_id(storage: Storage) -> tuple[Any, ...]:
        key = keys.setdefault(storage.data, str(len(keys)))
        storage_type = types[storage.dtype] if storage.dtype else untyped
        return ("storage", storage_type, key, storage.device, storage.length)

    records: dict[str, Data] = {
        "data.pkl": Memory(repickle.pickle_tree(checkpoint.root, storage_id, substitutes))
    }
    records |= {"byteorder": Memory(b"little"), "version": Memory(b"3\n"), **checkpoint.records}
    records |= {f"data/{key}": data for data, key in keys.items()}
    total = sum(data.size for data in records.values())
    with (
        _progress.task("Writing", total) as advance,
        path.open("wb") as file,
        zipfile.ZipFile(file, "w") as out,
    ):
        for name, data in records.items():
            member, zip64 = _aligned_member(f"archive/{name}", data.size, file.tell())
            with out.open(member, "w", force_zip64=zip64) as stream:
                for chunk in data.chunks():
                    stream.write(chunk)
                    advance(len(chunk))
            # zipfile has just computed the checksum, so a corrupt input costs no second pass to catch.
            if data.crc not in (None, member.CRC):
                raise corrupt(checkpoint.root, data, f"its record {name}")


def corrupt(root: Any, data: Data, otherwise: str = "a tensor") -> SbnconvError:
    """Make the error for bytes that contradict their checksum, naming their tensor."""
    owners = (
        path
        for path, node in walk(root)
        if (view := getattr(node, "view", None)) and view.storage.data is data
    )
    return damaged(f"the bytes of {next(owners, None) or otherwise} do not match their checksum")


def _aligned_member(name: str, size: int, position: int) -> "tuple[zipfile.ZipInfo, bool]":
    """Make a stored member whose header is padded so that its data can be memory-mapped."""
    import zipfile

    member = zipfile.ZipInfo(name)
    member.CRC = member.compress_size = 0
    member.file_size = size
    zip64 = size > 1 << 30
    padding = -(position + len(member.FileHeader(zip64)) + 4) % _ALIGNMENT
    member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return member, zip64
