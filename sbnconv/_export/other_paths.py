"""Adds test cases on which the model's code takes another path than the traced one."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from torch.export import ExportedProgram

from sbnconv._caller import option
from sbnconv._errors import CannotRun
from sbnconv._export.conditions import Condition, conditions_of, element_count, fixed_axes, sizes_that_fail
from sbnconv._export.decisions import Decision, record_decisions
from sbnconv._export.original import Original
from sbnconv._export.pipeline import CannotExport
from sbnconv._export.trace import NeedsValues, capture
from sbnconv._inputs import Signature, Sizes
from sbnconv._inputs.synthetic import has_nan
from sbnconv._report import Note
from sbnconv._runtime import Batch
from sbnconv._text import listing
from sbnconv._verify import Case, OutputCheck, Verdict, case_at

_logger = logging.getLogger(__name__)

REWRITE_BRANCH = "Write that step with torch.where or torch.cond"

# A test on more input than both of these could exhaust the memory.
_MAX_ELEMENTS = 2**23
_MAX_TIMES_EXAMPLE = 16
_TRIES_PER_CONDITION = 3
_MAX_PATHS = 16
_TINY = 16
# A gain and an offset for an input: other signs, ranges and levels, the mildest first.
_PROBES = ((-1, 0), (0, 0), (1 / 255, 0), (1, 4), (1, -4), (255, 0), (-255, 0))


class OnePathOnly(CannotExport):
    """The graph holds one side of a branch on values, and nothing shows that real inputs take it."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.problem)
        self.verdict = verdict


