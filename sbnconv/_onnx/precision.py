"""Changes the floating-point type of a graph: its weights, inputs, outputs and arithmetic."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes

from sbnconv._onnx.graph import (
    WEIGHTED,
    constant_tensor,
    is_used,
    operator,
    remove_if_unused,
    schema_of,
    subgraphs,
)
from sbnconv._onnx.names import UniqueNames
from sbnconv._onnx.shapes import infer_types
from sbnconv._onnx.simplify import remove_leftovers

_HALF, _SINGLE, _DOUBLE = ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE
_FLOATS = (_HALF, ir.DataType.BFLOAT16, _SINGLE, _DOUBLE)
_HALF_RANGE = np.finfo(np.float16)
# A scalar this large stands for infinity, as in an attention mask.
_AS_GOOD_AS_INFINITE = 1e9
# A tiny scalar here keeps a divisor from zero, and any other tiny one does as well.
_TAKE_AN_EPSILON = ("Add", "Max", "Clip")
_HAVE_WEIGHTS = (*WEIGHTED, "BatchNormalization", "LSTM", "GRU", "RNN")


def float_type(model: ir.Model) -> ir.DataType | None:
    """The type in which the graph uses most of its weights. Those that are cast first count as cast."""
    sizes: dict[ir.DataType, int] = {}
    for node in model.graph.all_nodes():
        for tensor in map(constant_tensor, node.inputs):
            if tensor is None:
                continue
            dtype = tensor.dtype
            if operator(node) == "Cast":
                dtype = ir.DataType(node.attributes.get_int("to", dtype))
            if dtype in _FLOATS:
                sizes[dtype] = sizes.get(dtype, 0) + tensor.size
    if sizes:
        return max(sizes, key=sizes.__getitem__)
    return next((value.dtype for value in model.graph.inputs if value.dtype in _FLOATS), None)


def convert_precision(model: ir.Model, dtype: ir.DataType) -> None:
    """Convert `model` in place to FLOAT16 or FLOAT. Its tensors are replaced, never written to.

    Some arithmetic keeps its type on the way to float16, between Cast nodes: that on sizes and other
    integers, that with a constant which float16 cannot hold, and what ONNX does not define in float16.
    """
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    infer_types(model)
    converted = {_HALF, ir.DataType.BFLOAT16, _SINGLE}
    if _DOUBLE in (
        float_type(model),
        *(value.dtype for value in (*model.graph.inputs, *model.graph.outputs)),
    ):
        converted.add(_DOUBLE)  # Elsewhere float64 is there for a reason.
    _Converter(model, dtype, converted).convert(model.graph)
    model.ir_version = max(model.ir_version, 4)  # Before 4, an initializer had to be an input.
    remove_leftovers(model)


class _Converter:
    def __init__(self, model: ir.Model, target: ir.DataType, converted: set[ir.DataType]) -> None:
        self._opsets = model.opset_imports
        self._names = UniqueNames(model)
        self._target = target
        self._converted = converted
        self._old_types: dict[ir.Value, ir.DataType | None] = {}
        self._activations: set[ir.Value] = set()  # what depends on an input's floats or on weights
        self._copies: dict[tuple[ir.Value, ir.DataType, ir.Graph], ir.Value] = {}

    def convert(self, graph: ir.Graph) -> None:
        for value in graph.inputs:
            if self._is_float(value):
                self._retype(value)
                self._activations.add(value)
                if value.const_value is not None:
                    value.const_value = _rounded(value.const_value, self._target)
        for node in list(graph):
            for body in subgraphs(node):
                self.convert(body)
            self._convert_node(node, graph)
        for index, value in enumerate(graph.outputs):
            if self._is_float(value) and value.dtype != self._target:
                graph.outputs[index] = self._cast_output(value, graph)

    def _convert_node(self, node: ir.Node, graph: ir.Graph) -> None:
        schema = schema_of(node, self._opsets)
        floats = {index: value for index, value in enumerate(node.inputs) if value and self._is_float(value)}
        is_active = self._is_active(node)
        variables = set()
        if schema is not None and (self._target == _SINGLE or (is_active and _works_in_half(node))):
            variables = _variables_that_allow(schema, self._target)
        for index, value in floats.items():
            follows = schema is not None and _type_variable(schema.inputs, index) in variables
            wanted = self._target if follows else self._old_types.get(value, value.dtype)
            if operator(node) == "Cast" and constant_tensor(value) is None:
                wanted = value.dtype
            if wanted is not None and wanted != value.dtype:
                copy = self._copy_as(value, wanted, node, graph)
                node.replace_input_with(index, copy)
                if value.is_initializer() and not is_used(value):
                    remove_if_unused([value])
                    copy.name = value.name  # Layers are known by the names of their weights.
        for index, value in enumerate(node.outputs):
            if not self._is_float(value):
                continue
            if is_active:
                self._activations.add(value)
            if schema is not None and self._may_retype(node, schema, index, variables):
                self._retype(value)
                retype_attributes(node, self._target, has_dtype="dtype" in schema.attributes)
        if operator(node) == "Cast" and floats and floats[0].dtype is not None:
            _drop_if_idle(node)

    def _may_retype(self, node: ir.Node, schema: onnx.defs.OpSchema, index: int, variables: set[str]) -> bool:
        """A result's type follows an input or an attribute, or else it is fixed."""
        variable = _type_variable(schema.outputs, index)
        follows_input = any(each.type_str == variable for each in schema.inputs)
        is_chosen = operator(node) in ("Cast", "ConstantOfShape", "If") or "dtype" in schema.attributes
        is_sequence = any(isinstance(value.type, ir.SequenceType) for value in _values(node))
        return variable in variables and (follows_input or is_chosen or is_sequence)

    def _is_active(self, node: ir.Node) -> bool:
        if operator(node) in _HAVE_WEIGHTS or holds_containers(node):
            return True
        if operator(node) == "Gather" and constant_tensor(node.inputs[0]) is not None:  # an embedding
            return True
        stored = constant_tensor(node.inputs[0]) if operator(node) == "Cast" else None
        if stored is not None and stored.dtype == self._target:
            return True
        return any(value in self._activations for value in _values(node))

    def _is_float(self, value: ir.Value) -> bool:
        return value.dtype in self._converted

    def _retype(self, value: ir.Value) -> None:
        self._old_types[value] = value.dtype
        value.type = _with_elements(value.type, self._target)

    def _copy_as(self, value: ir.Value, dtype: ir.DataType, reader: ir.Node, graph: ir.Graph) -> ir.Value:
        key = (value, dtype, graph)
        if key in self._copies:
            return self._copies[key]
        tensor = constant_tensor(value)
        name = self._names.new(f"{value.name}_{dtype.numpy().name}")
        copy = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
        if tensor is None:
            reader.prepend(ir.node("Cast", [value], {"to": int(dtype)}, outputs=[copy]))
        else:
            copy.const_value = _rounded(tensor, dtype)
            graph.register_initializer(copy)
        self._copies[key] = copy
        return copy

    def _cast_output(self, value: ir.Value, graph: ir.Graph) -> ir.Value:
        output = ir.Value(name=value.name, type=ir.TensorType(self._target), shape=value.shape)
        if value.graph is graph:
            value.name = self._names.new(f"{value.name}_uncast")
        graph.append(ir.node("Cast", [value], {"to": int(self._target)}, outputs=[output]))
        return output


