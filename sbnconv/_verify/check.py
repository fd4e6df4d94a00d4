"""Decides whether a graph computes what the original does, up to the original's own rounding noise.

The noise is measured, not assumed: it is how far the outputs move when every weight and input moves by
one unit in its last place. That is the size of the change that rounding a folded weight makes, and it
also makes every later operation round differently, as another runtime would.

A sample of the noise can only widen the tolerance. So samples are taken one at a time, the cheapest first,
and only for the cases that have not passed yet.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from sbnconv._data import BATCH, Arrays
from sbnconv._errors import CannotRun
from sbnconv._report import Verification
from sbnconv._text import count
from sbnconv._verify.case import CALLERS_EXAMPLE, Case, count_infinite, has_nan
from sbnconv._verify.cases import most_informative
from sbnconv._verify.caveats import caveats
from sbnconv._verify.reference import HALF, SINGLE, Comparison, Reference, distance
from sbnconv._verify.runner import Perturbation, Runner

_logger = logging.getLogger(__name__)

_SMALL_CHANGE = 2**-9


class _Kind(Enum):
    INPUTS = auto()  # perturbs the inputs alone, which needs no second copy of the model
    WEIGHTS = auto()  # the weights too
    FIRM = auto()  # both, firmly and in both directions, to find ties
    RUNTIME = auto()  # measures onnxruntime's own noise


@dataclass(frozen=True)
class _Sample:
    kind: _Kind
    seed: int
    is_last_resort: bool = False  # taken only for a mismatch that rounding might yet explain


_SAMPLES = (
    *(_Sample(_Kind.INPUTS, seed) for seed in range(2)),
    _Sample(_Kind.WEIGHTS, 2),
    _Sample(_Kind.FIRM, 0),
    *(_Sample(_Kind.RUNTIME, seed) for seed in range(2)),
    *(_Sample(_Kind.WEIGHTS, seed) for seed in range(3, 5)),
    *(_Sample(_Kind.RUNTIME, seed, is_last_resort=True) for seed in range(2, 4)),
    _Sample(_Kind.FIRM, 1, is_last_resort=True),
    *(_Sample(_Kind.INPUTS, seed, is_last_resort=True) for seed in range(5, 7)),
    *(_Sample(_Kind.WEIGHTS, seed, is_last_resort=True) for seed in range(7, 13)),
)


@dataclass(frozen=True)
class Verdict:
    """`problem` is None when the graph passed. `notes` say what the comparison could not see."""

    verification: Verification
    problem: str | None = None
    notes: list[str] = field(default_factory=list)


class OutputCheck:
    """Holds the original's answers, and compares any number of graphs with them.

    Args:
        original: The model that is right by definition.
        cases: What it answered.
        precision: The type that the graphs compute in, if that is coarser than the original's.
    """

    def __init__(
        self, original: Runner, cases: Sequence[Case], *, precision: DTypeLike | None = None
    ) -> None:
        self._original = original
        self._names = list(original.output_names)
        self.cases = [case for case in cases if not _is_unusable_example(case, cases)]
        self._notes = []
        if len(self.cases) < len(cases):
            self._notes.append("The example inputs were not compared: the model's answer is not finite.")
        is_half = any(array.dtype == np.float16 for array in (*cases[0].inputs, *cases[0].expected))
        becomes_half = precision is not None and np.dtype(precision) == np.float16
        self._precision = HALF if is_half or becomes_half else SINGLE
        # Rounding to half moves a number by a quarter of its epsilon, on average.
        self._least_unit = HALF.epsilon / 4 if becomes_half else 0.0
        self._references = [Reference(case, self._precision) for case in self.cases]
        self._taken: set[tuple[Reference, _Sample]] = set()
        # Most graphs pass on what this measures, so the original can be unloaded from here on.
        self._flaw = self._first_look()

    def flaw_in_original(self) -> Verdict | None:
        """What makes the original useless as a reference, if anything does."""
        return None if self._flaw is None else self.failure(self._flaw)

    def check(self, graph: Runner, unfolded: Callable[[], Runner] | None = None) -> Verdict:
        """Compares `graph` on every case. Raises `CannotRun` if it does not run.

        Args:
            graph: The runner to judge.
            unfolded: Gives the graph before folding, if that is not the original. Its noise counts too.
        """
        actual = dict(zip(self._references, graph.run([case.inputs for case in self.cases]), strict=True))
        for arrays in actual.values():
            if len(arrays) != len(self._names):
                return self.failure(
                    f"the graph has {count(len(arrays), 'output')} instead of {len(self._names)}"
                )
        runtime = None if unfolded is None else cache(unfolded)
        results = {reference: reference.compare(arrays) for reference, arrays in actual.items()}

        def widen(sample: _Sample, references: Sequence[Reference]) -> None:
            untried = [each for each in references if (each, sample) not in self._taken]
            failing = [each for each in untried if _worst(results[each]).problem]
            self._take(sample, failing, runtime)
            results.update({each: each.compare(actual[each]) for each in failing})

        while True:
            # One case that no sample explains settles it, so the worst goes ahead of the others.
            worst = max(results, key=lambda each: _worst(results[each]).nearness_to_failing)
            if not _worst(results[worst]).problem:
                return self._passed(results)
            for sample in _SAMPLES:
                if not sample.is_last_resort or all(each.may_be_rounding for each in results[worst]):
                    widen(sample, [worst])
            if _worst(results[worst]).problem:
                return self._failed(worst.case, results[worst])
            for sample in _SAMPLES:
                if (worst, sample) in self._taken:
                    widen(sample, self._references)

    def failure(self, problem: str, tolerance: float = 0.0) -> Verdict:
        """A verdict for a graph that could not be compared at all."""
        return Verdict(self._verification(float("nan"), tolerance), problem)

    def _first_look(self) -> str | None:
        """Takes one sample of the noise. Returns what is wrong with the original, if anything."""
        for case in self.cases:
            if has_nan(case.expected):
                return f"the original model itself gives NaN on {case.origin}"
        first = self._references[0]
        self._take(_SAMPLES[0], [first], None)
        if all(output.is_quiet for output in first.outputs):
            for reference in self._references[1:]:
                for output, measured in zip(reference.outputs, first.outputs, strict=True):
                    output.borrow_noise(measured)
            return None
        # Randomness would pass for rounding noise, and then any graph would be within tolerance.
        case = most_informative(self.cases)
        [again] = self._original.run([case.inputs])
        comparisons = Reference(case, self._precision).compare(again)
        for name, comparison in zip(self._names, comparisons, strict=True):
            if comparison.problem:
                return (
                    f"the original model gives a different {name} each time for the same input. "
                    "Remove what is random or keeps state in eval mode, such as dropout with training=True"
                )
        return None

    def _take(
        self, sample: _Sample, references: Sequence[Reference], runtime: Callable[[], Runner] | None
    ) -> None:
        if not references or (sample.kind is _Kind.RUNTIME and runtime is None):
            return
        _logger.debug("Measuring noise: %s, on %s", sample.kind.name.lower(), count(len(references), "case"))
        self._taken.update((reference, sample) for reference in references)
        if sample.kind is _Kind.RUNTIME:
            assert runtime is not None
            with suppress(CannotRun):  # A sample less can only make the tolerance tighter.
                self._take_runtime_noise(sample.seed, references, runtime())
        elif sample.kind is _Kind.FIRM:
            for steps in (self._precision.firm_steps, -self._precision.firm_steps):
                for reference, moved in self._perturbed(references, sample, steps):
                    reference.add_ties(moved)
        else:
            share = self._precision.weight_share if sample.kind is _Kind.WEIGHTS else 1
            for reference, moved in self._perturbed(references, sample, 1):
                reference.add_noise(moved, share)

    def _perturbed(
        self, references: Sequence[Reference], sample: _Sample, steps: int
    ) -> list[tuple[Reference, Arrays]]:
        perturbation = Perturbation(sample.seed, steps, self._least_unit)
        batches = [perturbation.inputs(reference.case.inputs) for reference in references]
        try:
            results = self._original.run(batches, None if sample.kind is _Kind.INPUTS else perturbation)
        except CannotRun:
            return []
        return [pair for pair in zip(references, results, strict=True) if len(pair[1]) == len(self._names)]

    def _take_runtime_noise(self, seed: int, references: Sequence[Reference], graph: Runner) -> None:
        """onnxruntime rounds more than torch in places: it approximates Sigmoid, and sums in order.

        A small change of the input leaves a real fault as it was, but draws the rounding errors afresh.
        So how much the graph's deviation from the original changes is noise.
        """
        for reference in references:
            inputs = reference.case.inputs
            changed = Perturbation(seed, least_unit=_SMALL_CHANGE).inputs(inputs)
            runs = (*graph.run([inputs, changed]), *self._original.run([changed]))
            for output, before, after, expected in zip(reference.outputs, *runs, strict=False):
                if output.is_float and before.shape == after.shape == expected.shape == output.values.shape:
                    with np.errstate(invalid="ignore"):
                        corrected = before - (after.astype(float) - expected)
                    output.add_runtime_noise(distance(output.values, corrected))

    def _passed(self, results: dict[Reference, list[Comparison]]) -> Verdict:
        pairs = [pair for each, found in results.items() for pair in zip(each.outputs, found, strict=True)]
        sound = [comparison for output, comparison in pairs if not output.is_weak]
        worst = _worst(sound or [comparison for _, comparison in pairs])
        unchecked, notes = caveats(self._names, self._references)
        return Verdict(self._verification(worst.error, worst.tolerance, unchecked), None, self._notes + notes)

    def _failed(self, case: Case, comparisons: list[Comparison]) -> Verdict:
        worst = _worst(comparisons)
        name = self._names[comparisons.index(worst)]
        problem = f"{name} {case} {worst.problem}, on {case.origin}"
        return Verdict(self._verification(worst.error, worst.tolerance), problem)

    def _verification(self, error: float, tolerance: float, unchecked: Sequence[str] = ()) -> Verification:
        axes = [name for name in self.cases[0].sizes if name != BATCH]
        return Verification(
            error,
            tolerance,
            batch_sizes=sorted({case.batch_size for case in self.cases}),
            unchecked=list(unchecked),
            sizes={name: sorted({case.sizes[name] for case in self.cases}) for name in axes},
            real_samples=sum(case.real_samples for case in self.cases),
        )


def _worst(comparisons: Sequence[Comparison]) -> Comparison:
    return max(comparisons, key=lambda each: each.nearness_to_failing)


def _is_unusable_example(case: Case, cases: Sequence[Case]) -> bool:
    """People pass `torch.empty`, or noise to a model that takes its logarithm, just to show the shape."""
    if case.origin != CALLERS_EXAMPLE or case is cases[0]:
        return False
    return has_nan(case.expected) or count_infinite(case.expected) > count_infinite(cases[0].expected)
