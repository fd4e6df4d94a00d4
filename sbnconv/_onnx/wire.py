"""Moves large weights between a file and numpy without passing them through protobuf.

protobuf would hold two or three more copies of each while it reads or writes. So it gets the model without
them, and this module handles the three nested fields that lead there: model.graph.initializer.raw_data.
"""

import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from sbnconv._data import Array

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_VARINT = 10
LARGE = 4096  # bytes


@dataclass(frozen=True)
class _Field:
    number: int | None  # None unless it is a message or bytes
    start: int
    body: int
    end: int


def read_model(file: BinaryIO) -> tuple[onnx.ModelProto, dict[int, Array]]:
    """The model less its large weights, and the bytes of each by its place among the initializers."""
    weights: dict[int, Array] = {}
    count = 0

    def graph(start: int, end: int) -> Iterator[bytes]:
        nonlocal count
        for field in _fields(data, start, end):
            if field.number == _INITIALIZER:
                yield _delimited(_INITIALIZER, b"".join(tensor(field.body, field.end)))
                count += 1
            else:
                yield data[field.start : field.end]

    def tensor(start: int, end: int) -> Iterator[bytes]:
        for field in _fields(data, start, end):
            if field.number == _RAW_DATA and field.end - field.body >= LARGE:
                file.seek(field.body)
                weights[count] = np.frombuffer(file.read(field.end - field.body), np.uint8)
            else:
                yield data[field.start : field.end]

    parts = []
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for field in _fields(data, 0, len(data)):
            if field.number == _GRAPH:
                parts.append(_delimited(_GRAPH, b"".join(graph(field.body, field.end))))
            else:
                parts.append(data[field.start : field.end])
    return onnx.ModelProto.FromString(b"".join(parts)), weights


def write_model(file: BinaryIO, model: onnx.ModelProto, weights: Mapping[str, ir.TensorProtocol]) -> None:
    """Write `model`, with `weights` as further initializers of its graph. `model` loses its graph.

    A tensor's own name does not count, as several initializers may share one tensor.
    """
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    heads = []
    for name, tensor in weights.items():
        proto = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        head = proto.SerializeToString() + _prefix(_RAW_DATA, tensor.nbytes)
        heads.append(_prefix(_INITIALIZER, len(head) + tensor.nbytes) + head)
    length = len(graph) + sum(map(len, heads)) + sum(tensor.nbytes for tensor in weights.values())
    # Programs tell an ONNX file by its first fields, so they keep their usual order.
    later = onnx.ModelProto()
    later.CopyFrom(model)
    for descriptor, _ in model.ListFields():
        (later if descriptor.number < _GRAPH else model).ClearField(descriptor.name)
    file.write(model.SerializeToString() + _prefix(_GRAPH, length) + graph)
    for head, (name, tensor) in zip(heads, weights.items(), strict=True):
        data = tensor.tobytes()
        if len(data) != tensor.nbytes:
            raise ValueError(f"{name} holds {len(data)} bytes where its shape needs {tensor.nbytes}")
        file.write(head)
        file.write(data)
    file.write(later.SerializeToString())


def _fields(data: mmap.mmap, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        tag, body = _read_varint(data, position, end)
        kind = tag & 7
        if kind == _VARINT:
            _, stop = _read_varint(data, body, end)
        elif kind == _DELIMITED:
            length, body = _read_varint(data, body, end)
            stop = body + length
        elif kind in _FIXED_SIZES:
            stop = body + _FIXED_SIZES[kind]
        else:
            raise ValueError(f"byte {position:,} starts no field")
        if stop > end:
            raise ValueError(f"the field at byte {position:,} is cut short")
        yield _Field(tag >> 3 if kind == _DELIMITED else None, position, body, stop)
        position = stop


def _read_varint(data: mmap.mmap, start: int, end: int) -> tuple[int, int]:
    number = 0
    for position in range(start, min(end, start + _LONGEST_VARINT)):
        number |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return number, position + 1
    raise ValueError(f"the number at byte {start:,} has no end")


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def _prefix(number: int, length: int) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(length)


def _delimited(number: int, body: bytes) -> bytes:
    return _prefix(number, len(body)) + body
