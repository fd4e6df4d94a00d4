"""safetensors: a JSON header, then the tensors end to end."""

import json
import struct
from pathlib import Path
from typing import Any

from sbnconv import _progress
from sbnconv._checkpoint import dtypes
from sbnconv._checkpoint.damage import damaged
from sbnconv._checkpoint.data import Data
from sbnconv._checkpoint.formats.opened import OpenedFile, read_json
from sbnconv._checkpoint.tensors import dense_tensor
from sbnconv._checkpoint.tree import Checkpoint
from sbnconv._errors import SbnconvError

_LENGTH = struct.Struct("<Q")
# The header counts 4-bit values; torch counts the bytes that hold two each.
_PACKED = "float4_e2m1fn_x2"


def matches(opened: OpenedFile) -> bool:
    return is_start(opened.head)


def is_start(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def read(opened: OpenedFile) -> Checkpoint:
    from safetensors import SafetensorError, safe_open

    checkpoint = read_data(opened.file)
    try:  # The format's own library rules on gaps, overlaps and sizes. It cannot stream, so it does no more.
        with safe_open(opened.path, framework="numpy"):
            return checkpoint
    except SafetensorError as error:
        raise damaged(f"its header does not fit its data ({error})") from error


def read_data(file: Data) -> Checkpoint:
    (length,) = _LENGTH.unpack(file.read(0, _LENGTH.size))
    header = read_json(file.part(_LENGTH.size, length), "its header")
    metadata = header.pop("__metadata__", None)
    tensors = {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype = dtypes.BY_SAFETENSORS.get(entry["dtype"])
        if dtype is None:
            raise SbnconvError(f"{name} has the dtype {entry['dtype']}, which torch lacks. Cast it first.")
        start, stop = entry["data_offsets"]
        data = file.part(_LENGTH.size + length + start, stop - start)
        shape = entry["shape"]
        shape = [*shape[:-1], shape[-1] // 2] if dtype.name == _PACKED else shape
        tensors[name] = dense_tensor(data, dtype.name, shape)
    return Checkpoint(tensors, metadata=metadata)


def write(checkpoint: Checkpoint, path: Path) -> None:
    header: dict[str, Any] = {} if checkpoint.metadata is None else {"__metadata__": checkpoint.metadata}
    end = 0
    for name, tensor in checkpoint.root.items():
        shape = [*tensor.shape[:-1], tensor.shape[-1] * 2] if tensor.dtype == _PACKED else tensor.shape
        dtype = dtypes.BY_NAME[tensor.dtype].safetensors
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with _progress.task("Writing", end) as advance, path.open("wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        for tensor in checkpoint.root.values():
            for chunk in tensor.view.storage.data.chunks():
                advance(file.write(chunk))