def holds_containers(node: ir.Node) -> bool:
    """Whether it has subgraphs or works on sequences, all of whose parts must have one type."""
    return bool(subgraphs(node)) or any(isinstance(value.type, ir.SequenceType) for value in _values(node))


def _values(node: ir.Node) -> list[ir.Value]:
    return [*filter(None, node.inputs), *node.outputs]


def _type_variable(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> str:
    """The last parameter stands for all further ones."""
    return parameters[min(index, len(parameters) - 1)].type_str if parameters else ""


def _variables_that_allow(schema: onnx.defs.OpSchema, dtype: ir.DataType) -> set[str]:
    wanted = f"tensor({dtype.name.lower()})"
    return {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if any(wanted in allowed for allowed in constraint.allowed_type_strs)
    }


def _works_in_half(node: ir.Node) -> bool:
    if holds_containers(node):
        return True
    if any(value.type is None for value in filter(None, node.inputs)):
        return False
    for tensor in map(constant_tensor, node.inputs):
        if tensor is None or tensor.dtype not in (_SINGLE, _DOUBLE):
            continue
        sizes = np.abs(tensor.numpy())
        largest = sizes.max(initial=0, where=np.isfinite(sizes))
        if largest > _HALF_RANGE.max and not (tensor.size == 1 and largest >= _AS_GOOD_AS_INFINITE):
            return False
        is_tiny_scalar = tensor.size == 1 and 0 < largest < _HALF_RANGE.smallest_normal
        if is_tiny_scalar and operator(node) not in (*_TAKE_AN_EPSILON, *_HAVE_WEIGHTS):
            return False
    return True


def _rounded(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """A scalar stays finite if it was, and does not become zero."""
    array = np.asarray(tensor.numpy())
    if array.size == 1 and np.isfinite(array).all():
        limits, wide = np.finfo(dtype.numpy()), array.astype(np.float64)
        array = np.sign(wide) * np.clip(np.abs(wide), float(limits.smallest_subnormal), float(limits.max))
    with np.errstate(over="ignore"):
        return ir.tensor(np.asarray(array, dtype.numpy()))


def _with_elements(kind: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol:
    """A new object, since values and clones share the old one."""
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_with_elements(kind.elem_type, dtype))
    return ir.TensorType(dtype)


def retype_attributes(node: ir.Node, dtype: ir.DataType, *, has_dtype: bool) -> None:
    """Set the attribute that chooses the type of the node's result, if it has one."""
    if operator(node) == "Cast":
        node.attributes["to"] = ir.AttrInt64("to", int(dtype))
    elif operator(node) == "ConstantOfShape":
        fill = node.attributes.get_tensor("value", ir.tensor(np.zeros(1, np.float32)))
        node.attributes["value"] = ir.AttrTensor("value", _rounded(fill, dtype))
    elif has_dtype:
        node.attributes["dtype"] = ir.AttrInt64("dtype", int(dtype))


def _drop_if_idle(cast: ir.Node) -> None:
    source = cast.inputs[0]
    if source is not None and source.dtype == cast.outputs[0].dtype:
        cast.op_type = "Identity"
        cast.attributes.clear()
