"""Infers shapes whose sizes are products, such as `196*batch`.

ONNX's own inference loses them at a Reshape whose target is computed. It follows such targets only from
opset 14, and in no opset through a product with a dynamic batch.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes

from sbnconv._onnx.graph import (
    attribute,
    constant_tensor,
    input_of,
    integers,
    operand,
    operator,
    schema_of,
    slices,
    subgraphs,
)

UNKNOWN = "sbnconv_unknown_"

_unknown_numbers = itertools.count()
# Exporters write these for "any size", so two of them need not be equal.
_NOT_SIZES = ("?", "", "None", "-1")
_MAX_NDIM = 64

Size = int | str | None


@dataclass(frozen=True)
class Dim:
    factor: int
    symbols: tuple[str, ...] = ()

    @classmethod
    def unknown(cls) -> "Dim":
        """Return a size that equals no other."""
        return cls(1, (f"{UNKNOWN}{next(_unknown_numbers)}",))

    @classmethod
    def of(cls, dim: int | ir.SymbolicDim) -> "Dim":
        if isinstance(dim, int):
            return cls(dim)
        if dim.value is None:
            return cls.unknown()
        if not re.fullmatch(r"\w+(\*\w+)*", dim.value):
            return cls(1, (f"({dim.value})",))
        return product(
            cls(int(part)) if part.isdecimal() else cls(1, (part,)) for part in dim.value.split("*")
        )

    @property
    def static(self) -> int | None:
        return None if self.symbols else self.factor

    def __mul__(self, other: "Dim") -> "Dim":
        return Dim(self.factor * other.factor, tuple(sorted(self.symbols + other.symbols)))

    def over(self, divisor: "Dim") -> "Dim | None":
        """Return the quotient, if it is whole whatever the symbols stand for."""
        mine, theirs = Counter(self.symbols), Counter(divisor.symbols)
        if divisor.factor <= 0 or self.factor % divisor.factor or theirs - mine:
            return None
        return Dim(self.factor // divisor.factor, tuple(sorted((mine - theirs).elements())))

    def static_over(self, divisor: "Dim") -> int | None:
        quotient = self.over(divisor)
        return None if quotient is None else quotient.static

    def to_dim(self) -> int | str:
        if not self.symbols:
            return self.factor
        return "*".join(self.symbols if self.factor == 1 else (str(self.factor), *self.symbols))


def product(sizes: Iterable[Dim]) -> Dim:
    result = Dim(1)
    for size in sizes:
        result *= size
    return result


def dims_of(value: ir.Value) -> list[Dim] | None:
    return None if value.shape is None else [Dim.of(dim) for dim in value.shape]


@contextmanager
def same_interface(model: ir.Model) -> Iterator[None]:
    """Forget the outputs' sizes for a while, then restore the declared shapes of inputs and outputs."""
    declared = {value.name: value.shape for value in (*model.graph.inputs, *model.graph.outputs)}
    _forget_sizes(value for value in model.graph.outputs if value.producer() is not None)
    yield
    for value in (*model.graph.inputs, *model.graph.outputs):
        if declared.get(value.name) is not None:
            value.shape = declared[value.name]


@contextmanager
def outputs_inferred_anew(model: ir.Model) -> Iterator[None]:
    """Forget the outputs' sizes for a while. Those that were declared fill the gaps that are left."""
    declared = [value.shape for value in model.graph.outputs]
    _forget_sizes(value for value in model.graph.outputs if value.producer() is not None)
    yield
    for value, shape in zip(model.graph.outputs, declared, strict=True):
        _learn(value, shape)


@contextmanager
def distinct_unknowns(model: ir.Model) -> Iterator[None]:
    """Give every unknown size a name of its own for a while, so that it can be followed."""
    _change_sizes(_values(model), lambda size: None if size in _NOT_SIZES or _is_negative(size) else size)
    _name_unknowns(model.graph.inputs)
    yield
    _change_sizes(_values(model), lambda size: None if UNKNOWN in str(size) else size)


def rename_sizes(model: ir.Model, names: Mapping[str, str]) -> None:
    """Rename dynamic sizes, also where they are part of an expression."""

    def renamed(size: Size) -> Size:
        return (
            re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size) if isinstance(size, str) else size
        )

    _change_sizes(_values(model), renamed)


