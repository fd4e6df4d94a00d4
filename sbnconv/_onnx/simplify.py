"""General clean-up before and after folding, done by onnxscript and onnx_ir."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import onnx_ir as ir
import onnx_ir.passes.common as passes

from sbnconv._onnx.graph import operator
from sbnconv._onnx.shapes import complete_shapes, distinct_unknowns, forget_dynamic_sizes

_NO_LIMIT = 2**62
_SMALL = 2**18
_QUANTIZATION = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


def drop_initializers_from_inputs(model: ir.Model) -> int:
    """Older exporters list every initializer as an input, without meaning it. Returns how many went."""
    initializers = model.graph.initializers.values()
    if not initializers or not all(value.is_graph_input() for value in initializers):
        return 0
    passes.RemoveInitializersFromInputsPass()(model)
    return len(initializers)


def inline_functions(model: ir.Model) -> None:
    if model.functions:
        passes.InlinePass()(model)
    model.graph.sort()


def compute_constants(model: ir.Model, *, copy_shared: bool) -> None:
    """Turn what can be computed now into initializers, and find the shapes of the rest."""
    from onnxscript import optimizer  # Not needed to read a file, and slow to import.

    model.ir_version = max(model.ir_version, 4)  # Before 4, an initializer had to be an input.
    compute = partial(
        optimizer.fold_constants,
        model,
        input_size_limit=_NO_LIMIT,
        output_size_limit=_NO_LIMIT,
        should_fold=partial(
            _is_worth_computing, opset=model.opset_imports.get("", 0), copy_shared=copy_shared
        ),
    )
    with _without_defaults(model):
        nested = [node for graph in model.graph.subgraphs() for node in graph]
        compute(onnx_shape_inference=True)
        _remove_unused(model, nested)
        if complete_shapes(model):
            compute(onnx_shape_inference=False)
            _remove_unused(model, nested)


def _remove_unused(model: ir.Model, nested: Sequence[ir.Node]) -> None:
    """When an If or a Loop goes, the nodes of its subgraphs still count as users of what they captured."""
    while True:
        passes.RemoveUnusedNodesPass()(model)
        present = set(model.graph.all_nodes()) if nested else set()
        orphans = [(node.graph, node) for node in nested if node.graph is not None and node not in present]
        if not orphans:
            return
        for graph, node in orphans:
            node.resize_inputs(0)
            graph.remove(node)


@contextmanager
def _without_defaults(model: ir.Model) -> Iterator[None]:
    """onnxscript takes the default of an input for a constant in places, such as the condition of an If."""
    defaults = {value: value.const_value for value in model.graph.inputs if value.is_initializer()}
    for value in defaults:
        del model.graph.initializers[str(value.name)]
        value.const_value = None
    yield
    for value, tensor in defaults.items():
        value.const_value = tensor
        model.graph.register_initializer(value)


def _is_worth_computing(node: ir.Node, *, opset: int, copy_shared: bool) -> bool:
    if operator(node) in _QUANTIZATION:
        return False
    if operator(node) == "BatchNormalization" and opset < 14:
        return False  # ONNX's reference evaluator takes a `momentum` attribute for training mode there.
    shape = node.outputs[0].shape
    if shape is None or not shape.is_static():
        return operator(node) not in ("ConstantOfShape", "Expand", "Tile")
    freed = sum(
        value.const_value.size
        for value in filter(None, node.inputs)
        if value.const_value is not None and (copy_shared or len(value.uses()) == 1)
    )
    return math.prod(shape.numpy()) <= max(_SMALL, freed)


def set_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int | str]]) -> None:
    """Give the named inputs these shapes, and the rest of the graph the shapes that follow."""
    forget_dynamic_sizes(model)
    for value in model.graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(shapes[str(value.name)])
    with distinct_unknowns(model):
        compute_constants(model, copy_shared=False)
    remove_leftovers(model)


def remove_leftovers(model: ir.Model) -> None:
    # onnxscript writes Constant nodes in a form that opsets before 12 do not have.
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def optimize(model: ir.Model) -> None:
    """What `torch.onnx.export` does to a graph by default, except that BatchNorm is left alone."""
    from onnxscript import optimizer

    # The optimiser has BatchNorm folds of its own, which would take layers that were kept for a reason.
    # It does not touch an operator from a domain that it does not know.
    hidden = [node for node in model.graph.all_nodes() if operator(node) == "BatchNormalization"]
    for node in hidden:
        node.domain = "sbnconv"
    optimizer.optimize(model)
    for node in model.graph.all_nodes():
        if node.domain == "sbnconv":
            node.domain = ""
