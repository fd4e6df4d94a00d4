"""Tries the ways to export a torch model in order, until one gives a verified file."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.locate import blame_tracing
from sbnconv._export.original import Original
from sbnconv._export.other_paths import REWRITE_BRANCH, OnePathOnly, OtherPaths
from sbnconv._export.pipeline import CannotExport, Job, Pipeline, TracedWrongly
from sbnconv._export.programs import enforce_limits, size_limits
from sbnconv._export.trace import Exporter, NeedsValues, exporters_for, prepare, trace
from sbnconv._inputs import BATCH, Inputs, Signature
from sbnconv._progress import task
from sbnconv._report import Note, Report
from sbnconv._runtime import Batch
from sbnconv._text import listing
from sbnconv._verify import (
    Case,
    FixedAxis,
    OutputCheck,
    OutputsChanged,
    VerificationFailed,
    case_at,
    make_cases,
    most_informative,
)

_logger = logging.getLogger(__name__)

# torch treats sizes 0 and 1 as special cases, so a dynamic axis is traced at 2 or more.
_MIN_TRACED_SIZE = 2
# Most models halve their input up to five times.
_STRIDE = 32


@dataclass(eq=False)
class _Attempt:
    """One way to export, and why it failed."""

    exporter: Exporter
    signature: Signature
    batch: Batch | None = None  # to trace on, if not the usual one
    paths: OtherPaths | None = None
    error: SbnconvError | None = None

    @property
    def conditions(self) -> list[str]:
        """The tests of sizes that the code was seen to give both answers to."""
        return self.paths.conditions if self.paths else []

    @property
    def cause(self) -> str:
        if isinstance(self.error, TracedWrongly) and self.conditions:
            return f"{self.error}, whose code tests whether {listing(self.conditions)}"
        if isinstance(self.error, FixedAxis):
            return f"at another size it gives {self.error}"
        return str(self.error)

    def rules_out(self, other: "_Attempt") -> bool:
        """Tell whether `other` would fail as this attempt did."""
        has_same_axes = other.signature is self.signature
        if isinstance(self.error, CannotRun | OutputsChanged):
            return has_same_axes
        if isinstance(self.error, NeedsValues | OnePathOnly):
            return other.exporter is self.exporter
        # Either exporter keeps only one side of a branch.
        return bool(self.conditions) and has_same_axes and other.exporter is not self.exporter


@dataclass
class ModuleExport:
    """The export of one module, whose runner is open."""

    original: Original
    inputs: Inputs
    job: Job
    _failed: list[_Attempt] = field(default_factory=list)
    _cases: dict[int, list[Case]] = field(default_factory=dict)  # by the id of the signature

    def run(self) -> Report:
        """Return the job's completed report, or raise the error that tells most."""
        choices = _choices_of_batch(self.inputs.signature, static=self.job.options.static)
        exporters = exporters_for(self.original, self.job.options.opset)
        attempts = [_Attempt(exporter, signature) for exporter in exporters for signature in choices]
        while attempts:
            attempt = attempts.pop(0)
            _logger.info("Trying %s, with dynamic axes %s", attempt.exporter.value, attempt.signature.axes)
            try:
                return self._try(attempt)
            except (CannotExport, CannotRun, OutputsChanged) as error:
                attempt.error = error
            _logger.info("That failed: %s", attempt.cause)
            self._failed.append(attempt)
            attempts = [each for each in attempts if not attempt.rules_out(each)]
            if attempt.batch is None and attempt.paths and (attempt.conditions or attempt.paths.fixed_axes):
                attempts[:0] = self._at_odd_sizes(attempt)
        raise self._final_error()

    def _try(self, attempt: _Attempt) -> Report:
        original, signature, options = self.original, attempt.signature, self.job.options
        limits = size_limits(original, signature, self.inputs.example)
        cases = self._cases_for(signature).copy()
        batch = attempt.batch or self._batch_to_trace(attempt)
        with task("Tracing the model"):
            graph, program = trace(original, attempt.exporter, signature, batch, options.opset)
        attempt.paths = OtherPaths(original, signature, cases)
        with task("Looking for other paths through the code"):
            attempt.paths.explore(batch, program)
        check = OutputCheck(original, cases, becomes_half=options.becomes_half)
        job = self.job.noting(*self._notes(attempt), *attempt.paths.require_proof(check))
        finish_graph = prepare(graph, attempt.exporter, original, signature, cases)

        def finish(model: ir.Model) -> None:
            finish_graph(model)
            enforce_limits(model, signature, limits)

        return Pipeline(job, graph, finish, check, is_traced=True).run()

    def _cases_for(self, signature: Signature) -> list[Case]:
        if id(signature) not in self._cases:
            with task("Running the model"):
                inputs = replace(self.inputs, signature=signature)
                cases = make_cases(self.original, inputs, becomes_half=self.job.options.becomes_half)
                self.original.require_repeatable(cases)
            self._cases[id(signature)] = cases
        return self._cases[id(signature)]

    def _batch_to_trace(self, attempt: _Attempt) -> Batch:
        """Choose the inputs. The older exporter follows values, so it gets those that bring out most."""
        cases = self._cases_for(attempt.signature)
        batch, sizes = self.inputs.example, cases[0].sizes
        if attempt.exporter is Exporter.TORCHSCRIPT:
            best = most_informative([case for case in cases if case.real_samples] + cases)
            batch, sizes = best.inputs, best.sizes
        return attempt.signature.resized(batch, {name: max(n, _MIN_TRACED_SIZE) for name, n in sizes.items()})

    def _at_odd_sizes(self, attempt: _Attempt) -> list[_Attempt]:
        """Retry at odd sizes, where code that pads only when it must takes the path that suits all."""
        sizes = attempt.signature.sizes_of(self._batch_to_trace(attempt))
        names = [name for name in sizes if name != BATCH]
        # Each axis gets a size of its own. One less stays odd when halving rounds down, one more when up.
        rounded = {name: (sizes[name] // _STRIDE + step) * _STRIDE for step, name in enumerate(names, 1)}
        found: list[Batch] = []
        for offset in (-1, 1, 0) if names else ():
            if offset or not found:
                with suppress(CannotRun, OutputsChanged):
                    moved = sizes | {name: size + offset for name, size in rounded.items()}
                    found.append(case_at(self._cases_for(attempt.signature), moved).inputs)
        return [_Attempt(attempt.exporter, attempt.signature, batch) for batch in found]

    def _notes(self, attempt: _Attempt) -> Iterator[Note]:
        """Say what this attempt gives up, and why."""
        if others := [each for each in self._failed if each.exporter is not attempt.exporter]:
            text = f"The model was traced by {attempt.exporter.value}, as the other failed"
            yield Note("other-exporter", f"{text}: {others[-1].cause}.")
        dynamic = [each for each in self._failed if BATCH in each.signature.sizes]
        if dynamic and BATCH not in attempt.signature.sizes:
            text = f"The batch size is fixed at {attempt.signature.batch_size}, as the model cannot take a "
            yield Note("fixed-batch", f"{text}dynamic one: {dynamic[-1].cause}.")
        if left_out := listing(self.original.non_tensors):
            yield Note("non-tensor-outputs", f"Outputs that are not tensors were left out: {left_out}.")

    def _final_error(self) -> SbnconvError:
        """Choose among each exporter's attempts with the fewest dynamic axes. A mismatch tells most."""
        signature = self.inputs.signature
        last = list({each.exporter: each for each in self._failed if each.batch is None}.values())
        first = last[0]
        if isinstance(first.error, CannotRun) and not isinstance(first.error, FixedAxis):
            return signature.does_not_run(first.error)
        for attempt in last:
            if isinstance(attempt.error, OnePathOnly):
                return VerificationFailed.of(self.job.report, attempt.error.verdict)
        if signature.proposed:
            return self.inputs.size_question(f"it cannot be exported for every size ({last[-1].cause})")
        asked = listing(signature.batch_name if name == BATCH else name for name in signature.sizes)
        advice = f"Give sizes in {option('--input', 'the example, without dynamic_axes')} to fix them"
        for attempt in last:
            if isinstance(error := attempt.error, TracedWrongly):
                if attempt.conditions and signature.sizes:
                    tests = f"the code tests whether {listing(attempt.conditions)}"
                    cause = f"{asked} cannot stay dynamic, as {tests} and a graph holds one path. {advice}"
                elif attempt.paths and (read := attempt.paths.reads_values):
                    cause = f"The cause is tracing, which keeps only what one input gave, while {read}"
                    cause += f". {REWRITE_BRANCH}"
                else:
                    cause = blame_tracing(self.original, error)
                return VerificationFailed.of(error.report, error.verdict, cause)
        others = (each for each in last if each.cause != first.cause)
        cause = first.cause + "".join(f". Nor can {each.exporter.value}: {each.cause}" for each in others)
        if signature.sizes:
            return SbnconvError(f"torch cannot export the model with {asked} dynamic: {cause}. {advice}.")
        return SbnconvError(f"torch cannot export the model: {cause}. Rewrite that step.")


def _choices_of_batch(signature: Signature, *, static: bool) -> list[Signature]:
    """Put a dynamic batch in every input that starts with its size, then in the first alone, then in none."""
    if static or BATCH in signature.sizes or any(0 in axes for axes in signature.axes.values()):
        return [signature]
    alike = [name for name, shape in signature.shapes_at().items() if shape[:1] == (signature.batch_size,)]
    return [*(signature.with_batch(alike[:n]) for n in dict.fromkeys((len(alike), 1)) if alike), signature]
