"""Adds test cases on which the model's code takes another path than the traced one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from sbnconv._data import Arrays, Examples, Sizes
from sbnconv._errors import CannotRun
from sbnconv._export.conditions import Condition, closed_axes, conditions_of, element_count, sizes_that_fail
from sbnconv._export.decisions import Decision, first_difference, record_decisions
from sbnconv._export.trace import CannotTrace, Traced, capture, tracing
from sbnconv._run import TorchRunner
from sbnconv._verify import Case, has_nan, with_sizes

_logger = logging.getLogger(__name__)

# A test on more input than both of these could exhaust the memory.
_MOST_ELEMENTS = 2**23
_MOST_TIMES_EXAMPLE = 16
_TRIES_PER_CONDITION = 3
_MOST_PATHS = 16
_TINY = 16
# A gain and an offset for an input: other signs, ranges and levels, the mildest first.
_PROBES = ((-1, 0), (0, 0), (1 / 255, 0), (1, 4), (1, -4), (255, 0), (-255, 0))


class SizeIsFixed(CannotTrace):
    """The code made a constant of an open axis at the traced size. It may not at another."""


@dataclass
class OtherPaths:
    """What is known of the paths that a graph lacks.

    Attributes:
        cases: All the cases to compare on, the ordinary ones first.
        branches: The conditions on sizes that the model was seen to run without.
        fixed: The first path or number in the graph that in the model depends on the data.
    """

    cases: list[Case]
    branches: list[Condition] = field(default_factory=list)
    fixed: Decision | None = None


def find_other_paths(
    original: TorchRunner, examples: Examples, inputs: Arrays, traced: Traced, cases: list[Case]
) -> OtherPaths:
    """Raises `CannotTrace` if no test could show that the graph is right at every size.

    Args:
        original: The model.
        examples: Say which axes are open.
        inputs: What it was traced on.
        traced: The result of that.
        cases: The ordinary cases.
    """
    paths = OtherPaths(cases.copy())
    program = traced.program
    if program is None and not original.is_script:  # A script's branches are all in its graph.
        with tracing(original):
            decisions = record_decisions(original, inputs)
            paths.fixed = next((each for each in decisions if each.depends_on_data), None)
            paths.cases += _cases_that_flip(original, examples, inputs, decisions)
            reads_size = _read_of_open_size(original, examples, inputs, decisions, cases)
        if reads_size is not None:
            try:
                program = capture(original, examples, inputs)
            except CannotTrace as error:
                raise CannotTrace(f"{reads_size}, and torch cannot tell which sizes that suits") from error
    if program is not None:
        if closed := closed_axes(program, examples):
            raise SizeIsFixed(f"its code depends on the exact size of {' and '.join(closed)}")
        _add_sizes(paths, original, examples, examples.sizes_of(inputs), conditions_of(program, examples))
    return paths


def _add_sizes(
    paths: OtherPaths, original: TorchRunner, examples: Examples, start: Sizes, conditions: list[Condition]
) -> None:
    """A case for each condition that can fail. The path behind it is captured too, for its own conditions."""
    pending, known, refused = [(start, conditions)], [conditions], list[Sizes]()
    while pending:
        start, conditions = pending.pop(0)
        for condition, choices in sizes_that_fail(conditions, examples, start):
            choices = [sizes for sizes in choices if not any(_is_on(path, sizes) for path in known)]
            # At tiny sizes torch's own operators test much, such as whether an axis broadcasts.
            tiny = [sizes for sizes in choices if any(sizes[n] < min(_TINY, start[n]) for n in start)]
            _case_among(tiny, paths, original, examples, condition, refused)
            others = [sizes for sizes in choices if sizes not in tiny]
            case = _case_among(others, paths, original, examples, condition, refused)
            if case is None:
                continue
            if len(known) > _MOST_PATHS:
                raise CannotTrace(f"its code takes more paths than can be tested, as on whether {condition}")
            with suppress(CannotTrace):
                program = capture(original, examples, case.inputs)
                if not closed_axes(program, examples):  # A path for one size has no other to test.
                    known.append(conditions_of(program, examples))
                    pending.append((case.sizes, known[-1]))


def _is_on(path: Sequence[Condition], sizes: Sizes) -> bool:
    return all(condition.holds(sizes) for condition in path)


def _case_among(
    choices: Sequence[Sizes],
    paths: OtherPaths,
    original: TorchRunner,
    examples: Examples,
    condition: Condition,
    refused: list[Sizes],
) -> Case | None:
    """A case at one of these sizes, at which `condition` fails. None if the model refuses those tried."""
    case = next((case for case in paths.cases if case.sizes in choices), None)
    limit = max(_MOST_ELEMENTS, _MOST_TIMES_EXAMPLE * element_count(examples, {}))
    affordable = [sizes for sizes in choices if element_count(examples, sizes) <= limit]
    if choices and not affordable:
        raise CannotTrace(
            f"its code tests whether {condition}, and the other answer takes too large an input"
        )
    for sizes in affordable[:_TRIES_PER_CONDITION]:
        if case is None and sizes not in refused:
            if added := with_sizes(paths.cases, [sizes], original, examples)[len(paths.cases) :]:
                paths.cases += added
                case = added[0]
            else:
                refused.append(sizes)
    if case is not None and str(condition) not in map(str, paths.branches):
        _logger.info("The code tests whether %s, so %s is compared too", condition, case.sizes)
        paths.branches.append(condition)
    return case


def _read_of_open_size(
    original: TorchRunner, examples: Examples, inputs: Arrays, decisions: list[Decision], cases: list[Case]
) -> Decision | None:
    """Sizes that stay the same in the cases farthest from the traced one do not follow an open axis."""
    if all(decision.depends_on_data for decision in decisions):
        return None
    start = examples.sizes_of(inputs)
    farthest = {}
    for name, size in start.items():
        distances = [abs(case.sizes[name] - size) for case in cases]
        if not any(distances):
            return next(decision for decision in decisions if not decision.depends_on_data)
        index = distances.index(max(distances))
        farthest[index] = cases[index]
    for case in farthest.values():
        if decision := first_difference(decisions, record_decisions(original, case.inputs)):
            return decision
    return None


def _cases_that_flip(
    original: TorchRunner, examples: Examples, inputs: Arrays, decisions: list[Decision]
) -> Iterator[Case]:
    """Inputs on which a read of values gives another answer, as far as simple changes find them."""
    traced = _answers(decisions)
    unflipped = {line for line, _ in traced}
    for probe in _probes(inputs):
        if not unflipped:
            return
        try:
            [expected] = original.run([probe])
        except CannotRun:
            continue
        flipped = {line for line, _ in _answers(record_decisions(original, probe)) - traced} & unflipped
        if flipped and not has_nan(expected):
            unflipped -= flipped
            yield Case(probe, expected, examples.sizes_of(probe), "an input that takes another branch")


def _answers(decisions: Sequence[Decision]) -> set[tuple[object, bool | str]]:
    return {(each.line, each.answer) for each in decisions if each.origin.values}


def _probes(inputs: Arrays) -> Iterator[Arrays]:
    if any(array.dtype.kind in "iu" for array in inputs):  # Half of a length or an index is one too.
        yield [np.asarray(array - array // 2) if array.dtype.kind in "iu" else array for array in inputs]
    for gain, offset in _PROBES:
        yield [np.asarray(a * gain + offset, a.dtype) if a.dtype.kind == "f" else a for a in inputs]
