"""Changes the floating-point type of a graph, and keeps in float32 the steps that leave float16's range.

Comparing outputs cannot find those, since onnxruntime on a CPU computes most float16 operators in float32.
So a float32 copy of the graph reports the largest size of every value.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._onnx.graph import (
    WEIGHTED,
    Array,
    constant_tensor,
    is_used,
    operator,
    remove_if_unused,
    schema_of,
    subgraphs,
)
from sbnconv._onnx.names import UniqueNames, node_name
from sbnconv._onnx.shapes import infer_types
from sbnconv._onnx.simplify import remove_leftovers

_HALF, _SINGLE, _DOUBLE = ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE
_FLOATS = (_HALF, ir.DataType.BFLOAT16, _SINGLE, _DOUBLE)
# A scalar this large stands for infinity, as in an attention mask.
_AS_GOOD_AS_INFINITE = 1e9
# A tiny scalar here keeps a divisor from zero, and any other tiny one does as well.
_TAKE_AN_EPSILON = ("Add", "Max", "Clip")
_HAVE_WEIGHTS = (*WEIGHTED, "BatchNormalization", "LSTM", "GRU", "RNN")
_HALF_MAX, _HALF_MIN = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 4  # for inputs that go further than the tested ones
_WHERE_OPSET = 9
# Not every runtime squares in float32 inside these.
_SQUARING = (
    "ReduceL2",
    "LRN",
    *(f"{kind}Normalization" for kind in ("Instance", "Layer", "Group", "RMS", "Lp")),
)

Run = Callable[[ir.Model], Iterable[Sequence[Array]]]


def float_type(model: ir.Model) -> ir.DataType | None:
    """Return the type in which the graph uses most of its weights, after any Cast."""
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
                _retype_attributes(node, self._target, has_dtype="dtype" in schema.attributes)
        if operator(node) == "Cast" and floats and floats[0].dtype is not None:
            _drop_if_idle(node)

    def _may_retype(self, node: ir.Node, schema: onnx.defs.OpSchema, index: int, variables: set[str]) -> bool:
        """Say whether a result's type follows an input or an attribute, rather than being fixed."""
        variable = _type_variable(schema.outputs, index)
        follows_input = any(each.type_str == variable for each in schema.inputs)
        is_chosen = operator(node) in ("Cast", "ConstantOfShape", "If") or "dtype" in schema.attributes
        is_sequence = any(isinstance(value.type, ir.SequenceType) for value in _values(node))
        return variable in variables and (follows_input or is_chosen or is_sequence)

    def _is_active(self, node: ir.Node) -> bool:
        if operator(node) in _HAVE_WEIGHTS or _holds_containers(node):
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


def _holds_containers(node: ir.Node) -> bool:
    """Say whether it has subgraphs or works on sequences, all of whose parts must have one type."""
    return bool(subgraphs(node)) or any(isinstance(value.type, ir.SequenceType) for value in _values(node))


def _values(node: ir.Node) -> list[ir.Value]:
    return [*filter(None, node.inputs), *node.outputs]


