"""Changes what a graph takes and gives: which outputs, under which names, and of which sizes."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
import onnx_ir.passes.common as passes

from sbnconv._onnx.graph import integers, operand, operator
from sbnconv._onnx.shapes import complete_shapes, distinct_unknowns, forget_inner_shapes, same_interface


def select_outputs(model: ir.Model, names: Mapping[str, str]) -> None:
    """Keep only the outputs in `names` (old name to new), in that order.

    The new names must differ from each other and from the inputs'. What only the other outputs
    needed stays in the graph until `remove_leftovers`.
    """
    graph = model.graph
    outputs = {str(value.name): value for value in graph.outputs}
    graph.outputs.clear()
    for old, new in names.items():
        value = outputs[old]
        if new != old and value.producer() is None:  # An input or a weight keeps its own name.
            value = ir.Value(type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [outputs[old]], outputs=[value]))
        value.name = new
        graph.outputs.append(value)
    passes.NameFixPass()(model)  # An inner value that has one of the new names gives way.


def make_dynamic(model: ir.Model, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
    """Give the named inputs these shapes, and forget the inner sizes that followed from the old."""
    for value in model.graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(shapes[str(value.name)])
    forget_inner_shapes(model)


def node_with_a_size_written_in(model: ir.Model) -> ir.Node | None:
    """Find a node that runs at any size of a dynamic axis, but whose result suits only one."""
    model = model.clone()
    with same_interface(model), distinct_unknowns(model):
        complete_shapes(model)
        batches = {
            value.shape[0] for value in model.graph.inputs if value.shape and value.shape.is_dynamic(0)
        }
        for node in model.graph.all_nodes():
            if operator(node) not in ("Resize", "Reshape") or not (shape := operand(node, 0).shape):
                continue
            if operator(node) == "Resize" and integers(node, "sizes", 3):
                axes = node.attributes.get_ints("axes", range(len(shape)))
                if any(shape.is_dynamic(axis) for axis in axes):
                    return node
            target = integers(node, "shape", 1) if operator(node) == "Reshape" else None
            if target and target[0] > 0 and -1 in target and shape[0] in batches:
                return node
    return None


def declare_seen_sizes(
    output: ir.Value, seen: Sequence[tuple[int, ...]], axes: Mapping[str, Sequence[int]]
) -> None:
    """Correct the sizes that an output declares but did not have.

    Args:
        output: An output of the graph.
        seen: Its shape in each of several runs.
        axes: The size of each dynamic axis in the same runs. A size that goes with one of them gets its name.
    """
    if output.shape is None or not isinstance(output.type, ir.TensorType):
        return
    if any(len(shape) != len(output.shape) for shape in seen):
        output.shape = None
        return
    dims: list[int | str | None] = []
    for dim, sizes in zip(output.shape, zip(*seen, strict=True), strict=True):
        if isinstance(dim, int) and set(sizes) == {dim}:
            dims.append(dim)
        elif isinstance(dim, int):
            dims.append(next((name for name, own in axes.items() if tuple(own) == sizes), None))
        else:
            dims.append(dim.value)
    output.shape = ir.Shape(dims)
