"""Small questions about an ONNX graph, and small changes to it."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
REARRANGING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_FEW_NUMBERS = 1024
_MAX_CHANNELS = 16384


def operator(node: ir.Node) -> str:
    """Return the operator's name. One from another domain never equals a standard one."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def schema_of(node: ir.Node, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    """Return the operator's definition in these opsets, if ONNX has one."""
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
    except onnx.defs.SchemaError:
        return None


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the branches of an If, or the body of a Loop or Scan."""
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """Return an input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return what `value` always holds. An initializer that is also an input is only a default."""
    if value is None or value.is_graph_input():
        return None
    return ir.convenience.get_const_tensor(value)


def is_constant(value: ir.Value | None) -> bool:
    return constant_tensor(value) is not None


def widens(node: ir.Node) -> bool:
    """Say whether the node is a Cast to a wider floating-point type that holds every value exactly."""
    source = operand(node, 0).dtype if operator(node) == "Cast" else None
    if source is None or source == ir.DataType.STRING:
        return False
    return attribute(node, "to") in (ir.DataType.FLOAT, ir.DataType.DOUBLE) and source.bitwidth <= 16


def widens_weights(node: ir.Node) -> bool:
    """Say whether the node widens a constant worth storing narrow: a large one, but no vector of channels."""
    stored = constant_tensor(node.inputs[0]) if widens(node) else None
    if stored is None:
        return False
    return stored.size > (_MAX_CHANNELS if stored.size in stored.shape.numpy() else _FEW_NUMBERS)


def integers(node: ir.Node, name: str, index: int) -> list[int] | None:
    """Read an argument that older opsets give as an attribute and newer ones as an input.

    Empty if it is left out; None if it is only known at run time.
    """
    if name in node.attributes:
        return list(attribute(node, name))
    if input_of(node, index) is None:
        return []
    tensor = constant_tensor(node.inputs[index])
    return None if tensor is None else [int(item) for item in tensor.numpy().ravel()]


def slices(node: ir.Node) -> dict[int, slice] | None:
    """Return what a Slice takes along each axis that it names, if that is fixed."""
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (integers(node, name, index) for index, name in enumerate(names, 1))
    if starts is None or ends is None or axes is None or steps is None:
        return None
    ranges = map(slice, starts, ends, steps or [1] * len(starts))
    return dict(zip(axes or range(len(starts)), ranges, strict=True))


def readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """Return the uses that depend on the numbers in `value`, and not just on its shape."""
    return [(node, index) for node, index in value.uses() if operator(node) not in ("Shape", "Size")]


def has_one_reader(value: ir.Value) -> bool:
    return len(readers(value)) == 1 and not value.is_graph_output()


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def static_size(value: ir.Value, axis: int) -> int | None:
    size = None if value.shape is None else value.shape[axis]
    return size if isinstance(size, int) else None


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make everything that used `old` use `new`, and remove what is then unused."""
    producer = old.producer()
    assert producer is not None
    for node, index in old.uses():
        node.replace_input_with(index, new)
    if old.is_graph_output():
        # An output keeps its name and must be made in its own graph. The Identity goes later if it can.
        output = ir.Value(name=old.name, shape=old.shape, type=old.type)
        producer.prepend(ir.node("Identity", [new], outputs=[output]))
        old.replace_all_uses_with(output, replace_graph_outputs=True)
    remove_if_unused([old])


def remove_if_unused(values: Iterable[ir.Value | None]) -> None:
    """Remove the nodes and initializers that served only these values."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or is_used(value) or value.is_graph_input():
            continue
        node = value.producer()
        if node is None:
            if value.is_initializer() and value.graph is not None and value.name is not None:
                del value.graph.initializers[value.name]
        elif node.graph is not None and not any(map(is_used, node.outputs)):
            pending += node.inputs
            node.graph.remove(node, safe=True)


def needed_nodes(model: ir.Model) -> set[ir.Node]:
    """Return the nodes that an output depends on."""
    needed: set[ir.Node] = set()
    pending = [output.producer() for graph in model.graphs() for output in graph.outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in needed:
            needed.add(node)
            pending += node.predecessors()
    return needed


def nodes_that_follow_inputs(model: ir.Model) -> set[ir.Node]:
    """Return the nodes whose result depends on the numbers in an input."""
    found: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        values = filter(None, node.inputs)
        if operator(node) not in ("Shape", "Size") and any(
            value.is_graph_input() or value.producer() in found for value in values
        ):
            found.add(node)
    return found


def data_index(node: ir.Node) -> int | None:
    """Return which input the node maps, if it is a BatchNorm or arithmetic with one constant."""
    if operator(node) == "BatchNormalization":
        return 0
    if operator(node) not in _ARITHMETIC:
        return None
    match [is_constant(value) for value in node.inputs]:
        case [False, True]:
            return 0
        case [True, False] if operator(node) != "Div":
            return 1
    return None


def add_initializer(graph: ir.Graph, name: str, array: Array) -> ir.Value:
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, ir.Shape(array.shape), const_value=tensor)
    graph.register_initializer(value)
    return value
