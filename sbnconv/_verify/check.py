"""Decides whether a graph computes what the original does, up to the original's own rounding noise.

The noise is measured, not assumed: it is how far the outputs move when every weight and input moves by
one unit in its last place. That is the size of the change that rounding a folded weight makes, and it
also makes every later operation round differently, as another runtime would.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from sbnconv._data import Array, Arrays
from sbnconv._errors import CannotRun
from sbnconv._report import Verification
from sbnconv._text import count
from sbnconv._verify.cases import Case, has_nan
from sbnconv._verify.runner import Perturbation, Runner

_MARGIN = 8
_EXTRA_SAMPLES = 4
# A tie is an element, such as an argmax, that a firm perturbation moves by this share of the range.
_TIE_STEPS = 32
_JUMP = 0.01
_MOST_TIES = 0.25
_SMALL_CHANGE = 2**-9
_EPSILON = float(np.finfo(np.float32).eps)
# Shares of the output's range.
_MOST_RUNTIME_NOISE = 1e-4
_WEAK = 0.1


@dataclass(frozen=True)
class Verdict:
    """`problem` is None when the graph passed."""

    verification: Verification
    problem: str | None = None
    notes: list[str] = field(default_factory=list)


class _Output:
    """One output of the original, over all cases, and how far perturbations move each element."""

    def __init__(self, name: str, expected: Arrays) -> None:
        self.name = name
        self.expected = expected
        self.is_float = expected[0].dtype.kind == "f"
        self.magnitude = max(_largest(_finite(array)) for array in expected) if self.is_float else 0.0
        self._noise = [np.zeros(array.shape) for array in expected]
        self._ties = [np.zeros(array.shape, bool) for array in expected]

    @property
    def tolerance(self) -> float:
        if not self.is_float:
            return 0.0
        noise = max(_largest(noise[~ties]) for noise, ties in zip(self._noise, self._ties, strict=True))
        return _MARGIN * max(noise, float(np.finfo(self.expected[0].dtype).eps) * self.magnitude)

    @property
    def ties(self) -> int:
        return sum(int(ties.sum()) for ties in self._ties)

    @property
    def is_mostly_ties(self) -> bool:
        return self.ties > _MOST_TIES * sum(array.size for array in self.expected)

    def error(self, case: int, actual: Array) -> float:
        return (
            float("nan")
            if has_nan([actual])
            else _largest(_distance(self.expected[case], actual)[~self._ties[case]])
        )

    def deviation(self, case: int, moved: Array) -> Array:
        """How far each element of another run has moved, where that can be told."""
        expected = self.expected[case]
        return (
            _finite(_distance(expected, moved)) if moved.shape == expected.shape else np.zeros(expected.shape)
        )

    def add_noise(self, case: int, noise: Array) -> None:
        self._noise[case] = np.asarray(np.maximum(self._noise[case], noise))

    def find_ties(self, probes: list[Arrays]) -> None:
        for probe in probes:
            for case, moved in enumerate(probe):
                self._ties[case] |= self.deviation(case, moved) > _JUMP * self.magnitude
        if self.is_float and self.is_mostly_ties:  # Then it is noise, and is measured as such.
            self._ties = [np.zeros_like(ties) for ties in self._ties]


class OutputCheck:
    def __init__(self, original: Runner, cases: Sequence[Case]) -> None:
        self._original = original
        self._cases = cases
        self._batches = [case.inputs for case in cases]
        self._outputs = [
            _Output(name, [case.expected[index] for case in cases])
            for index, name in enumerate(original.output_names)
        ]
        self._looked_closely = False
        self._sample_noise(Perturbation(0), cases=1)

    def flaw_in_original(self) -> Verdict | None:
        """What makes the original useless as a reference, if anything does."""
        if any(has_nan(case.expected) for case in self._cases):
            return self.failure("the original model itself gives NaN on the test inputs")
        # Randomness would pass for rounding noise, and then any graph would be within tolerance.
        [again] = self._original.run(self._batches[:1])
        for output, actual in zip(self._outputs, again, strict=True):
            rounding = _Output(output.name, output.expected[:1]).tolerance
            if actual.shape != output.expected[0].shape or not output.error(0, actual) <= rounding:
                return self.failure(
                    f"the original model gives a different {output.name} each time for the same input. "
                    "Remove what is random or keeps state in eval mode, such as dropout with training=True"
                )
        return None

    def check(self, graph: Runner, unfolded: Callable[[], Runner] | None = None) -> Verdict:
        """`unfolded` gives the graph before folding, if that is not the original. Its noise counts too."""
        actual = graph.run(self._batches)
        verdict = self._judge(actual)
        # One sample of the noise is quick, and enough for most models. It may be too low by chance, or
        # too high because it tipped a tie.
        doubtful = any(output.tolerance > _MARGIN * _JUMP * output.magnitude for output in self._outputs)
        if (verdict.problem or doubtful) and not self._looked_closely:
            self._look_closely(unfolded)
            verdict = self._judge(actual)
        return verdict

    def _look_closely(self, unfolded: Callable[[], Runner] | None) -> None:
        self._looked_closely = True
        probes = [
            self._perturbed(self._batches, Perturbation(0, steps)) for steps in (_TIE_STEPS, -_TIE_STEPS)
        ]
        for index, output in enumerate(self._outputs):
            output.find_ties([[outputs[index] for outputs in probe] for probe in probes if probe])
        for seed in range(1, 1 + _EXTRA_SAMPLES):
            self._sample_noise(Perturbation(seed), len(self._cases))
        if unfolded is not None:
            with suppress(CannotRun):
                self._sample_runtime_noise(unfolded())

    def _sample_noise(self, perturbation: Perturbation, cases: int) -> None:
        for case, moved in enumerate(self._perturbed(self._batches[:cases], perturbation)):
            for output, array in zip(self._outputs, moved, strict=True):
                output.add_noise(case, output.deviation(case, array))

    def _sample_runtime_noise(self, graph: Runner) -> None:
        """onnxruntime rounds more than torch in places: it approximates Sigmoid, and sums in order.

        A small change of the input leaves a real fault as it was, but draws the rounding errors afresh.
        So how much the graph's deviation from the original changes is noise.
        """
        baseline = graph.run(self._batches)
        for seed in range(_EXTRA_SAMPLES):
            batches = [
                Perturbation(seed, least_unit=_SMALL_CHANGE).inputs(inputs) for inputs in self._batches
            ]
            runs = zip(baseline, graph.run(batches), self._original.run(batches), strict=True)
            for case, run in enumerate(runs):
                for output, before, after, expected in zip(self._outputs, *run, strict=False):
                    if output.is_float and before.shape == after.shape == expected.shape:
                        with np.errstate(invalid="ignore"):
                            noise = output.deviation(case, before - (after.astype(float) - expected))
                        # So that a fault which jumps cannot pass for noise. Sigmoid's error is absolute.
                        limit = max(_MOST_RUNTIME_NOISE * output.magnitude, _EPSILON)
                        output.add_noise(case, np.minimum(noise, limit))

    def _perturbed(self, batches: list[Arrays], perturbation: Perturbation) -> list[Arrays]:
        try:
            results = self._original.run([perturbation.inputs(inputs) for inputs in batches], perturbation)
        except CannotRun:  # A sample less can only make the tolerance tighter.
            return []
        return results if all(len(outputs) == len(self._outputs) for outputs in results) else []

    def _judge(self, actual: list[Arrays]) -> Verdict:
        comparisons = []
        for index, (case, arrays) in enumerate(zip(self._cases, actual, strict=True)):
            if len(arrays) != len(self._outputs):
                return self.failure(
                    f"the graph has {count(len(arrays), 'output')} instead of {len(self._outputs)}"
                )
            for output, array in zip(self._outputs, arrays, strict=True):
                where = f"{output.name} {case}"
                if array.shape != output.expected[index].shape:
                    return self.failure(
                        f"{where} has shape {array.shape} instead of {output.expected[index].shape}"
                    )
                error = output.error(index, array)
                if np.isnan(error):
                    return self.failure(f"{where} holds NaN", output.tolerance)
                comparisons.append((error, output.tolerance, where))
        error, tolerance, where = max(comparisons, key=_nearness_to_failing)
        if error > tolerance:
            problem = f"{where} is off by {error:.3g}, where rounding explains {tolerance:.3g}"
            return Verdict(self._verification(error, tolerance), problem)
        return Verdict(self._verification(error, tolerance), notes=self._caveats())

    def _caveats(self) -> list[str]:
        notes = []
        for output in self._outputs:
            if output.is_mostly_ties or output.tolerance > _WEAK * output.magnitude:
                notes.append(
                    f"The check of {output.name} is weak: rounding alone changes much of it in the original "
                    "model. That is usual only for untrained weights and for half precision."
                )
            elif output.is_float and output.magnitude == 0:
                notes.append(
                    f"The check of {output.name} is weak: it is empty or all zero on the test inputs."
                )
            elif output.ties:
                notes.append(
                    f"Not compared: {count(output.ties, 'element')} of {output.name} so near a tie that "
                    "rounding decides the outcome."
                )
        return notes

    def failure(self, problem: str, tolerance: float = 0.0) -> Verdict:
        return Verdict(self._verification(float("nan"), tolerance), problem)

    def _verification(self, error: float, tolerance: float) -> Verification:
        return Verification(error, tolerance, sorted({case.batch_size for case in self._cases}))


def _nearness_to_failing(comparison: tuple[float, float, str]) -> tuple[float, float]:
    error, tolerance, _ = comparison
    if tolerance:
        return error / tolerance, tolerance
    return (float("inf") if error else 0.0), tolerance


def _distance(expected: Array, actual: Array) -> Array:
    """Equal infinities are no distance apart."""
    if expected.dtype.kind != "f":
        return np.asarray(expected != actual, float)
    with np.errstate(invalid="ignore"):
        return np.where(expected == actual, 0.0, np.abs(expected.astype(float) - actual.astype(float)))


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0)


def _largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0))
