"""Folds a graph, writes it, and lets the file appear only if it passes the check."""

import bisect
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import onnx_ir as ir

from sbnconv._caller import option
from sbnconv._data import Arrays
from sbnconv._errors import CannotRun, SbnconvError, describe
from sbnconv._export.layer_reports import blame_step, fold_notes, layer_reports
from sbnconv._export.options import ExportOptions, Precision
from sbnconv._fold import FoldResult, fold_model
from sbnconv._layers import Layer
from sbnconv._log import quiet
from sbnconv._onnx import (
    Overflow,
    convert_precision,
    external_data_path,
    float_type,
    module_paths,
    needs_external_data,
    release_weights,
    save_onnx,
    widen_overflows,
)
from sbnconv._output import Destination
from sbnconv._progress import task
from sbnconv._report import FileReport, Note, Report, Verification
from sbnconv._scratch import temporary_folder
from sbnconv._text import listing
from sbnconv._verify import OnnxRunner, OutputCheck, Verdict, has_nan

_TYPES: dict[Precision | None, ir.DataType] = {"float32": ir.DataType.FLOAT, "float16": ir.DataType.FLOAT16}


class VerificationFailed(SbnconvError):
    """The graph does not match the original, and no file was written. `report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return str(self.report.error)


class TracedWrongly(VerificationFailed):
    """The graph differs from the original before any fold. `symptom` says how."""

    symptom = ""


@dataclass(frozen=True)
class UnfoldedGraph:
    """A graph before folding.

    Attributes:
        model: The graph, which is never changed.
        input_names: What it calls the arrays of a case.
        finish: What else to do to it after folding.
        finish_name: What to call that step, should it be at fault.
        is_traced: It came from a torch model, and so may differ from the original already.
        layers: That model's BatchNorm layers.
        data_dependence: A path or a number that depends on the data in the model, but is fixed in the graph.
    """

    model: ir.Model
    input_names: Sequence[str]
    finish: Callable[[ir.Model], None]
    finish_name: str
    is_traced: bool
    layers: Sequence[Layer] = ()
    data_dependence: str | None = None

    def build(self, max_steps: int | None, precision: Precision | None) -> tuple[ir.Model, FoldResult]:
        try:
            with quiet():
                model = self.model.clone()
                paths = {str(place) for layer in self.layers for place in layer.places}
                result = fold_model(model, paths, max_steps, precision=_TYPES.get(precision))
                self.finish(model)
                if precision == "float16":
                    convert_precision(model, ir.DataType.FLOAT16)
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
    destination: Destination,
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
        model, result = source.build(None if options.fold else 0, options.precision)
    layers = layer_reports(result.uses, source.layers, module_paths(source.model))
    report = replace(report, layers=layers, notes=[*report.notes, *fold_notes(result)])
    if options.precision is None and report.input.path and float_type(model) == ir.DataType.FLOAT16:
        report.notes.append(
            "The weights are stored in float16, so the file computes in float16 and takes float16 inputs. "
            "--precision float32 gives a more exact one."
        )

    with destination.writing() as scratch:
        if needs_external_data(model):
            weights = external_data_path(destination.path.resolve())
            destination.check(weights)
            report.notes.append(
                f"The weights exceed 2 GB, so they are in {weights.name}. Keep the files together."
            )
        if flaw := output_check.flaw_in_original():
            _refuse_original(flaw, result, source, report)
        _keep_in_range(model, source, output_check, report)
        _save(model, scratch)
        release_weights(model)
        with temporary_folder() as folder:
            versions = _Versions(source, output_check, options.precision, folder)
            with task("Verifying in onnxruntime"):
                verdict = versions.check_file(scratch)
            if verdict.problem:
                with task("Finding the cause of a mismatch"):
                    versions.raise_with_cause(verdict, result, report)
        if source.data_dependence:
            _report_single_path(source.data_dependence, verdict.verification, options, report)
    return replace(
        report,
        output=FileReport(str(destination.path), "onnx"),
        verification=verdict.verification,
        notes=[*report.notes, *verdict.notes],
    )


class _Versions:
    """Checks the written graph, and earlier versions of it to find which step broke it."""

    def __init__(
        self, source: UnfoldedGraph, output_check: OutputCheck, precision: Precision | None, folder: Path
    ) -> None:
        self._precision = precision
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
        if result.steps and self._passes_after(0):
            # `steps[n]` is the change that turns the graph after n steps into the one after n + 1.
            culprit = bisect.bisect(
                range(1, len(result.steps)), False, key=lambda done: not self._passes_after(done)
            )
            cause = blame_step(result.steps[culprit])
            raise VerificationFailed(_failed(report, verdict.verification, f"{verdict.problem}. {cause}"))
        if self._precision == "float16" and self._passes(source.build(0, None)[0]):
            cause = (
                "The cause is rounding to float16, in which this model overflows or loses too much. "
                f"Pass {option('--precision float32', 'precision=torch.float32')}"
            )
            raise VerificationFailed(_failed(report, verdict.verification, f"{verdict.problem}. {cause}"))
        if not source.is_traced or self._passes(source.model):
            cause = f"The cause is {source.finish_name}, not a fold"
            raise VerificationFailed(_failed(report, verdict.verification, f"{verdict.problem}. {cause}"))
        cause = (
            "The cause is tracing: the graph differs before any fold. Look for code that takes another path "
            "during export, for a branch on a tensor's values, or for a type that onnxruntime lacks"
        )
        if source.data_dependence:
            cause = (
                f"The cause is tracing, which keeps only what one input gave, while {source.data_dependence}"
            )
        error = TracedWrongly(_failed(report, verdict.verification, f"{verdict.problem}. {cause}"))
        error.symptom = str(verdict.problem)
        raise error

    def _passes_after(self, steps: int) -> bool:
        model, _ = self._source.build(steps, self._precision)
        with suppress(Overflow, CannotRun):
            widen_overflows(model, partial(_run_on_cases, self._source, self._check))
        return self._passes(model)

    def _passes(self, model: ir.Model) -> bool:
        path = self._folder / "candidate.onnx"
        _save(model, path)
        return self.check_file(path).problem is None

    def _unfolded(self) -> OnnxRunner:
        path = self._folder / "unfolded.onnx"
        _save(self._source.model, path)
        return OnnxRunner(path, self._source.input_names)


def _keep_in_range(model: ir.Model, source: UnfoldedGraph, check: OutputCheck, report: Report) -> None:
    """Keep the steps that overflow float16 in float32, with a note, or raise `VerificationFailed`."""
    try:
        steps = widen_overflows(model, partial(_run_on_cases, source, check))
    except (Overflow, CannotRun) as error:
        problem = str(error) if isinstance(error, Overflow) else f"onnxruntime cannot run the graph: {error}"
        raise VerificationFailed(_failed(report, check.failure(problem).verification, problem)) from error
    if steps:
        text = f"Kept in float32, as float16 would overflow or underflow there: {listing(steps)}."
        report.notes.append(Note("kept-in-float32", text))


def _run_on_cases(source: UnfoldedGraph, check: OutputCheck, model: ir.Model) -> list[Arrays]:
    with (
        temporary_folder() as folder,
        closing(OnnxRunner(folder / "probe.onnx", source.input_names)) as graph,
    ):
        _save(model, folder / "probe.onnx")
        return graph.run([case.inputs for case in check.cases])


def _save(model: ir.Model, path: Path) -> None:
    with quiet():  # onnx_ir warns of each value whose shape is known but whose type is not.
        save_onnx(model, path)


def _report_single_path(
    dependence: str, verification: Verification, options: ExportOptions, report: Report
) -> None:
    """Tracing may have followed the path for "nothing found", and an output that stays empty cannot tell."""
    if not verification.unchecked:
        report.notes.append(
            f"The graph holds only the path that one input took through the code, while {dependence}. "
            "It matched the model on every input tried, but others may take another path."
        )
        return
    data = option("--data", "data=")
    remedy = f"Add to {data}" if options.data else f"Pass {data} with"
    problem = (
        f"the test inputs showed nothing of {listing(verification.unchecked)}, and tracing kept only what "
        f"they gave, while {dependence}. {remedy} real inputs in which the model finds something, "
        f"or leave out what is constant with {option('--outputs', 'outputs=')}"
    )
    raise VerificationFailed(_failed(report, verification, problem))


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
