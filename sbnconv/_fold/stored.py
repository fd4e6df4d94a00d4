"""Weights that a file stores in a narrower type than it uses them in. They take a fold without being rounded.

Behind a DequantizeLinear, as quantization-aware training leaves them, a layer's scale goes into the
quantization scales. Behind a Cast it is kept beside them, as a Mul that runtimes compute on loading.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from sbnconv._errors import CannotRun
from sbnconv._fold.affine import CannotFold, along
from sbnconv._onnx import (
    REARRANGING,
    Array,
    UniqueNames,
    add_initializer,
    attribute,
    constant_tensor,
    data_index,
    evaluate,
    operand,
    operator,
    remove_if_unused,
    widens_weights,
)

_PER_AXIS_OPSET = 13
_ONLY_MOVE_NUMBERS = (*REARRANGING, "Slice", "Split", "Gather")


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
        """Multiply in float64 and round once, without ever holding the whole product in float64."""
        if self.factor is None:
            return self.base.astype(dtype, order="C")
        product = np.empty(self.shape, dtype)
        np.multiply(self.base, self.factor, out=product, dtype=np.float64, casting="unsafe")
        return product


@dataclass(frozen=True)
class Quantized:
    """`(integers - zero_point) * scale`. The three arrays have equally many axes."""

    integers: Array
    zero_point: Array
    scale: Array

    def dequantized(self) -> Scaled:
        return Scaled(self.integers.astype(np.int64) - self.zero_point.astype(np.int64), self.scale)

    def times(self, factor: Array) -> "Quantized":
        """Multiply by a factor for each channel, or raise `CannotFold`."""
        scale = self.scale * factor
        others = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
        if len(others) < scale.ndim - 1:
            raise CannotFold("the weights are quantized along another axis than its channels")
        zero_point = np.broadcast_to(self.zero_point, scale.shape)
        integers, limits = self.integers.astype(np.int64), ml_dtypes.iinfo(self.integers.dtype)
        # Some runtimes take only positive scales, so the sign moves into the integers wherever they hold it.
        negated = 2 * zero_point.astype(np.int64) - integers
        fits = ((limits.min <= negated) & (negated <= limits.max)).all(others, keepdims=True)
        is_negated, is_dead = (scale < 0) & fits, np.abs(scale) < np.finfo(np.float32).smallest_normal
        integers = np.select([is_dead, is_negated], [zero_point.astype(np.int64), negated], integers)
        scale = np.select([is_dead, is_negated], [self.scale, -scale], scale)
        floats = ml_dtypes.finfo(self.scale.dtype)
        if not ((floats.smallest_normal <= abs(scale)) & (abs(scale) <= floats.max)).all():
            raise CannotFold(f"the quantization scales would not fit {floats.dtype.name}")
        return Quantized(integers.astype(self.integers.dtype), zero_point, scale.astype(self.scale.dtype))

    def require_room_for(self, bias: Array, node: ir.Node) -> None:
        """Refuse a bias that int32 cannot hold in steps of the input's scale times the weights'."""
        source = operand(node, 0).producer()
        step = constant_tensor(source.inputs[1]) if source and is_dequantized(node.inputs[0]) else None
        if step is None or step.size != 1 or bias.size not in (1, self.scale.size):
            return
        if (abs(bias.ravel()) >= 2.0**31 * abs(step.numpy().item() * self.scale.ravel().astype(float))).any():
            raise CannotFold("a channel is so faint that its bias would overflow an integer kernel")

    def store(self, node: ir.Node, index: int, names: UniqueNames) -> None:
        """Give the node a DequantizeLinear of its own. Other users of the old one keep it."""
        assert node.graph is not None
        old = operand(node, index)
        flat = (-1,) if self.scale.size > 1 else ()
        arrays = {
            "quantized": self.integers,
            "scale": self.scale.reshape(flat),
            "zero_point": np.array(self.zero_point).reshape(flat),
        }
        inputs = [add_initializer(node.graph, names.new(f"{old.name}_{k}"), a) for k, a in arrays.items()]
        new = ir.Value(name=names.new(f"{old.name}_folded"), type=old.type, shape=old.shape)
        axis = {"axis": int(np.argmax(self.scale.shape))}
        node.prepend(ir.node("DequantizeLinear", inputs, axis, outputs=[new]))
        node.replace_input_with(index, new)
        remove_if_unused([old])


def widened(value: ir.Value | None, opsets: Mapping[str, int]) -> Scaled | None:
    """Read the large weights that `value` is cast from, if there are any, with the factors that follow."""
    node = None if value is None else value.producer()
    if value is None or node is None:
        return None
    if widens_weights(node):
        return Scaled(_computed(operand(node, 0), {}))
    if operator(node) == "Transpose" and (inner := widened(node.inputs[0], opsets)):
        order = attribute(node, "perm")
        moved = Scaled(inner.base.transpose(order))
        return moved if inner.factor is None else moved.times(inner.factor.transpose(order))
    if operator(node) in _ONLY_MOVE_NUMBERS and (inner := widened(node.inputs[0], opsets)):
        with suppress(CannotRun):
            others = [_computed(each, opsets) if each else None for each in node.inputs[1:]]
            result = evaluate(node, [inner.astype(np.float32), *others], opsets)[node.outputs.index(value)]
            return Scaled(result.astype(inner.base.dtype)) if inner.factor is None else None
    if operator(node) == "Mul" and (index := data_index(node)) is not None:
        inner, factor = widened(node.inputs[index], opsets), _computed(operand(node, 1 - index), {})
        if inner and factor.ndim <= inner.base.ndim:
            return inner.times(np.array(factor, ndmin=inner.base.ndim))
    return None


def store_widened(
    weights: Scaled, dtype: ir.DataType, name: str, reader: ir.Node, names: UniqueNames
) -> ir.Value:
    """Write the nodes that `widened` reads, before `reader`, and return their result."""
    graph = reader.graph
    assert graph is not None
    base = add_initializer(graph, names.new(f"{name}_stored"), np.ascontiguousarray(weights.base))
    factor = add_initializer(graph, names.new(f"{name}_scale"), np.asarray(weights.factor, dtype.numpy()))
    cast, result = (ir.val(names.new(f"{name}_{suffix}"), dtype) for suffix in ("unscaled", "folded"))
    reader.prepend(ir.node("Cast", [base], {"to": int(dtype)}, outputs=[cast]))
    reader.prepend(ir.node("Mul", [cast, factor], outputs=[result]))
    return result


def is_dequantized(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    return node is not None and operator(node) == "DequantizeLinear"


def quantized(value: ir.Value | None, opsets: Mapping[str, int]) -> Quantized | None:
    """Read the stored integers that `value` is dequantized from, if there are any."""
    node = None if value is None else value.producer()
    if node is not None and operator(node) == "Transpose":  # as a linear layer is exported
        inner, order = quantized(node.inputs[0], opsets), attribute(node, "perm")
        return inner and Quantized(*(array.transpose(order) for array in vars(inner).values()))
    if node is None or not is_dequantized(value):
        return None
    try:
        integers, scale, *zero = (_computed(each, opsets) for each in filter(None, node.inputs))
    except CannotRun:
        return None
    if attribute(node, "block_size") or not ir.DataType.from_numpy(integers.dtype).is_integer():
        raise CannotFold("the weights are quantized in blocks or as floats")
    if opsets.get("", 0) < _PER_AXIS_OPSET:
        raise CannotFold(f"before opset {_PER_AXIS_OPSET}, quantized weights have no scale for each channel")
    if not integers.ndim:
        return None
    axis = attribute(node, "axis", 1) if scale.size > 1 else 0
    zero_point = zero[0] if zero else np.zeros(scale.shape, integers.dtype)
    return Quantized(integers, along(zero_point, axis, integers.ndim), along(scale, axis, integers.ndim))


def _computed(value: ir.Value, opsets: Mapping[str, int]) -> Array:
    """Compute a constant. torch stores the weights as floats, and quantizes them in the graph."""
    node, tensor = value.producer(), constant_tensor(value)
    if tensor is not None:
        return np.asarray(tensor.numpy())
    if node is None or operator(node) not in ("QuantizeLinear", "Clip"):
        raise CannotRun(f"{value.name} is not a constant")
    return evaluate(node, [_computed(v, opsets) if v else None for v in node.inputs], opsets)[0]
