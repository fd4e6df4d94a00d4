"""What `pickle.dump` writes. Each storage in it is a whole legacy checkpoint, held as bytes."""

import re
from typing import Any

from sbnconv._checkpoint.damage import damaged
from sbnconv._checkpoint.data import Memory
from sbnconv._checkpoint.formats import torch_legacy
from sbnconv._checkpoint.formats.source import Source
from sbnconv._checkpoint.tensors import stand_in
from sbnconv._checkpoint.tree import Checkpoint, Global, Object, Storage
from sbnconv._checkpoint.unpickle import Unpickler

# Protocols 0 and 1 have no header: they start with a class, a dict or a list.
_START = re.compile(rb"\x80[\x02-\x05]|c[\w.]+\n[\w.]+\n|\([dl]p\d+\n|[}\]]q[\x00\x01]")


def matches(source: Source) -> bool:
    return bool(_START.match(source.head))


def read(source: Source) -> Checkpoint:
    # Each payload is held beside its storage, so that its id cannot be given to another.
    storages: dict[int, tuple[Any, Storage]] = {}

    def call(func: Any, args: tuple[Any, ...]) -> Any:
        if func != Global("torch.storage", "_load_from_bytes"):
            return stand_in(func, args)
        (payload,) = args
        if id(payload) not in storages:
            storages[id(payload)] = payload, _embedded_storage(payload)
        return storages[id(payload)][1]

    unpickler = Unpickler(call=call)
    with source.file.scanned() as file:
        root = unpickler.load(file)
        trailing = source.file.size - file.tell()
    extra = f"{trailing:,} bytes follow the pickle in it" if trailing else None
    return Checkpoint(root, unwritable=unpickler.unwritable or extra)


def _embedded_storage(payload: Any) -> Storage:
    if isinstance(payload, Object):  # below protocol 3, bytes are `_codecs.encode(text, "latin1")`
        payload = payload.args[0]
    if isinstance(payload, str):
        payload = payload.encode("latin-1")
    storage = torch_legacy.read_data(Memory(payload)).root if isinstance(payload, bytes) else None
    if not isinstance(storage, Storage):
        raise damaged("a tensor's bytes are not a storage")
    return storage
