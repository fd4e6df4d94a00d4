"""Weights that are numpy arrays, as Paddle, Detectron and `numpy.savez` save them, read as tensors."""

import ast
import struct
from typing import Any

from sbnconv._checkpoint import dtypes
from sbnconv._checkpoint.damage import MALFORMED, damaged, unsupported
from sbnconv._checkpoint.data import Data, Memory
from sbnconv._checkpoint.formats.archive import MAGIC, Archive
from sbnconv._checkpoint.formats.opened import OpenedFile
from sbnconv._checkpoint.tensors import contiguous_stride, dense_tensor
from sbnconv._checkpoint.tree import Checkpoint, Object, Tensor, entries_of, walk
from sbnconv._checkpoint.weight_sets import foreign_layers, names_weight

_UNKNOWN_NAMES = "its numpy arrays may come from a framework that names or stores BatchNorm in another way"
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}

_MAX_HEADER = 10_000  # numpy's own limit


def adopt_arrays(checkpoint: Checkpoint) -> None:
    """Put tensors in the place of the arrays in each dict of weights.

    Beside torch's own weights, arrays are random state or metrics, and stay as they are.
    """
    inventory = checkpoint.inventory
    if not any(map(_builds_array, inventory.imports)):
        return
    if any(names_weight(path) for path, _ in inventory.tensors):
        return
    checkpoint.hidden_layers = _UNKNOWN_NAMES
    adopted: dict[int, Tensor | None] = {}
    for entries in _dicts(checkpoint.root):
        arrays = {key: value for key, value in entries.items() if type(key) is str and _array_in(value)}
        if not (any(map(names_weight, arrays)) or foreign_layers(arrays)):
            continue
        for key, value in arrays.items():
            if id(value) not in adopted:
                adopted[id(value)] = _as_tensor(_array_in(value))
            if tensor := adopted[id(value)]:
                entries[key] = tensor
                checkpoint.arrays[tensor] = value


def _array_tensor(data: Data, descriptor: str, shape: Any, *, is_fortran: bool) -> Tensor | None:
    """Make a tensor of numpy's dtype `descriptor`, such as `<f4`. None if torch has no such dtype."""
    order, kind, size = descriptor[0], descriptor[1], descriptor[2:]
    name = "bool" if kind == "b" else f"{_KINDS.get(kind)}{int(size) * 8 if size.isdecimal() else ''}"
    if order == ">" or name not in dtypes.BY_NAME:
        return None
    return dense_tensor(data, name, shape, contiguous_stride(shape[::-1])[::-1] if is_fortran else None)


def _dicts(root: Any) -> list[dict[Any, Any]]:
    """List the dicts, except those inside objects, whose classes expect arrays when they are loaded."""

    def is_container(node: Any) -> bool:
        return not isinstance(node, Object) or entries_of(node) is not None

    return [node for _, node in walk(root, is_container) if isinstance(node, dict)]


def _builds_array(name: str) -> bool:
    return name.startswith("numpy.") and name.endswith(("._reconstruct", "._frombuffer"))


def is_array(node: Any) -> bool:
    """Whether it is the stand-in for a numpy array."""
    return isinstance(node, Object) and _builds_array(node.class_name)


def _array_in(node: Any) -> Object | None:
    """Find the array that `node` is, or wraps as Paddle's `tuple((name, array))` or `eval("data", ...)`."""
    match node:
        case Object(class_name="builtins.tuple", args=((str(), array),)) | tuple((str(), array)):
            node = array
        case Object(class_name="builtins.eval", args=("data", {"data": array})):
            node = array
    return node if is_array(node) else None


def _as_tensor(array: Any) -> Tensor | None:
    try:
        if array.func.name == "_frombuffer":
            content, dtype, shape, order = array.args
            is_fortran = order == "F"
        else:
            shape, dtype, is_fortran, content = array.state[-4:]
        if isinstance(content, Object):  # Below protocol 3, bytes are `_codecs.encode(text, "latin1")`.
            content = content.args[0] if content.args else b""
        if not isinstance(content, bytes | bytearray | str):
            return None
        descriptor = "".join((dtype.state[1], dtype.args[0]))
        return _array_tensor(Memory(content), descriptor, shape, is_fortran=bool(is_fortran))
    except MALFORMED:
        return None  # It stays an array, which audit reports as unchecked.


def is_npz(opened: OpenedFile) -> bool:
    paths = opened.archive.paths if opened.head.startswith(MAGIC) else []
    return bool(paths) and all(path.endswith(".npy") for path in paths)


def read_npz(opened: OpenedFile) -> Checkpoint:
    archive = Archive(opened.file, has_top_folder=False)
    arrays = {name.removesuffix(".npy"): _read_npy(archive.record(name), name) for name in archive.names}
    if others := [name for name, tensor in arrays.items() if tensor is None and names_weight(name)]:
        raise unsupported(f"the array {others[0]} is not of plain numbers", "Save only numeric arrays.")
    tensors = {name: tensor for name, tensor in arrays.items() if tensor}
    return Checkpoint(tensors, unwritable="it is a numpy archive", hidden_layers=_UNKNOWN_NAMES)


def _read_npy(record: Data, name: str) -> Tensor | None:
    start = record.read(0, min(record.size, 12))
    if not start.startswith(b"\x93NUMPY") or not record.intact():
        raise damaged(f"its record {name} is not an array, or does not match its checksum")
    length = struct.Struct("<H" if start[6] == 1 else "<I")
    at, (size,) = 8 + length.size, length.unpack_from(start, 8)
    try:
        header = ast.literal_eval(record.part(at, min(size, _MAX_HEADER)).read().decode("latin-1"))
    except (SyntaxError, MemoryError) as error:
        raise damaged(f"the header of {name} is malformed") from error
    if not isinstance(header["descr"], str):
        return None
    data = record.part(at + size, record.size - at - size)
    return _array_tensor(data, header["descr"], header["shape"], is_fortran=header["fortran_order"])
