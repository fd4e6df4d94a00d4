"""Collects the changes of one fold, so that it happens whole or not at all.

Weights are held exactly while the pass runs, and rounded once for the graph.
"""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx_ir as ir

from sbnconv._fold.affine import CannotFold
from sbnconv._fold.stored import Quantized, Scaled, quantized, store_widened, widened
from sbnconv._onnx import (
    Array,
    UniqueNames,
    add_initializer,
    attribute,
    constant_tensor,
    input_of,
    operator,
    remove_if_unused,
    replace,
)

Slot = tuple[ir.Node, int]  # one input of one node
BIAS = 2  # its place among the inputs. A MatMul has none, so an Add after it takes what is written there.


@dataclass(frozen=True)
class Rounded:
    """New weights, as the graph will hold them."""

    array: Array
    dtype: ir.DataType  # in the file, which may be narrower
    underflow: float  # the typical error of those below that type's normal range, if any are


class WeightStore:
    """The weights of one model. `precision` is the type that its file will have, if that is to change."""

    def __init__(self, model: ir.Model, precision: ir.DataType | None) -> None:
        self.names = UniqueNames(model)
        self.opsets = model.opset_imports
        self._precision = precision
        # A later fold into the same weights starts from these, so that they are rounded only once.
        self._exact: dict[ir.Value, Scaled] = {}

    def read(self, node: ir.Node, index: int) -> Scaled:
        """Return a constant input as it was before any fold rounded it, or raise `CannotFold`."""
        value = input_of(node, index)
        if value in self._exact:
            return self._exact[value]
        if (tensor := constant_tensor(value)) is not None:
            return Scaled(np.asarray(tensor.numpy()))
        if narrow := widened(value, self.opsets):
            return narrow
        if integers := quantized(value, self.opsets):
            return integers.dequantized()
        if value is not None and value.is_initializer():
            raise CannotFold(f"{value.name} is an input that a caller can override")
        raise CannotFold(f"the weights of the {node.op_type} are computed at run time")

    def rounded(self, exact: Scaled, dtype: ir.DataType) -> Rounded:
        """Round to `dtype`. Raises `CannotFold` if the file's type cannot hold the numbers."""
        array = exact.astype(dtype.numpy())
        sizes = np.abs(array)
        largest = float(sizes.max(initial=0))
        in_file = min(dtype, self._precision or dtype, key=lambda each: each.bitwidth)
        limits = ml_dtypes.finfo(in_file.numpy())
        if not largest <= float(limits.max):
            if not np.isfinite(exact.astype(np.float64)).all():
                raise CannotFold("the weights are not finite")
            raise CannotFold(f"the folded weights would overflow {limits.dtype.name}")
        # Single dead channels may underflow. When even the largest weight does, all have lost digits.
        if array.ndim > 1 and largest < float(limits.smallest_normal) and exact.astype(np.float64).any():
            raise CannotFold(f"the folded weights would underflow {limits.dtype.name}")
        if sizes.min(initial=np.inf) >= limits.smallest_normal:
            return Rounded(array, in_file, 0.0)
        # CPUs are many times slower on subnormal numbers. Those of float16 reach up to 6e-5, where the faint
        # channels of a trained layer lie, and are ordinary numbers in the float32 that CPUs compute in.
        if dtype != ir.DataType.FLOAT16:
            array[sizes < ml_dtypes.finfo(array.dtype).smallest_normal] = 0
        step = limits.smallest_subnormal if in_file == ir.DataType.FLOAT16 else limits.smallest_normal
        return Rounded(array, in_file, float(step) / 12**0.5)

    def store(self, slot: Slot, exact: Scaled, rounded: Array) -> None:
        """Give the node a tensor of its own. Other users of the old one keep it as it was."""
        node, index = slot
        assert node.graph is not None
        old = input_of(node, index)
        is_narrow = widened(old, self.opsets) is not None
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, None)
        remove_if_unused([old])
        if old is None:
            stem = node.inputs[1].name if index > 1 and node.inputs[1] is not None else node.outputs[0].name
            name = self.names.new(f"{str(stem).removesuffix('.weight')}.bias")
        elif old.uses() or old.is_graph_output():
            name = self.names.new(f"{old.name}_folded")
        else:
            name = str(old.name)
            self._exact.pop(old, None)
        if is_narrow:
            value = store_widened(exact, ir.DataType.from_numpy(rounded.dtype), name, node, self.names)
        else:
            value = add_initializer(node.graph, name, rounded)
        node.replace_input_with(index, value)
        self._exact[value] = exact


