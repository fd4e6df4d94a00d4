"""Cleans a graph up before and after folding, and turns what can be computed ahead of time into initializers.

onnxscript walks the graph, infers shapes and resolves Shape, If and the like. onnxruntime does the sums,
because the reference evaluator that onnxscript would use applies today's definitions to older opsets.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes

from sbnconv._errors import CannotRun, describe
from sbnconv._onnx.graph import (
    Array,
    add_initializer,
    attribute,
    constant_tensor,
    input_of,
    is_used,
    operator,
    replace,
    subgraphs,
    widens,
    widens_weights,
)
from sbnconv._onnx.shapes import (
    complete_shapes,
    distinct_unknowns,
    forget_dynamic_sizes,
    outputs_inferred_anew,
)

_logger = logging.getLogger(__name__)

_NO_LIMIT = 2**62
_SMALL = 2**18
_HIDDEN = "sbnconv"
_QUANTIZATION = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_RANDOM = ("Bernoulli", "Dropout")  # onnxscript knows the others, and removes a Dropout that is off.
_MISREAD_BY_THE_REFERENCE = ("MaxPool", "AveragePool", "Resize", "Upsample")
_OLDEST_OPSET_OF_THE_REFERENCE = 14
_RESOLVED_BY_ONNXSCRIPT = ("Shape", "Size", "Identity", "Cast", "CastLike", "Dropout", "Expand")
_ONLY_FATAL = 4
_IR_VERSION = 10


def drop_initializers_from_inputs(model: ir.Model) -> int:
    """Drop them if all are listed, as older exporters did without meaning it. Returns how many went."""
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
    """Make the graph fit to be saved, after constants were computed or nodes replaced."""
    # onnxscript writes Constant nodes in a form that opsets before 12 do not have.
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def optimize(model: ir.Model) -> None:
    """Optimise the graph as `torch.onnx.export` does by default, but leave BatchNorm alone."""
    from onnxscript import optimizer

    # The optimiser has BatchNorm folds of its own, which would take layers that were kept for a reason.
    opset = model.opset_imports.get("", 0)
    with hidden_from_onnxscript(model, "BatchNormalization"):
        optimizer.optimize_ir(
            model, should_fold=lambda node: None if suits_the_reference(node, opset) else False
        )


def compute_constants(model: ir.Model, *, copy_shared: bool, keep_narrow: bool = True) -> None:
    """Compute what depends on no input, and find the shapes of the rest. End with `remove_leftovers`.

    Args:
        model: Changed in place.
        copy_shared: Also compute from large tensors that have other uses, though the file then grows.
        keep_narrow: Large weights that are stored in a narrower type than they are used in stay so.
    """
    model.ir_version = max(model.ir_version, 4)  # Before 4, an initializer had to be an input.
    if not any(map(_may_give_a_constant, model.graph.all_nodes())):
        with _without_defaults(model):
            _remove_unused(model, [])
            complete_shapes(model)
        return
    from onnxscript import optimizer  # Slow to import.

    compute = partial(
        optimizer.fold_constants,
        model,
        input_size_limit=_NO_LIMIT,
        output_size_limit=_NO_LIMIT,
        should_fold=_Computer(model, copy_shared, keep_narrow).compute_or_delegate,
    )
    with _without_defaults(model), hidden_from_onnxscript(model):
        nested = [node for graph in model.graph.subgraphs() for node in graph]
        compute(onnx_shape_inference=True)
        _remove_unused(model, nested)
        if complete_shapes(model):
            compute(onnx_shape_inference=False)
            _remove_unused(model, nested)


@contextmanager
def hidden_from_onnxscript(model: ir.Model, *operators: str) -> Iterator[None]:
    """Keep onnxscript from these operators, and from nodes that 0.7 crashes on or gets wrong.

    It does not touch an operator from a domain that it does not know.
    """
    for node in model.graph.all_nodes():
        if operator(node) in operators or _splits_by_computed_size(node) or _is_nearly_idle(node):
            node.domain = _HIDDEN
    yield
    for node in model.graph.all_nodes():
        if node.domain == _HIDDEN:
            node.domain = ""


def _splits_by_computed_size(node: ir.Node) -> bool:
    size = input_of(node, 1) if operator(node) == "SplitToSequence" else None
    return size is not None and constant_tensor(size) is None and not size.shape


def _is_nearly_idle(node: ir.Node) -> bool:
    """Recognise `x + 1e-8`, which onnxscript takes for `x + 0` though it keeps a divisor from zero."""
    neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(operator(node))
    constants = [] if neutral is None else list(filter(None, map(constant_tensor, node.inputs)))
    if len(constants) != 1 or constants[0].size != 1:
        return False
    return bool(0 < abs(constants[0].numpy().item() - neutral) < (2e-5 if neutral else 2e-8))


def suits_the_reference(node: ir.Node, opset: int) -> bool:
    """Say whether ONNX's reference evaluator may replace this node with its result."""
    excluded = operator(node) in (*_RANDOM, *_QUANTIZATION, *_MISREAD_BY_THE_REFERENCE)
    return opset >= _OLDEST_OPSET_OF_THE_REFERENCE and not excluded and not widens(node)


