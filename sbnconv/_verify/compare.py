"""Compares the outputs of one run with the original's, within a tolerance that follows measured noise.

An output is split into parts of like magnitude, such as boxes in pixels and scores from 0 to 1, and each
has its own tolerance. Results that are sorted by score are paired row by row first, as rounding may swap
near-equal ones. Scores are compared with the rest of each row, so a row can move only among its equals.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sbnconv._runtime.drift import Array

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_MAX_TIES = 0.25  # as a share of the elements
# Shares of an output's magnitude.
_WEAK = 0.1
_QUIET = 2**-16
_MAX_RUNTIME_NOISE = 1e-4
_APPROXIMATION = 2e-5  # by which runtimes' own exp, erf and the like may differ in a small part

_PART_RATIO = 8  # between the magnitudes of one part and the next
_MAX_PARTS = 8

_MAX_ROWS = 3000
_MAX_ROWS_IN_ALL = 2**17
_MAX_COLUMNS = 128  # Anything wider is a picture or a vector in each row, and holds no score.
_MAX_PAIRING_WORK = 2**25
_NO_PARTNER = -1


@dataclass(frozen=True)
class FloatRules:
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
SINGLE = FloatRules(_FLOAT32_EPSILON, margin=8, weight_share=0.5, jump=0.01, firm_steps=32)
# Here a real fault may be only ten times the noise, so the margins are narrower.
HALF = FloatRules(float(np.finfo(np.float16).eps), margin=3, weight_share=1, jump=0.1, firm_steps=4)
# Every number moves by a whole unit, since less would be rounded away. That overstates the noise.
BFLOAT = FloatRules(2**-7, margin=1, weight_share=1, jump=0.5, firm_steps=2)


@dataclass(frozen=True, eq=False)
class Difference:
    """One output of one case. `problem` continues a sentence that begins with the output's name."""

    error: float
    tolerance: float
    problem: str | None = None

    @property
    def nearness_to_failing(self) -> tuple[bool, float, float]:
        share = self.error / self.tolerance if self.tolerance else 0.0
        return self.problem is not None, share, self.tolerance


