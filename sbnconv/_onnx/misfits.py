"""Finds BatchNormalization nodes that cannot run on the input that the graph gives them."""

import onnx_ir as ir

from sbnconv._onnx.graph import attribute, operator, static_size
from sbnconv._onnx.shapes import complete_shapes, forget_inner_shapes, same_interface
from sbnconv._text import count

_OPSET_WITH_FREE_STATISTICS, _OPSET_WITH_FREE_PARAMETERS = 14, 15  # free to differ from the input in type


def misfit_layers(model: ir.Model) -> dict[ir.Node, str]:
    """Each such node, with a phrase that says why: "its input has 8 channels, but it has 4".

    Only what follows from the graph's inputs and weights counts, not the sizes declared inside it. Those are
    replaced in `model` by inferred ones. Nothing is run.
    """
    forget_inner_shapes(model)
    opset = model.opset_imports.get("", _OPSET_WITH_FREE_PARAMETERS)
    found = {}
    with same_interface(model):
        complete_shapes(model)
        for node in model.graph.all_nodes():
            values = [value for value in node.inputs if value is not None]
            if operator(node) == "BatchNormalization" and len(values) == 5:
                data, *parameters = values
                if problem := _wrong_type(data, parameters, opset) or _wrong_shape(node, data, parameters):
                    found[node] = problem
    return found


def _wrong_type(data: ir.Value, parameters: list[ir.Value], opset: int) -> str | None:
    if data.dtype is None:
        return None
    if not data.dtype.is_floating_point():
        return f"its input is {data.dtype.numpy().name}, but it takes only floating-point numbers"
    if opset >= _OPSET_WITH_FREE_PARAMETERS:
        return None
    for parameter in parameters[:2] if opset == _OPSET_WITH_FREE_STATISTICS else parameters:
        if parameter.dtype is not None and parameter.dtype != data.dtype:
            first, second = data.dtype.numpy().name, parameter.dtype.numpy().name
            return (
                f"its input is {first} and {parameter.name} is {second}, which opset {opset} does not allow"
            )
    return None


def _wrong_shape(node: ir.Node, data: ir.Value, parameters: list[ir.Value]) -> str | None:
    shapes = {each.shape.numpy() for each in parameters if each.shape is not None and each.shape.is_static()}
    if data.shape is None or len(shapes) != 1:  # Parameters that differ among themselves are another fault.
        return None
    [shape] = shapes
    if len(data.shape) == 0:
        return "its input is a single number"
    channels = 1 if len(data.shape) == 1 else static_size(data, 1)
    if not shape or (len(shape) > 1 and attribute(node, "spatial", 1)):
        return f"its parameters have the shape {list(shape)}, where it takes one number for each channel"
    if channels not in (None, shape[0]):
        return f"its input has {count(channels or 0, 'channel')}, but it has {shape[0]:,}"
    return None
