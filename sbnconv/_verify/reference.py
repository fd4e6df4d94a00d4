"""What the original answers to one case, and how far rounding alone can move that answer."""

from dataclasses import dataclass

import numpy as np

from sbnconv._data import Array, Arrays
from sbnconv._verify.case import Case, has_nan
from sbnconv._verify.parts import find_parts, finite, largest, largest_by_part
from sbnconv._verify.rankings import find_rankings, in_expected_order

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_MOST_TIES = 0.25
# Shares of a magnitude.
_WEAK = 0.1
_QUIET = 2**-16
_MOST_RUNTIME_NOISE = 1e-4
_APPROXIMATION = 2e-5  # by which runtimes' own exp, erf and the like may differ in a small part


@dataclass(frozen=True)
class Precision:
    """The rules for one floating-point type.

    Attributes:
        epsilon: The size of a unit in the last place, as a share of the number.
        margin: The tolerance is this many times the measured noise, and at least this many units.
        weight_share: How much counts of the noise that perturbed weights cause.
        jump: A move by this share of the output's magnitude is a decision that flipped, and not noise.
        firm_steps: A perturbation of this many units flips every decision that rounding could.
    """

    epsilon: float
    margin: int
    weight_share: float
    jump: float
    firm_steps: int


# A whole unit in every weight is several times what rounding the folded ones amounts to.
SINGLE = Precision(_FLOAT32_EPSILON, margin=8, weight_share=0.5, jump=0.01, firm_steps=32)
# Here a real fault may be only ten times the noise, so the margins are narrower.
HALF = Precision(float(np.finfo(np.float16).eps), margin=3, weight_share=1, jump=0.1, firm_steps=4)


@dataclass(frozen=True, eq=False)
class Comparison:
    """One output of one case. `problem` continues a sentence that begins with the output's name."""

    error: float
    tolerance: float
    problem: str | None = None
    may_be_rounding: bool = True  # whether more samples of the noise could still explain it

    @property
    def nearness_to_failing(self) -> tuple[bool, float, float]:
        share = self.error / self.tolerance if self.tolerance else 0.0
        return self.problem is not None, share, self.tolerance


