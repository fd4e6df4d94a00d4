"""Reads and writes ONNX files, without passing large weights through protobuf.

protobuf would hold two or three more copies of each. So it gets the model without them, and this module
handles the three nested fields that lead there: model.graph.initializer.raw_data.
"""

import math
import mmap
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from sbnconv._errors import SbnconvError, describe
from sbnconv._text import byte_size

# Protobuf cannot hold 2 GiB. The margin is for the graph itself.
_MAX_FILE_BYTES = 2**31
_MAX_INLINE_BYTES = _MAX_FILE_BYTES - 2**25
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10
_LARGE = 4096  # bytes


def load_onnx(path: Path, *, lazy: bool = False) -> ir.Model:
    """Read the model in `path`, whatever its extension. External data is mapped when first read.

    With `lazy`, large weights take no memory, but are read at each use. The file must then stay.
    """
    try:
        model = _read(path.absolute(), lazy)
    except SbnconvError:
        raise
    except MemoryError as error:
        raise SbnconvError("there is not enough memory to read it.") from error
    except OSError as error:
        raise SbnconvError(f"it cannot be read: {error.strerror or error}.") from error
    except Exception as error:  # protobuf, onnx and onnx_ir each have errors of their own
        raise SbnconvError(
            f"it is not a valid ONNX model ({describe(error)}). Copy or export it again."
        ) from error
    if not model.graph.outputs:
        raise SbnconvError("it holds no ONNX graph, or one without outputs. Copy or export it again.")
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            _check_external(tensor)
    return model


def save_onnx(model: ir.Model, path: Path) -> None:
    """Write one file if the weights fit in it, else put them in `external_data_path(path)`."""
    if needs_external_data(model):
        ir.save(model, path, format="protobuf", external_data=external_data_path(path).name)
        return
    large = {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None and _is_plain(tensor.dtype) and tensor.nbytes >= _LARGE
    }
    try:
        for value in large:
            value.const_value = ir.tensor(np.empty(0))
        _bring_into_memory(model)
        proto = ir.to_proto(model)
    finally:
        for value, tensor in large.items():
            value.const_value = tensor
    by_name = {str(value.name): tensor for value, tensor in large.items()}
    small = [each for each in proto.graph.initializer if each.name not in by_name]
    proto.graph.ClearField("initializer")
    proto.graph.initializer.extend(small)
    with path.open("wb") as file:
        _write_model(file, proto, by_name)


def release_weights(model: ir.Model) -> None:
    """For a model that is done with. A graph is full of cycles, so dropping it frees nothing for a while."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            value.const_value = None


def needs_external_data(model: ir.Model) -> bool:
    return sum(tensor.nbytes for tensor in _tensors(model)) > _MAX_INLINE_BYTES


def external_data_path(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def external_files(model: ir.Model) -> set[Path]:
    """The files that a loaded model still reads its weights from."""
    return {Path(tensor.path) for tensor in _tensors(model) if isinstance(tensor, ir.ExternalTensor)}


def _read(path: Path, lazy: bool) -> ir.Model:
    size = path.stat().st_size
    if size >= _MAX_FILE_BYTES:
        raise SbnconvError(
            f"it is {byte_size(size)}, and no ONNX file can be read from 2 GiB on. "
            "Export it again with its weights as external data."
        )
    with path.open("rb") as file:
        proto, weights = _read_model(file) if size else (onnx.ModelProto(), {})
    large: dict[str, ir.TensorProtocol] = {}
    for index, field in weights.items():
        tensor, length = proto.graph.initializer[index], field.end - field.body
        dtype, shape = ir.DataType(tensor.data_type), tuple(tensor.dims)
        if not _is_plain(dtype) or tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = _tensor_at(path, field.body, ir.DataType.UINT8, (length,)).tobytes()
        elif min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != length:
            raise ValueError(f"{tensor.name} holds {length:,} bytes, but has the shape {tensor.dims}")
        else:
            read = partial(_tensor_at, path, field.body, dtype, shape)
            large[tensor.name] = ir.LazyTensor(read, dtype, ir.Shape(shape)) if lazy else read()
    _make_dense(proto.graph)
    model = ir.serde.deserialize_model(proto)
    for name, value in model.graph.initializers.items():
        if name in large:
            value.const_value, large[name].name = large[name], name
    ir.external_data.set_base_dir(model.graph, path.parent)
    return model


def _tensor_at(path: Path, offset: int, dtype: ir.DataType, shape: tuple[int, ...]) -> ir.TensorProtocol:
    data = np.fromfile(path, np.uint8, int(math.prod(shape) * dtype.itemsize), offset=offset)
    return ir.Tensor(data.view(dtype.numpy()).reshape(shape))


def _make_dense(graph: onnx.GraphProto) -> None:
    """onnx_ir drops sparse initializers, so they become ordinary ones."""
    for sparse in graph.sparse_initializer:
        values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        if (size := math.prod(sparse.dims) * values.itemsize) > _MAX_INLINE_BYTES:
            raise SbnconvError(
                f"its sparse tensor {sparse.values.name} is {byte_size(size)} when dense. "
                "Export it again with dense weights as external data."
            )
        dense = np.zeros(sparse.dims, values.dtype)
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = (
            values
        )
        graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
    graph.ClearField("sparse_initializer")
    for body in (each.g for node in graph.node for each in node.attribute if each.HasField("g")):
        _make_dense(body)


def _is_plain(dtype: ir.DataType) -> bool:
    """Whether numpy holds this type byte for byte as a file does."""
    is_number = dtype not in (ir.DataType.UNDEFINED, ir.DataType.STRING)
    return is_number and dtype.bitwidth % 8 == 0 and sys.byteorder == "little"


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (
            value.const_value for value in graph.initializers.values() if value.const_value is not None
        )
    yield from (attribute.as_tensor() for _, attribute in _tensor_attributes(model))


def _tensor_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Attr]]:
    for node in model.graph.all_nodes():
        for attribute in list(node.attributes.values()):
            if attribute.type == ir.AttributeType.TENSOR:
                yield node, attribute


def _check_external(tensor: ir.ExternalTensor) -> None:
    file, location = Path(tensor.path), str(tensor.location)
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise SbnconvError(
            f"it keeps its weights in {location!r}, outside its own folder, which ONNX does not allow. "
            "Export it again."
        )
    if not file.is_file():
        raise SbnconvError(f"its weights are in {location!r}, which is missing. Put that file beside it.")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise SbnconvError(f"its weights are in {location!r}, which is cut short. Copy that file again.")


def _bring_into_memory(model: ir.Model) -> None:
    # Otherwise the new file would point at the data of the old one.
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = _copied(value.const_value)
    for node, attribute in _tensor_attributes(model):
        if isinstance(attribute.value, ir.ExternalTensor):
            node.attributes[attribute.name] = ir.AttrTensor(attribute.name, _copied(attribute.value))


def _copied(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    return ir.external_data.convert_tensors_from_external([tensor])[0]


@dataclass(frozen=True)
class _Field:
    number: int | None  # None unless it is a message or bytes
    start: int
    body: int
    end: int


def _read_model(file: BinaryIO) -> tuple[onnx.ModelProto, dict[int, _Field]]:
    """The model less its large weights, and where each one is, by its place among the initializers."""
    weights: dict[int, _Field] = {}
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
            if field.number == _RAW_DATA and field.end - field.body >= _LARGE:
                weights[count] = field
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


def _write_model(file: BinaryIO, model: onnx.ModelProto, weights: Mapping[str, ir.TensorProtocol]) -> None:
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
    for position in range(start, min(end, start + _MAX_VARINT_BYTES)):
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
