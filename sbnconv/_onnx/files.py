"""Reading and writing ONNX files."""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from sbnconv._errors import SbnconvError, describe

# Protobuf cannot hold 2 GiB. The margin is for the graph itself.
_MOST_INLINE_BYTES = 2**31 - 2**25


def load_onnx(path: Path) -> ir.Model:
    """The model in `path`, whatever its extension. External data is mapped when first read."""
    try:
        model = ir.load(path.absolute(), format="protobuf")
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
    _bring_into_memory(model)
    ir.save(model, path, format="protobuf")


def needs_external_data(model: ir.Model) -> bool:
    return sum(tensor.nbytes for tensor in _tensors(model)) > _MOST_INLINE_BYTES


def external_data_path(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def external_files(model: ir.Model) -> set[Path]:
    """The files that a loaded model still reads its weights from."""
    return {Path(tensor.path) for tensor in _tensors(model) if isinstance(tensor, ir.ExternalTensor)}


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
