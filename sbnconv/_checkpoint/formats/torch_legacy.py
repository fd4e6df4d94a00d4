"""What `torch.save` wrote before torch 1.6: five pickles, then the storages."""

import pickle
import struct
from collections.abc import Iterator
from typing import Any

from sbnconv._checkpoint.damage import damaged
from sbnconv._checkpoint.data import Data
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._checkpoint.formats.torch_zip import storage_size
from sbnconv._checkpoint.tree import Checkpoint, Storage
from sbnconv._checkpoint.unpickle import Unpickler

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001
_COUNT = struct.Struct("<q")


def matches(source: OpenedFile) -> bool:
    return any(form in source.head[:32] for form in (pickle.encode_long(_MAGIC), str(_MAGIC).encode()))


def read(source: OpenedFile) -> Checkpoint:
    return read_data(source.file)


def read_data(data: Data) -> Checkpoint:
    storages = _Storages()
    unpickler = Unpickler(storages.load)
    with data.stream() as file:
        magic, version, _system = (Unpickler().load(file) for _ in range(3))
        if (magic, version) != (_MAGIC, _VERSION):
            raise damaged("its header is not torch's")
        root = unpickler.load(file)
        keys = Unpickler().load(file)
        position = file.tell()
    end = storages.locate(keys, data, position)
    trailing = f"{data.size - end:,} bytes follow the checkpoint in it" if end < data.size else None
    return Checkpoint(root, unwritable=unpickler.unwritable or trailing)


class _Pending(Data):
    """A storage's bytes. The pickle gives their size; only the end of the file gives their place."""

    found: Data

    def __init__(self, size: int) -> None:
        self.size = size

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        return self.found.chunks(start, stop)


class _Storages:
    def __init__(self) -> None:
        self._data: dict[Any, tuple[_Pending, int]] = {}
        self._storages: dict[tuple[Any, str | None], Storage] = {}

    def load(self, identifier: Any) -> Any:
        if identifier[0] == "module":
            return identifier[1]
        _, storage_type, key, device, length, window = identifier
        dtype, size = storage_size(storage_type, key, device, length)
        pending, _ = self._data.setdefault(key, (_Pending(size), length))
        if pending.size != size:
            raise damaged("a storage is given two sizes")
        data: Data = pending
        if window is not None:
            # Before torch 0.4.1 a storage could be a window on another.
            key, start, length = window
            _, start = storage_size(storage_type, key, device, start)
            data = pending.part(start, storage_size(storage_type, key, device, length)[1])
        return self._storages.setdefault((key, dtype), Storage(dtype, device, data))

    def locate(self, keys: Any, data: Data, position: int) -> int:
        """Give each storage its bytes. Returns where the last one ends."""
        if not all(isinstance(key, str | int) for key in keys) or sorted(keys) != sorted(self._data):
            raise damaged("its list of storages does not match its tensors")
        for key in keys:
            pending, length = self._data[key]
            if _COUNT.unpack(data.part(position, _COUNT.size).read())[0] != length:
                raise damaged("a storage is not as long as its tensors expect")
            pending.found = data.part(position + _COUNT.size, pending.size)
            position += _COUNT.size + pending.size
        return position
