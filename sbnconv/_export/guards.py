"""Finds the batch sizes at which a traced model may take another path.

torch.export records each test of a size, such as `batch % 8 == 0`. The ONNX exporter drops them.
"""

import copy
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.export import ExportedProgram

from sbnconv._data import Examples
from sbnconv._run import Arguments
from sbnconv._torch_compat import input_guards, pytree, size_conditions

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


def obstacle_in_program(program: ExportedProgram, arguments: Arguments, examples: Examples) -> str | None:
    """Why a saved program's batch must be fixed, if it must. The program has run on `examples`.

    A program refuses the sizes at which its code would have taken another path, but an ONNX file would
    answer. Saving keeps those conditions only as a function, which is tried here at each size.
    """
    if not any(examples.batched):
        return None
    if not program.example_inputs:  # torch needs them to build the function.
        program = copy.copy(program)
        program.example_inputs = arguments.call_with(examples.arrays)
    check = input_guards(program)
    if check is None:
        return "torch does not tell at which other sizes the program is right"
    for size in range(2, _AMPLE_BATCH):
        hollow = (
            torch.empty((size, *array.shape[1:]) if batched else array.shape, device="meta")
            for array, batched in zip(examples.arrays, examples.batched, strict=True)
        )
        try:
            check(*pytree.tree_leaves(arguments.call_with_tensors(hollow)))
        except (AssertionError, ArithmeticError):
            return f"the program holds only one path through code that takes another at batch size {size}"
    return None


def _inputs(program: ExportedProgram) -> list[torch.Tensor]:
    nodes = program.graph.find_nodes(op="placeholder")
    values = (node.meta.get("val") for node in nodes if node.name in program.graph_signature.user_inputs)
    return [value for value in values if isinstance(value, torch.Tensor)]


def _batch_symbols(program: ExportedProgram, batched: Sequence[bool]) -> set[str]:
    return {str(tensor.shape[0]) for tensor, marked in zip(_inputs(program), batched, strict=True) if marked}


def _excluded_batch_sizes(program: ExportedProgram, symbols: Collection[str]) -> list[int]:
    """For each condition on the batch, which `symbols` stand for, the least size from 2 that breaks it."""
    every: list[object] = [size for tensor in _inputs(program) for size in tensor.shape]
    sizes = [size for size in every if isinstance(size, torch.SymInt)]
    found = set()
    for condition in size_conditions(sizes[0]) if sizes else ():
        mentioned = {str(symbol) for symbol in condition.free_symbols}
        if mentioned and mentioned <= set(symbols) and (size := _least_excluded(condition)) is not None:
            found.add(size)
    return sorted(found)


def _least_excluded(condition: Any) -> int | None:
    named = {int(atom) for atom in condition.atoms() if atom.is_Integer and atom > _SMALL_BATCH}
    for size in (*range(2, _SMALL_BATCH + 1), *sorted(named)):
        with suppress(ArithmeticError, AssertionError, TypeError):  # It has no value at this size.
            if not condition.subs(dict.fromkeys(condition.free_symbols, size)):
                return size
    return None
