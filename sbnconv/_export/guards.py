"""Finds the batch sizes at which a traced model may take another path.

torch.export records each test of a size, such as `batch % 8 == 0`. The ONNX exporter drops them.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from sbnconv._data import Examples
from sbnconv._run import Arguments
from sbnconv._torch_compat import pytree

# Every size up to this is tried against each condition. Larger ones only if the condition names them.
_SMALL_BATCH = 16
# Below this a bound on the batch comes from the model's code; above it, from limits of torch's kernels.
_AMPLE_BATCH = 1024


def batch_sizes_to_test(program: ExportedProgram, batched: Sequence[bool]) -> list[int] | None:
    """Where a program that was just captured needs tests of its own. None if tests cannot settle it."""
    symbols = _batch_symbols(program, batched)
    doubtful = [size for size in _excluded_batch_sizes(program, symbols) if size < _AMPLE_BATCH]
    if (
        not all(symbol.isidentifier() for symbol in symbols)
        or batch_limit(program, batched) is not None
        or any(size > _SMALL_BATCH for size in doubtful)  # A test at that size could exhaust the memory.
    ):
        return None
    return doubtful


def batch_limit(program: ExportedProgram, batched: Sequence[bool]) -> int | None:
    """The largest batch that the program was captured for, if a user could reach it."""
    symbols = _batch_symbols(program, batched)
    limits = (bound.upper for symbol, bound in program.range_constraints.items() if str(symbol) in symbols)
    return min((int(limit) for limit in limits if limit < _AMPLE_BATCH), default=None)


def refused_batch_size(program: ExportedProgram, arguments: Arguments, examples: Examples) -> int | None:
    """The least size from 2 at which the code behind a saved program would have taken another path.

    Saving keeps the conditions only as code, which the program runs on its inputs before anything else.
    """
    unbounded = copy.copy(program)
    unbounded._range_constraints = {}  # A range that its author declared is no test in the code.
    check = getattr(unbounded.module(), "_guards_fn", None)
    if check is None or not any(examples.batched):
        return None
    for size in range(2, _AMPLE_BATCH):
        hollow = (
            torch.empty((size, *array.shape[1:]) if batched else array.shape, device="meta")
            for array, batched in zip(examples.arrays, examples.batched, strict=True)
        )
        try:
            check(*pytree.tree_leaves(arguments.call_with_tensors(hollow)))
        except (AssertionError, ArithmeticError):
            return size
    return None


def _inputs(program: ExportedProgram) -> list[torch.Tensor]:
    nodes = program.graph.find_nodes(op="placeholder")
    values = (node.meta.get("val") for node in nodes if node.name in program.graph_signature.user_inputs)
    return [value for value in values if isinstance(value, torch.Tensor)]


def _batch_symbols(program: ExportedProgram, batched: Sequence[bool]) -> set[str]:
    return {str(tensor.shape[0]) for tensor, marked in zip(_inputs(program), batched, strict=True) if marked}


def _excluded_batch_sizes(program: ExportedProgram, symbols: Collection[str]) -> list[int]:
    """For each condition on the batch, which `symbols` stand for, the least size from 2 that breaks it."""
    sizes: list[Any] = [size for tensor in _inputs(program) for size in tensor.shape]
    environment: Any = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if environment is None:
        return []
    deferred = (each for group in environment.deferred_runtime_asserts.values() for each in group)
    found = set()
    for condition in {each.expr for each in (*environment.guards, *deferred)}:
        if not condition.free_symbols or any(str(each) not in symbols for each in condition.free_symbols):
            continue
        named = {int(atom) for atom in condition.atoms() if atom.is_Integer and atom > _SMALL_BATCH}
        for size in (*range(2, _SMALL_BATCH + 1), *sorted(named)):
            try:
                holds = bool(condition.subs(dict.fromkeys(condition.free_symbols, size)))
            except (ArithmeticError, AssertionError, TypeError):  # It has no value at this size.
                continue
            if not holds:
                found.add(size)
                break
    return sorted(found)
