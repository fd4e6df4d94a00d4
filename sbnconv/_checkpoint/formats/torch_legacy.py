"""Formats from before `torch.save` wrote a zip, and plain pickles, whose storages are in one of them."""

import pickle
import re
import struct
from collections.abc import Iterator
from typing import IO, Any

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import damaged, truncated, unsupported
from sbnconv._checkpoint.data import Data, Memory
from sbnconv._checkpoint.formats.opened import OpenedFile
from sbnconv._checkpoint.formats.torch_zip import storage_size
from sbnconv._checkpoint.tensors import tensor_in
from sbnconv._checkpoint.tree import Checkpoint, Object, Storage
from sbnconv._checkpoint.unpickle import unpickle

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001
_COUNT = struct.Struct("<q")

# Protocols 0 and 1 have no header: they start with a class, a dict or a list.
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|c[\w.]+\n[\w.]+\n|\([dl]p\d+\n|[}\]]q[\x00\x01]")


def is_legacy(opened: OpenedFile) -> bool:
    return any(form in opened.head[:32] for form in (pickle.encode_long(_MAGIC), str(_MAGIC).encode()))


def read_legacy(opened: OpenedFile) -> Checkpoint:
    """Read what `torch.save` wrote before torch 1.6: five pickles, then the storages."""
    return _read_legacy(opened.file)


def _read_legacy(data: Data) -> Checkpoint:
    storages = _Storages()
    with data.stream() as file:
        magic, version, _system = (unpickle(file).root for _ in range(3))
        if (magic, version) != (_MAGIC, _VERSION):
            raise damaged("its header is not torch's")
        checkpoint = unpickle(file, storages.load)
        keys = unpickle(file).root
        position = file.tell()
    if trailing := data.size - storages.locate(keys, data, position):
        checkpoint.unwritable = f"{trailing:,} bytes follow the checkpoint in it"
    return checkpoint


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


def is_pickle(opened: OpenedFile) -> bool:
    return bool(_PICKLE_START.match(opened.head))


def read_pickle(opened: OpenedFile) -> Checkpoint:
    """Read what `pickle.dump` wrote. Each storage in it is a whole legacy checkpoint, held as bytes."""
    # Each payload is held beside its storage, so that its id cannot be given to another.
    storages: dict[int, tuple[Any, Storage]] = {}

    def embedded(payload: Any) -> Storage:
        if id(payload) not in storages:
            storages[id(payload)] = payload, _embedded_storage(payload, opened.file)
        return storages[id(payload)][1]

    with opened.file.stream() as file:
        checkpoint = unpickle(file, embedded=embedded)
        if trailing := opened.file.size - file.tell():
            checkpoint.unwritable = f"{trailing:,} bytes follow the pickle in it"
    return checkpoint


def _embedded_storage(payload: Any, file: Data) -> Storage:
    if isinstance(payload, Object):  # below protocol 3, bytes are `_codecs.encode(text, "latin1")`
        payload = payload.args[0]
    if isinstance(payload, str | bytes):
        payload = Memory(payload)
    elif isinstance(payload, slice):
        payload = file.part(payload.start, payload.stop - payload.start)
    storage = _read_legacy(payload).root if isinstance(payload, Data) else payload
    if not isinstance(storage, Storage):
        raise damaged("a tensor's bytes are not a storage")
    return storage


def is_tar(opened: OpenedFile) -> bool:
    return {"storages", "tensors", "pickle"} <= opened.tar_members.keys()


def read_tar(opened: OpenedFile) -> Checkpoint:
    """Read what torch 0.1 wrote, as for torchvision's first weights: a tar of three pickles."""
    members = {
        name: opened.file.part(*opened.tar_members[name]) for name in ("storages", "tensors", "pickle")
    }
    nodes: dict[int, Any] = _tar_storages(members["storages"])
    with members["tensors"].stream() as file:
        for _ in _entries(file):
            key, storage, _type = unpickle(file).root
            _require_numbers(key, storage)
            (ndim,) = _numbers(file, "<i4x")
            shape, stride = (_numbers(file, f"<{min(ndim, 100)}q") for _ in range(2))
            (offset,) = _numbers(file, "<q")
            nodes[key] = tensor_in(nodes[storage], offset, shape, stride)

    def persistent(identifier: Any) -> Any:
        """A class with its source text, or the number of a tensor or storage."""
        return identifier[0] if isinstance(identifier, tuple) else nodes[int(identifier)]

    with members["pickle"].stream() as file:
        return unpickle(file, persistent)


def _tar_storages(data: Data) -> dict[int, Storage]:
    storages, types = {}, {}
    with data.stream() as file:
        for _ in _entries(file):
            key, device, storage_type = unpickle(file).root
            dtype, size = storage_size(storage_type, key, device, *_numbers(file, "<q"))
            storages[key], types[key] = Storage(dtype, device, data.part(file.tell(), size)), storage_type
            file.seek(file.tell() + size)
        for key, whole_key, start, length in unpickle(file).root:
            _require_numbers(key, whole_key)
            whole = storages[whole_key]
            start, size = (storage_size(types[whole_key], key, whole.device, n)[1] for n in (start, length))
            storages[key] = Storage(whole.dtype, whole.device, whole.data.part(start, size))
    return storages


def _require_numbers(*keys: Any) -> None:
    if not all(isinstance(key, int) for key in keys):
        raise unsupported("a storage is described in an unknown way")


def _entries(file: IO[bytes]) -> range:
    count = unpickle(file).root
    if count > limits.MAX_TENSORS:
        raise limits.too_many_objects()
    return range(count)


def _numbers(file: IO[bytes], layout: str) -> tuple[int, ...]:
    content = file.read(struct.calcsize(layout))
    if len(content) < struct.calcsize(layout):
        raise truncated("its list of tensors stops in the middle")
    return struct.unpack(layout, content)
