"""What `torch.package` writes: pickles and the source of their classes. Only the pickles are read."""

from typing import Any

from sbnconv._checkpoint.damage import unsupported
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._checkpoint.formats.torch_zip import storage_loader
from sbnconv._checkpoint.tree import Checkpoint, Object
from sbnconv._checkpoint.unpickle import Unpickler

_PICKLE_STARTS = (b"\x80\x03", b"\x80\x04")


def matches(source: OpenedFile) -> bool:
    return source.has_record(".data/extern_modules")


def read(source: OpenedFile) -> Checkpoint:
    archive = source.archive
    load_storage = storage_loader(archive, ".data/{}.storage")
    checkpoint = Checkpoint({}, unwritable="it is a torch.package archive, which holds code too")

    def persistent(identifier: Any) -> Any:
        if identifier[0] != "reduce_package":
            return load_storage(identifier)
        checkpoint.hidden_layers = "part of it is a traced or scripted module, which only torch.package opens"
        return Object(identifier[-2], tuple(identifier[-1]))

    # A pickle may have any name.
    for name in (name for name in archive.names if not name.startswith(".data/")):
        record = archive.record(name)
        if record.size > 2 and record.read(0, 2) in _PICKLE_STARTS:
            with archive.open(name) as file:
                key = name.removesuffix(".pkl").replace("/", ".")
                checkpoint.root[key] = Unpickler(persistent).load(file)
    if not checkpoint.root:
        raise unsupported("it is a torch.package archive without a pickle")
    return checkpoint
