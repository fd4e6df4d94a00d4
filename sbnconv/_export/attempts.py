"""Tries the ways to export a module in order, until one gives a verified file."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from sbnconv._caller import option
from sbnconv._data import BATCH, Arrays, Examples
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.conditions import Condition
from sbnconv._export.model_inputs import ExportInputs
from sbnconv._export.options import ExportOptions
from sbnconv._export.other_paths import OtherPaths, SizeIsFixed, find_other_paths
from sbnconv._export.pipeline import TracedWrongly, UnfoldedGraph, VerificationFailed, fold_verify_write
from sbnconv._export.trace import CannotTrace, Exporter, NeedsValues, exporters_for, trace_module
from sbnconv._layers import Layer
from sbnconv._output import Destination
from sbnconv._progress import task
from sbnconv._report import Report
from sbnconv._run import OutputsChanged
from sbnconv._text import listing
from sbnconv._verify import Case, FixedAxis, OutputCheck, has_nan, make_cases, most_informative, with_sizes

_logger = logging.getLogger(__name__)

# torch treats sizes 0 and 1 as special cases, so an open axis is traced at 2 or more.
_SMALLEST_TRACED = 2
# Most models halve their input up to five times.
_STRIDE = 32
_MOST_ROWS = 3


@dataclass(frozen=True, eq=False)
class _Attempt:
    exporter: Exporter
    examples: Examples  # with the axes to keep open
    inputs: Arrays | None = None  # to trace on, if not the usual ones


@dataclass(frozen=True)
class _Failure:
    attempt: _Attempt
    error: SbnconvError
    branches: Sequence[Condition] = ()

    @property
    def cause(self) -> str:
        if isinstance(self.error, TracedWrongly):
            return f"the graph did not match the model ({self.error.symptom}){_naming(self.branches)}"
        if isinstance(self.error, FixedAxis):
            return f"at another size it gives {self.error}"
        return str(self.error)

    def rules_out(self, other: _Attempt) -> bool:
        if isinstance(self.error, CannotRun | OutputsChanged):
            return other.examples is self.attempt.examples
        if isinstance(self.error, NeedsValues):
            return other.exporter is self.attempt.exporter
        # Either exporter keeps only one side of a branch.
        same_axes = other.examples is self.attempt.examples
        return bool(self.branches) and same_axes and other.exporter is not self.attempt.exporter


@dataclass
class ModuleExport:
    """The export of one module, which is in eval mode."""

    inputs: ExportInputs
    layers: Sequence[Layer]
    destination: Destination
    options: ExportOptions
    _failures: list[_Failure] = field(default_factory=list)
    _cases: dict[int, list[Case]] = field(default_factory=dict)  # by the id of the examples

    def run(self, report: Report) -> Report:
        """Returns a completed copy of `report`, or raises the error that tells most."""
        choices = _choices_of_batch(self.inputs.examples, static=self.options.static)
        exporters = exporters_for(self.inputs.original, self.options.opset)
        attempts = [_Attempt(exporter, examples) for exporter in exporters for examples in choices]
        while attempts:
            attempt = attempts.pop(0)
            _logger.info("Trying %s, with open axes %s", attempt.exporter.value, attempt.examples.axes)
            notes = [*report.notes, *self._fallback_notes(attempt, exporters[0], choices[0])]
            outcome = self._try(attempt, replace(report, notes=notes))
            if isinstance(outcome, Report):
                return outcome
            _logger.info("That failed: %s", outcome.cause)
            self._failures.append(outcome)
            attempts = [each for each in attempts if not outcome.rules_out(each)]
            if attempt.inputs is None and (outcome.branches or isinstance(outcome.error, SizeIsFixed)):
                with suppress(CannotRun, OutputsChanged):
                    attempts[:0] = self._at_other_sizes(attempt)
        raise self._final_error()

    def _try(self, attempt: _Attempt, report: Report) -> Report | _Failure:
        original, examples = self.inputs.original, attempt.examples
        paths = OtherPaths([])
        try:
            cases = self._cases_for(examples)
            inputs = attempt.inputs or _inputs_to_trace(attempt, cases)
            with task("Tracing the model"):
                traced = trace_module(original, attempt.exporter, examples, inputs, self.options.opset)
            with task("Looking for other paths through the code"):
                paths = find_other_paths(original, examples, inputs, traced, cases)
            if paths.fixed and BATCH not in examples.sizes:
                paths.cases += self._rows_of_mismatches(examples)
            if original.other_outputs:
                others = listing(original.other_outputs)
                report.notes.append(f"Outputs that are not tensors were left out: {others}.")
            seen = [case.expected for case in paths.cases]
            graph = UnfoldedGraph(
                traced.model,
                examples.names,
                replace(traced, batch_name=self.inputs.batch_name, outputs_seen=seen).finish,
                "onnxscript's optimiser",
                is_traced=True,
                layers=self.layers,
                data_dependence=str(paths.fixed) if paths.fixed else None,
            )
            check = OutputCheck(original, paths.cases, precision=self.options.rounded_to)
            return fold_verify_write(graph, check, self.destination, self.options, report)
        except (CannotRun, OutputsChanged, CannotTrace, TracedWrongly) as error:
            return _Failure(attempt, error, paths.branches)

    def _cases_for(self, examples: Examples) -> list[Case]:
        if id(examples) not in self._cases:
            self.inputs.original.forget_outputs()  # A model may return a result for each sample.
            with task("Running the model"):
                self._cases[id(examples)] = make_cases(self.inputs.original, examples)
        return self._cases[id(examples)]

    def _rows_of_mismatches(self, fixed: Examples) -> Iterator[Case]:
        """An open batch may have failed for the values in some row, which a fixed one must face too."""
        mismatched = (
            each.attempt.examples for each in self._failures if isinstance(each.error, TracedWrongly)
        )
        examples = next((each for each in mismatched if BATCH in each.sizes), None)
        if examples is None:
            return
        for case in self._cases_for(examples):
            for row in range(min(case.batch_size, _MOST_ROWS)):
                pairs = zip(case.inputs, examples.batched, strict=True)
                rows = [array[row : row + 1] if is_batched else array for array, is_batched in pairs]
                inputs = replace(examples, arrays=rows).at({BATCH: fixed.batch_size})
                with suppress(CannotRun):
                    [expected] = self.inputs.original.run([inputs])
                    if not has_nan(expected):
                        yield Case(inputs, expected, fixed.sizes_of(inputs), case.origin)

    def _at_other_sizes(self, attempt: _Attempt) -> list[_Attempt]:
        """Code that pads or resizes only when it must takes the path that suits all sizes at an odd one."""
        examples = attempt.examples
        names = [name for name in examples.sizes if name != BATCH]
        if not names:
            return []
        known = self._cases_for(examples)
        sizes = examples.sizes_of(_inputs_to_trace(attempt, known))
        # Each axis gets a size of its own. One less stays odd when halving rounds down, one more when up.
        rounded = {name: (sizes[name] // _STRIDE + step) * _STRIDE for step, name in enumerate(names, 1)}
        for offsets in ((-1, 1), (0,)):
            moved = [sizes | {name: size + offset for name, size in rounded.items()} for offset in offsets]
            if cases := with_sizes(known, moved, self.inputs.original, examples, again=True)[len(known) :]:
                return [replace(attempt, inputs=case.inputs) for case in cases]
        return []

    def _fallback_notes(self, attempt: _Attempt, first_exporter: Exporter, widest: Examples) -> list[str]:
        notes = []
        if attempt.exporter is not first_exporter:
            cause = [each for each in self._failures if each.attempt.exporter is first_exporter][-1].cause
            notes.append(f"The model was traced by {attempt.exporter.value}, as the other failed: {cause}.")
        if BATCH in widest.sizes and BATCH not in attempt.examples.sizes:
            cause = [each for each in self._failures if BATCH in each.attempt.examples.sizes][-1].cause
            notes.append(
                f"The batch size is fixed at {attempt.examples.batch_size}, as the model cannot take a "
                f"dynamic one: {cause}."
            )
        return notes

    def _final_error(self) -> SbnconvError:
        """From each exporter's attempt with the fewest open axes. A mismatch tells more than the rest."""
        last: dict[Exporter, _Failure] = {}
        for failure in self._failures:
            if failure.attempt.inputs is None:
                last[failure.attempt.exporter] = failure
        asked = [self.inputs.batch_name if name == BATCH else name for name in self.inputs.examples.sizes]
        advice = f"Give sizes in {option('--input', 'the example, without dynamic_axes')} to fix them"
        for failure in last.values():
            if isinstance(failure.error, TracedWrongly):
                if not failure.branches:
                    return failure.error
                message = (
                    f"{listing(asked)} cannot stay open, so nothing was written: {failure.cause}. "
                    f"A graph holds only one path through the code. {advice}."
                )
                return VerificationFailed(replace(failure.error.report, error=message))
        first, *others = last.values()
        if isinstance(first.error, CannotRun) and not isinstance(first.error, FixedAxis):
            return self.inputs.does_not_run(first.error)
        cause = first.cause
        for other in others:
            if other.cause != first.cause:
                cause += f". Nor can {other.attempt.exporter.value}: {other.cause}"
        if asked:
            return SbnconvError(
                f"torch cannot export the model with {listing(asked)} open: {cause}. {advice}."
            )
        return SbnconvError(f"torch cannot export the model: {cause}. Rewrite that step.")


