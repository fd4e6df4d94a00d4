"""Decides whether a runner computes what the original does, up to the original's own rounding noise.

The noise is measured, not assumed: it is how far the outputs move when every weight and input moves by
one unit in its last place. That is the size of the change that rounding a folded weight makes, and it
also makes every later operation round differently, as another runtime would.

A sample of the noise can only widen the tolerance. So samples are taken one at a time, the cheapest first,
and only for the cases that have not passed yet.
"""

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache
from typing import Self

import numpy as np

from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._inputs import BATCH
from sbnconv._inputs.synthetic import has_nan
from sbnconv._report import Note, Report, Verification
from sbnconv._runtime import Batch, Runner
from sbnconv._runtime.drift import Array
from sbnconv._text import count, listing
from sbnconv._verify.cases import CALLERS_EXAMPLE, Case, most_informative, variation
from sbnconv._verify.compare import BFLOAT, HALF, SINGLE, Difference, ExpectedOutput, Reference, distance

_logger = logging.getLogger(__name__)

_SMALL_CHANGE = 2**-9
_SIGN_PERIOD = 8191  # A prime, so that the pattern never lines up with a tensor's rows.
_FLIPPED = 0.1  # as a share of the output's magnitude


@dataclass(frozen=True)
class Verdict:
    """The result of one check.

    Attributes:
        problem: None if the runner passed.
        notes: What the comparison could not see.
        case: One on which it failed.
    """

    verification: Verification
    problem: str | None = None
    notes: list[Note] = field(default_factory=list)
    case: Case | None = None


