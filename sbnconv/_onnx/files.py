"""Reads and writes ONNX files, without passing large weights through protobuf.

protobuf would hold two or three more copies of each. So it gets the model without them, and this module
handles the three nested fields that lead there: model.graph.initializer.raw_data.
"""

import math
import mmap
import sys
from collections.abc import Iterator, Mapping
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
        ir.external_data.load_to_model(model)  # Otherwise it would point at the old file's data.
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
    """Free a finished model's weights. A graph is full of cycles, so dropping it frees nothing at once."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            value.const_value = None


def needs_external_data(model: ir.Model) -> bool:
    return sum(tensor.nbytes for tensor in _tensors(model)) > _MAX_INLINE_BYTES


def external_data_path(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def external_files(model: ir.Model) -> set[Path]:
    """Return the files that a loaded model still reads its weights from."""
    return {Path(tensor.path) for tensor in _tensors(model) if isinstance(tensor, ir.ExternalTensor)}


def _read(path: Path, lazy: bool) -> ir.Model:
    size = path.stat().st_size
    if size >= _MAX_FILE_BYTES:
        raise SbnconvError(
            f"it is {byte_size(size)}, and no ONNX file can be read from 2 GiB on. "
            "Export it again with its weights as external data."
        )
    if not size:
        raise SbnconvError("it is empty. Copy or export it again.")
    places: list[range | None] = []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        light = _without_weights(data, range(size), (_GRAPH, _INITIALIZER, _RAW_DATA), places)
    proto = onnx.ModelProto.FromString(light)
    if sparse := proto.graph.sparse_initializer:  # onnx_ir would drop them.
        raise SbnconvError(
            f"its tensor {sparse[0].values.name} is sparse. Export it again with dense weights."
        )
    large: dict[str, ir.TensorProtocol] = {}
    for tensor, place in zip(proto.graph.initializer, places, strict=True):
        if place is None:
            continue
        dtype, shape = ir.DataType(tensor.data_type), tuple(tensor.dims)
        if not _is_plain(dtype) or tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = _tensor_at(path, place.start, ir.DataType.UINT8, (len(place),)).tobytes()
        elif min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(place):
            raise ValueError(f"{tensor.name} holds {len(place):,} bytes, but has the shape {tensor.dims}")
        else:
            read = partial(_tensor_at, path, place.start, dtype, shape)
            large[tensor.name] = ir.LazyTensor(read, dtype, ir.Shape(shape)) if lazy else read()
    model = ir.serde.deserialize_model(proto)
    for name, value in model.graph.initializers.items():
        if name in large:
            value.const_value, large[name].name = large[name], name
    ir.external_data.set_base_dir(model.graph, path.parent)
    return model


def _tensor_at(path: Path, offset: int, dtype: ir.DataType, shape: tuple[int, ...]) -> ir.TensorProtocol:
    data = np.fromfile(path, np.uint8, int(math.prod(shape) * dtype.itemsize), offset=offset)
    return ir.Tensor(data.view(dtype.numpy()).reshape(shape))


def _is_plain(dtype: ir.DataType) -> bool:
    """Say whether numpy holds this type byte for byte as a file does."""
    is_number = dtype not in (ir.DataType.UNDEFINED, ir.DataType.STRING)
    return is_number and dtype.bitwidth % 8 == 0 and sys.byteorder == "little"


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (
            value.const_value for value in graph.initializers.values() if value.const_value is not None
        )
    for node in model.graph.all_nodes():
        yield from (
            each.as_tensor() for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR
        )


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


def _without_weights(
    data: mmap.mmap, message: range, route: tuple[int, ...], places: list[range | None]
) -> bytes:
    """Copy a message, less the large fields at the end of `route`. Note each initializer's in `places`."""
    parts, position = [], message.start
    while position < message.stop:
        tag, body = _read_field(data, position)
        if body.stop > message.stop:
            raise ValueError(f"the field at byte {position:,} is cut short")
        is_on_route = tag == route[0] << 3 | _DELIMITED
        if is_on_route and route[1:]:
            places += [None] if route[0] == _INITIALIZER else []
            inner = _without_weights(data, body, route[1:], places)
            parts.append(_prefix(route[0], len(inner)) + inner)
        elif is_on_route and len(body) >= _LARGE:
            places[-1] = body
        else:
            parts.append(data[position : body.stop])
        position = body.stop
    return b"".join(parts)


def _read_field(data: mmap.mmap, position: int) -> tuple[int, range]:
    """Return the field's tag, and where its contents lie."""
    tag, start = _read_varint(data, position)
    if (kind := tag & 7) in _FIXED_SIZES:
        return tag, range(start, start + _FIXED_SIZES[kind])
    if kind not in (_VARINT, _DELIMITED):
        raise ValueError(f"byte {position:,} starts no field")
    number, after = _read_varint(data, start)
    return tag, range(start, after) if kind == _VARINT else range(after, after + number)


def _read_varint(data: mmap.mmap, start: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(data[start : start + _MAX_VARINT_BYTES]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise ValueError(f"the number at byte {start:,} has no end")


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


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def _prefix(number: int, length: int) -> bytes:
    """Return what protobuf writes before a field of that number and length."""
    return _varint(number << 3 | _DELIMITED) + _varint(length)
