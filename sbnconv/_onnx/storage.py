"""Weights that a file stores in a narrow type, such as float16, and casts before it uses them.

To fold into them, the Cast is computed like any constant. The result remembers where it came from, and is
stored that way again at the end. Rounding a folded weight to float16 would cost a float32 graph three digits,
so a fold's scale is kept beside the weights instead, as a Mul that runtimes compute once, when they load it.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from sbnconv._onnx.graph import Array, add_initializer, remove_if_unused
from sbnconv._onnx.names import UniqueNames

# A tensor of at most this many numbers is not worth keeping narrow once it changes.
_FEW_NUMBERS = 1024
_KEY = "sbnconv.storage"


@dataclass(frozen=True)
class Scaled:
    """`base * factor`, not yet multiplied out. The factor broadcasts against the base."""

    base: Array
    factor: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.base.shape, np.shape(1 if self.factor is None else self.factor))

    @property
    def saves_room(self) -> bool:
        """Whether the two parts are clearly smaller than their product in float32."""
        small_factor = self.factor is None or self.factor.size * 4 <= self.base.size
        return self.base.itemsize <= 2 and small_factor

    def times(self, factor: Array) -> "Scaled":
        factor = np.asarray(factor, np.float64)
        return Scaled(self.base, factor if self.factor is None else self.factor * factor)

    def astype(self, dtype: DTypeLike) -> Array:
        """A new array: the product in float64, rounded once, without ever holding all of it in float64."""
        if self.factor is None:
            return self.base.astype(dtype, order="C")
        product = np.empty(self.shape, dtype)
        np.multiply(self.base, self.factor, out=product, dtype=np.float64, casting="unsafe")
        return product


def storage_of(value: ir.Value | None) -> Scaled | None:
    """How a constant is to be stored, if that is in a narrower type than its own."""
    storage = None if value is None else value.meta.get(_KEY)
    return storage if isinstance(storage, Scaled) else None


def set_storage(value: ir.Value, storage: Scaled | None) -> None:
    value.meta[_KEY] = storage


def is_large_and_narrow(value: ir.Value | None) -> bool:
    storage = storage_of(value)
    return storage is not None and storage.base.size > _FEW_NUMBERS


def restore_storage(model: ir.Model) -> None:
    names = UniqueNames(model)
    for graph in model.graphs():
        for value in list(graph.initializers.values()):
            storage = storage_of(value)
            if storage is not None and value.uses() and not value.is_graph_output():
                _restore(value, storage, graph, names)


def _restore(value: ir.Value, storage: Scaled, graph: ir.Graph, names: UniqueNames) -> None:
    assert value.dtype is not None

    def initializer(suffix: str, array: Array) -> ir.Value:
        return add_initializer(graph, names.new(f"{value.name}_{suffix}"), array)

    nodes = [ir.node("Cast", [initializer("stored", storage.base)], {"to": int(value.dtype)})]
    if storage.factor is not None:
        nodes[0].outputs[0].name = names.new(f"{value.name}_unscaled")
        factor = initializer("scale", storage.factor.astype(value.dtype.numpy()))
        nodes.append(ir.node("Mul", [nodes[0].outputs[0], factor]))
    result = nodes[-1].outputs[0]
    result.name, result.type, result.shape = value.name, value.type, value.shape
    value.replace_all_uses_with(result)
    remove_if_unused([value])
    graph.insert_before(graph[0], nodes)