def _choices_of_batch(examples: Examples, *, static: bool) -> list[Examples]:
    """The batch in every input that starts with its size; in the first alone, in case of chance; fixed."""
    if static or BATCH in examples.sizes or any(0 in axes for axes in examples.axes):
        return [examples]
    alike = [array.ndim > 0 and len(array) == examples.batch_size > 0 for array in examples.arrays]
    choices = [examples.with_batch(alike)] if any(alike) else []
    if sum(alike) > 1:
        choices.append(examples.with_batch([index == alike.index(True) for index in range(len(alike))]))
    return [*choices, examples]


def _inputs_to_trace(attempt: _Attempt, cases: list[Case]) -> Arrays:
    """The TorchScript exporter follows the values, so it gets those to which the model answers most."""
    examples = attempt.examples
    if attempt.exporter is Exporter.TORCHSCRIPT:
        examples = replace(examples, arrays=most_informative(cases).inputs)
        sizes = examples.sizes
    else:
        sizes = examples.sizes | {BATCH: min(case.batch_size for case in cases)}
    return examples.at({name: max(size, _SMALLEST_TRACED) for name, size in sizes.items()})


def _naming(branches: Sequence[Condition]) -> str:
    return f", whose code tests whether {listing(map(str, branches))}" if branches else ""
