"""What `torch.save` wrote in torch 0.1, as in torchvision's first weights: a tar of three pickles."""

import struct
from typing import IO, Any

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import truncated, unsupported
from sbnconv._checkpoint.data import Data
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._checkpoint.formats.torch_zip import storage_size
from sbnconv._checkpoint.tensors import tensor_in
from sbnconv._checkpoint.tree import Checkpoint, Storage
from sbnconv._checkpoint.unpickle import Unpickler


def matches(source: OpenedFile) -> bool:
    return {"storages", "tensors", "pickle"} <= source.tar_members.keys()


def read(source: OpenedFile) -> Checkpoint:
    members = {
        name: source.file.part(*source.tar_members[name]) for name in ("storages", "tensors", "pickle")
    }
    nodes: dict[int, Any] = _storages(members["storages"])
    with members["tensors"].stream() as file:
        for _ in _entries(file):
            key, storage, _type = Unpickler().load(file)
            _require_numbers(key, storage)
            (ndim,) = _numbers(file, "<i4x")
            shape, stride = (_numbers(file, f"<{min(ndim, 100)}q") for _ in range(2))
            (offset,) = _numbers(file, "<q")
            nodes[key] = tensor_in(nodes[storage], offset, shape, stride)

    def persistent(identifier: Any) -> Any:
        """A class with its source text, or the number of a tensor or storage."""
        return identifier[0] if isinstance(identifier, tuple) else nodes[int(identifier)]

    unpickler = Unpickler(persistent)
    with members["pickle"].stream() as file:
        root = unpickler.load(file)
    return Checkpoint(root, unwritable=unpickler.unwritable)


def _storages(data: Data) -> dict[int, Storage]:
    storages, types = {}, {}
    with data.stream() as file:
        for _ in _entries(file):
            key, device, storage_type = Unpickler().load(file)
            dtype, size = storage_size(storage_type, key, device, *_numbers(file, "<q"))
            storages[key], types[key] = Storage(dtype, device, data.part(file.tell(), size)), storage_type
            file.seek(file.tell() + size)
        for key, whole_key, start, length in Unpickler().load(file):
            _require_numbers(key, whole_key)
            whole = storages[whole_key]
            start, size = (storage_size(types[whole_key], key, whole.device, n)[1] for n in (start, length))
            storages[key] = Storage(whole.dtype, whole.device, whole.data.part(start, size))
    return storages


def _require_numbers(*keys: Any) -> None:
    if not all(isinstance(key, int) for key in keys):
        raise unsupported("a storage is described in an unknown way")


def _entries(file: IO[bytes]) -> range:
    count = Unpickler().load(file)
    if count > limits.most_tensors():
        raise limits.too_many_objects()
    return range(count)


def _numbers(file: IO[bytes], layout: str) -> tuple[int, ...]:
    content = file.read(struct.calcsize(layout))
    if len(content) < struct.calcsize(layout):
        raise truncated("its list of tensors stops in the middle")
    return struct.unpack(layout, content)
