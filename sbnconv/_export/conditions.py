"""The tests that a model's code makes of its input's sizes, and the sizes that fail them.

torch.export records each test, such as `height % 8 == 0`, and follows one answer. The ONNX exporter drops
the record, so the graph silently takes the same path at every size.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType

import torch
from torch.export import ExportedProgram

from sbnconv._inputs import BATCH, Signature, Sizes
from sbnconv._torch_compat import recorded_conditions, size_symbol

# Beyond this, a bound comes from the limits of torch's kernels rather than from the model's code.
_AMPLE_ELEMENTS = 2**26
# Every size up to this is tried against each condition, and larger ones in steps.
_DENSE = 1024
_STEP = 1.2
_ROUND = 64
_SYMBOL = re.compile(r"\b[su]\d+\b")


@dataclass(frozen=True)
class Condition:
    """`source` is a Python expression in torch's symbols, and `axes` gives the dynamic axis behind each."""

    source: str
    axes: Mapping[str, str]

    def __str__(self) -> str:
        return _SYMBOL.sub(lambda symbol: self.axes[symbol[0]], self.source)

    def holds(self, sizes: Sizes) -> bool:
        values = {symbol: sizes[name] for symbol, name in self.axes.items()}
        try:
            return bool(eval(self._code, {"math": math, "torch": torch}, values))
        except (ArithmeticError, ValueError):  # An earlier test keeps the code from this one at these sizes.
            return True

    @cached_property
    def _code(self) -> CodeType:
        return compile(self.source, "<condition>", "eval")


def program_inputs(program: ExportedProgram) -> list[torch.Tensor]:
    """Give stand-ins for its inputs, whose dynamic sizes are symbols."""
    nodes = program.graph.find_nodes(op="placeholder")
    values = (node.meta.get("val") for node in nodes if node.name in program.graph_signature.user_inputs)
    return [value for value in values if isinstance(value, torch.Tensor)]


def fixed_axes(program: ExportedProgram, signature: Signature) -> list[str]:
    """List the axes that are dynamic in `signature`, but of which the code made a constant."""
    ranges = program.range_constraints.items()
    pinned = {str(symbol) for symbol, bounds in ranges if bounds.lower == bounds.upper}
    fixed = (
        name for name, size in dynamic_sizes(program, signature) if set(_SYMBOL.findall(str(size))) <= pinned
    )
    return list(dict.fromkeys(fixed))


def conditions_of(program: ExportedProgram, signature: Signature) -> list[Condition]:
    """List what a program that was just captured assumes of the dynamic axes."""
    sizes = [
        (name, size) for name, size in dynamic_sizes(program, signature) if isinstance(size, torch.SymInt)
    ]
    if not sizes:
        return []
    axes = {size_symbol(size): name for name, size in sizes}
    sources = recorded_conditions([size for _, size in sizes])
    for symbol, bounds in program.range_constraints.items():
        if bounds.lower > 1:
            sources.append(f"{symbol} >= {bounds.lower}")
        if bounds.upper < _AMPLE_ELEMENTS:
            sources.append(f"{symbol} <= {bounds.upper}")
    # The other conditions are about sizes that the data decides.
    return [
        Condition(source, axes)
        for source in dict.fromkeys(sources)
        if set(_SYMBOL.findall(source)) <= axes.keys()
    ]


def sizes_that_fail(
    conditions: Sequence[Condition], signature: Signature, start: Sizes
) -> Iterator[tuple[Condition, list[Sizes]]]:
    """Give each condition that can fail, with the sizes at which it does, the best to test first.

    Those fail few other conditions, as a model refuses most of what fails one, and are near `start`.
    """
    failing: list[list[Sizes]] = [[] for _ in conditions]
    fewest = [len(conditions)] * len(conditions)
    for sizes in _candidates(conditions, signature, start):
        failed = [index for index, condition in enumerate(conditions) if not condition.holds(sizes)]
        for index in failed:
            if len(failed) < fewest[index]:
                fewest[index], failing[index] = len(failed), []
            if len(failed) == fewest[index]:
                failing[index].append(sizes)
    for condition, found in zip(conditions, failing, strict=True):
        if found:
            yield condition, sorted(found, key=lambda sizes: _distance(sizes, start))


def element_count(signature: Signature, sizes: Sizes) -> int:
    """Count the numbers in all inputs at these sizes."""
    return sum(math.prod(shape) for shape in signature.shapes_at(sizes).values())


def dynamic_sizes(program: ExportedProgram, signature: Signature) -> Iterator[tuple[str, int | torch.SymInt]]:
    """Give the name of each dynamic axis in `signature`, with the size that the program has there."""
    for tensor, axes in zip(program_inputs(program), signature.axes.values(), strict=True):
        for axis, name in axes.items():
            yield name, tensor.shape[axis]


def _candidates(conditions: Sequence[Condition], signature: Signature, start: Sizes) -> Iterator[Sizes]:
    """Vary each axis on its own, then all but the batch together. The rest shrink if room is short."""
    if not conditions:
        return
    values = set(range(1, _DENSE + 1))
    for condition in conditions:
        for number in map(int, re.findall(r"\b\d+\b", condition.source)):
            values |= {number - 1, number, number + 1}
    size = _DENSE
    while size < _AMPLE_ELEMENTS:
        size = _ROUND * math.ceil(size * _STEP / _ROUND)
        values |= {size, size + 1}
    groups = [[name] for name in start]
    if len(others := [name for name in start if name != BATCH]) > 1:
        groups.append(others)
    least = {name: min(size, signature.sizes[name]) for name, size in start.items()}
    for names in groups:
        for value in sorted(value for value in values if value > 0):
            choices = (base | dict.fromkeys(names, value) for base in (start, least))
            fitting = [sizes for sizes in choices if element_count(signature, sizes) <= _AMPLE_ELEMENTS]
            if not fitting:
                break
            yield fitting[0]


def _distance(sizes: Sizes, start: Sizes) -> float:
    return sum(abs(math.log(sizes[name] / start[name])) for name in start)
