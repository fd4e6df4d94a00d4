"""Inputs to compare on, and what the original model answers to them."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from sbnconv._data import BATCH, DRAWS, Arrays, Examples, Sizes, batch_size_of
from sbnconv._errors import CannotRun
from sbnconv._verify.runner import Runner

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    """One call of the original: its inputs, its outputs, and the size of each open axis."""

    inputs: Arrays
    expected: Arrays
    sizes: Sizes

    @property
    def batch_size(self) -> int:
        return batch_size_of(self.inputs, self.sizes)

    def __str__(self) -> str:
        others = [f"{name}={size}" for name, size in self.sizes.items() if name != BATCH]
        return ", ".join([f"at batch size {self.batch_size}", *others])


def make_cases(original: Runner, examples: Examples) -> list[Case]:
    """Two cases, at two batch sizes unless the batch is fixed. The smaller comes first.

    Raises:
        CannotRun: The model takes no input of this kind, or takes only one batch size.
    """
    own = examples.batch_size
    if BATCH not in examples.sizes:
        return [_case(original, examples, {}, seed) for seed in (0, 1)]
    # Graphs are traced at 2, which therefore proves least. Not every model takes 1, or a small batch.
    cases, errors = [], []
    for batch_size in dict.fromkeys((1, max(own, 3), 2, 4, own + 1, 2 * own, max(own - 1, 1))):
        try:
            cases.append(_case(original, examples, {BATCH: batch_size}, batch_size))
        except CannotRun as error:
            errors.append(error)
        if len(cases) == 2:
            return sorted(cases, key=lambda case: case.batch_size)
    raise errors[0]


def with_sizes(
    cases: list[Case], sizes: Iterable[Mapping[str, int]], original: Runner, examples: Examples
) -> list[Case]:
    """`cases`, and one more at each of these sizes that the model takes.

    An open axis that an entry of `sizes` leaves out keeps the example's size.
    """
    cases = cases.copy()
    for entry in sizes:
        wanted = {**examples.sizes, **entry}
        if any(case.sizes == wanted for case in cases):
            continue
        try:
            cases.append(_case(original, examples, wanted, sum(wanted.values())))
        except CannotRun as error:
            _logger.debug("No case at %s: %s", wanted, error)
    return cases


def has_nan(arrays: Arrays) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays)


def _case(original: Runner, examples: Examples, sizes: Sizes, seed: int) -> Case:
    """Random inputs, or tamer ones if the model has no answer to those, as when it takes a logarithm."""
    case, errors = None, []
    for draw in DRAWS:
        random = np.random.default_rng(seed)
        inputs = [np.asarray(draw(example, random), example.dtype) for example in examples.at(sizes)]
        try:
            case = Case(inputs, original.run([inputs])[0], examples.sizes_of(inputs))
        except CannotRun as error:
            errors.append(error)
            continue
        if not has_nan(case.expected):
            break
    if case is None:
        raise errors[-1]
    return case
