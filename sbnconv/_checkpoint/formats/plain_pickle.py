"""What `pickle.dump` writes. Each storage in it is a whole legacy checkpoint, held as bytes."""

import re
from typing import Any

from sbnconv._checkpoint.damage import damaged
from sbnconv._checkpoint.data import Data, Memory
from sbnconv._checkpoint.formats import torch_legacy
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._checkpoint.tree import Checkpoint, Object, Storage
from sbnconv._checkpoint.unpickle import Unpickler

# Protocols 0 and 1 have no header: they start with a class, a dict or a list.
_START = re.compile(rb"\x80[\x02-\x05]|c[\w.]+\n[\w.]+\n|\([dl]p\d+\n|[}\]]q[\x00\x01]")


def matches(source: OpenedFile) -> bool:
    return bool(_START.match(source.head))


def read(source: OpenedFile) -> Checkpoint:
    # Each payload is held beside its storage, so that its id cannot be given to another.
    storages: dict[int, tuple[Any, Storage]] = {}

    def embedded(payload: Any) -> Storage:
        if id(payload) not in storages:
            storages[id(payload)] = payload, _embedded_storage(payload, source.file)
        return storages[id(payload)][1]

    unpickler = Unpickler(embedded=embedded)
    with source.file.stream() as file:
        root = unpickler.load(file)
        trailing = source.file.size - file.tell()
    extra = f"{trailing:,} bytes follow the pickle in it" if trailing else None
    return Checkpoint(root, unwritable=unpickler.unwritable or extra)


def _embedded_storage(payload: Any, file: Data) -> Storage:
    if isinstance(payload, Object):  # below protocol 3, bytes are `_codecs.encode(text, "latin1")`
        payload = payload.args[0]
    if isinstance(payload, str):
        payload = Memory(payload.encode("latin-1"))
    elif isinstance(payload, slice):
        payload = file.part(payload.start, payload.stop - payload.start)
    storage = torch_legacy.read_data(payload).root if isinstance(payload, Data) else payload
    if not isinstance(storage, Storage):
        raise damaged("a tensor's bytes are not a storage")
    return storage