@dataclass
class Rewrite:
    """One fold in the making. Reads see the writes before them; the graph changes only in `commit`."""

    weights: WeightStore
    nodes: list[ir.Node] = field(default_factory=list)  # those that the map passes or ends in
    absorbers: list[ir.Node] = field(default_factory=list)
    tensors: dict[Slot, Scaled] = field(default_factory=dict)
    quantized: dict[Slot, Quantized] = field(default_factory=dict)
    bypasses: dict[ir.Value, list[ir.Value]] = field(default_factory=dict)  # each becomes that sum
    rounded: dict[Slot, Rounded] = field(default_factory=dict)  # filled by `round`

    def read(self, node: ir.Node, index: int) -> Array:
        """Return a constant input of the node, in float64."""
        return self._exact(node, index).astype(np.float64)

    def shape(self, node: ir.Node, index: int) -> tuple[int, ...]:
        tensor = constant_tensor(node.inputs[index])  # This spares reading it.
        return self._exact(node, index).shape if tensor is None else tuple(tensor.shape.numpy())

    def read_bias(self, node: ir.Node) -> Array:
        """Return what the node adds to its result: zero if it has no bias, and for a Gemm `beta` times it."""
        if (node, BIAS) in self.tensors:
            return self.read(node, BIAS)
        return (
            np.zeros(())
            if input_of(node, BIAS) is None
            else self.read(node, BIAS) * attribute(node, "beta", 1.0)
        )

    def write(self, node: ir.Node, index: int, array: Array) -> None:
        self._set(node, index, Scaled(np.asarray(array)))

    def scale(self, node: ir.Node, index: int, factor: Array) -> None:
        """Multiply a constant input by `factor`, which broadcasts against it."""
        integers = self.quantized.get((node, index)) or quantized(node.inputs[index], self.weights.opsets)
        if integers:
            self.quantized[node, index] = integers.times(factor)
        else:
            self._set(node, index, self._exact(node, index).times(factor))

    def round(self) -> None:
        """Round the new weights, after the last write. Raises `CannotFold` if they do not fit their type."""
        for slot, exact in self.tensors.items():
            self.rounded[slot] = self.weights.rounded(exact, self._dtype(*slot))
        for (node, _), integers in self.quantized.items():
            integers.require_room_for(self.read_bias(node), node)

    def commit(self) -> None:
        biased = {}
        for (node, index), rounded in self.rounded.items():
            exact = self.tensors[node, index]
            if index != BIAS or operator(node) != "MatMul":
                self.weights.store((node, index), exact, rounded.array)
            elif rounded.array.any():
                add = self._insert_add(node)
                self.weights.store((add, 1), exact, rounded.array)
                biased[node.outputs[0]] = add.outputs[0]
            if index == BIAS:
                node.attributes.pop("beta", None)
        for slot, integers in self.quantized.items():
            integers.store(*slot, self.weights.names)
        for value, terms in self.bypasses.items():
            replace(value, self._insert_sum([biased.get(term, term) for term in terms], value))

    def _dtype(self, node: ir.Node, index: int) -> ir.DataType:
        """Return the input's type. A new bias takes that of the weights beside it."""
        values = filter(None, (input_of(node, each) for each in (index, 1, 0)))
        return next(filter(None, ((constant_tensor(value) or value).dtype for value in values)))

    def _exact(self, node: ir.Node, index: int) -> Scaled:
        return self.tensors.get((node, index)) or self.weights.read(node, index)

    def _set(self, node: ir.Node, index: int, exact: Scaled) -> None:
        if widened(input_of(node, index), self.weights.opsets) and not exact.saves_room:
            raise CannotFold(
                f"the weights of the {node.op_type} are stored in a narrower type than they are used in, "
                "and would lose accuracy or grow"
            )
        self.tensors[node, index] = exact

    def _insert_add(self, node: ir.Node) -> ir.Node:
        product = node.outputs[0]
        total = ir.Value(name=product.name, shape=product.shape, type=product.type)
        product.replace_all_uses_with(total, replace_graph_outputs=True)
        product.name = self.weights.names.new(f"{product.name}_unbiased")
        add = ir.node("Add", [product, None], outputs=[total], metadata_props=dict(node.metadata_props))
        node.append(add)
        return add

    def _insert_sum(self, terms: list[ir.Value], result: ir.Value) -> ir.Value:
        root = result.producer()
        assert root is not None
        total, *others = terms
        for number, other in enumerate(others, 1):
            name = self.weights.names.new(f"{result.name}_merged")
            is_full = number == len(others) or total.shape == result.shape  # A later term may broadcast it.
            output = ir.Value(name=name, type=result.type, shape=result.shape if is_full else None)
            add = ir.node("Add", [total, other], outputs=[output], metadata_props=dict(root.metadata_props))
            root.prepend(add)
            total = output
        return total
