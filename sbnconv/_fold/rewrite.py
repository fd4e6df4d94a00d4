"""Changes to the graph are collected first, so that a fold happens whole or not at all."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._fold.affine import CannotFold
from sbnconv._fold.weights import Rounded, Slot, WeightStore
from sbnconv._onnx import Scaled, constant_tensor, input_of, is_large_and_narrow, replace


@dataclass
class Rewrite:
    """One fold in the making. Reads see the writes before them; the graph changes only in `commit`."""

    weights: WeightStore
    nodes: list[ir.Node] = field(default_factory=list)  # all that it removes, passes or changes
    absorbers: list[ir.Node] = field(default_factory=list)
    tensors: dict[Slot, Scaled] = field(default_factory=dict)
    added_biases: dict[ir.Node, Array] = field(default_factory=dict)
    attributes: dict[tuple[ir.Node, str], float] = field(default_factory=dict)
    bypasses: dict[ir.Value, list[ir.Value]] = field(default_factory=dict)
    rounded: dict[Slot, Rounded] = field(default_factory=dict)  # filled by `round`
    rounded_biases: dict[ir.Node, Rounded] = field(default_factory=dict)

    def read(self, node: ir.Node, index: int) -> Array:
        """A constant input of the node, in float64."""
        return self._exact(node, index).astype(np.float64)

    def shape(self, node: ir.Node, index: int) -> tuple[int, ...]:
        return self._exact(node, index).shape

    def read_bias(self, node: ir.Node, index: int) -> Array:
        """Like `read`, for an input that may be left out."""
        absent = input_of(node, index) is None and (node, index) not in self.tensors
        return np.zeros(()) if absent else self.read(node, index)

    def write(self, node: ir.Node, index: int, array: Array) -> None:
        self._set(node, index, Scaled(np.asarray(array)))

    def scale(self, node: ir.Node, index: int, factor: Array) -> None:
        """Multiply a constant input by `factor`, which broadcasts against it."""
        self._set(node, index, self._exact(node, index).times(factor))

    def read_attribute(self, node: ir.Node, name: str, default: float) -> float:
        return self.attributes.get((node, name), node.attributes.get_float(name, default))

    def write_attribute(self, node: ir.Node, name: str, number: float) -> None:
        self.attributes[node, name] = number

    def add_bias_after(self, node: ir.Node, bias: Array) -> None:
        """For an operator that has no bias input."""
        self.added_biases[node] = self.added_biases.get(node, 0) + bias

    def bypass(self, value: ir.Value, terms: list[ir.Value]) -> None:
        """Whatever reads `value` will read the sum of `terms` instead."""
        self.bypasses[value] = terms

    def round(self) -> None:
        """Call after the last write. Raises `CannotFold` if the new weights do not fit their type."""
        for slot, exact in self.tensors.items():
            self.rounded[slot] = self.weights.rounded(exact, self.dtype(*slot))
        for node, bias in self.added_biases.items():
            self.rounded_biases[node] = self.weights.rounded(Scaled(bias), self.dtype(node, 2))

    def commit(self) -> None:
        for slot, rounded in self.rounded.items():
            self.weights.store(slot, self.tensors[slot], rounded.array)
        biased = {}
        for node, rounded in self.rounded_biases.items():
            if rounded.array.any():
                add = self._insert_add(node)
                self.weights.store((add, 1), Scaled(self.added_biases[node]), rounded.array)
                biased[node.outputs[0]] = add.outputs[0]
        for (node, name), number in self.attributes.items():
            node.attributes[name] = ir.AttrFloat32(name, number)
        for value, terms in self.bypasses.items():
            replace(value, self._insert_sum([biased.get(term, term) for term in terms], value))

    def dtype(self, node: ir.Node, index: int) -> ir.DataType:
        """A new bias takes the type of the weights beside it."""
        tensors = (constant_tensor(input_of(node, each)) for each in (index, 1, 0))
        return next(tensor.dtype for tensor in tensors if tensor is not None)

    def _exact(self, node: ir.Node, index: int) -> Scaled:
        value = input_of(node, index)
        exact = self.tensors.get((node, index)) or self.weights.exact(value)
        if exact is not None:
            return exact
        if value is not None and value.is_initializer():
            raise CannotFold(f"{value.name} is an input that a caller can override")
        raise CannotFold(f"the weights of the {node.op_type} are computed at run time")

    def _set(self, node: ir.Node, index: int, exact: Scaled) -> None:
        if is_large_and_narrow(input_of(node, index)) and not exact.saves_room:
            raise CannotFold(
                f"the weights of the {node.op_type} are stored in a narrower type than they are used in, "
                "and would lose accuracy or grow"
            )
        self.nodes.append(node)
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