def forget_inner_shapes(model: ir.Model) -> None:
    """Drop the sizes that are declared inside the graph, keeping only how many axes each value has.

    Files are often resized or made dynamic by editing their inputs alone, and exporters record the sizes of
    one example. Taken for constants, those would make the result right only at that size.
    """
    interface = {*model.graph.inputs, *model.graph.outputs}
    _forget_sizes(value for value in _values(model) if value not in interface)


def open_negative_sizes(model: ir.Model) -> None:
    """Make dynamic the sizes stored as -1, which ONNX's own tools would compute with."""
    _change_sizes(_values(model), lambda size: None if _is_negative(size) else size)


def forget_dynamic_sizes(model: ir.Model) -> None:
    _change_sizes(_values(model), lambda size: size if isinstance(size, int) else None)


def complete_shapes(model: ir.Model) -> bool:
    """Infer what is missing, in one sweep. Returns whether anything was."""
    changed = False
    for node in model.graph.all_nodes():
        if all(map(_is_known, node.outputs)):
            continue
        changed = True
        _infer(node, model.opset_imports)
        _name_unknowns(node.outputs)
    return changed


def infer_types(model: ir.Model) -> None:
    """Fill in the element types that are missing, and leave shapes as they are."""
    twin = model.clone()
    for value in _values(twin):
        value.shape = None  # One that is declared wrongly would stop the inference.
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(twin)
    for value, inferred in zip(_values(model), _values(twin), strict=True):
        value.type = value.type or inferred.type


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        for node in graph:
            yield from node.outputs


def _change_sizes(values: Iterable[ir.Value], change: Callable[[Size], Size]) -> None:
    for value in values:
        sizes = [dim if isinstance(dim, int) else dim.value for dim in value.shape or ()]
        if (changed := list(map(change, sizes))) != sizes:
            value.shape = ir.Shape(changed)


def _forget_sizes(values: Iterable[ir.Value]) -> None:
    _change_sizes(values, lambda _: None)


def _name_unknowns(values: Iterable[ir.Value]) -> None:
    _change_sizes(values, lambda size: Dim.unknown().to_dim() if size is None else size)


def _is_negative(size: Size) -> bool:
    return isinstance(size, int) and size < 0


def _is_blank(dim: int | ir.SymbolicDim) -> bool:
    return not isinstance(dim, int) and dim.value is None


def _is_named(dim: int | ir.SymbolicDim) -> bool:
    # `unk__3` is what ONNX's inference leaves where it gave up.
    return isinstance(dim, int) or (dim.value is not None and not dim.value.startswith("unk__"))


def _is_known(value: ir.Value) -> bool:
    return value.shape is not None and all(map(_is_named, value.shape))


def _learn(value: ir.Value, shape: ir.Shape | None) -> None:
    if shape is None:
        return
    if value.shape is None:
        value.shape = shape
    elif len(value.shape) == len(shape):
        pairs = zip(value.shape, shape, strict=True)
        value.shape = ir.Shape([old if _is_named(old) or _is_blank(new) else new for old, new in pairs])


def _infer(node: ir.Node, opsets: dict[str, int]) -> None:
    output = node.outputs[0]
    match operator(node):
        case "Reshape":
            _learn(output, _reshaped(node))
        case "Resize":
            _learn(output, _resized(node))
        case "Slice" if slices(node) is None:
            _learn(output, _sliced(node))
        case "BatchNormalization" if node.inputs and node.inputs[0] is not None:
            _learn(output, node.inputs[0].shape)
            output.type = output.type or node.inputs[0].type
    types = _ask_onnx(node, opsets)
    for value in node.outputs:
        if value.name in types:
            _learn(value, ir.serde.deserialize_type_proto_for_shape(types[value.name]))
            value.type = value.type or ir.serde.deserialize_type_proto_for_type(types[value.name])
    if output.shape is None and operator(node) in ("Conv", "ConvTranspose", "Gemm"):
        # ONNX gives up when the input has no shape, as in a loop body, but the weights tell how many axes.
        weight = operand(node, 1).shape
        output.shape = None if weight is None else ir.Shape([None] * len(weight))