class ExpectedOutput:
    """One output in one case. `ties` marks the elements that rounding decides, such as a close argmax."""

    def __init__(self, values: Array, precision: FloatRules) -> None:
        self.values = values
        self.ties = np.zeros(values.shape, bool)
        self.is_float = values.dtype.kind == "f"
        self.is_compared = True
        self.error = 0.0  # in the last comparison that passed
        self._precision = precision
        self._max_flips = 0  # in one sample of the noise
        self._max_size_change = 0
        self._parts = _find_parts(values) if self.is_float else np.zeros(values.shape, np.int8)
        magnitudes = np.abs(finite(values)) if self.is_float else np.zeros(values.shape)
        self._magnitudes = _largest_by_part(magnitudes, self._parts)
        self._noise = np.zeros_like(self._magnitudes)
        self.magnitude = largest(self._magnitudes)
        last = int(self._parts.max(initial=0))
        self._magnitudes[last] = self._magnitudes[last] or min(self.magnitude, 1)  # It may hold only zeros.

    @property
    def tolerances(self) -> Array:
        """The tolerance of each part."""
        if not self.is_float:
            return np.zeros_like(self._noise)
        own_type = np.finfo(self.values.dtype)
        epsilon = max(float(own_type.eps), self._precision.epsilon)
        # Sigmoid and its like have an absolute error, however small their result.
        least = max(_FLOAT32_EPSILON * min(self.magnitude, 1), float(own_type.smallest_subnormal))
        least = max(least, float(np.finfo(np.float32).smallest_normal))  # Runtimes may flush below it.
        noise = np.maximum(self._noise, epsilon * self._magnitudes)
        noise = np.maximum.accumulate(noise[::-1])[::-1]  # A part is no quieter than a smaller one.
        tolerances = self._precision.margin * np.maximum(noise, least)
        return np.asarray(
            np.maximum(tolerances, np.minimum(tolerances[0], _APPROXIMATION * self._magnitudes))
        )

    @property
    def is_weak(self) -> bool:
        """Whether rounding alone changes so much of it that a fault would not stand out."""
        if not self.is_compared or np.count_nonzero(self.ties) > _MAX_TIES * self.values.size:
            return True
        return bool(0 < _WEAK * self.magnitude < self.tolerances[0])

    @property
    def is_quiet(self) -> bool:
        """Whether it has values, and the samples so far moved only their last few digits."""
        is_steady = not self.ties.any() and not self._max_size_change
        return bool(self.values.size and is_steady and self._noise.max() <= _QUIET * self.magnitude)

    def borrow_noise(self, other: "ExpectedOutput") -> None:
        """Assume half the noise of this output in another case, which is less than a sample would find."""
        if other.magnitude:
            np.maximum(self._noise, other._noise * self.magnitude / other.magnitude / 2, out=self._noise)

    def add_noise(self, moved: Array, distances: Array | None, share: float) -> None:
        """Count `share` of how far a run moved that was perturbed about as much as by rounding."""
        self._note_size(moved)
        if distances is None:
            return
        jumps = self._jumps(distances)
        self.ties |= jumps
        self._max_flips = max(self._max_flips, int(np.count_nonzero(jumps)))
        self._raise_noise(share * np.where(jumps, 0, distances))

    def add_ties(self, moved: Array, distances: Array | None) -> None:
        """Mark the elements that jumped in a run that was perturbed firmly."""
        self._note_size(moved)
        if distances is not None:
            self.ties |= self._jumps(distances)
            # A ReLU at its threshold: the zero says nothing about the scale of what it cut off.
            self._parts[(self.values == 0) & (distances > 0)] = 0

    def add_runtime_noise(self, distances: Array) -> None:
        """Count a runtime's own noise, up to a cap, so that a fault which jumps cannot pass for it."""
        scales = np.maximum(self._magnitudes, min(self.magnitude, 1))
        limits = np.maximum(_MAX_RUNTIME_NOISE * scales, _FLOAT32_EPSILON)
        self._raise_noise(np.minimum(finite(distances), limits[self._parts]))

    def compare(self, actual: Array, distances: Array | None) -> Difference:
        """Judge one run. `distances` is None where the shapes differ and the rows could not be paired."""
        tolerances = self.tolerances
        whole, nan = float(tolerances[0]), float("nan")
        self.is_compared = distances is not None
        if actual.dtype.kind == "f" and np.isnan(actual).any():
            return Difference(nan, whole, "holds NaN")
        if actual.shape != self.values.shape:
            # A score at its threshold decides how many rows there are.
            change = abs(actual.size - self.values.size)
            if actual.ndim != self.values.ndim or not 0 < change <= 2 * self._max_size_change:
                return Difference(nan, whole, f"has shape {actual.shape} instead of {self.values.shape}")
        if distances is None:
            return Difference(0.0, whole)

        distances = np.where(self.ties, 0, distances)
        beyond = distances > tolerances[self._parts]
        if np.count_nonzero(beyond) <= self._max_flips:  # Rounding flips as many, though not these.
            distances[beyond] = 0
            errors = _largest_by_part(distances, self._parts)
            part = int(errors.argmax())
            self.error = float(errors[part])
            return Difference(float(errors[part]), float(tolerances[part]))
        errors = _largest_by_part(np.where(beyond, distances, 0), self._parts)
        part = int((errors / np.maximum(tolerances, np.finfo(np.float32).tiny)).argmax())
        error, tolerance = float(errors[part]), float(tolerances[part])
        if not self.is_float:
            problem = f"differs in {np.count_nonzero(beyond):,} of {beyond.size:,} elements"
        else:
            problem = f"is off by {error:.3g}, where rounding explains {tolerance:.3g}"
            if part:
                problem += f" in its values up to {self._magnitudes[part]:.2g}"
        return Difference(error, tolerance, problem)

    def _note_size(self, moved: Array) -> None:
        self._max_size_change = max(self._max_size_change, abs(moved.size - self.values.size))

    def _jumps(self, distances: Array) -> Array:
        jumps = np.asarray(~(distances <= self._precision.jump * self.magnitude))
        if self.is_float and np.count_nonzero(jumps) > _MAX_TIES * jumps.size:
            return np.asarray(~np.isfinite(distances))  # The rest is noise, and is measured as such.
        return jumps

    def _raise_noise(self, distances: Array) -> None:
        np.maximum(self._noise, _largest_by_part(distances, self._parts), out=self._noise)


