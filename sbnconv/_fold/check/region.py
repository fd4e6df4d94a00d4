"""The nodes that one fold touches, and how to run them on their own.

They run in float32, one at a time, in onnxruntime. Nothing here knows how a fold works.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._errors import CannotRun
from sbnconv._fold.check.arguments import is_argument, reshaped, stand_ins
from sbnconv._fold.rewrite import Rewrite
from sbnconv._onnx import WEIGHTED, Evaluator, constant_tensor, input_of, is_constant, operator, readers

_AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean")
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Probe:
    """Numbers for each input of a region, and the sizes that were chosen for its open axes."""

    arrays: Mapping[ir.Value, Array]
    sizes: Mapping[str, int]


class Region:
    """Made before the rewrite is committed, and still valid afterwards."""

    def __init__(self, rewrite: Rewrite, evaluator: Evaluator) -> None:
        self.rewrite = rewrite
        self.evaluator = evaluator
        self.nodes = dict.fromkeys(rewrite.nodes)
        self.inputs: dict[ir.Value, None] = {}
        # An end is known by what reads it, so that it is looked up anew once the graph has changed.
        self._readers: list[tuple[ir.Node, int]] = []
        self._graph_outputs: list[tuple[ir.Graph, int]] = []
        for node in self.nodes:
            for index, value in enumerate(node.inputs):
                is_data = value is not None and not is_constant(value) and not is_argument(node, index)
                if value is not None and is_data and value.producer() not in self.nodes:
                    self.inputs[value] = None
            for value in node.outputs:
                self._readers += [slot for slot in readers(value) if slot[0] not in self.nodes][:1]
                if value.is_graph_output() and value.graph is not None:
                    self._graph_outputs.append((value.graph, value.graph.outputs.index(value)))

    def ends(self) -> list[ir.Value]:
        """What the rest of the graph now takes from the region."""
        read = [node.inputs[index] for node, index in self._readers]
        return [*filter(None, read), *(graph.outputs[index] for graph, index in self._graph_outputs)]


@dataclass
class Run:
    """One run of a region, as it stands in the graph. Subclasses change what it computes with."""

    region: Region
    probe: Probe
    longest_average: int = 1
    _arrays: dict[ir.Value, Array] = field(default_factory=dict)

    def results(self, values: Sequence[ir.Value]) -> list[Array]:
        """Raises `CannotRun`."""
        pending = list(values)
        while pending:
            value = pending[-1]
            missing = [] if value in self._arrays else self._try(value)
            if missing:
                pending += missing
            else:
                pending.pop()
        return [self._arrays[value] for value in values]

    def adjust(self, array: Array) -> Array:
        """Applied to every input, weight and result."""
        return array

    def terms(self, value: ir.Value) -> Sequence[ir.Value]:
        """The values whose sum stands in for `value`, if any do."""
        return ()

    def weights(self, node: ir.Node, index: int) -> Array | None:
        value = input_of(node, index)
        tensor = constant_tensor(value)
        if tensor is None:
            return None
        if not tensor.dtype.is_floating_point() or is_argument(node, index):
            return np.asarray(tensor.numpy())
        # The rounding of half precision would hide small faults. It is judged apart.
        exact = self.region.rewrite.weights.exact(value) if tensor.dtype.bitwidth < 32 else None
        return self.adjust(
            np.asarray(tensor.numpy(), np.float32) if exact is None else exact.astype(np.float32)
        )

    def count_inputs(self, node: ir.Node) -> int:
        return len(node.inputs)

    def evaluate(
        self, node: ir.Node, arrays: list[Array | None], changes: Sequence[ir.Attr] = ()
    ) -> list[Array]:
        data = arrays[0]
        assert data is not None
        if operator(node) == "Cast":  # Folds pass only those between floats.
            return [data]
        if operator(node) in _RESHAPES and len(arrays) > 1 and arrays[1] is None:
            return [reshaped(data, node.outputs[0], self.probe.sizes)]
        results = self.region.evaluator.run(node, stand_ins(node, arrays, self.probe.sizes), changes)
        if operator(node) in _AVERAGES:
            self.longest_average = max(self.longest_average, math.ceil(data.size / max(results[0].size, 1)))
        return results

    def _try(self, value: ir.Value) -> list[ir.Value]:
        """Compute `value`, or return what is needed first."""
        node, tensor = value.producer(), constant_tensor(value)
        if value in self.probe.arrays:
            self._arrays[value] = self.adjust(self.probe.arrays[value])
        elif tensor is not None:
            self._arrays[value] = self.adjust(np.asarray(tensor.numpy(), np.float32))
        elif terms := self.terms(value):
            if missing := [term for term in terms if term not in self._arrays]:
                return missing
            self._arrays[value] = np.asarray(sum(self._arrays[term] for term in terms))
        elif node is None:
            raise CannotRun(f"the nodes now depend on {value.name}")
        else:
            return self._try_node(node)
        return []

    def _try_node(self, node: ir.Node) -> list[ir.Value]:
        data = {
            index: value
            for index, value in enumerate(node.inputs)
            if value is not None and not is_argument(node, index) and not is_constant(value)
        }
        if missing := [value for value in data.values() if value not in self._arrays]:
            return missing
        arrays = [
            self._arrays[data[index]] if index in data else self.weights(node, index)
            for index in range(self.count_inputs(node))
        ]
        for value, array in zip(node.outputs, self.evaluate(node, arrays), strict=False):
            self._arrays[value] = self.adjust(array) if array.dtype.kind == "f" else array
        return []


@dataclass
class NoisyRun(Run):
    """Moves every number by one unit in its last place, to show how far rounding can move the results."""

    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def adjust(self, array: Array) -> Array:
        signs = self.random.integers(0, 2, array.shape, np.int8) * 2 - 1
        return np.asarray(array * (1 + signs * np.finfo(np.float32).eps), np.float32)

    def weights(self, node: ir.Node, index: int) -> Array | None:
        if operator(node) in WEIGHTED and index < 2:  # Moving what they multiply does as much, for less.
            return Run(self.region, self.probe).weights(node, index)
        return super().weights(node, index)


@dataclass
class RoundedRun(Run):
    """Rounds every number to `dtype`, as hardware that computes in that type does."""

    dtype: ir.DataType = ir.DataType.FLOAT

    def adjust(self, array: Array) -> Array:
        return array.astype(self.dtype.numpy(), copy=False).astype(np.float32, copy=False)


@dataclass
class PlannedRun(RoundedRun):
    """The region as it will be once the rewrite is committed, with its new weights exact or rounded."""

    is_exact: bool = False

    def terms(self, value: ir.Value) -> Sequence[ir.Value]:
        return self.region.rewrite.bypasses.get(value, ())

    def count_inputs(self, node: ir.Node) -> int:
        written = (index + 1 for each, index in self.region.rewrite.tensors if each is node)
        return max([len(node.inputs), *written])

    def weights(self, node: ir.Node, index: int) -> Array | None:
        rewrite = self.region.rewrite
        if (node, index) not in rewrite.tensors:
            return super().weights(node, index)
        if self.is_exact:
            return rewrite.tensors[node, index].astype(np.float32)
        return self.adjust(rewrite.rounded[node, index].array)

    def evaluate(
        self, node: ir.Node, arrays: list[Array | None], changes: Sequence[ir.Attr] = ()
    ) -> list[Array]:
        rewrite = self.region.rewrite
        changes = [
            ir.AttrFloat32(name, new) for (each, name), new in rewrite.attributes.items() if each is node
        ]
        results = super().evaluate(node, arrays, changes)
        if node in rewrite.added_biases:
            return [self.adjust(results[0]) + self.adjust(rewrite.added_biases[node])]
        return results
