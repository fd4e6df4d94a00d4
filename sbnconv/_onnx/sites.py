"""Finds the BatchNorm layers of a graph, frozen ones included, and those that cannot run on their input."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile

import onnx_ir as ir

from sbnconv._onnx.graph import (
    REARRANGING,
    WEIGHTED,
    attribute,
    constant_tensor,
    data_index,
    has_one_reader,
    input_of,
    is_constant,
    operand,
    operator,
    static_size,
)
from sbnconv._onnx.names import module_class, module_path, node_name, without_call_numbers
from sbnconv._onnx.shapes import complete_shapes, forget_inner_shapes, same_interface
from sbnconv._text import count

_KEEP_NUMBERS = ("Cast", "CastLike", *REARRANGING)
_SCALES, _SHIFTS = ("Mul", "Div"), ("Add", "Sub")
_OPSET_WITH_FREE_STATISTICS, _OPSET_WITH_FREE_PARAMETERS = 14, 15  # free to differ from the input in type


@dataclass(frozen=True, eq=False)
class Site:
    """One use of a layer: a BatchNormalization node, or the chain of arithmetic that a frozen one becomes."""

    name: str
    class_name: str | None
    channels: int | None
    nodes: tuple[ir.Node, ...]


def batchnorm_nodes(model: ir.Model) -> list[Site]:
    """Find every BatchNormalization node, also in subgraphs and functions.

    Nodes have one name only if they share their parameters, which makes them uses of one layer.
    """
    nodes = [
        *model.graph.all_nodes(),
        *(node for body in model.functions.values() for node in body.all_nodes()),
    ]
    owners: dict[str, tuple[object, ...]] = {}
    sites = []
    for node in nodes:
        if operator(node) != "BatchNormalization" or len(node.inputs) != 5 or None in node.inputs:
            continue
        if "InstanceNorm" in (module_class(node) or ""):  # One that tracks statistics exports like this.
            continue
        name = node_name(node)
        parameters = tuple(
            value if value is not None and value.is_initializer() else None for value in node.inputs[1:]
        )
        if owners.setdefault(name, parameters) != parameters:
            name = f"{name} ({node.outputs[0].name})"
        sites.append(Site(name, module_class(node), _channels(node), (node,)))
    return sites


def frozen_batchnorms(model: ir.Model, layer_paths: Collection[str]) -> list[Site]:
    """Find the chains of arithmetic that are a BatchNorm. Constants must have been computed."""
    chains: dict[ir.Node, list[ir.Node]] = {}  # by their last node
    for node in model.graph.all_nodes():
        index = data_index(node)
        if index is None or operator(node) == "BatchNormalization":
            continue
        source = operand(node, index)
        before = source.producer()
        continues = before in chains and has_one_reader(source) and module_path(before) == module_path(node)
        chains[node] = [*chains.pop(before), node] if continues and before else [node]
    sites = []
    for chain in chains.values():
        name = _declared_path(chain[0], layer_paths)
        class_name = module_class(chain[0])
        if name is None and class_name is None:
            chain = _scale_and_shift_after_weights(chain)
        channels = _constant_channels(chain)
        if channels is None:
            continue
        is_named_so = name is not None or "BatchNorm" in (class_name or "").rpartition(".")[2]
        is_known_by_form = name is None and class_name is None
        if is_known_by_form or (is_named_so and _maps_the_layers_input(chain[0], channels)):
            sites.append(
                Site(node_name(chain[0]) if name is None else name, class_name, channels, tuple(chain))
            )
    return sites


def _channels(node: ir.Node) -> int | None:
    for index, axis in ((1, 0), (3, 0), (0, 1)):
        value = input_of(node, index)
        tensor = constant_tensor(value) if index else None
        if tensor is not None:
            return tensor.size
        if (
            value is not None
            and value.shape is not None
            and len(value.shape) > axis
            and static_size(value, axis)
        ):
            return static_size(value, axis)
    return None


def _constant_channels(chain: list[ir.Node]) -> int | None:
    """Return the size of the chain's constants, if each holds one number per channel."""
    tensors = [tensor for node in chain for tensor in map(constant_tensor, node.inputs) if tensor is not None]
    sizes = {tensor.size for tensor in tensors}
    per_channel = all(
        tensor.dtype.is_floating_point() and tensor.size == max(tensor.shape.numpy(), default=1)
        for tensor in tensors
    )
    return max(sizes) if sizes and per_channel and len(sizes - {1}) <= 1 else None


