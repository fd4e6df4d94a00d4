"""Finds where a traced graph first departs from its model, by comparing the values inside both.

A value of the graph is confirmed if torch computed a like one. That needs no map from operators to nodes,
so it serves both exporters, TorchScript and saved programs alike.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from sbnconv._errors import CannotRun
from sbnconv._export.original import Original
from sbnconv._export.pipeline import TracedWrongly, running
from sbnconv._onnx import module_path, operator
from sbnconv._progress import task
from sbnconv._runtime import Batch
from sbnconv._runtime.drift import Array
from sbnconv._runtime.torch_runner import to_array
from sbnconv._torch_compat import DispatchMode, pytree

_MAX_COMPARED = 2**14  # elements of one value
_MAX_BYTES = 2**29  # of the values that one run of the graph keeps
# An error is a fault if it is this many times the largest of the values before it, or of the last digit.
_JUMP = 16
_ONLY_SIZES = ("Shape", "Size")


def blame_tracing(original: Original, error: TracedWrongly) -> str:
    """Say that the graph differed before any fold, and at which module and operator if it runs."""
    cause = "The cause is tracing: the graph differs before any fold"
    nodes = _nodes_that_compute(error.model)
    if error.verdict.case is not None and nodes:
        with suppress(CannotRun), task("Comparing the values inside the graph"):
            node = _first_difference(original, error.model, nodes, error.verdict.case.inputs)
            cause += f", first {_place(node)}" if node else f", in what follows the step {_place(nodes[-1])}"
    return f"{cause}. Look for code that takes another path during export, or write that step another way"


def _first_difference(
    original: Original, model: ir.Model, nodes: list[ir.Node], batch: Batch
) -> ir.Node | None:
    with _Results() as results:
        original.trial(batch)
    confirmed, suspects, noise = set(), [], 0.0
    for node, array in _values(model, nodes, batch, math.ceil(results.bytes / _MAX_BYTES)):
        if (error := results.nearest(array)) is None:
            continue
        if error > _JUMP * max(noise, np.finfo(array.dtype).eps if array.dtype.kind == "f" else 0):
            suspects.append(node)
        elif array.size == 1 or (array != array.flat[0]).any():
            confirmed.add(node)
            noise = max(noise, error)
    # One operator of torch's may be several nodes, of which only the last has a counterpart.
    for node in reversed(nodes):
        if any(after in confirmed and module_path(after) == module_path(node) for after in node.successors()):
            confirmed.add(node)
    return next((node for node in suspects if node not in confirmed), None)


class _Results(DispatchMode):
    """Keeps a sample of every tensor that torch computes, by its number of elements."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 1
        self._samples: dict[int, list[Array]] = defaultdict(list)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta:
                self.bytes += leaf.nbytes
                self._samples[leaf.numel()].append(_sample(to_array(leaf)))
        return result

    def nearest(self, array: Array) -> float | None:
        """Measure the relative error against the most like result. None if there is none of that size."""
        if not array.size or not self._samples[array.size]:
            return None
        sample = _sample(array)
        with np.errstate(all="ignore"):
            scale = np.abs(sample).max(where=np.isfinite(sample), initial=np.finfo(np.float32).tiny)
            others = (other for other in self._samples[array.size] if other.shape == sample.shape)
            errors = [np.where(sample == other, 0, np.abs(sample - other)).max() for other in others]
            return float(np.nan_to_num(errors, nan=np.inf).min(initial=np.inf) / scale)


def _sample(array: Array) -> Array:
    step = array.size // _MAX_COMPARED | 1  # Odd, so that it does not keep to a few columns.
    return array.flat[::step].astype(np.float32)


def _nodes_that_compute(model: ir.Model) -> list[ir.Node]:
    """List the nodes whose first result follows from the inputs' values."""
    varying, nodes = set(model.graph.inputs), []
    for node in model.graph:
        if operator(node) not in _ONLY_SIZES and not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            nodes.append(node)
    return nodes


def _values(
    model: ir.Model, nodes: list[ir.Node], batch: Batch, runs: int
) -> Iterator[tuple[ir.Node, Array]]:
    """Run the graph that many times, each with the results of some of `nodes` as its outputs."""
    step = max(math.ceil(len(nodes) / runs), 1)
    for start in range(0, len(nodes), step):
        probe, part = model.clone(), nodes[start : start + step]
        copies = dict(zip(model.graph, probe.graph, strict=True))
        probe.graph.outputs[:] = [copies[node].outputs[0] for node in part]
        ir.passes.common.RemoveUnusedNodesPass()(probe)
        with running(probe) as graph:
            yield from zip(part, graph.run(batch).values(), strict=True)


def _place(node: ir.Node) -> str:
    path = module_path(node)
    return f"in {f'the module {path}' if path else 'the forward of the model itself'}, at {node.op_type}"
