"""Folds a graph, writes it, and lets the file appear only if it passes the check."""

import bisect
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import onnx_ir as ir

from sbnconv._errors import CannotRun, SbnconvError, describe
from sbnconv._export.layer_reports import blame_step, fault_problem, fold_notes, layer_reports
from sbnconv._export.options import ExportOptions
from sbnconv._fold import FoldResult, fold_model
from sbnconv._layers import Layer
from sbnconv._log import quiet
from sbnconv._onnx import external_data_path, module_paths, needs_external_data, save_onnx
from sbnconv._output import atomic_output, check_destination
from sbnconv._progress import task
from sbnconv._report import FileReport, Report, Verification
from sbnconv._text import listing
from sbnconv._verify import OnnxRunner, OutputCheck, Verdict, has_nan


class VerificationFailed(SbnconvError):
    """The graph does not match the original, and no file was written. `report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return str(self.report.error)


class TracedWrongly(VerificationFailed):
    """The graph differs from the original before any fold."""


@dataclass(frozen=True)
class UnfoldedGraph:
    """A graph before folding. `finish` is what else to do to it afterwards, and is called `finish_name`."""

    model: ir.Model
    input_names: Sequence[str]
    finish: Callable[[ir.Model], None]
    finish_name: str
    is_traced: bool
    layers: Sequence[Layer] = ()

    def build(self, most_steps: int | None) -> tuple[ir.Model, FoldResult]:
        try:
            with quiet():
                model = self.model.clone()
                result = fold_model(
                    model, {str(place) for layer in self.layers for place in layer.places}, most_steps
                )
                self.finish(model)
        except SbnconvError:
            raise
        except Exception as error:  # The graph is the user's, and passes through two other libraries.
            raise SbnconvError(
                f"its graph could not be simplified ({describe(error.__cause__ or error)}). "
                "If onnx.checker accepts the graph, please report this."
            ) from error
        return model, result


def fold_verify_write(
    source: UnfoldedGraph,
    output_check: OutputCheck,
    destination: Path,
    options: ExportOptions,
    report: Report,
) -> Report:
    """Returns a completed copy of `report`, or raises `VerificationFailed`.

    Args:
        source: The graph, which is left as it is.
        output_check: Holds the original model's answers, which the written file must give too.
        destination: Where the file appears if it does.
        options: Whether to fold, and whether files may be replaced.
        report: What is known so far.
    """
    with task("Folding BatchNorm" if options.fold else "Simplifying"):
        model, result = source.build(None if options.fold else 0)
    layers = layer_reports(result.uses, source.layers, module_paths(source.model))
    report = replace(report, layers=layers, notes=[*report.notes, *fold_notes(result)])
    if result.fault is not None:
        verification = Verification(result.fault.error, result.fault.tolerance, batch_sizes=[])
        raise VerificationFailed(_failed(report, verification, fault_problem(result.steps[-1], result.fault)))

    with atomic_output(destination) as scratch, tempfile.TemporaryDirectory(prefix="sbnconv-") as folder:
        if needs_external_data(model):
            weights = external_data_path(destination.resolve())
            check_destination(weights, force=options.force)
            report.notes.append(
                f"The weights exceed 2 GB, so they are in {weights.name}. Keep the files together."
            )
        with task("Verifying in onnxruntime"):
            if flaw := output_check.flaw_in_original():
                _refuse_original(flaw, result, source, report)
            save_onnx(model, scratch)
            del model
            versions = _Versions(source, output_check, Path(folder))
            verdict = versions.check_file(scratch)
        if verdict.problem:
            with task("Finding the cause of a mismatch"):
                versions.raise_with_cause(verdict, result, report)
    return replace(
        report,
        output=FileReport(str(destination), "onnx"),
        verification=verdict.verification,
        notes=[*report.notes, *verdict.notes],
    )


class _Versions:
    """Checks the written graph, and earlier versions of it to find which step broke it."""

    def __init__(self, source: UnfoldedGraph, output_check: OutputCheck, folder: Path) -> None:
        self._source = source
        self._check = output_check
        self._folder = folder

    def check_file(self, path: Path) -> Verdict:
        graph = OnnxRunner(path, self._source.input_names)
        try:
            return self._check.check(graph, self._unfolded if self._source.is_traced else None)
        except CannotRun as error:
            return self._check.failure(f"onnxruntime cannot run the graph: {error}")
        finally:
            graph.close()

    def raise_with_cause(self, verdict: Verdict, result: FoldResult, report: Report) -> NoReturn:
        source = self._source
        if result.steps and self._passes(source.build(0)[0]):
            # `steps[n]` is the change that turns the graph after n steps into the one after n + 1.
            culprit = bisect.bisect(
                range(1, len(result.steps)), False, key=lambda done: not self._passes(source.build(done)[0])
            )
            cause = blame_step(result.steps[culprit])
            raise VerificationFailed(_failed(report, verdict.verification, f"{verdict.problem}. {cause}"))
        if not source.is_traced or self._passes(source.model):
            cause = f"The cause is {source.finish_name}, not a fold"
            raise VerificationFailed(_failed(report, verdict.verification, f"{verdict.problem}. {cause}"))
        cause = (
            "The cause is tracing: the graph differs before any fold. Look for code that takes another path "
            "during export, for a branch on a tensor's values, or for a type that onnxruntime lacks"
        )
        raise TracedWrongly(_failed(report, verdict.verification, f"{verdict.problem}. {cause}"))

    def _passes(self, model: ir.Model) -> bool:
        path = self._folder / "candidate.onnx"
        save_onnx(model, path)
        return self.check_file(path).problem is None

    def _unfolded(self) -> OnnxRunner:
        path = self._folder / "unfolded.onnx"
        save_onnx(self._source.model, path)
        return OnnxRunner(path, self._source.input_names)


def _refuse_original(flaw: Verdict, result: FoldResult, source: UnfoldedGraph, report: Report) -> NoReturn:
    problem = str(flaw.problem)
    if result.invalid:
        problem += (
            f". The statistics or parameters of BatchNorm {listing(result.invalid)} are not finite or have "
            "no positive variance; `sbnconv audit` tells more"
        )
    elif tensors := _tensors_with_nan(source.model):
        problem += f". There is NaN in {listing(tensors)}; `sbnconv audit` tells more"
    raise VerificationFailed(_failed(report, flaw.verification, problem))


def _tensors_with_nan(model: ir.Model) -> list[str]:
    return [
        name
        for graph in model.graphs()
        for name, value in graph.initializers.items()
        if value.const_value is not None and has_nan([value.const_value.numpy()])
    ]


def _failed(report: Report, verification: Verification, problem: str) -> Report:
    message = f"verification failed, so nothing was written: {problem}."
    return replace(report, ok=False, error=message, verification=verification)