def _declared_path(node: ir.Node, layer_paths: Collection[str]) -> str | None:
    path = module_path(node)
    if path is None:
        return None
    return next((each for each in (path, without_call_numbers(path)) if each in layer_paths), None)


def _maps_the_layers_input(first: ir.Node, channels: int) -> bool:
    """Tell the layer's own map from later arithmetic, of its activation or of batch statistics."""
    node = operand(first, data_index(first) or 0).producer()
    while node is not None and module_path(node) == module_path(first):
        index = data_index(node) if channels > 1 else None  # A layer may scale and shift in several steps.
        if index is None and operator(node) not in _KEEP_NUMBERS:
            return False
        node = operand(node, index or 0).producer()
    return True


def _scale_and_shift_after_weights(chain: list[ir.Node]) -> list[ir.Node]:
    """Recognise a layer by its form alone: the features of weights are each scaled, then shifted.

    Returns that part of the chain, or nothing. TensorFlow puts a Transpose and the layer's bias in between.
    """
    if operator(chain[0]) == "Add":
        chain = chain[1:]
    if not chain:
        return []
    source = operand(chain[0], data_index(chain[0]) or 0)
    axes = _feature_axes(source)
    layer = list(takewhile(lambda node: _axis_of_vector(node, source) in axes, chain))
    while layer and operator(layer[-1]) not in _SHIFTS:
        layer.pop()
    return layer if any(operator(node) in _SCALES for node in layer) else []


def _feature_axes(value: ir.Value) -> set[int]:
    """Return the axes, counted from the end, that may hold the features of the weights before it."""
    steps = []
    node = value.producer()
    while node is not None and operator(node) not in WEIGHTED:
        index = data_index(node) if operator(node) == "Add" else None
        if index is None and operator(node) not in _KEEP_NUMBERS:
            return set()
        steps.append(node)
        node = operand(node, index or 0).producer()
    if node is None or node.outputs[0].shape is None or not _is_stored(input_of(node, 1)):
        return set()
    ndim = len(node.outputs[0].shape)
    axis = 1 if operator(node) in ("Conv", "ConvTranspose") else ndim - 1
    for step in reversed(steps):
        if operator(step) == "Transpose":
            axis = list(attribute(step, "perm", range(ndim)[::-1])).index(axis)
        elif operator(step) in ("Reshape", "Flatten", "Squeeze", "Unsqueeze"):  # Then go by their number.
            features = static_size(node.outputs[0], 1 if operator(node).startswith("Conv") else -1)
            dims = list(value.shape or ())
            return {each - len(dims) for each, dim in enumerate(dims) if features and dim == features}
    return {axis - ndim}


def _is_stored(value: ir.Value | None) -> bool:
    """Say whether it is a constant, or is made from one by a Cast, a Transpose or the like."""
    node = None if value is None else value.producer()
    return is_constant(value) or (
        node is not None and operator(node) in _KEEP_NUMBERS and _is_stored(node.inputs[0])
    )


def _axis_of_vector(node: ir.Node, source: ir.Value) -> int | None:
    """Return the one axis along which the node's constant varies, counted from the end."""
    tensor = constant_tensor(node.inputs[1 - (data_index(node) or 0)])
    assert tensor is not None
    shape = tensor.shape.numpy()
    axes = [axis - len(shape) for axis, size in enumerate(shape) if size > 1]
    if not axes and source.shape is not None:  # A layer may have a single feature.
        axes = [axis for axis in _feature_axes(source) if -axis <= len(shape) and source.shape[axis] == 1]
    return axes[0] if len(axes) == 1 else None


def misfit_layers(model: ir.Model) -> dict[ir.Node, str]:
    """Find the layers that cannot run on their input, each with a phrase that says why.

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
