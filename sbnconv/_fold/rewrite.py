"""Changes to weights are collected first, so that a fold happens whole or not at all."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._fold.affine import CannotFold
from sbnconv._onnx import UniqueNames, constant_tensor, input_of, remove_if_unused, to_float64

Slot = tuple[ir.Node, int]


class WeightStore:
    """The weights that the folds of one model have written so far."""

    def __init__(self, model: ir.Model) -> None:
        # A later fold into the same weights starts from these, so that they are rounded only once.
        self.unrounded: dict[ir.Value, Array] = {}
        self.names = UniqueNames(model)

    def release(self, node: ir.Node) -> None:
        """For a node that no later fold can reach. Its float64 copies are twice the size of its weights."""
        for value in filter(None, node.inputs):
            self.unrounded.pop(value, None)

    def store(self, slot: Slot, exact: Array, rounded: Array) -> None:
        """Give the node a tensor of its own. Other users of the old one keep it as it was."""
        node, index = slot
        assert node.graph is not None
        old = input_of(node, index)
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
            self.unrounded.pop(old, None)
        tensor = ir.tensor(rounded, name=name)
        value = ir.val(name, tensor.dtype, ir.Shape(rounded.shape), const_value=tensor)
        node.graph.register_initializer(value)
        node.replace_input_with(index, value)
        self.unrounded[value] = exact


@dataclass
class Rewrite:
    """One fold in the making. Reads see the writes before them; the graph changes only in `commit`."""

    weights: WeightStore
    absorbers: list[ir.Node] = field(default_factory=list)
    _tensors: dict[Slot, Array] = field(default_factory=dict)
    _added_biases: dict[ir.Node, Array] = field(default_factory=dict)
    _attributes: dict[tuple[ir.Node, str], float] = field(default_factory=dict)

    def read(self, node: ir.Node, index: int) -> Array:
        if (node, index) in self._tensors:
            return self._tensors[node, index]
        value = input_of(node, index)
        if value in self.weights.unrounded:
            return self.weights.unrounded[value]
        tensor = constant_tensor(value)
        if tensor is not None:
            return to_float64(tensor)
        if value is not None and value.is_initializer():
            raise CannotFold(f"{value.name} is an input that a caller can override")
        raise CannotFold(f"the weights of the {node.op_type} are computed at run time")

    def read_bias(self, node: ir.Node, index: int) -> Array:
        """Like `read`, for an input that may be left out."""
        absent = input_of(node, index) is None and (node, index) not in self._tensors
        return np.zeros(()) if absent else self.read(node, index)

    def write(self, node: ir.Node, index: int, array: Array) -> None:
        self._tensors[node, index] = array

    def read_attribute(self, node: ir.Node, name: str, default: float) -> float:
        return self._attributes.get((node, name), node.attributes.get_float(name, default))

    def write_attribute(self, node: ir.Node, name: str, number: float) -> None:
        self._attributes[node, name] = number

    def add_bias_after(self, node: ir.Node, bias: Array) -> None:
        """For an operator that has no bias input."""
        self._added_biases[node] = self._added_biases.get(node, 0) + bias

    def commit(self) -> None:
        """Apply the rewrite, or raise `CannotFold` and change nothing."""
        rounded = {slot: _rounded(array, self._dtype(*slot)) for slot, array in self._tensors.items()}
        biases = {node: _rounded(bias, self._dtype(node, 2)) for node, bias in self._added_biases.items()}
        for slot, array in rounded.items():
            self.weights.store(slot, self._tensors[slot], array)
        for node, bias in biases.items():
            if bias.any():
                self.weights.store((self._insert_add(node), 1), self._added_biases[node], bias)
        for (node, name), number in self._attributes.items():
            node.attributes[name] = ir.AttrFloat32(name, number)

    def _dtype(self, node: ir.Node, index: int) -> ir.DataType:
        """A new bias takes the type of the weights beside it."""
        tensors = (constant_tensor(input_of(node, each)) for each in (index, 1, 0))
        return next(tensor.dtype for tensor in tensors if tensor is not None)

    def _insert_add(self, node: ir.Node) -> ir.Node:
        product = node.outputs[0]
        total = ir.Value(name=product.name, shape=product.shape, type=product.type)
        product.replace_all_uses_with(total, replace_graph_outputs=True)
        product.name = self.weights.names.new(f"{product.name}_unbiased")
        add = ir.node("Add", [product, None], outputs=[total], metadata_props=dict(node.metadata_props))
        node.append(add)
        return add


def _rounded(exact: Array, dtype: ir.DataType) -> Array:
    kind = dtype.numpy()
    rounded = exact.astype(kind, order="C")
    largest = np.maximum(float(rounded.max(initial=0)), -float(rounded.min(initial=0)))
    if not np.isfinite(largest):
        overflowed = np.isfinite(exact).all()
        raise CannotFold(
            f"the folded weights would overflow {kind.name}" if overflowed else "the weights are not finite"
        )
    # Single dead channels may underflow. When even the largest weight does, all have lost digits.
    if exact.ndim > 1 and largest < float(ml_dtypes.finfo(kind).smallest_normal) and exact.any():
        raise CannotFold(f"the folded weights would underflow {kind.name}")
    return rounded