@dataclass
class OtherPaths:
    """What is known of the paths that a graph lacks.

    Attributes:
        cases: All the cases to compare on, the ordinary ones first.
        conditions: The tests of sizes that the model was seen to run without.
        fixed_axes: The dynamic axes of which the code made a constant. At another size it may not.
        reads_values: The first path or number in the graph that in the model depends on the data.
    """

    original: Original
    signature: Signature
    cases: list[Case]
    conditions: list[str] = field(default_factory=list)
    fixed_axes: list[str] = field(default_factory=list)
    reads_values: Decision | None = None
    # The reads that no input was seen to flip, and whether real data was among those.
    _one_sided: list[tuple[Decision, bool]] = field(default_factory=list)
    _refused: list[Sizes] = field(default_factory=list)

    def explore(self, batch: Batch, program: ExportedProgram | None) -> None:
        """Add cases for the graph that was traced on `batch`, by way of `program` if there is one.

        Raises:
            CannotExport: No test could show that the graph is right at every size.
        """
        if self.original.is_script or self.original.program is not None:  # It has no other paths left.
            return
        if program is not None and (line := self.original.read_missing_from(program)):
            raise NeedsValues(f"the code reads a tensor's values, which a graph cannot record, at {line}")
        if program is None:
            decisions = record_decisions(self.original, batch)
            read = self._read_of_dynamic_size(batch, decisions)
            self.reads_values = next((each for each in decisions if each.depends_on_data), None)
            if self.reads_values:
                self._flip_values(batch, decisions)
            try:
                program = capture(self.original, self.signature, batch) if read else None
            except CannotExport as error:
                raise CannotExport(f"{read}, and torch cannot tell which sizes that suits") from error
        if program is not None:
            self.fixed_axes = fixed_axes(program, self.signature)
            if self.fixed_axes:
                raise CannotExport(f"its code depends on the exact size of {' and '.join(self.fixed_axes)}")
            self._flip_sizes(self.signature.sizes_of(batch), conditions_of(program, self.signature))

    def require_proof(self, check: OutputCheck) -> list[Note]:
        """Refuse a branch on values whose other side went untested, unless real data takes the traced one.

        That may be the path for "nothing found", so the data must also bring out every output.
        """
        if not self._one_sided or check.flaw:
            return []
        read, is_real = min(self._one_sided, key=lambda each: each[1])
        if is_real and not check.unchecked():
            text = f"The graph holds only the path that the data took, while {read}."
            return [Note("one-path", text)]
        data, blind = option("--data", "data="), listing(check.unchecked())
        raise OnePathOnly(
            check.failure(
                f"a graph holds only one path, while {read}, and no test input took another. "
                f"{REWRITE_BRANCH}, or pass {data} with real inputs that "
                + (f"bring out {blind}" if blind else "take the path to keep")
            )
        )

    def _flip_values(self, batch: Batch, traced: list[Decision]) -> None:
        """Add each probe that gives a read of values another answer, and note the reads that stay."""
        answers: dict[object, dict[bool | str, Decision]] = {}
        in_data = set[object]()

        def learn(decisions: Sequence[Decision]) -> dict[object, bool | str]:
            calls, found = Counter[object](), dict[object, bool | str]()
            for each in decisions:
                if each.depends_on_data:
                    calls[each.line] += 1
                    found[each.line, calls[each.line]] = each.answer
                    answers.setdefault((each.line, calls[each.line]), {})[each.answer] = each
            return found

        own = learn(traced)
        for case in sorted(self.cases, key=lambda case: not case.real_samples):
            if any(_is_unproven(seen) and read not in in_data for read, seen in answers.items()):
                with suppress(CannotExport):
                    reads = learn(record_decisions(self.original, case.inputs))
                    in_data.update(reads if case.real_samples else ())
        for probe in _probes(batch):
            try:
                expected = self.original.trial(probe)
                if has_nan(expected) or learn(record_decisions(self.original, probe)) == own:
                    continue
            except (CannotRun, CannotExport):
                continue
            if list(expected) != list(self.cases[0].expected):
                raise NeedsValues(f"which outputs it has can change, as {self.reads_values}")
            sizes = self.signature.sizes_of(probe)
            self.cases.append(Case(probe, expected, sizes, "an input that takes another branch"))
        self._one_sided = [
            (next(iter(seen.values())), read in in_data)
            for read, seen in answers.items()
            if _is_unproven(seen)
        ]

    def _read_of_dynamic_size(self, batch: Batch, decisions: list[Decision]) -> Decision | None:
        """Find a read of a size that follows a dynamic axis, by tracing the farthest case along each."""
        reads = [decision for decision in decisions if not decision.depends_on_data]
        farthest = []
        for name, size in self.signature.sizes_of(batch).items() if reads else ():
            farthest.append(max(self.cases, key=lambda case: abs(case.sizes[name] - size)))
            if farthest[-1].sizes[name] == size:
                return reads[0]
        for case in dict.fromkeys(farthest):
            others = record_decisions(self.original, case.inputs)
            if differing := [read for read in reads if read not in others]:
                return differing[0]
        return None

    def _flip_sizes(self, start: Sizes, conditions: list[Condition]) -> None:
        """Add a case for each condition that can fail. The path behind it is captured too, for its own."""
        pending, known = [(start, conditions)], [conditions]
        while pending:
            start, conditions = pending.pop(0)
            for condition, choices in sizes_that_fail(conditions, self.signature, start):
                choices = [s for s in choices if not any(all(c.holds(s) for c in path) for path in known)]
                # At tiny sizes torch's own operators test much, such as whether an axis broadcasts.
                tiny = [sizes for sizes in choices if any(sizes[n] < min(_TINY, start[n]) for n in start)]
                self._case_among(tiny, condition)
                case = self._case_among([sizes for sizes in choices if sizes not in tiny], condition)
                if case is None:
                    continue
                if len(known) > _MAX_PATHS:
                    raise CannotExport(
                        f"its code takes more paths than can be tested, as on whether {condition}"
                    )
                with suppress(CannotExport):
                    program = capture(self.original, self.signature, case.inputs)
                    if not fixed_axes(program, self.signature):  # A path for one size has no other to test.
                        known.append(conditions_of(program, self.signature))
                        pending.append((case.sizes, known[-1]))

    def _case_among(self, choices: Sequence[Sizes], condition: Condition) -> Case | None:
        """Find or add a case at one of these sizes. None if the model refuses those that are tried."""
        case = next((case for case in self.cases if case.sizes in choices), None)
        limit = max(_MAX_ELEMENTS, _MAX_TIMES_EXAMPLE * element_count(self.signature, {}))
        affordable = [sizes for sizes in choices if element_count(self.signature, sizes) <= limit]
        if choices and not affordable:
            raise CannotExport(
                f"its code tests whether {condition}, and the other answer takes too large an input"
            )
        for sizes in affordable[:_TRIES_PER_CONDITION]:
            if case is None and sizes not in self._refused:
                try:
                    self.cases.append(case := case_at(self.cases, sizes))
                except CannotRun:
                    self._refused.append(sizes)
        if case is not None and str(condition) not in self.conditions:
            _logger.info("The code tests whether %s, so %s is compared too", condition, case.sizes)
            self.conditions.append(str(condition))
        return case


def _is_unproven(answers: Collection[bool | str]) -> bool:
    """Tell whether a read lacks a side. A number always does, as Python may make any test of it."""
    return not (True in answers and False in answers)


def _probes(batch: Batch) -> Iterator[Batch]:
    """Change a batch in ways that may flip a branch. A halved integer is still a length or an index."""
    if integers := {name: x for name, x in batch.items() if x.dtype.kind in "iu"}:
        yield batch | {name: np.asarray(x - x // 2) for name, x in integers.items()}
    floats = {name: x for name, x in batch.items() if x.dtype.kind == "f"}
    for gain, offset in _PROBES if floats else ():
        yield batch | {name: np.asarray(x * gain + offset, x.dtype) for name, x in floats.items()}