def _type_variable(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> str:
    """Return the parameter's type variable. The last parameter stands for all further ones."""
    return parameters[min(index, len(parameters) - 1)].type_str if parameters else ""


def _variables_that_allow(schema: onnx.defs.OpSchema, dtype: ir.DataType) -> set[str]:
    wanted = f"tensor({dtype.name.lower()})"
    return {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if any(wanted in allowed for allowed in constraint.allowed_type_strs)
    }


def _works_in_half(node: ir.Node) -> bool:
    if _holds_containers(node):
        return True
    if any(value.type is None for value in filter(None, node.inputs)):
        return False
    for tensor in map(constant_tensor, node.inputs):
        if tensor is None or tensor.dtype not in (_SINGLE, _DOUBLE):
            continue
        sizes = np.abs(tensor.numpy())
        largest = sizes.max(initial=0, where=np.isfinite(sizes))
        if largest > _HALF_MAX and not (tensor.size == 1 and largest >= _AS_GOOD_AS_INFINITE):
            return False
        is_tiny_scalar = tensor.size == 1 and 0 < largest < _HALF_MIN
        if is_tiny_scalar and operator(node) not in (*_TAKE_AN_EPSILON, *_HAVE_WEIGHTS):
            return False
    return True


def _rounded(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """Round a tensor. A scalar stays finite if it was, and does not become zero."""
    array = np.asarray(tensor.numpy())
    if array.size == 1 and np.isfinite(array).all():
        limits, wide = np.finfo(dtype.numpy()), array.astype(np.float64)
        array = np.sign(wide) * np.clip(np.abs(wide), float(limits.smallest_subnormal), float(limits.max))
    with np.errstate(over="ignore"):
        return ir.tensor(np.asarray(array, dtype.numpy()))


def _with_elements(kind: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol:
    """Make a new type object, since values and clones share the old one."""
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_with_elements(kind.elem_type, dtype))
    return ir.TensorType(dtype)


def _retype_attributes(node: ir.Node, dtype: ir.DataType, *, has_dtype: bool) -> None:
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


class Overflow(SbnconvError):
    """A value is too large for float16, and cannot be kept in float32."""


def widen_overflows(model: ir.Model, run: Run) -> list[str]:
    """Move the steps that overflow or underflow between Cast nodes, and return their names.

    Args:
        model: A finished graph, which is changed in place. One without float16 values is not run.
        run: Gives a graph's outputs for each test input. That graph takes float32 in place of float16.

    Raises:
        Overflow: The value is an output, or belongs to a subgraph or a sequence.
    """
    if not _uses_half(model):
        return []
    infer_types(model)
    peaks, wide = _measure(model, run), set[ir.Node]()
    for node in model.graph:
        values = [*filter(None, node.inputs), *node.outputs]
        sizes = [peaks[value] for value in values if value in peaks]
        is_rigid = _holds_containers(node)
        if is_rigid and (peak := max([peaks.get(node, 0), *sizes])) > _HALF_MAX:
            raise _overflow(f"a value in {_label(node)}", peak)
        for value in node.outputs:
            is_captured = any(reader.graph is not model.graph for reader in value.consumers())
            if (value.is_graph_output() or is_captured) and peaks.get(value, 0) > _HALF_MAX:
                raise _overflow(f"{value.name}, the result of {_label(node)},", peaks[value])
        power = 2 if operator(node) in _SQUARING else 1
        # Exactly the largest number is a mask or a clamp.
        if not is_rigid and any(
            0 < size < _HALF_MIN or _HALF_MAX != size**power > _HALF_MAX / _HEADROOM for size in sizes
        ):
            wide.add(node)
    nodes, names = [node for node in model.graph if node in wide], UniqueNames(model)
    labels, widened = list(dict.fromkeys(map(_label, nodes))), dict[ir.Value, ir.Value]()
    for node in nodes:
        _widen(node, widened, names)
    if nodes:
        remove_leftovers(model)
    return labels


def _uses_half(model: ir.Model) -> bool:
    return any(
        node.attributes.get_int("to") == _HALF or any(value and value.dtype == _HALF for value in node.inputs)
        for node in model.graph.all_nodes()
    )


def _measure(model: ir.Model, run: Run) -> dict[ir.Value | ir.Node, float]:
    """Measure the largest finite size of each float16 value, and of those in each node's subgraphs."""
    probe = model.clone()
    originals: dict[ir.Value | ir.Node, ir.Value | ir.Node] = {}
    for copy, node in zip(probe.graph, model.graph, strict=True):
        originals.update(zip((copy, *copy.outputs), (node, *node.outputs), strict=True))
    peaks = _add_peaks(probe.graph, UniqueNames(probe), probe.opset_imports.get("", 0))
    if not peaks:
        return {}
    probe.graph.outputs[:] = peaks.values()
    probe.graph.sort()
    convert_precision(probe, _SINGLE)
    largest = np.fmax.reduce([[array.item() for array in arrays] for arrays in run(probe)])
    return {originals[key]: float(peak) for key, peak in zip(peaks, largest, strict=True)}


def _add_peaks(graph: ir.Graph, names: UniqueNames, opset: int) -> dict[ir.Value | ir.Node, ir.Value]:
    def add(to: ir.Graph, kind: str, *inputs: ir.Value, **attributes: int | ir.TensorProtocol) -> ir.Value:
        output = ir.val(names.new(f"peak_{len(to)}"), ir.DataType.BOOL if kind == "Less" else _HALF)
        to.append(ir.node(kind, inputs, attributes, outputs=[output]))
        return output

    def constant(to: ir.Graph, number: float) -> ir.Value:
        return add(to, "Constant", value=ir.tensor(np.array(number, np.float16)))

    def peak_of(value: ir.Value) -> ir.Value:
        uses, sizes = value.uses(), add(graph, "Abs", value)
        if opset >= _WHERE_OPSET:  # What is infinite in float32 too is a mask.
            sizes = add(graph, "Where", add(graph, "Less", sizes, infinity), sizes, zero)
        peak = add(graph, "ReduceMax", sizes, keepdims=0)
        # Its readers wait for the peak, or onnxruntime would hold every value until the end.
        measured = add(graph, "Add", value, add(graph, "Min", peak, zero))
        for reader, index in uses:
            reader.replace_input_with(index, measured)
        return peak

    nodes, peaks = list(graph), dict[ir.Value | ir.Node, ir.Value]()
    zero, infinity = constant(graph, 0), constant(graph, math.inf)
    for node in nodes:
        for value in node.outputs:
            if value.name and value.type == ir.TensorType(_HALF) and operator(node) != "Constant":
                peaks[value] = peak_of(value)
        for body in subgraphs(node):  # It hands its peak out as a further output.
            inner = _add_peaks(body, names, opset).values()
            body.outputs.append(add(body, "Max", constant(body, 0), *inner))
        if subgraphs(node):
            node.resize_outputs(len(node.outputs) + 1)
            node.outputs[-1].name, node.outputs[-1].dtype = names.new("peaks"), _HALF
            peaks[node] = peak_of(node.outputs[-1])
    return peaks


def _widen(node: ir.Node, widened: dict[ir.Value, ir.Value], names: UniqueNames) -> None:
    """Run the node in float32. `widened` has each value's float32 twin, which spares a Cast."""
    for index, value in enumerate(node.inputs):
        if value is None or value.dtype != _HALF:
            continue
        if value not in widened:
            widened[value] = ir.val(names.new(f"{value.name}_float32"), _SINGLE, value.shape)
            node.prepend(ir.node("Cast", [value], {"to": int(_SINGLE)}, outputs=[widened[value]]))
        node.replace_input_with(index, widened[value])
    for value in node.outputs:
        if value.dtype == _HALF:
            narrow = ir.Value(name=value.name, type=value.type, shape=value.shape)
            value.replace_all_uses_with(narrow, replace_graph_outputs=True)
            value.name, value.type = names.new(f"{value.name}_float32"), ir.TensorType(_SINGLE)
            node.append(ir.node("Cast", [value], {"to": int(_HALF)}, outputs=[narrow]))
            _retype_attributes(node, _SINGLE, has_dtype="dtype" in node.attributes)
            widened[narrow] = value


def _label(node: ir.Node) -> str:
    name = node_name(node)
    return name if name == node.op_type else f"{name} ({node.op_type})"


def _overflow(what: str, peak: float) -> Overflow:
    return Overflow(
        f"{what} overflows float16: it reaches {peak:.3g}, and float16 ends at {_HALF_MAX:,.0f}. "
        f"Pass {option('--precision float32', 'precision=torch.float32')}"
    )
