"""Picks and renames a graph's outputs."""

from collections.abc import Mapping

import onnx_ir as ir
import onnx_ir.passes.common as passes


def select_outputs(model: ir.Model, names: Mapping[str, str]) -> None:
    """Keep only the outputs in `names` (old name to new), in that order, and drop what the others needed.

    The new names must differ from each other and from the inputs'. The inputs stay, even if unused.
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
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)  # An inner value that has one of the new names gives way.
