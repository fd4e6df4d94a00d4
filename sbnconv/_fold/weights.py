"""The weights that folds write: held exactly while the pass runs, and rounded once for the graph."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._fold.affine import CannotFold
from sbnconv._onnx import (
    Scaled,
    UniqueNames,
    constant_tensor,
    input_of,
    is_large_and_narrow,
    remove_if_unused,
    set_storage,
    storage_of,
)

Slot = tuple[ir.Node, int]  # one input of one node


@dataclass(frozen=True)
class Rounded:
    array: Array
    was_flushed: bool  # some numbers were subnormal, and are now zero


class WeightStore:
    """The weights of one model. `precision` is the type that its file will have, if that is to change."""

    def __init__(self, model: ir.Model, precision: ir.DataType | None) -> None:
        self.names = UniqueNames(model)
        self._precision = precision
        # A later fold into the same weights starts from these, so that they are rounded only once.
        self._exact: dict[ir.Value, Scaled] = {}

    def exact(self, value: ir.Value | None) -> Scaled | None:
        """What a constant holds, before any rounding by a fold."""
        if value in self._exact:
            return self._exact[value]
        tensor = constant_tensor(value)
        return None if tensor is None else storage_of(value) or Scaled(np.asarray(tensor.numpy()))

    def type_in_file(self, dtype: ir.DataType) -> ir.DataType:
        return (
            dtype
            if self._precision is None or dtype.bitwidth <= self._precision.bitwidth
            else self._precision
        )

    def rounded(self, exact: Scaled, dtype: ir.DataType) -> Rounded:
        """Raises `CannotFold` if the file's type cannot hold the numbers."""
        array = exact.astype(dtype.numpy())
        sizes = np.abs(array)
        largest = float(sizes.max(initial=0))
        kind = self.type_in_file(dtype).numpy()
        limits = ml_dtypes.finfo(kind)
        if not largest <= float(limits.max):
            if not np.isfinite(exact.astype(np.float64)).all():
                raise CannotFold("the weights are not finite")
            raise CannotFold(f"the folded weights would overflow {kind.name}")
        # Single dead channels may underflow. When even the largest weight does, all have lost digits.
        if array.ndim > 1 and largest < float(limits.smallest_normal) and exact.astype(np.float64).any():
            raise CannotFold(f"the folded weights would underflow {kind.name}")
        # CPUs are many times slower on subnormal numbers. Those of float16 reach up to 6e-5, where the faint
        # channels of a trained layer lie, and are ordinary numbers in the float32 that CPUs compute in.
        if dtype == ir.DataType.FLOAT16:
            return Rounded(array, was_flushed=False)
        subnormal = sizes < ml_dtypes.finfo(array.dtype).smallest_normal
        was_flushed = bool(sizes[subnormal].any())
        if was_flushed:
            array[subnormal] = 0
        return Rounded(array, was_flushed)

    def store(self, slot: Slot, exact: Scaled, rounded: Array) -> None:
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
            self._exact.pop(old, None)
        tensor = ir.tensor(rounded, name=name)
        value = ir.val(name, tensor.dtype, ir.Shape(rounded.shape), const_value=tensor)
        if is_large_and_narrow(old):
            set_storage(value, exact)
        node.graph.register_initializer(value)
        node.replace_input_with(index, value)
        self._exact[value] = exact