class VerificationFailed(SbnconvError):
    """The result does not match the original, and nothing was written. `report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return str(self.report.error)

    @classmethod
    def of(cls, report: Report, verdict: Verdict, cause: str = "") -> Self:
        """Complete `report` with a verdict, and with a sentence about its cause."""
        sentences = ". ".join(filter(None, (verdict.problem, cause)))
        error = f"verification failed, so nothing was written: {sentences}."
        return cls(replace(report, ok=False, error=error, verification=verdict.verification))


@dataclass(frozen=True)
class _Perturbation:
    """Moves each number by `steps` units in its last place, up or down at random."""

    seed: int
    steps: int = 1
    min_unit: float = 0.0  # as a share of the number

    def __call__(self, array: Array) -> Array:
        # Rounding moves a number by less than a unit. In half precision that matters, so few numbers move.
        choices = [-1, 1] + [0] * (14 if array.dtype == np.float16 else 0)
        # Seeded by the contents too. Layers of one shape that all moved alike would overstate the noise.
        random = np.random.default_rng([self.seed, array.size, zlib.crc32(array.flat[:16].tobytes())])
        signs = random.choice(choices, min(array.size, _SIGN_PERIOD))
        unit = max(float(np.finfo(array.dtype).eps), self.min_unit)
        moved = np.resize((1 + signs * self.steps * unit).astype(array.dtype), array.shape)
        with np.errstate(over="ignore"):
            moved *= array
        return moved

    def inputs(self, batch: Batch) -> Batch:
        """Perturb the floats. Those that are integers stay, since they may be masks or indices."""
        floats = {name: x for name, x in batch.items() if x.dtype.kind == "f" and x.size}
        is_blank = all((x == x.flat[0]).all() for x in floats.values())

        def moved(x: Array) -> Array:
            if is_blank and x.ndim > 1:  # Every position of a blank image ties with every other.
                return np.where(x == 0, self(np.ones_like(x)) - 1, self(x))
            return np.where(x == np.round(x), x, self(x))

        return batch | {name: moved(x) for name, x in floats.items()}


class _Sample(Enum):
    """A way to sample the noise."""

    INPUTS = auto()  # perturbs the inputs alone, which needs no second copy of the model
    WEIGHTS = auto()  # the weights too
    TIES = auto()  # both, firmly and in both directions
    RUNTIME = auto()  # measures the other runtime's own noise


# In the order in which they are taken. Each one's position is its seed.
_SAMPLES = 3 * (
    _Sample.INPUTS,
    _Sample.INPUTS,
    _Sample.WEIGHTS,
    _Sample.TIES,
    _Sample.RUNTIME,
    _Sample.WEIGHTS,
)


class OutputCheck:
    """Holds the original's answers, and compares any number of runners with them.

    Args:
        original: The model that is right by definition.
        cases: What it answered.
        becomes_half: The other runners compute in float16, though the original may be more exact.
        is_bfloat16: All runners compute in bfloat16, which their float32 arrays cannot show.

    Attributes:
        cases: Those that are compared.
        flaw: What makes the original useless as a reference, if anything does.
    """

    def __init__(
        self,
        original: Runner,
        cases: Sequence[Case],
        *,
        becomes_half: bool = False,
        is_bfloat16: bool = False,
    ) -> None:
        self._original = original
        first = cases[0]
        self._names = list(first.expected)
        # People pass `torch.empty`, or noise to a model that takes its logarithm, just to show the shape.
        self.cases = [case for case in cases if case.origin != CALLERS_EXAMPLE or case.is_as_finite_as(first)]
        self._lacks_example = len(self.cases) < len(cases)
        self._precision = HALF if first.is_half or becomes_half else SINGLE
        # Rounding to half moves a number by a quarter of its epsilon, on average.
        self._min_unit = HALF.epsilon / 4 if becomes_half else 0.0
        if is_bfloat16:
            self._precision, self._min_unit = BFLOAT, BFLOAT.epsilon
        self._references = {case: self._reference(case) for case in self.cases}
        self._samples_taken = Counter[Case]()
        # Most runners pass on what this measures, so the original can be unloaded from here on.
        self.flaw = self._find_flaw()

    def check(self, other: Runner, unfolded: Callable[[], Runner] | None = None) -> Verdict:
        """Compare `other` on every case. Raises `CannotRun` if it does not run.

        Args:
            other: The runner to judge. Its outputs are taken in order, whatever their names.
            unfolded: Gives the original as `other`'s runtime runs it, if that is another. Its noise counts.
        """
        if self.flaw:
            return self.failure(self.flaw)
        actual = {case: _outputs(other, case.inputs) for case in self.cases}
        for arrays in actual.values():
            if len(arrays) != len(self._names):
                return self.failure(f"it has {count(len(arrays), 'output')} instead of {len(self._names)}")
        runtime = None if unfolded is None else cache(unfolded)
        results = {case: self._references[case].compare(arrays) for case, arrays in actual.items()}

        def measure_noise(cases: Sequence[Case], max_samples: int) -> None:
            for seed in range(max_samples):
                failing = [c for c in cases if self._samples_taken[c] == seed and _worst(results[c]).problem]
                self._take_sample(seed, failing, runtime)
                results.update({case: self._references[case].compare(actual[case]) for case in failing})

        while any(_worst(found).problem for found in results.values()):
            # One case that no sample explains settles it, so the worst goes ahead of the others.
            worst = max(results, key=lambda case: _worst(results[case]).nearness_to_failing)
            measure_noise([worst], len(_SAMPLES))
            if (found := _worst(results[worst])).problem:
                name = self._names[results[worst].index(found)]
                problem = f"{name} {worst} {found.problem}, on {worst.origin}"
                return Verdict(self._verification(found.error, found.tolerance), problem, case=worst)
            measure_noise(self.cases, self._samples_taken[worst])
        return self._passed(results)

    def failure(self, problem: str) -> Verdict:
        """Make the verdict for a runner that could not be compared at all."""
        return Verdict(self._verification(float("nan"), 0.0, list(self.unchecked())), problem)

    def unchecked(self) -> dict[str, str]:
        """Find the outputs that could not show a fault. Each was `empty`, `the same` or `weak` throughout."""
        found = {}
        for index, name in enumerate(self._names if not self.flaw else ()):
            outputs = {case: reference.outputs[index] for case, reference in self._references.items()}
            sound = [case for case, output in outputs.items() if not output.is_weak]
            tolerances = [outputs[case].tolerances[0] for case in sound if outputs[case].values.size]
            if not tolerances:
                found[name] = "weak" if any(output.values.size for output in outputs.values()) else "empty"
            elif variation(sound, name) <= min(tolerances):
                found[name] = "the same"
        return found

    def _reference(self, case: Case) -> Reference:
        return Reference(list(case.expected.values()), case.batch_size, self._precision)

    def _find_flaw(self) -> str | None:
        """Take one sample of the noise, and tell what is wrong with the original, if anything."""
        for case in self.cases:
            if has_nan(case.expected):
                return f"the original model itself gives NaN on {case.origin}"
        self._take_sample(0, self.cases[:1], None)
        first, *others = self._references.values()
        if all(output.is_quiet for output in first.outputs):
            for reference in others:
                for output, measured in zip(reference.outputs, first.outputs, strict=True):
                    output.borrow_noise(measured)
            return None
        # Randomness would pass for rounding noise, and then any runner would be within tolerance.
        case = most_informative(self.cases)
        again = self._reference(case).compare(_outputs(self._original, case.inputs))
        for name, comparison in zip(self._names, again, strict=True):
            if comparison.problem:
                return (
                    f"the original model gives a different {name} each time for the same input. "
                    "Remove what is random or keeps state in eval mode"
                )
        return None

    def _take_sample(self, seed: int, cases: Sequence[Case], runtime: Callable[[], Runner] | None) -> None:
        if not cases:
            return
        sample, precision = _SAMPLES[seed], self._precision
        _logger.debug("Measuring noise: %s, on %s", sample.name.lower(), count(len(cases), "case"))
        self._samples_taken.update(cases)
        with suppress(CannotRun):  # A sample less can only make the tolerance tighter.
            if sample is _Sample.TIES:
                for steps in (precision.firm_steps, -precision.firm_steps):
                    for reference, moved in self._perturbed(cases, seed, steps):
                        reference.add_ties(moved)
            elif sample is not _Sample.RUNTIME:
                for reference, moved in self._perturbed(cases, seed, 1):
                    reference.add_noise(moved, precision.weight_share if sample is _Sample.WEIGHTS else 1)
            elif runtime is not None:
                for case in cases:
                    self._take_runtime_noise(seed, case, runtime())

    def _perturbed(self, cases: Sequence[Case], seed: int, steps: int) -> list[tuple[Reference, list[Array]]]:
        perturbation, original = _Perturbation(seed, steps, self._min_unit), self._original
        keeps_weights = _SAMPLES[seed] is _Sample.INPUTS
        with nullcontext(original) if keeps_weights else original.perturbed(perturbation) as runner:
            runs = [(self._references[c], _outputs(runner, perturbation.inputs(c.inputs))) for c in cases]
        return [(reference, moved) for reference, moved in runs if len(moved) == len(self._names)]

    def _take_runtime_noise(self, seed: int, case: Case, other: Runner) -> None:
        """Measure where another runtime rounds more than torch, as onnxruntime does in long sums.

        A small change of the input leaves a real fault as it was, but draws the rounding errors afresh.
        So how much the deviation from the original changes is noise.
        """
        changed = _Perturbation(seed, min_unit=_SMALL_CHANGE).inputs(case.inputs)
        runs = (_outputs(other, case.inputs), _outputs(other, changed), _outputs(self._original, changed))
        for output, before, after, expected in zip(self._references[case].outputs, *runs, strict=False):
            if output.is_float and before.shape == after.shape == expected.shape == output.values.shape:
                with np.errstate(invalid="ignore"):
                    corrected = before - (after.astype(float) - expected)
                output.add_runtime_noise(distance(output.values, corrected))

    def _passed(self, results: dict[Case, list[Difference]]) -> Verdict:
        pairs = [
            pair
            for case, found in results.items()
            for pair in zip(self._references[case].outputs, found, strict=True)
        ]
        worst = _worst(
            [found for output, found in pairs if not output.is_weak] or [found for _, found in pairs]
        )
        unchecked = self.unchecked()
        verification = self._verification(worst.error, worst.tolerance, list(unchecked))
        return Verdict(verification, notes=self._notes(unchecked))

    def _notes(self, unchecked: dict[str, str]) -> list[Note]:
        notes = []
        if self._lacks_example:
            text = "The example inputs were not compared: the model's answer is not finite."
            notes.append(Note("example-not-compared", text))
        for index, name in enumerate(self._names):
            outputs = [reference.outputs[index] for reference in self._references.values()]
            if name not in unchecked and (ties := _count_ties(outputs)):
                text = (
                    f"Not compared: {count(ties, 'element')} of {name} so near a tie that rounding decides."
                )
                notes.append(Note("ties", text))
        kind = "other" if any(case.real_samples for case in self.cases) else "real"
        for state in dict.fromkeys(unchecked.values()):
            names = listing((name for name in unchecked if unchecked[name] == state), 8)
            if state == "weak":
                text = (
                    f"The check of {names} is weak: rounding alone changes much of it in the original model."
                )
                notes.append(Note("weak-check", text))
            else:
                advice = f"Pass {option('--data', 'data=')} with {kind} inputs that bring it out."
                text = f"Not checked: {names}, {state} on every input that was tried. {advice}"
                notes.append(Note("unchecked-output", text))
        return notes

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


def _outputs(runner: Runner, batch: Batch) -> list[Array]:
    return list(runner.trial(batch).values())


def _worst(comparisons: Sequence[Difference]) -> Difference:
    return max(comparisons, key=lambda each: each.nearness_to_failing)


def _count_ties(outputs: Sequence[ExpectedOutput]) -> int:
    """Count the elements left to rounding. Where it flipped a branch or a shape, that is all of a case's."""
    magnitude = max(output.magnitude for output in outputs)
    ties = 0
    for output in outputs:
        if not output.is_weak:
            ties += int(np.count_nonzero(output.ties))
        elif not output.is_compared or output.error > _FLIPPED * magnitude:
            ties += output.values.size
    return ties