class Reference:
    """All outputs of one run of the original."""

    def __init__(self, expected: Sequence[Array], batch_size: int, precision: FloatRules) -> None:
        self.outputs = [ExpectedOutput(values, precision) for values in expected]
        self._rankings = _find_rankings(expected, batch_size)
        self._jump = precision.jump

    def add_noise(self, moved: Sequence[Array], share: float) -> None:
        runs = zip(self.outputs, moved, self._distances(moved, self._jump), strict=True)
        for output, array, distances in runs:
            output.add_noise(array, distances, share)

    def add_ties(self, moved: Sequence[Array]) -> None:
        runs = zip(self.outputs, moved, self._distances(moved, self._jump), strict=True)
        for output, array, distances in runs:
            output.add_ties(array, distances)

    def compare(self, actual: Sequence[Array]) -> list[Difference]:
        runs = zip(self.outputs, actual, self._distances(actual, float("inf")), strict=True)
        return [output.compare(array, distances) for output, array, distances in runs]

    def _distances(self, actual: Sequence[Array], max_change: float) -> list[Array | None]:
        """Measure how far each expected element is from its counterpart, where that can be told."""
        expected = [output.values for output in self.outputs]
        result = [
            distance(wanted, found) if wanted.shape == found.shape else None
            for wanted, found in zip(expected, actual, strict=True)
        ]
        for ranking in self._rankings:
            if paired := _in_expected_order(ranking, expected, actual, max_change):
                rearranged, is_lost = paired
                for index, array in rearranged.items():
                    result[index] = distances = distance(expected[index], array)
                    distances[is_lost] = np.inf
        return result


def is_ranked(outputs: Sequence[Array], index: int, batch_size: int) -> bool:
    """Tell whether that output has a row for each of some results that are sorted by score."""
    return any(index in ranking.outputs for ranking in _find_rankings(outputs, batch_size))


def distance(expected: Array, actual: Array) -> Array:
    """Subtract element by element. Equal infinities are 0 apart, and unequal integers are 1 apart."""
    if expected.dtype.kind != "f":
        return np.asarray(expected != actual, np.float32)
    dtype = np.result_type(expected, actual, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(expected == actual, 0, np.abs(np.subtract(expected, actual, dtype=dtype)))


def finite(array: Array) -> Array:
    """Put 0 in place of NaN and infinities."""
    is_finite = np.isfinite(array)
    return array if is_finite.all() else np.where(is_finite, array, 0)


def largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0))


def _find_parts(output: Array) -> Array:
    """Give each element the number of its part. Part 0 has the largest values.

    An element belongs with the quietest slice that it lies in, along any axis. So it is never small
    merely by chance, unless its slices are. Slices of zeros tell no scale. They go with values
    of 1, as scores that were cut off should, or with the last part if that is smaller.
    """
    parts = np.zeros(output.shape, np.int8)
    magnitudes = np.abs(finite(output))
    whole = largest(magnitudes)
    if not whole:
        return parts
    is_in_empty_slice = np.zeros(output.shape, bool)
    for axis in range(output.ndim):
        others = tuple(each for each in range(output.ndim) if each != axis)
        slices = magnitudes.max(others, keepdims=True).astype(float)
        np.maximum(parts, _part_of(np.where(slices > 0, slices, whole) / whole), out=parts)
        is_in_empty_slice |= slices == 0
    parts[is_in_empty_slice] = max(parts.max(), _part_of(np.array(1 / max(whole, 1))))
    return parts


