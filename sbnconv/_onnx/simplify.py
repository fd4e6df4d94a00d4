"""General clean-up before and after folding, done by onnxscript and onnx_ir."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
import onnx_ir.passes.common as passes

from sbnconv._onnx.constants import compute_constants, hidden_from_onnxscript, suits_the_reference
from sbnconv._onnx.shapes import distinct_unknowns, forget_dynamic_sizes, outputs_inferred_anew
from sbnconv._onnx.storage import restore_storage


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


def set_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int | str]]) -> None:
    """Give the named inputs these shapes, and the rest of the graph the shapes that follow."""
    forget_dynamic_sizes(model)
    for value in model.graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(shapes[str(value.name)])
    with outputs_inferred_anew(model), distinct_unknowns(model):
        compute_constants(model, copy_shared=False)
    remove_leftovers(model)


def remove_leftovers(model: ir.Model) -> None:
    """Makes the graph fit to be saved, after constants were computed or nodes replaced."""
    restore_storage(model)
    # onnxscript writes Constant nodes in a form that opsets before 12 do not have.
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def optimize(model: ir.Model) -> None:
    """What `torch.onnx.export` does to a graph by default, except that BatchNorm is left alone."""
    from onnxscript import optimizer

    # The optimiser has BatchNorm folds of its own, which would take layers that were kept for a reason.
    opset = model.opset_imports.get("", 0)
    with hidden_from_onnxscript(model, "BatchNormalization"):
        optimizer.optimize_ir(
            model, should_fold=lambda node: None if suits_the_reference(node, opset) else False
        )
