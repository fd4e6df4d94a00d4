"""Seeded inputs, and what the original model answers to them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sbnconv._data import Array, Arrays, Examples
from sbnconv._errors import CannotRun

_SIGN_PERIOD = 8191  # A prime, so that the pattern never lines up with a tensor's rows.


@dataclass(frozen=True)
class Perturbation:
    """Moves each number by `steps` units in its last place, up or down at random."""

    seed: int
    steps: int = 1
    least_unit: float = 0.0  # as a share of the number

    def __call__(self, array: Array) -> Array:
        if array.dtype.kind != "f":
            return array
        # Rounding moves a number by less than a unit. In half precision that matters, so few numbers move.
        choices = [-1, 1] + [0] * (14 if array.dtype == np.float16 else 0)
        signs = np.random.default_rng([self.seed, array.size]).choice(choices, min(array.size, _SIGN_PERIOD))
        unit = max(float(np.finfo(array.dtype).eps), self.least_unit)
        factors = (1 + signs * self.steps * unit).astype(array.dtype)
        moved = np.resize(factors, array.shape)
        moved *= array
        return moved

    def inputs(self, arrays: Arrays) -> Arrays:
        """Whole numbers stay, since they may be masks or indices."""
        return [np.where(a == np.round(a), a, self(a)) if a.dtype.kind == "f" else a for a in arrays]


class Runner(Protocol):
    """A model under comparison. Inputs and outputs are flat lists."""

    @property
    def output_names(self) -> list[str]: ...

    def run(self, batches: Sequence[Arrays], perturbation: Perturbation | None = None) -> list[Arrays]:
        """The outputs for each batch, with the weights perturbed if asked. Raises `CannotRun`."""


@dataclass(frozen=True)
class Case:
    batch_size: int
    inputs: Arrays
    expected: Arrays


def make_cases(original: Runner, examples: Examples) -> list[Case]:
    """Two cases, at two batch sizes unless the batch is fixed. The smaller comes first."""
    own = examples.batch_size
    if not any(examples.batched):
        return [_case(original, examples, own, seed) for seed in (0, 1)]
    # Graphs are traced at 2, which therefore proves least. Not every model takes 1, or a small batch.
    cases, errors = [], []
    for batch_size in dict.fromkeys((1, max(own, 3), 2, 4, own + 1, 2 * own, max(own - 1, 1))):
        try:
            cases.append(_case(original, examples, batch_size, batch_size))
        except CannotRun as error:
            errors.append(error)
        if len(cases) == 2:
            return sorted(cases, key=lambda case: case.batch_size)
    raise errors[0]


def with_batch_sizes(
    cases: list[Case], sizes: Sequence[int], original: Runner, examples: Examples
) -> list[Case]:
    """`cases`, and one more at each of these sizes that the model takes."""
    cases = cases.copy()
    for size in sorted(set(sizes) - {case.batch_size for case in cases}):
        with suppress(CannotRun):
            cases.append(_case(original, examples, size, size))
    return cases


def has_nan(arrays: Arrays) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays)


def _case(original: Runner, examples: Examples, batch_size: int, seed: int) -> Case:
    """Random inputs, or tamer ones if the model has no answer to those, as when it takes a logarithm."""
    case, errors = None, []
    for draw in _DRAWS:
        random = np.random.default_rng(seed)
        inputs = [np.asarray(draw(example, random), example.dtype) for example in examples.at(batch_size)]
        try:
            case = Case(batch_size, inputs, original.run([inputs])[0])
        except CannotRun as error:
            errors.append(error)
            continue
        if not has_nan(case.expected):
            break
    if case is None:
        raise errors[-1]
    return case


def _similar(example: Array, random: np.random.Generator) -> Array:
    if example.dtype.kind != "f":
        return random.choice(example.ravel(), example.shape) if example.size else example
    with np.errstate(all="ignore"):
        mean, spread = (example.mean(dtype=float), example.std(dtype=float)) if example.size else (0, 0)
    if not 1e-6 < spread < 1e6:  # zeros, ones, or whatever `torch.empty` found
        mean, spread = 0, 1
    return random.normal(mean, spread, example.shape)


def _positive(example: Array, random: np.random.Generator) -> Array:
    return random.uniform(0.05, 0.95, example.shape) if example.dtype.kind == "f" else example


def _unchanged(example: Array, random: np.random.Generator) -> Array:
    return example


_DRAWS: tuple[Callable[[Array, np.random.Generator], Array], ...] = (_similar, _positive, _unchanged)