class _Computer:
    def __init__(self, model: ir.Model, copy_shared: bool, keep_narrow: bool) -> None:
        self._opsets = model.opset_imports
        self._copy_shared = copy_shared
        self._keep_narrow = keep_narrow

    def compute_or_delegate(self, node: ir.Node) -> bool:
        """Replace a node whose inputs are constant. True asks onnxscript to, where onnxruntime cannot."""
        if not self._is_worth_computing(node):
            return False
        arrays = [None if value is None else _numbers(value) for value in node.inputs]
        try:
            results = self._results(node, arrays)
        except CannotRun as error:
            _logger.debug("onnxruntime cannot compute the constant %s: %s", node.outputs[0].name, error)
            return suits_the_reference(node, self._opsets.get("", 0))
        for value, result in zip(node.outputs, results, strict=True):
            if is_used(value):
                _replace_with_constant(value, result)
        return False

    def _results(self, node: ir.Node, arrays: list[Array | None]) -> list[Array]:
        if widens(node):  # numpy also knows the types that cannot be fed to onnxruntime.
            return [np.asarray(arrays[0], ir.DataType(attribute(node, "to")).numpy())]
        return evaluate(node, arrays, self._opsets)

    def _is_worth_computing(self, node: ir.Node) -> bool:
        # onnxscript has led the readers of an Identity past it.
        if node.domain or operator(node) in (*_QUANTIZATION, *_RANDOM, "Identity"):
            return False
        if self._keep_narrow and widens_weights(node):
            return False
        shape = node.outputs[0].shape
        if shape is None or not shape.is_static():
            return operator(node) not in ("ConstantOfShape", "Expand", "Tile", "Range")
        freed = sum(
            value.const_value.size
            for value in filter(None, node.inputs)
            if value.const_value is not None and (self._copy_shared or len(value.uses()) == 1)
        )
        return math.prod(shape.numpy()) <= max(_SMALL, freed)


def _may_give_a_constant(node: ir.Node) -> bool:
    """Say whether onnxscript may compute the node, remove it as idle, or take its sequence apart."""
    if operator(node) in _RESOLVED_BY_ONNXSCRIPT or "Sequence" in node.op_type or subgraphs(node):
        return True
    return all(value is None or value.is_initializer() for value in node.inputs)


def _numbers(value: ir.Value) -> Array:
    assert value.const_value is not None
    return np.asarray(value.const_value.numpy())


def _replace_with_constant(value: ir.Value, array: Array) -> None:
    assert value.graph is not None
    name = f"{value.name}_constant" if value.is_graph_output() else str(value.name)
    replace(value, add_initializer(value.graph, name, array))


def _remove_unused(model: ir.Model, nested: Sequence[ir.Node]) -> None:
    """Remove unused nodes, also those of a removed If or Loop, which still use what they captured."""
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
    """Hide the inputs' defaults, which onnxscript takes for constants in places, such as an If."""
    defaults = {value: value.const_value for value in model.graph.inputs if value.is_initializer()}
    for value in defaults:
        del model.graph.initializers[str(value.name)]
        value.const_value = None
    yield
    for value, tensor in defaults.items():
        value.const_value = tensor
        model.graph.register_initializer(value)


def evaluate(node: ir.Node, arrays: Sequence[Array | None], opsets: Mapping[str, int]) -> list[Array]:
    """Run the node in onnxruntime, on an array for each input that is not left out. Raises `CannotRun`."""
    from sbnconv._onnxruntime import onnxruntime  # Not needed to read a file.

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = _ONLY_FATAL, 1
    options.enable_cpu_mem_arena = False
    names = ["" if array is None else f"x{index}" for index, array in enumerate(arrays)]
    feed = {name: np.asarray(array, order="C") for name, array in zip(names, arrays, strict=True) if name}
    try:
        call = onnx.NodeProto(domain=node.domain, op_type=node.op_type, input=names)
        call.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        call.output.extend(f"y{index}" for index in range(len(node.outputs)))
        inputs = [
            onnx.helper.make_tensor_value_info(name, ir.DataType.from_numpy(array.dtype), None)
            for name, array in feed.items()
        ]
        model = onnx.helper.make_model(
            onnx.helper.make_graph(
                [call], "node", inputs, [onnx.ValueInfoProto(name=y) for y in call.output]
            ),
            opset_imports=[onnx.helper.make_opsetid(*each) for each in opsets.items()],
            ir_version=_IR_VERSION,
        )
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
        results = session.run(None, feed)
    except Exception as error:  # onnxruntime's errors share no base class.
        raise CannotRun(describe(error)) from error
    if not all(isinstance(result, np.ndarray) for result in results):
        raise CannotRun(f"the result of a {node.op_type} is not a tensor")
    return list(results)
