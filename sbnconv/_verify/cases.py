"""Chooses the inputs to compare on: enough to show a fault, and few enough to be quick."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from itertools import chain, islice

import numpy as np

from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._inputs import BATCH, Inputs, Sizes
from sbnconv._inputs.synthetic import Recipe, Synthesizer, has_nan, natural_like, noise
from sbnconv._runtime import Batch, Outputs, Runner, rows_of
from sbnconv._runtime.drift import Array
from sbnconv._text import count, listing
from sbnconv._verify.compare import finite, is_ranked, largest

_logger = logging.getLogger(__name__)

CALLERS_EXAMPLE = "the example inputs"

_SHAPES = Recipe("synthetic shapes", natural_like)
_NOISE = Recipe("synthetic noise", noise)
_HIGH_CONTRAST = Recipe("synthetic shapes of high contrast", natural_like, gain=2)
# Within the range of real inputs. A fault in one channel shows only on an input that excites it.
_VARIED_RECIPES = 12 * (
    _HIGH_CONTRAST,
    _SHAPES,
    Recipe("synthetic noise of high contrast", noise, gain=2),
    Recipe("synthetic shapes of low contrast", natural_like, gain=0.5),
)
# For outputs that show nothing. Detectors need contrast, and a saturated output needs less of it.
_EXTREME_RECIPES = (
    _HIGH_CONTRAST,
    Recipe("bright synthetic shapes", natural_like, shift=2),
    Recipe("synthetic shapes of extreme contrast", natural_like, gain=8),
    Recipe("faint synthetic noise", noise, gain=1 / 256),
    Recipe("synthetic shapes from 0 to 255", natural_like, span=(0, 255)),
)
# Varied cases are added while the inputs and outputs of all cases hold fewer numbers than this.
_CHEAP_NUMBERS = 4 * 3 * 224 * 224
# This many are enough, unless each shows little: in float16, or where only a few results pass a threshold.
_USUAL_VARIED = 12

# How much real data is compared. While an output shows nothing, several times as much is searched.
_DATA_NUMBERS = 16 * 3 * 224 * 224
_MIN_SAMPLES = 4
_SEARCH_FACTOR = 8
_MAX_ROWS = 8
_NUMBERS_PER_BATCH = 2**20

# Many models take only multiples of their stride or patch. The smaller the step, the more awkward the size.
_SIZE_STEPS = (1, 2, 4, 8, 16, 32, 64, 14)

_MIN_VARIATION = {2: 2**-8, 4: 2**-15, 8: 2**-40}  # as a share of the output, by bytes in its type
_FAINT_SCORE = 1e-3
_EDGE = 1e-3  # Within this share of its range from an end, a value counts as saturated.
_ENOUGH_VALUES = 32


class FixedAxis(CannotRun):
    """The model runs at only one size of the dynamic axis that is called `axis`."""

    def __init__(self, message: str, axis: str = BATCH) -> None:
        super().__init__(message)
        self.axis = axis


class OutputsChanged(SbnconvError):
    """A model returned other outputs than before. The message is the bare cause."""


@dataclass(frozen=True, eq=False)
class Case:
    """One call of the original model, which another runner must answer in the same way.

    Attributes:
        sizes: The size of each dynamic axis.
        origin: Where the inputs came from, to follow "on" in a message.
        real_samples: How many different samples of real data the inputs hold.
        at: Makes a case like this one at other sizes. Raises `CannotRun`.
    """

    inputs: Batch
    expected: Outputs
    sizes: Sizes
    origin: str
    real_samples: int = 0
    at: Callable[[Sizes], "Case"] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        others = [f"{name}={size}" for name, size in self.sizes.items() if name != BATCH]
        return " and ".join([f"at batch size {self.batch_size}", *others])

    @property
    def batch_size(self) -> int:
        return self.sizes.get(BATCH) or rows_of(self.inputs)

    @property
    def is_real(self) -> bool:
        return bool(self.real_samples) or self.origin == CALLERS_EXAMPLE

    @property
    def is_half(self) -> bool:
        return any(array.dtype == np.float16 for array in (*self.inputs.values(), *self.expected.values()))

    def is_as_finite_as(self, other: "Case") -> bool:
        """Tell whether the outputs hold no NaN, and infinities in no more of them than `other`'s."""

        def infinite(case: Case) -> int:
            return sum(x.dtype.kind == "f" and bool(np.isinf(x).any()) for x in case.expected.values())

        return not has_nan(self.expected) and infinite(self) <= infinite(other)


