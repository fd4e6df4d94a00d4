"""Keeps in float32 the steps of a float16 graph whose values leave float16's range.

Comparing outputs cannot find them, since onnxruntime on a CPU computes most float16 operators in float32.
So a float32 copy of the graph reports the largest size of every value.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from sbnconv._caller import option
from sbnconv._data import Array
from sbnconv._errors import SbnconvError
from sbnconv._onnx.graph import operator, subgraphs
from sbnconv._onnx.names import UniqueNames, node_name
from sbnconv._onnx.precision import convert_precision, holds_containers, retype_attributes
from sbnconv._onnx.shapes import infer_types
from sbnconv._onnx.simplify import remove_leftovers

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_MAX, _MIN = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 4  # for inputs that go further than the tested ones
_WHERE_OPSET = 9
# Not every runtime squares in float32 inside these.
_SQUARING = (
    "ReduceL2",
    "LRN",
    *(f"{kind}Normalization" for kind in ("Instance", "Layer", "Group", "RMS", "Lp")),
)

Run = Callable[[ir.Model], Iterable[Sequence[Array]]]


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
        is_rigid = holds_containers(node)
        if is_rigid and (peak := max([peaks.get(node, 0), *sizes])) > _MAX:
            raise _overflow(f"a value in {_label(node)}", peak)
        for value in node.outputs:
            is_captured = any(reader.graph is not model.graph for reader in value.consumers())
            if (value.is_graph_output() or is_captured) and peaks.get(value, 0) > _MAX:
                raise _overflow(f"{value.name}, the result of {_label(node)},", peaks[value])
        power = 2 if operator(node) in _SQUARING else 1
        # Exactly the largest number is a mask or a clamp.
        if not is_rigid and any(0 < size < _MIN or _MAX != size**power > _MAX / _HEADROOM for size in sizes):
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
    """The largest finite size of each float16 value, and of all those inside each node's subgraphs."""
    probe = model.clone()
    originals: dict[ir.Value | ir.Node, ir.Value | ir.Node] = {}
    for copy, node in zip(probe.graph, model.graph, strict=True):
        originals.update(zip((copy, *copy.outputs), (node, *node.outputs), strict=True))
    peaks = _add_peaks(probe.graph, UniqueNames(probe), probe.opset_imports.get("", 0))
    if not peaks:
        return {}
    probe.graph.outputs[:] = peaks.values()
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
        sizes = add(graph, "Abs", value)
        if opset >= _WHERE_OPSET:  # What is infinite in float32 too is a mask.
            sizes = add(graph, "Where", add(graph, "Less", sizes, infinity), sizes, zero)
        return add(graph, "ReduceMax", sizes, keepdims=0)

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
    """`widened` has the float32 twin of each value so far, so that neighbours are joined without a Cast."""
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
            retype_attributes(node, _SINGLE, has_dtype="dtype" in node.attributes)
            widened[narrow] = value


def _label(node: ir.Node) -> str:
    name = node_name(node)
    return name if name == node.op_type else f"{name} ({node.op_type})"


def _overflow(what: str, peak: float) -> Overflow:
    return Overflow(
        f"{what} overflows float16: it reaches {peak:.3g}, and float16 ends at {_MAX:,.0f}. "
        f"Pass {option('--precision float32', 'precision=torch.float32')}"
    )
