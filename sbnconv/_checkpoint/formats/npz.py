"""What `numpy.savez` writes: a zip of `.npy` files, read as a state_dict."""

import ast
import struct

from sbnconv._checkpoint.arrays import UNKNOWN_NAMES, array_tensor
from sbnconv._checkpoint.damage import damaged, unsupported
from sbnconv._checkpoint.data import Data
from sbnconv._checkpoint.formats.archive import MAGIC, Archive
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._checkpoint.key_names import names_weight
from sbnconv._checkpoint.tree import Checkpoint, Tensor

_LONGEST_HEADER = 10_000  # numpy's own limit


def matches(source: OpenedFile) -> bool:
    paths = source.archive.paths if source.head.startswith(MAGIC) else []
    return bool(paths) and all(path.endswith(".npy") for path in paths)


def read(source: OpenedFile) -> Checkpoint:
    archive = Archive(source.file, has_top_folder=False)
    arrays = {name.removesuffix(".npy"): _array(archive.record(name), name) for name in archive.names}
    if others := [name for name, tensor in arrays.items() if tensor is None and names_weight(name)]:
        raise unsupported(f"the array {others[0]} is not of plain numbers", "Save only numeric arrays.")
    tensors = {name: tensor for name, tensor in arrays.items() if tensor}
    return Checkpoint(tensors, unwritable="it is a numpy archive", hidden_layers=UNKNOWN_NAMES)


def _array(record: Data, name: str) -> Tensor | None:
    start = record.read(0, min(record.size, 12))
    if not start.startswith(b"\x93NUMPY") or not record.intact():
        raise damaged(f"its record {name} is not an array, or does not match its checksum")
    length = struct.Struct("<H" if start[6] == 1 else "<I")
    at, (size,) = 8 + length.size, length.unpack_from(start, 8)
    try:
        header = ast.literal_eval(record.part(at, min(size, _LONGEST_HEADER)).read().decode("latin-1"))
    except (SyntaxError, MemoryError) as error:
        raise damaged(f"the header of {name} is malformed") from error
    if not isinstance(header["descr"], str):
        return None
    data = record.part(at + size, record.size - at - size)
    return array_tensor(data, header["descr"], header["shape"], is_fortran=header["fortran_order"])