def make_cases(original: Runner, inputs: Inputs, *, becomes_half: bool = False) -> list[Case]:
    """Run the model on synthetic inputs, the caller's example and real data. The smallest batch is first.

    A dynamic batch is covered at two sizes or more, and other dynamic axes at three. Every run starts from
    the state that the model is in now. `becomes_half` is as for `OutputCheck`.

    Raises:
        FixedAxis: The model takes only one size of a dynamic axis.
        CannotRun: It takes no input of this kind.
        OutputsChanged: Which outputs it has depends on the input.
    """
    maker = _CaseMaker(original, inputs)
    cases = maker.first_two()
    if any(has_nan(case.expected) for case in cases):
        return cases
    small, large = (case.sizes for case in cases)
    if inputs.example_is_real and inputs.signature.origin == "declared":
        cases.append(maker.real(inputs.example, CALLERS_EXAMPLE, 0))
    data = maker.from_data(cases[0].batch_size)
    cases += _up_to(data, _DATA_NUMBERS, _MIN_SAMPLES)
    cases += _more_telling(_up_to(data, _SEARCH_FACTOR * _DATA_NUMBERS, _SEARCH_FACTOR * _MIN_SAMPLES), cases)
    affordable = (_CHEAP_NUMBERS - sum(map(_numbers, cases))) // max(_numbers(cases[0]), 1)
    varied = maker.by_recipes(small, _VARIED_RECIPES[: max(affordable, 0)], seed=200)
    varied = (case for case in varied if case.is_as_finite_as(cases[0]))
    cases += islice(varied, _USUAL_VARIED)
    if becomes_half or cases[0].is_half or any(_has_rows_chosen(cases, name) for name in cases[0].expected):
        cases += varied
    cases += _more_telling(maker.by_recipes(small, _EXTREME_RECIPES, seed=100), cases)
    if small != large and _liveliness(most_informative(cases)) > _liveliness(cases[1]):
        with suppress(CannotRun):
            cases.append(case_at(cases, large))
    cases += _at_other_sizes(cases, small)
    for case in cases:
        _logger.debug("A case %s, on %s", case, case.origin)
    return cases


def case_at(cases: Sequence[Case], sizes: Sizes) -> Case:
    """Make a case at these sizes, like the most informative of `cases`. Raises `CannotRun`."""
    ranked = sorted(
        (case for case in cases if case.at and not has_nan(case.expected)),
        key=lambda case: (_liveliness(case), not case.is_real, case.origin == _SHAPES.name),
        reverse=True,
    )
    synthetic = [case for case in ranked if not case.is_real]
    refusal = CannotRun("the model gives NaN")
    for template in dict.fromkeys(ranked[:1] + synthetic[:1]):
        assert template.at is not None
        try:
            if not has_nan((case := template.at(sizes)).expected):
                return case
        except CannotRun as error:
            refusal = error
    _logger.debug("No case at %s: %s", sizes, refusal)
    raise refusal


def most_informative(cases: Sequence[Case]) -> Case:
    """Pick the case in which the fewest outputs are empty or uniform. Among equals, a real one."""
    return max(cases, key=lambda case: (not has_nan(case.expected), _liveliness(case), case.is_real))


def variation(cases: Sequence[Case], name: str) -> float:
    """Measure the most that an element of this output differs from one sample to another.

    It is infinite where the input decides which rows there are, as that is a signal in itself.
    """
    if _has_rows_chosen(cases, name):
        return float("inf")
    has_batch = all(case.expected[name].shape[:1] == (case.batch_size,) for case in cases)
    alike = defaultdict(list)  # by the shape of a sample
    for array in _filled(cases, name):
        samples = array if has_batch else array[None]
        alike[samples.shape[1:]].append(samples)
    if all(sum(map(len, group)) == 1 for group in alike.values()):
        return max((_difference(array, array.flat[:1]) for array in _filled(cases, name)), default=0.0)
    return max(_difference(samples, group[0][:1]) for group in alike.values() for samples in group)