def _part_of(shares: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.asarray(
            np.clip(np.floor(-np.log(shares) / np.log(_PART_RATIO)), 0, _MAX_PARTS - 1), np.int8
        )


def _largest_by_part(values: Array, parts: Array) -> Array:
    """Find the largest of `values`, which are not negative, in each part. 0 for a part that has none."""
    result = np.zeros(_MAX_PARTS)
    for part in range(int(parts.max(initial=0)) + 1):
        result[part] = values.max(initial=0, where=parts == part)
    return result


@dataclass(frozen=True)
class _Ranking:
    """Outputs that have one row for each result along `axis`, and the column that sorts them all."""

    outputs: tuple[int, ...]
    axis: int
    score_output: int
    score_column: int


def _find_rankings(outputs: Sequence[Array], batch_size: int) -> list[_Ranking]:
    """Group the outputs by the scores that sort them. No output is in two groups."""
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by the shape up to the axis of rows
    for index, array in enumerate(outputs):
        for axis, rows in enumerate(array.shape if array.size and array.dtype.kind in "biuf" else ()):
            is_batch = axis == 0 and rows == batch_size
            shape = array.shape[: axis + 1]
            if 1 < rows <= _MAX_ROWS and math.prod(shape) <= _MAX_ROWS_IN_ALL and not is_batch:
                groups[shape].append(index)
    rankings: list[_Ranking] = []
    for shape in sorted(groups, key=lambda shape: -shape[-1]):
        taken = {index for ranking in rankings for index in ranking.outputs}
        rankings += _rankings_among([i for i in groups[shape] if i not in taken], outputs, len(shape) - 1)
    return rankings


def _in_expected_order(
    ranking: _Ranking, expected: Sequence[Array], actual: Sequence[Array], max_change: float
) -> tuple[dict[int, Array], Array] | None:
    """Rearrange the rows of `actual` to match, and tell which expected rows found no partner.

    Args:
        ranking: Which outputs to rearrange.
        expected: All outputs of the original.
        actual: All outputs of another run, which may have more rows or fewer.
        max_change: A row is no partner if a column differs by more than this share of its magnitude.

    Returns:
        None if `actual` is not sorted, or does not have the same columns.
    """
    axis, first = ranking.axis, actual[ranking.score_output]
    rows = first.shape[axis] if first.ndim > axis else 0
    for index in ranking.outputs:
        wanted = expected[index].shape
        if actual[index].shape != (*wanted[:axis], rows, *wanted[axis + 1 :]):
            return None
    if not 0 < rows <= 2 * _MAX_ROWS or not _is_descending(_table(first, axis))[ranking.score_column]:
        return None
    wanted_rows, found_rows = _features(ranking, expected, actual)
    partners = np.stack([_pair(*rows) for rows in zip(wanted_rows, found_rows, strict=True)])
    order = partners[..., None]
    change = np.abs(np.take_along_axis(found_rows, order, 1) - wanted_rows).max(2)
    rearranged = {
        index: np.take_along_axis(_table(actual[index], axis), order, 1).reshape(expected[index].shape)
        for index in ranking.outputs
    }
    is_lost = (partners == _NO_PARTNER) | (change > max_change)
    return rearranged, is_lost.reshape(expected[ranking.score_output].shape[: axis + 1])


def _rankings_among(group: list[int], outputs: Sequence[Array], axis: int) -> list[_Ranking]:
    columns = {index: _score_column(outputs[index], axis) for index in group}
    scores = [(index, column) for index, column in columns.items() if column is not None]
    if not scores:
        return []
    # Boxes, labels and scores for one image after another, with equally many rows by chance or by limit.
    width = len(group) // len(scores)
    runs = [tuple(group[start : start + width]) for start in range(0, len(group), width)]
    if len(runs) == len(scores) and all(index in run for (index, _), run in zip(scores, runs, strict=True)):
        return [_Ranking(run, axis, *score) for run, score in zip(runs, scores, strict=True)]
    return [_Ranking(tuple(group), axis, *scores[0])]


def _score_column(array: Array, axis: int) -> int | None:
    if array.dtype.kind != "f" or math.prod(array.shape[axis + 1 :]) > _MAX_COLUMNS:
        return None
    table = _table(array, axis)
    for index in np.flatnonzero(_is_descending(table)):
        column = table[..., index]
        if (column != column[:, :1]).any() and (column != np.round(column)).any():
            return int(index)
    return None


def _is_descending(table: Array) -> Array:
    return np.asarray((table[:, :-1] >= table[:, 1:]).all((0, 1)))


def _table(array: Array, axis: int) -> Array:
    """Reshape an output to (samples, rows, columns)."""
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :]))


def _features(ranking: _Ranking, expected: Sequence[Array], actual: Sequence[Array]) -> tuple[Array, Array]:
    """Join each run's outputs into one table, with every column scaled to a magnitude of about 1."""
    wanted, found = [], []
    for index in ranking.outputs:
        one, other = _table(expected[index], ranking.axis), _table(actual[index], ranking.axis)
        stride = math.ceil(one.shape[2] / _MAX_COLUMNS)
        one, other = (finite(table[..., ::stride].astype(float)) for table in (one, other))
        scale = np.abs(one).max((0, 1) if stride == 1 else None)
        if expected[index].dtype.kind != "f":
            scale = np.ones_like(scale)  # Any other label is far away.
        scale = np.where(scale > 0, scale, 1)
        wanted.append(one / scale)
        found.append(other / scale)
    return np.concatenate(wanted, 2), np.concatenate(found, 2)


def _pair(wanted: Array, found: Array) -> Array:
    """Give each wanted row the nearest found row that no nearer pair has taken."""
    rows, others = np.arange(len(wanted)), np.arange(len(found))
    distances = 1e-14 * np.abs(rows[:, None] - others)  # Equal rows stay in place.
    stride = math.ceil(wanted.shape[1] / max(_MAX_PAIRING_WORK // distances.size, 8))
    for column in range(0, wanted.shape[1], stride):
        distances += np.abs(wanted[:, column, None] - found[:, column])
    partners = np.full(len(wanted), _NO_PARTNER)
    for row in np.argsort(distances.min(1))[: len(found)]:
        partners[row] = distances[row].argmin()
        distances[:, partners[row]] = np.inf
    return partners
