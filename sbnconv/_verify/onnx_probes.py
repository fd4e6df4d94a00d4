"""What an ONNX graph tells about its inputs, and a copy of it with perturbed weights."""

from dataclasses import dataclass

import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._onnx import attribute, constant_tensor, nodes_that_follow_inputs, operand, operator
from sbnconv._verify.runner import Perturbation

# Other operators take numbers that must stay exact, such as the scales of a Resize or an exponent.
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "LSTM", "GRU", "Gather")
_PASSING = ("Transpose", "Identity", "Cast")
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


@dataclass(frozen=True)
class FirstLayer:
    """A model, serialised, whose output is what the first BatchNorm receives; and that layer's statistics."""

    front: bytes
    running_mean: Array
    running_var: Array


def first_layer(model: ir.Model) -> FirstLayer | None:
    """None if no BatchNormalization with stored statistics follows the inputs."""
    following = nodes_that_follow_inputs(model)
    for node in model.graph:
        if operator(node) != "BatchNormalization" or node not in following or len(node.inputs) != 5:
            continue
        mean, variance = _stored(node.inputs[3]), _stored(node.inputs[4])
        if mean is not None and variance is not None:
            return FirstLayer(_front(model, operand(node, 0)), mean.numpy().copy(), variance.numpy().copy())
    return None


def table_sizes(model: ir.Model) -> list[int]:
    """The number of rows of each embedding table."""
    gathers = (node for node in model.graph.all_nodes() if operator(node) == "Gather")
    tables = (_stored(node.inputs[0]) for node in gathers if attribute(node, "axis", 0) == 0)
    return [table.shape.numpy()[0] for table in tables if table is not None and len(table.shape) == 2]


def perturb_weights(model: ir.Model, perturbation: Perturbation) -> None:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if _is_weight(value, value.const_value):
                value.const_value = _perturbed(value.const_value, perturbation)
    for node in model.graph.all_nodes():
        tensor = attribute(node, "value") if operator(node) == "Constant" else None
        if _is_weight(node.outputs[0], tensor):
            node.attributes["value"] = ir.AttrTensor("value", _perturbed(tensor, perturbation))


def _stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Older files list their weights as inputs too."""
    if value is not None and value.is_initializer():
        return value.const_value
    return constant_tensor(value)


def _front(model: ir.Model, end: ir.Value) -> bytes:
    whole = ir.Model(model.graph, ir_version=model.ir_version, functions=list(model.functions.values()))
    front = whole.clone()  # It shares the tensors.
    graph = front.graph
    graph.outputs[:] = [ir.convenience.create_value_mapping(graph)[str(end.name)]]
    graph.outputs[0].shape = None
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    ir.passes.common.RemoveUnusedNodesPass()(front)
    ir.external_data.load_to_model(front)
    front.ir_version = max(front.ir_version, 4)  # From then on a weight need not be an input.
    serialised: bytes = ir.to_proto(front).SerializeToString()
    return serialised


def _perturbed(tensor: ir.TensorProtocol | None, perturbation: Perturbation) -> ir.TensorProtocol:
    assert tensor is not None
    return ir.tensor(perturbation(tensor.numpy()), tensor.dtype)


def _is_weight(value: ir.Value, tensor: ir.TensorProtocol | None) -> bool:
    if tensor is None or tensor.dtype not in _FLOATS:
        return False
    return any(
        node.op_type in _WEIGHTED or (node.op_type in _PASSING and _feeds_weights(node))
        for node in value.consumers()
    )


def _feeds_weights(node: ir.Node) -> bool:
    return any(successor.op_type in _WEIGHTED for successor in node.successors())
