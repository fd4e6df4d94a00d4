"""Chooses the inputs to compare on: enough to show a fault, and few enough to be quick."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

from sbnconv._data import BATCH, MOST_NUMBERS, Examples, Sizes
from sbnconv._errors import CannotRun
from sbnconv._verify.case import CALLERS_EXAMPLE, Case, count_infinite, has_nan
from sbnconv._verify.made_up_cases import NOISE, OTHER_RECIPES, SHAPES, VARIED_RECIPES, CaseMaker
from sbnconv._verify.real_cases import data_cases, example_case
from sbnconv._verify.runner import Runner
from sbnconv._verify.signal import Signal, liveliness, signals
from sbnconv._verify.sizes import larger_sizes, smaller_sizes

_logger = logging.getLogger(__name__)

# How much real data is compared. While an output shows nothing, several times as much is searched.
_MOST_SAMPLES = 256
_MOST_DATA_NUMBERS = 16 * 3 * 224 * 224
_LEAST_SAMPLES = 4
_SEARCH = 8
# Made-up cases are added while the inputs and outputs of all cases hold fewer numbers than this.
_CHEAP_NUMBERS = 4 * 3 * 224 * 224


class FixedAxis(CannotRun):
    """The model runs at only one size of the open axis that is called `axis`."""

    def __init__(self, message: str, axis: str = BATCH) -> None:
        super().__init__(message)
        self.axis = axis


def make_cases(original: Runner, examples: Examples) -> list[Case]:
    """Cases from every source that `examples` has. The first is at the smallest batch that the model takes.

    An open batch is covered at two sizes or more, and other open axes at three where the model takes them.

    Raises:
        FixedAxis: The model takes only one size of an open axis.
        CannotRun: It takes no input of this kind.
    """
    maker = CaseMaker(original, examples)
    cases = _first_two(maker, examples)
    if has_nan(cases[0].expected) or has_nan(cases[1].expected):
        return cases
    small, large = (case.sizes for case in cases)
    if examples.is_given:
        cases.append(example_case(original, examples))
    cases += _from_data(data_cases(original, examples, cases[0].batch_size), cases)
    cases += _while_cheap(maker, small, cases)
    cases += _more_telling(_other_recipes(maker, small), cases)
    if small != large and liveliness(most_informative(cases)) > liveliness(cases[1]):
        cases = with_sizes(cases, [{**large, BATCH: cases[1].batch_size}], original, examples, again=True)
    cases += _at_other_sizes(_templates(cases), small)
    for case in cases:
        _logger.debug("A case %s, on %s", case, case.origin)
    return cases


def with_sizes(
    cases: list[Case],
    sizes: Iterable[Mapping[str, int]],
    original: Runner,
    examples: Examples,
    *,
    again: bool = False,
) -> list[Case]:
    """`cases`, and one more at each of these sizes that the model takes.

    Args:
        cases: What `make_cases` gave. The new ones are made like the most informative of them.
        sizes: By the axes' names. An open axis that is left out keeps the example's size.
        original: The model.
        examples: Its inputs.
        again: Whether to add a case at sizes that have one already.
    """
    cases = cases.copy()
    templates = _templates(cases) or [CaseMaker(original, examples).make(examples.sizes, SHAPES, 0)]
    for entry in sizes:
        wanted = {**examples.sizes, **entry}
        if not again and any(case.sizes == wanted for case in cases):
            continue
        if any(math.prod(shape) > MOST_NUMBERS for shape in examples.shapes_at(wanted)):
            raise CannotRun(f"an input at {wanted} would be too large to test")
        try:
            cases.append(_like(templates, wanted))
        except CannotRun as error:
            _logger.debug("No case at %s: %s", wanted, error)
    return cases


def most_informative(cases: Sequence[Case]) -> Case:
    """The case in which the fewest outputs are empty or uniform. Among equals, a real one."""
    return max(_usable(cases) or cases, key=lambda case: (liveliness(case), _is_real(case)))


def _is_real(case: Case) -> bool:
    return bool(case.real_samples) or case.origin == CALLERS_EXAMPLE


def _usable(cases: Iterable[Case]) -> list[Case]:
    return [case for case in cases if not has_nan(case.expected)]


def _first_two(maker: CaseMaker, examples: Examples) -> list[Case]:
    """Noise and shapes, at two batch sizes unless the batch is fixed. The smaller comes first."""
    if BATCH not in examples.sizes:
        return [maker.make({}, SHAPES, 0), maker.make({}, NOISE, 1)]
    own = examples.batch_size
    cases: list[Case] = []
    errors = []
    # Graphs are traced at 2, which therefore proves least. Not every model takes 1, or a small batch.
    for batch_size in dict.fromkeys((1, max(own, 3), 2, 4, own + 1, 2 * own, max(own - 1, 1))):
        try:
            cases.append(maker.make({BATCH: batch_size}, SHAPES if cases else NOISE, batch_size))
        except CannotRun as error:
            errors.append(error)
        if len(cases) == 2:
            return sorted(cases, key=lambda case: case.batch_size)
    raise FixedAxis(str(errors[0])) if cases else errors[0]


def _from_data(data: Iterator[Case], others: list[Case]) -> list[Case]:
    cases = list(_up_to(data, 1))
    return cases + _more_telling(_up_to(data, _SEARCH), others + cases)


def _up_to(data: Iterator[Case], helpings: int) -> Iterator[Case]:
    samples = numbers = 0
    for case in data:
        yield case
        samples += case.real_samples
        numbers += sum(array.size for array in case.inputs)
        has_enough_numbers = numbers >= helpings * _MOST_DATA_NUMBERS and samples >= helpings * _LEAST_SAMPLES
        if has_enough_numbers or samples >= helpings * _MOST_SAMPLES:
            return


def _other_recipes(maker: CaseMaker, sizes: Sizes) -> Iterator[Case]:
    for seed, recipe in enumerate(OTHER_RECIPES, 100):
        with suppress(CannotRun):
            yield maker.make_exactly(sizes, recipe, seed)


def _while_cheap(maker: CaseMaker, sizes: Sizes, cases: list[Case]) -> list[Case]:
    """More cases for a small model. A fault in one channel shows only on an input that excites it."""
    each = _numbers(cases[0])
    wanted = min((_CHEAP_NUMBERS - sum(map(_numbers, cases))) // max(each, 1), len(VARIED_RECIPES))
    more = []
    for seed, recipe in enumerate(VARIED_RECIPES[: max(wanted, 0)], 200):
        with suppress(CannotRun):
            more.append(maker.make_exactly(sizes, recipe, seed))
    return [case for case in more if _is_finite_like(case, cases[0])]


def _numbers(case: Case) -> int:
    return sum(array.size for array in (*case.inputs, *case.expected))


def _is_finite_like(case: Case, first: Case) -> bool:
    return not has_nan(case.expected) and count_infinite(case.expected) <= count_infinite(first.expected)


def _more_telling(candidates: Iterator[Case], cases: list[Case]) -> list[Case]:
    """Those candidates that make an output show more. None is drawn once every output is clear."""
    cases = _usable(cases)
    shown = signals(cases)
    kept: list[Case] = []
    while min(shown) < Signal.CLEAR and (case := next(candidates, None)) is not None:
        if not _is_finite_like(case, cases[0]):
            continue
        with_it = signals([*cases, *kept, case])
        if any(after > before for before, after in zip(shown, with_it, strict=True)):
            _logger.debug("An output shows more on %s", case.origin)
            kept.append(case)
            shown = with_it
    return kept


def _templates(cases: Sequence[Case]) -> list[Case]:
    """The cases to imitate at other sizes: the liveliest, and a made-up one in case that is real."""
    ranked = sorted(
        (case for case in _usable(cases) if case.at),
        key=lambda case: (liveliness(case), not _is_real(case), case.origin == SHAPES.name),
        reverse=True,
    )
    if ranked and _is_real(ranked[0]):
        return ranked[:1] + [case for case in ranked if not _is_real(case)][:1]
    return ranked[:1]


def _like(templates: Sequence[Case], sizes: Sizes) -> Case:
    """Raises `CannotRun` if the model refuses these sizes, or has only NaN to answer."""
    refusal = CannotRun("the model gives NaN")
    for template in templates:
        assert template.at is not None
        try:
            case = template.at(sizes)
        except CannotRun as error:
            refusal = error
            continue
        if not has_nan(case.expected):
            return case
    raise refusal


def _at_other_sizes(templates: Sequence[Case], base: Sizes) -> list[Case]:
    """Two more sizes of each open axis but the batch: together if the model allows, or else one by one."""
    own = {name: size for name, size in base.items() if name != BATCH}
    if not own:
        return []
    try:
        return _two_more(templates, base, own)
    except FixedAxis:
        if len(own) == 1:
            raise
    return [case for name, size in own.items() for case in _two_more(templates, base, {name: size})]


def _two_more(templates: Sequence[Case], base: Sizes, own: Sizes) -> list[Case]:
    refusals = []

    def accepted(candidates: Iterable[Sizes]) -> Iterator[Case]:
        for sizes in candidates:
            try:
                yield _like(templates, {**base, **sizes})
            except CannotRun as error:
                _logger.debug("No case at %s: %s", sizes, error)
                refusals.append(error)

    larger, smaller = accepted(larger_sizes(own)), accepted(smaller_sizes(own))
    cases = [case for case in (next(larger, None), next(smaller, None)) if case is not None]
    if not cases:
        raise FixedAxis(str(refusals[0]), next(iter(own)))
    if len(cases) == 1 and (another := next(chain(larger, smaller), None)) is not None:
        cases.append(another)
    return cases