class ExpectedOutput:
    """One output in one case. `ties` marks the elements that rounding decides, such as a close argmax."""

    def __init__(self, values: Array, precision: Precision) -> None:
        self.values = values
        self.ties = np.zeros(values.shape, bool)
        self.is_float = values.dtype.kind == "f"
        self.is_compared = True
        self.error = 0.0  # in the last comparison that passed
        self._precision = precision
        self._most_flips = 0  # in one sample of the noise
        self._most_size_change = 0
        self._parts = find_parts(values) if self.is_float else np.zeros(values.shape, np.int8)
        magnitudes = np.abs(finite(values)) if self.is_float else np.zeros(values.shape)
        self._magnitudes = largest_by_part(magnitudes, self._parts)
        self._noise = np.zeros_like(self._magnitudes)
        self.magnitude = largest(self._magnitudes)
        last = int(self._parts.max(initial=0))
        self._magnitudes[last] = self._magnitudes[last] or min(self.magnitude, 1)  # It may hold only zeros.

    @property
    def tolerances(self) -> Array:
        """For each part."""
        if not self.is_float:
            return np.zeros_like(self._noise)
        own_type = np.finfo(self.values.dtype)
        epsilon = max(float(own_type.eps), self._precision.epsilon)
        # Sigmoid and its like have an absolute error, however small their result.
        least = max(_FLOAT32_EPSILON * min(self.magnitude, 1), float(own_type.smallest_subnormal))
        noise = np.maximum(self._noise, epsilon * self._magnitudes)
        noise = np.maximum.accumulate(noise[::-1])[::-1]  # A part is no quieter than a smaller one.
        tolerances = self._precision.margin * np.maximum(noise, least)
        return np.asarray(
            np.maximum(tolerances, np.minimum(tolerances[0], _APPROXIMATION * self._magnitudes))
        )

    @property
    def is_weak(self) -> bool:
        """Whether rounding alone changes so much of it that a fault would not stand out."""
        if not self.is_compared or np.count_nonzero(self.ties) > _MOST_TIES * self.values.size:
            return True
        return bool(0 < _WEAK * self.magnitude < self.tolerances[0])

    @property
    def is_quiet(self) -> bool:
        """Whether it has values, and the samples so far moved only their last few digits."""
        is_steady = not self.ties.any() and not self._most_size_change
        return bool(self.values.size and is_steady and self._noise.max() <= _QUIET * self.magnitude)

    def borrow_noise(self, other: "ExpectedOutput") -> None:
        """Assumes half the noise of this output in another case, which is less than a sample would find."""
        if other.magnitude:
            np.maximum(self._noise, other._noise * self.magnitude / other.magnitude / 2, out=self._noise)

    def add_noise(self, moved: Array, distances: Array | None, share: float) -> None:
        """From a run that was perturbed about as much as rounding does. That share of it counts."""
        self._note_size(moved)
        if distances is None:
            return
        jumps = self._jumps(distances)
        self.ties |= jumps
        self._most_flips = max(self._most_flips, int(np.count_nonzero(jumps)))
        self._raise_noise(share * np.where(jumps, 0, distances))

    def add_ties(self, moved: Array, distances: Array | None) -> None:
        """From a run that was perturbed firmly."""
        self._note_size(moved)
        if distances is not None:
            self.ties |= self._jumps(distances)
            # A ReLU at its threshold: the zero says nothing about the scale of what it cut off.
            self._parts[(self.values == 0) & (distances > 0)] = 0

    def add_runtime_noise(self, distances: Array) -> None:
        """Capped, so that a fault which jumps cannot pass for noise."""
        scales = np.maximum(self._magnitudes, min(self.magnitude, 1))
        limits = np.maximum(_MOST_RUNTIME_NOISE * scales, _FLOAT32_EPSILON)
        self._raise_noise(np.minimum(finite(distances), limits[self._parts]))

    def compare(self, actual: Array, distances: Array | None) -> Comparison:
        """`distances` is None where the shapes differ and the rows could not be paired."""
        tolerances = self.tolerances
        whole, nan = float(tolerances[0]), float("nan")
        self.is_compared = distances is not None
        other_shape = f"has shape {actual.shape} instead of {self.values.shape}"
        if has_nan([actual]):
            return Comparison(nan, whole, "holds NaN", may_be_rounding=False)
        if actual.shape != self.values.shape:
            # A score at its threshold decides how many rows there are.
            change = abs(actual.size - self.values.size)
            if actual.ndim != self.values.ndim or not 0 < change <= 2 * self._most_size_change:
                return Comparison(nan, whole, other_shape, may_be_rounding=self._most_size_change > 0)
        if distances is None:
            return Comparison(0.0, whole)

        distances = np.where(self.ties, 0, distances)
        beyond = distances > tolerances[self._parts]
        if np.count_nonzero(beyond) <= self._most_flips:  # Rounding flips as many, though not these.
            distances[beyond] = 0
            errors = largest_by_part(distances, self._parts)
            part = int(errors.argmax())
            self.error = float(errors[part])
            return Comparison(float(errors[part]), float(tolerances[part]))
        errors = largest_by_part(np.where(beyond, distances, 0), self._parts)
        part = int((errors / np.maximum(tolerances, np.finfo(np.float32).tiny)).argmax())
        error, tolerance = float(errors[part]), float(tolerances[part])
        if not self.is_float:
            problem = f"differs in {np.count_nonzero(beyond):,} of {beyond.size:,} elements"
        else:
            problem = f"is off by {error:.3g}, where rounding explains {tolerance:.3g}"
            if part:
                problem += f" in its values up to {self._magnitudes[part]:.2g}"
        return Comparison(error, tolerance, problem, error < 16 * tolerance or bool(self.ties.any()))

    def _note_size(self, moved: Array) -> None:
        self._most_size_change = max(self._most_size_change, abs(moved.size - self.values.size))

    def _jumps(self, distances: Array) -> Array:
        jumps = np.asarray(~(distances <= self._precision.jump * self.magnitude))
        if self.is_float and np.count_nonzero(jumps) > _MOST_TIES * jumps.size:
            return np.asarray(~np.isfinite(distances))  # The rest is noise, and is measured as such.
        return jumps

    def _raise_noise(self, distances: Array) -> None:
        np.maximum(self._noise, largest_by_part(distances, self._parts), out=self._noise)


class Reference:
    """All outputs of one case."""

    def __init__(self, case: Case, precision: Precision) -> None:
        self.case = case
        self.outputs = [ExpectedOutput(values, precision) for values in case.expected]
        self._rankings = find_rankings(case)
        self._jump = precision.jump

    def add_noise(self, moved: Arrays, share: float) -> None:
        runs = zip(self.outputs, moved, self._distances(moved, self._jump), strict=True)
        for output, array, distances in runs:
            output.add_noise(array, distances, share)

    def add_ties(self, moved: Arrays) -> None:
        runs = zip(self.outputs, moved, self._distances(moved, self._jump), strict=True)
        for output, array, distances in runs:
            output.add_ties(array, distances)

    def compare(self, actual: Arrays) -> list[Comparison]:
        runs = zip(self.outputs, actual, self._distances(actual, float("inf")), strict=True)
        return [output.compare(array, distances) for output, array, distances in runs]

    def _distances(self, actual: Arrays, most_change: float) -> list[Array | None]:
        """For each output, how far each expected element is from its counterpart, where that can be told."""
        expected = self.case.expected
        result = [
            distance(wanted, found) if wanted.shape == found.shape else None
            for wanted, found in zip(expected, actual, strict=True)
        ]
        for ranking in self._rankings:
            if paired := in_expected_order(ranking, expected, actual, most_change):
                rearranged, is_lost = paired
                for index, array in rearranged.items():
                    result[index] = distances = distance(expected[index], array)
                    distances[is_lost] = np.inf
        return result


def distance(expected: Array, actual: Array) -> Array:
    """Element by element. Equal infinities are no distance apart, and unequal integers are 1 apart."""
    if expected.dtype.kind != "f":
        return np.asarray(expected != actual, np.float32)
    dtype = np.result_type(expected, actual, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(expected == actual, 0, np.abs(np.subtract(expected, actual, dtype=dtype)))
