"""Tries the ways to export a module in order, until one gives a verified file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sbnconv._data import BATCH, Examples
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.model_inputs import does_not_run
from sbnconv._export.options import ExportOptions
from sbnconv._export.pipeline import TracedWrongly, fold_verify_write
from sbnconv._export.trace import CannotTrace, cannot_export, trace_module
from sbnconv._layers import Layer
from sbnconv._progress import task
from sbnconv._report import Report
from sbnconv._run import TorchRunner
from sbnconv._text import listing
from sbnconv._verify import OutputCheck, make_cases, with_sizes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Failure:
    obstacle: str  # for a note, if a later attempt succeeds
    error: SbnconvError  # to raise, if none does


def export_first_that_works(
    original: TorchRunner,
    layers: Sequence[Layer],
    destination: Path,
    options: ExportOptions,
    report: Report,
) -> Report:
    """Returns `report` completed, or raises the error of the last attempt."""
    failures: list[_Failure] = []
    for examples in _attempts(original, options):
        notes = list(report.notes)
        if failures and not any(examples.batched):
            notes.append(
                f"The batch size is fixed at {examples.batch_size}, as the model cannot take a dynamic one: "
                f"{failures[-1].obstacle}."
            )
        outcome = _attempt(original, examples, layers, destination, options, replace(report, notes=notes))
        if isinstance(outcome, Report):
            return outcome
        logger.info("The attempt failed: %s", outcome.obstacle)
        failures.append(outcome)
    raise failures[-1].error


def _attempts(original: TorchRunner, options: ExportOptions) -> list[Examples]:
    """The batch in every input that starts with its size; in the first alone, in case of chance; fixed."""
    arrays = original.arguments.arrays
    fixed = Examples(arrays)
    alike = [array.ndim > 0 and len(array) == fixed.batch_size > 0 for array in arrays]
    if options.static or not any(alike):
        return [fixed]
    attempts = [fixed.with_batch(alike)]
    if sum(alike) > 1:
        attempts.append(fixed.with_batch([index == alike.index(True) for index in range(len(alike))]))
    return [*attempts, fixed]


def _attempt(
    original: TorchRunner,
    examples: Examples,
    layers: Sequence[Layer],
    destination: Path,
    options: ExportOptions,
    report: Report,
) -> Report | _Failure:
    try:
        with task("Running the model"):
            cases = make_cases(original, examples)
        with task("Tracing the model"):
            traced = trace_module(original, examples, cases[0].batch_size, options.opset)
        doubtful = [{BATCH: size} for size in traced.doubtful_batch_sizes]
        cases = with_sizes(cases, doubtful, original, examples)
        report.notes += traced.notes
        if original.other_outputs:
            report.notes.append(
                f"Outputs that are not tensors were left out: {listing(original.other_outputs)}."
            )
        check = OutputCheck(original, cases)
        return fold_verify_write(traced.unfolded(layers), check, destination, options, report)
    except CannotRun as error:
        return _Failure(
            f"at another batch size it gives {error}", does_not_run(original.arguments, str(error))
        )
    except CannotTrace as error:
        return _Failure(str(error), cannot_export(str(error)))
    except TracedWrongly as error:
        return _Failure("a graph with a dynamic batch did not match it", error)