def _ask_onnx(node: ir.Node, opsets: dict[str, int]) -> dict[str, onnx.TypeProto]:
    schema = schema_of(node, opsets)
    if schema is None or subgraphs(node):  # A subgraph's shapes would be believed as they are declared.
        return {}
    types, data = {}, {}
    for value in filter(None, node.inputs):
        if value.type is None or value.name is None:
            return {}
        types[value.name] = ir.serde.serialize_value(value).type
        tensor = constant_tensor(value)
        if tensor is not None and tensor.size <= _MAX_NDIM:
            data[value.name] = ir.serde.serialize_tensor(tensor)
    try:
        return onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}


def _reshaped(node: ir.Node) -> ir.Shape | None:
    source, target = dims_of(operand(node, 0)), _contents(operand(node, 1))
    if target is None:
        return None
    if not attribute(node, "allowzero", 0):
        for axis, size in enumerate(target):
            if size.static == 0:
                target[axis] = source[axis] if source and axis < len(source) else Dim.unknown()
    if Dim(-1) in target:
        axis = target.index(Dim(-1))
        rest = product(target[:axis] + target[axis + 1 :])
        target[axis] = (source and product(source).over(rest)) or Dim.unknown()
    return ir.Shape([size.to_dim() for size in target])


def _resized(node: ir.Node) -> ir.Shape | None:
    sizes = input_of(node, 3)
    is_plain = (
        "axes" not in node.attributes and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    )
    target = _contents(sizes) if sizes is not None and is_plain else None
    return ir.Shape([size.to_dim() for size in target]) if target else None


def _sliced(node: ir.Node) -> ir.Shape | None:
    """Keep the sizes of the axes that a Slice does not name, wherever it cuts."""
    source, axes = operand(node, 0).shape, integers(node, "axes", 3)
    if not source or not axes:
        return None
    cut = {axis % len(source) for axis in axes}
    return ir.Shape([None if axis in cut else dim for axis, dim in enumerate(source)])


def _contents(value: ir.Value) -> list[Dim] | None:
    """Return the sizes that a small integer tensor holds."""
    if (tensor := constant_tensor(value)) is not None:
        small = tensor.dtype.is_integer() and tensor.size <= _MAX_NDIM
        return [Dim(int(item)) for item in tensor.numpy().ravel()] if small else None
    node = value.producer()
    if node is not None and (computed := _computed_contents(node)) is not None:
        return computed
    shape = dims_of(value)
    length = None if shape is None else product(shape).static
    return None if length is None or length > _MAX_NDIM else [Dim.unknown() for _ in range(length)]


def _computed_contents(node: ir.Node) -> list[Dim] | None:
    match operator(node):
        case "Shape":
            shape = dims_of(operand(node, 0))
            return shape and shape[attribute(node, "start", 0) : attribute(node, "end")]
        case "Identity" | "Squeeze" | "Unsqueeze" | "Reshape":
            return _contents(operand(node, 0))
        case "Cast" if ir.DataType(attribute(node, "to")) in (ir.DataType.INT32, ir.DataType.INT64):
            return _contents(operand(node, 0))
        case "Concat" if _is_vector(node.outputs[0]):
            parts = [_contents(part) for part in filter(None, node.inputs)]
            return None if None in parts else [size for part in filter(None, parts) for size in part]
        case "Gather" if _is_vector(operand(node, 0)):
            whole, picks = _contents(operand(node, 0)), integers(node, "indices", 1)
            if whole and picks and all(-len(whole) <= pick < len(whole) for pick in picks):
                return [whole[pick] for pick in picks]
        case "Slice" if _is_vector(operand(node, 0)):
            whole, taken = _contents(operand(node, 0)), slices(node)
            if whole and taken:
                return whole[next(iter(taken.values()))]
        case "Mul" | "Div" as kind:
            match _contents(operand(node, 0)), _contents(operand(node, 1)):
                case [left], [right]:
                    return [left * right if kind == "Mul" else left.over(right) or Dim.unknown()]
    return None


def _is_vector(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) == 1
