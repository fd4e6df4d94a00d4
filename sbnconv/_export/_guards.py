"""Finds the batch sizes at which a traced model may take another path.

torch.export records each test of a size, such as `batch % 8 == 0`. The ONNX exporter drops them.
"""

from collections.abc import Collection
from typing import Any

import torch

# Every size up to this is tried against each condition. Larger ones only if the condition names them.
SMALL_BATCH = 16


def excluded_batch_sizes(program: torch.export.ExportedProgram, symbols: Collection[str]) -> list[int]:
    """For each condition on the batch, which `symbols` stand for, the least size from 2 that breaks it."""
    inputs = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes: list[Any] = [
        size for tensor in inputs if isinstance(tensor, torch.Tensor) for size in tensor.shape
    ]
    environment: Any = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if environment is None:
        return []
    deferred = (each for group in environment.deferred_runtime_asserts.values() for each in group)
    found = set()
    for condition in {each.expr for each in (*environment.guards, *deferred)}:
        if not condition.free_symbols or any(str(each) not in symbols for each in condition.free_symbols):
            continue
        named = {int(atom) for atom in condition.atoms() if atom.is_Integer and atom > SMALL_BATCH}
        for size in (*range(2, SMALL_BATCH + 1), *sorted(named)):
            try:
                holds = bool(condition.subs(dict.fromkeys(condition.free_symbols, size)))
            except (ArithmeticError, AssertionError, TypeError):  # It has no value at this size.
                continue
            if not holds:
                found.add(size)
                break
    return sorted(found)