class _CaseMaker:
    def __init__(self, original: Runner, inputs: Inputs) -> None:
        self._original = original
        self._inputs = inputs
        self._signature = inputs.signature
        self._synthesizer = Synthesizer(
            original, inputs.signature, inputs.example, is_real=inputs.example_is_real
        )
        self._names: list[str] | None = None

    def first_two(self) -> list[Case]:
        """Make noise and shapes, at two batch sizes unless the batch is fixed. The smaller comes first."""
        if BATCH not in self._signature.sizes:
            return [self._synthetic({}, _SHAPES, 0), self._synthetic({}, _NOISE, 1)]
        own = self._signature.batch_size
        cases: list[Case] = []
        errors = []
        # Graphs are traced at 2, which therefore proves least. Not every model takes 1, or a small batch.
        for size in dict.fromkeys((1, max(own, 3), 2, 4, own + 1, 2 * own, max(own - 1, 1))):
            try:
                cases.append(self._synthetic({BATCH: size}, _SHAPES if cases else _NOISE, size))
            except CannotRun as error:
                errors.append(error)
            if len(cases) == 2:
                return sorted(cases, key=lambda case: case.batch_size)
        raise FixedAxis(str(errors[0])) if cases else errors[0]

    def by_recipes(self, sizes: Sizes, recipes: Iterable[Recipe], seed: int) -> Iterator[Case]:
        for own_seed, recipe in enumerate(recipes, seed):
            with suppress(CannotRun):
                batch, outputs, _ = self._synthesizer.make_exactly(sizes, recipe, own_seed)
                yield self._case(
                    batch, outputs, recipe.name, 0, partial(self._synthetic, recipe=recipe, seed=own_seed)
                )

    def from_data(self, min_rows: int) -> Iterator[Case]:
        """Run the data, in batches that the graph takes. Each is run only when it is asked for."""
        signature, samples = self._signature, self._inputs.samples
        rows = signature.batch_size
        if BATCH in signature.sizes:
            per_sample = max(sum(map(math.prod, signature.shapes_at({BATCH: 1}).values())), 1)
            rows = max(min(_MAX_ROWS, _NUMBERS_PER_BATCH // per_sample), min_rows)
        refusal, has_run = None, False
        for batch in self._inputs.fitting_batches(rows):
            sizes = signature.sizes_of(batch)
            fitted = signature.resized(batch, sizes | {BATCH: max(sizes.get(BATCH, 0), min_rows)})
            used = 1 if samples.is_unbatched else min(rows_of(batch), rows_of(fitted))
            try:
                yield self.real(fitted, "the data", used)
                has_run = True
            except CannotRun as error:  # A batch that was cut or repeated may no longer be valid.
                refusal = refusal or error
        if refusal and not has_run:
            raise refusal

    def real(self, batch: Batch, origin: str, samples: int) -> Case:
        def resized(sizes: Sizes) -> Case:
            other = self._signature.resized(batch, sizes)
            return self._case(other, self._original.trial(other), f"{origin}, repeated or cut to size")

        # Lengths and indices would not fit a sequence that was cut or repeated.
        can_resize = all(array.dtype.kind == "f" and array.ndim > 1 for array in batch.values())
        return self._case(
            batch, self._original.trial(batch), origin, samples, resized if can_resize else None
        )

    def _synthetic(self, sizes: Sizes, recipe: Recipe, seed: int) -> Case:
        batch, outputs, followed = self._synthesizer.make(sizes, recipe, seed)
        return self._case(
            batch, outputs, followed.name, 0, partial(self._synthetic, recipe=followed, seed=seed)
        )

    def _case(
        self,
        batch: Batch,
        outputs: Outputs,
        origin: str,
        samples: int = 0,
        at: Callable[[Sizes], Case] | None = None,
    ) -> Case:
        if self._names is None and not outputs:
            raise SbnconvError("the model returns no tensor. Make it return one, or a tuple or dict of them.")
        self._names = self._names or list(outputs)
        if list(outputs) != self._names:
            raise OutputsChanged(
                f"it returns {count(len(self._names), 'tensor')} for one input ({listing(self._names)}) "
                f"and {len(outputs)} for another ({listing(outputs) or 'none'})"
            )
        return Case(batch, outputs, self._signature.sizes_of(batch), origin, samples, at)


def _numbers(case: Case) -> int:
    return sum(array.size for array in (*case.inputs.values(), *case.expected.values()))


def _up_to(data: Iterator[Case], numbers: int, samples: int) -> Iterator[Case]:
    """Draw cases until they hold both that many input numbers and that many samples."""
    for case in data:
        yield case
        samples -= case.real_samples
        numbers -= sum(array.size for array in case.inputs.values())
        if numbers <= 0 and samples <= 0:
            return


def _at_other_sizes(cases: Sequence[Case], base: Sizes) -> list[Case]:
    """Add two sizes of each dynamic axis but the batch: together if the model allows, or else one by one."""
    own = {name: size for name, size in base.items() if name != BATCH}
    try:
        return _two_more(cases, base, own) if own else []
    except FixedAxis:
        if len(own) == 1:
            raise
    return [case for name, size in own.items() for case in _two_more(cases, base, {name: size})]


def _two_more(cases: Sequence[Case], base: Sizes, own: Sizes) -> list[Case]:
    refusals = []

    def accepted(share: float, factor: float) -> Iterator[Case]:
        for sizes in (*_awkward_sizes(own, share), {name: math.ceil(factor * n) for name, n in own.items()}):
            try:
                if sizes != own:
                    yield case_at(cases, base | sizes)
            except CannotRun as error:
                refusals.append(error)

    larger, smaller = accepted(1 / 8, 2), accepted(-1 / 4, 1 / 2)
    found = [case for case in (next(larger, None), next(smaller, None)) if case is not None]
    if not found:
        raise FixedAxis(str(refusals[0]), next(iter(own)))
    if len(found) == 1 and (another := next(chain(larger, smaller), None)) is not None:
        found.append(another)
    return found


def _awkward_sizes(own: Sizes, share: float) -> list[Sizes]:
    """Move each size by about that share of itself, in an odd number of ever larger steps.

    Axes of one size are first moved apart, since a square hides a mix-up of height and width.
    """
    direction, found = 1 if share > 0 else -1, []
    for apart in (2, 0):
        for step in _SIZE_STEPS:
            sizes = {
                name: size + direction * step * ((int(abs(share) * size / step) | 1) + apart * position)
                for position, (name, size) in enumerate(own.items())
            }
            if sizes not in found and all(0 < sizes[name] <= 3 * own[name] + 8 for name in own):
                found.append(sizes)
    return found


class _Signal(IntEnum):
    """How much an output shows. One that is empty, constant or saturated looks the same after a fault."""

    NONE = 0
    FAINT = 1
    CLEAR = 2


def _more_telling(candidates: Iterator[Case], cases: Sequence[Case]) -> list[Case]:
    """Keep the candidates that make an output show more. None is drawn once every output is clear."""
    cases = [case for case in cases if not has_nan(case.expected)]
    shown = [_signal(cases, name) for name in cases[0].expected]
    kept: list[Case] = []
    while min(shown) < _Signal.CLEAR and (case := next(candidates, None)) is not None:
        if case.is_as_finite_as(cases[0]):
            with_it = [_signal([*cases, *kept, case], name) for name in case.expected]
            if any(after > before for before, after in zip(shown, with_it, strict=True)):
                kept.append(case)
                shown = with_it
    return kept


def _signal(cases: Sequence[Case], name: str) -> _Signal:
    arrays = _filled(cases, name)
    if not arrays or not (varies := variation(cases, name)):
        return _Signal.NONE
    enough = min(_ENOUGH_VALUES, sum(array.size for array in arrays) // 16)
    if arrays[0].dtype.kind != "f":
        others = [(np.count_nonzero(array != array.flat[0]), array.size) for array in arrays]
        unusual = sum(min(int(unlike), size - int(unlike)) for unlike, size in others)
        return _Signal.CLEAR if unusual >= enough or varies > 1 else _Signal.FAINT
    arrays = [finite(array) for array in arrays]
    low, high = min(float(array.min()) for array in arrays), max(float(array.max()) for array in arrays)
    if varies <= _MIN_VARIATION[arrays[0].dtype.itemsize] * max(-low, high):
        return _Signal.NONE
    edge = _EDGE * (high - low)
    unsaturated = sum(np.count_nonzero((low + edge < array) & (array < high - edge)) for array in arrays)
    is_faint = unsaturated < min(enough, 8) or (low >= 0 and high < _FAINT_SCORE)
    return _Signal.FAINT if is_faint else _Signal.CLEAR


def _liveliness(case: Case) -> tuple[int, int]:
    """Count the outputs that are not empty, and those that hold more than one value."""
    filled = [array for array in case.expected.values() if array.size]
    return len(filled), sum(bool((array != array.flat[0]).any()) for array in filled)


def _filled(cases: Sequence[Case], name: str) -> list[Array]:
    return [case.expected[name] for case in cases if case.expected[name].size]


def _has_rows_chosen(cases: Sequence[Case], name: str) -> bool:
    shapes = defaultdict(set)
    for case in cases:
        shapes[tuple(sorted(case.sizes.items()))].add(case.expected[name].shape)
    if any(len(each) > 1 for each in shapes.values()):
        return True
    # The labels of a detector with one class, beside scores that do vary.
    index = list(cases[0].expected).index(name)
    return cases[0].expected[name].dtype.kind != "f" and any(
        is_ranked(list(case.expected.values()), index, case.batch_size) for case in cases
    )


def _difference(one: Array, other: Array) -> float:
    if one.dtype.kind != "f":
        return float(np.any(one != other))
    with np.errstate(invalid="ignore"):
        return largest(finite(np.subtract(one, other, dtype=np.promote_types(one.dtype, np.float32))))
