"""Two questions about one fold: is it accurate enough in the file's type, and is it right?"""

import logging
import math
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._errors import CannotRun
from sbnconv._fold.affine import CannotFold
from sbnconv._fold.check.probes import distributions
from sbnconv._fold.check.region import NoisyRun, PlannedRun, Probe, Region, RoundedRun, Run
from sbnconv._fold.results import Mismatch
from sbnconv._fold.rewrite import Rewrite
from sbnconv._onnx import Evaluator

_logger = logging.getLogger(__name__)

_EPSILON = float(np.finfo(np.float32).eps)
_NEGLIGIBLE = 2.0**-100  # Below this, float32 itself has lost its digits.
_FEWEST_SAMPLES = 8  # for a channel to be judged on its own
_FAULT_MARGIN = 64  # times float32's rounding noise
_LOSS_MARGIN = 8  # times the error that the unfolded nodes have in the same type
_SHORT_AVERAGE = 64  # A longer one is summed in order, and its error grows with its length.


class FoldCheck:
    """Make it before the rewrite is committed, as it runs the unfolded nodes. `can_run` says if they did.

    Args:
        rewrite: A whole fold or merge, rounded but not committed.
        layer: The nodes of the layer that is being folded. A merge has none.
        evaluator: One for the whole model, so that like nodes share their sessions.
    """

    def __init__(self, rewrite: Rewrite, layer: tuple[ir.Node, ...], evaluator: Evaluator) -> None:
        self._region = Region(rewrite, evaluator)
        self._dtype = _narrowest_type(rewrite)
        self._probes: list[Probe] = []
        self._expected: list[Array] = []
        self._margin = float(_FAULT_MARGIN)
        self._unfolded_noise: list[Array] = []
        self.can_run = False
        for distribution in distributions(self._region, layer):
            try:
                self._run_unfolded(distribution.draw)
            except CannotRun as error:
                _logger.debug("The nodes do not run at %s: %s", list(distribution.shapes.values()), error)
                continue
            self.can_run = True
            break

    def require_accuracy(self) -> None:
        """Raises `CannotFold` if rounding would hurt the folded nodes far more than the unfolded ones."""
        region, dtype = self._region, self._dtype
        rounded = (*region.rewrite.rounded.values(), *region.rewrite.rounded_biases.values())
        if not self.can_run or (dtype.bitwidth >= 32 and not any(each.was_flushed for each in rounded)):
            return
        try:
            unfolded = self._results(lambda probe: RoundedRun(region, probe, dtype=dtype))
            folded = self._results(lambda probe: PlannedRun(region, probe, dtype=dtype))
            # Measured from the fold's own exact result, so that a wrong fold is not taken for a rough one.
            exact = self._results(lambda probe: PlannedRun(region, probe, is_exact=True))
        except CannotRun:  # `mismatch` will find that too.
            return
        unit = float(ml_dtypes.finfo(dtype.numpy()).eps)
        for expected, before, after, ideal in zip(self._expected, unfolded, folded, exact, strict=True):
            if ideal.shape != expected.shape:
                return
            usable = np.isfinite(before) & np.isfinite(ideal)
            noise = np.maximum(np.abs(before - expected), unit / 4 * np.abs(expected))
            noise = np.maximum(noise, unit**2 * _typical_size(expected))
            error, usual = _worst(np.where(usable, after - ideal, 0), np.where(usable, noise, 0))
            if not error <= _LOSS_MARGIN * usual:
                growth = f"be {error / usual:,.0f} times as large" if math.isfinite(error) else "overflow"
                raise CannotFold(f"it would lose accuracy in {dtype.numpy().name}: the error would {growth}")

    def mismatch(self) -> Mismatch | None:
        """Call once the rewrite is committed. None if the graph still computes what it did."""
        if not self.can_run:
            return None
        try:
            actual = self._results(lambda probe: Run(self._region, probe))
            if [each.shape for each in actual] != [each.shape for each in self._expected]:
                return Mismatch(math.nan, 0.0)
            if self._compare(actual, self._unfolded_noise) is None:
                return None
            # The folded nodes may cancel large numbers where the unfolded ones did not.
            moved = self._results(lambda probe: NoisyRun(self._region, probe))
        except CannotRun as error:
            _logger.debug("The folded nodes do not run: %s", error)
            return Mismatch(math.nan, 0.0)
        runs = zip(self._unfolded_noise, moved, actual, strict=True)
        return self._compare(
            actual, [np.fmax(noise, np.abs(after - before)) for noise, after, before in runs]
        )

    def _run_unfolded(self, draw: Callable[[int], Probe]) -> None:
        runs = [Run(self._region, self._representable(draw(1)))]
        ends = self._region.ends()
        shapes = [array.shape for array in runs[0].results(ends)]
        per_channel = min(
            (math.prod(shape) // max(1, *shape, 1) for shape in shapes), default=_FEWEST_SAMPLES
        )
        for seed in range(2, 1 + math.ceil(_FEWEST_SAMPLES / max(per_channel, 1))):
            runs.append(Run(self._region, self._representable(draw(seed))))
        self._probes = [run.probe for run in runs]
        self._expected = _stacked([run.results(ends) for run in runs])
        self._margin = _FAULT_MARGIN * max(1, runs[0].longest_average / _SHORT_AVERAGE)
        moved = self._results(lambda probe: NoisyRun(self._region, probe))
        self._unfolded_noise = [np.abs(a - b) for a, b in zip(moved, self._expected, strict=True)]

    def _representable(self, probe: Probe) -> Probe:
        rounding = RoundedRun(self._region, probe, dtype=self._dtype)
        return Probe({value: rounding.adjust(array) for value, array in probe.arrays.items()}, probe.sizes)

    def _results(self, make_run: Callable[[Probe], Run]) -> list[Array]:
        ends = self._region.ends()
        return _stacked([make_run(probe).results(ends) for probe in self._probes])

    def _compare(self, actual: list[Array], noises: list[Array]) -> Mismatch | None:
        for expected, found, noise in zip(self._expected, actual, noises, strict=True):
            usable = np.isfinite(expected) & np.isfinite(noise)
            floor = np.maximum(_EPSILON * np.abs(expected), _EPSILON**2 * _typical_size(expected))
            noise = np.maximum(noise, floor)
            error, usual = _worst(np.where(usable, found - expected, 0), np.where(usable, noise, 0))
            if not error <= self._margin * usual:
                return Mismatch(error, self._margin * usual)
        return None


def _narrowest_type(rewrite: Rewrite) -> ir.DataType:
    """Of the new weights, once they are in the file. The check itself has no more than float32."""
    types = [rewrite.weights.type_in_file(rewrite.dtype(*slot)) for slot in rewrite.tensors]
    return min([ir.DataType.FLOAT, *types], key=lambda dtype: dtype.bitwidth)


def _stacked(runs: list[list[Array]]) -> list[Array]:
    """For each end, its results from all probes along a new first axis."""
    return [np.stack(arrays, dtype=np.float64) for arrays in zip(*runs, strict=True)]


def _typical_size(array: Array) -> float:
    finite = array[np.isfinite(array)]
    return math.sqrt(np.square(finite).mean()) if finite.size else 0.0


def _worst(errors: Array, noise: Array) -> tuple[float, float]:
    """The error and the noise, as root mean squares, of the slice in which their ratio is highest."""
    worst = (0.0, 1.0)
    squares = np.square(errors), np.square(noise)
    for axes in _slices(errors.shape):
        error, usual = (np.sqrt(each.mean(axes)).ravel() for each in squares)
        usual = np.maximum(usual, _NEGLIGIBLE)
        index = np.argmax(error / usual)
        if not error[index] / usual[index] <= worst[0] / worst[1]:
            worst = (float(error[index]), float(usual[index]))
        if math.isnan(worst[0]):
            break
    return worst


def _slices(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The axes to average over, so as to keep each axis in turn. One of them has the channels."""
    if math.prod(shape):
        yield tuple(range(len(shape)))
    for kept, size in enumerate(shape[1:], 1):
        if size > 1 and math.prod(shape) >= _FEWEST_SAMPLES * size:
            yield tuple(axis for axis in range(len(shape)) if axis != kept)
