"""Folds a graph, writes it, and lets the file appear only if it passes the check."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError, describe
from sbnconv._export.layer_reports import blame_step, fold_notes, layer_reports
from sbnconv._export.metadata import drop_stack_traces
from sbnconv._export.options import ExportOptions, Precision
from sbnconv._fold import FoldResult, fold_model
from sbnconv._inputs.synthetic import has_nan
from sbnconv._layers import Layer
from sbnconv._log import quiet
from sbnconv._onnx import (
    Overflow,
    convert_precision,
    external_data_path,
    float_type,
    module_paths,
    needs_external_data,
    operator,
    release_weights,
    save_onnx,
    widen_overflows,
)
from sbnconv._output import Destination
from sbnconv._progress import task
from sbnconv._report import FileReport, Note, Report
from sbnconv._runtime.onnx_runner import OnnxRunner
from sbnconv._scratch import temporary_folder
from sbnconv._text import listing
from sbnconv._verify import OutputCheck, Verdict, VerificationFailed

_TYPES: dict[Precision | None, ir.DataType] = {"float32": ir.DataType.FLOAT, "float16": ir.DataType.FLOAT16}
# onnxruntime's sigmoid is off by up to 2e-7 however small its result is. A model may then scale that.
_SIGMOID_ERROR = 1e-4


class CannotSimplify(SbnconvError):
    """A library failed on the graph."""


class TracedWrongly(SbnconvError):
    """The graph `model` differs from the original before any fold, as `verdict` says."""

    def __init__(self, report: Report, verdict: Verdict, model: ir.Model) -> None:
        super().__init__(f"the graph did not match the model ({verdict.problem})")
        self.report, self.verdict, self.model = report, verdict, model


@dataclass(frozen=True)
class Job:
    """What an export is to write, whichever graph it comes from.

    Attributes:
        report: What is known so far.
        metadata: For the file.
        layers: The BatchNorm layers of a torch model.
    """

    destination: Destination
    options: ExportOptions
    report: Report
    metadata: Mapping[str, str]
    layers: Sequence[Layer] = ()

    def noting(self, *notes: Note) -> "Job":
        return replace(self, report=replace(self.report, notes=[*self.report.notes, *notes]))


@dataclass(frozen=True)
class UnfoldedGraph:
    """A graph before folding.

    Attributes:
        model: The graph, which is never changed.
        finish: What else to do to it after folding.
        finish_name: What to call that step, should it be at fault.
        is_traced: It came from a torch model, and so may differ from the original already.
    """

    model: ir.Model
    finish: Callable[[ir.Model], None]
    finish_name: str
    is_traced: bool


def fold_verify_write(source: UnfoldedGraph, check: OutputCheck, job: Job) -> Report:
    """Return the job's completed report, if the folded graph gives the answers that `check` holds.

    Raises:
        TracedWrongly: It did not even before folding.
        VerificationFailed: It did not for another reason, which the message names.
    """
    versions, destination = _Versions(source, check, job), job.destination
    with task("Folding BatchNorm" if job.options.fold else "Simplifying"):
        model, result = versions.build(None if job.options.fold else 0, job.options.precision)
    layers = layer_reports(result.uses, job.layers, module_paths(source.model))
    report = replace(job.report, layers=layers, notes=[*job.report.notes, *fold_notes(result)])
    if check.flaw:
        raise VerificationFailed.of(report, check.failure(check.flaw), _cause_of_nan(source.model, result))
    if job.options.precision is None and report.input.path and float_type(model) == ir.DataType.FLOAT16:
        text = "The weights are float16, so the file is too. --precision float32 gives a more exact one."
        report.notes.append(Note("float16-weights", text))
    try:
        if steps := versions.keep_in_range(model):
            text = f"Kept in float32, as float16 would overflow or underflow there: {listing(steps)}."
            report.notes.append(Note("kept-in-float32", text))
    except Overflow as error:
        raise VerificationFailed.of(report, check.failure(str(error))) from error
    if needs_external_data(model):
        destination.check(weights := external_data_path(destination.path.resolve()))
        text = f"The weights exceed 2 GB, so they are in {weights.name}. Keep the files together."
        report.notes.append(Note("external-data", text))
    drop_stack_traces(model)
    model.metadata_props.update(job.metadata)

    with destination.writing() as scratch:
        _save(model, scratch)
        release_weights(model)
        with task("Verifying in onnxruntime"):
            verdict = versions.check_file(scratch)
        if verdict.problem:
            with task("Finding the cause of a mismatch"):
                versions.raise_with_cause(verdict, result, report)
    report.notes += verdict.notes
    return replace(
        report, output=FileReport(str(destination.path), "onnx"), verification=verdict.verification
    )


@contextmanager
def saved(model: ir.Model) -> Iterator[Path]:
    """Save a graph for a while."""
    with temporary_folder() as folder:
        _save(model, folder / "graph.onnx")
        yield folder / "graph.onnx"


@contextmanager
def running(model: ir.Model) -> Iterator[OnnxRunner]:
    with saved(model) as path, closing(OnnxRunner(path)) as runner:
        yield runner


@dataclass(frozen=True)
class _Versions:
    """Builds and checks the graph, and earlier versions of it to find which step broke it."""

    source: UnfoldedGraph
    check: OutputCheck
    job: Job

    def build(self, max_steps: int | None, precision: Precision | None) -> tuple[ir.Model, FoldResult]:
        try:
            with quiet():
                model = self.source.model.clone()
                paths = {str(place) for layer in self.job.layers for place in layer.places}
                result = fold_model(model, paths, max_steps, precision=_TYPES.get(precision))
                self.source.finish(model)
                if precision == "float16":
                    convert_precision(model, ir.DataType.FLOAT16)
        except SbnconvError:
            raise
        except Exception as error:  # The graph is the user's, and passes through two other libraries.
            cause = describe(error.__cause__ or error)
            raise CannotSimplify(f"its graph could not be simplified ({cause})") from error
        return model, result

    def keep_in_range(self, model: ir.Model) -> list[str]:
        """Keep the steps that overflow float16 in float32, and name them. Raises `Overflow`."""

        def run(probe: ir.Model) -> list[list[np.ndarray]]:
            with running(probe) as graph:
                return [list(graph.run(case.inputs).values()) for case in self.check.cases]

        try:
            return widen_overflows(model, run)
        except CannotRun as error:
            raise Overflow(f"onnxruntime cannot run the graph to measure its range: {error}") from error

    def check_file(self, path: Path) -> Verdict:
        with ExitStack() as stack:
            graph = stack.enter_context(closing(OnnxRunner(path)))

            def unfolded() -> OnnxRunner:
                return stack.enter_context(running(self.source.model))

            try:
                verdict = self.check.check(graph, unfolded if self.source.is_traced else None)
                if verdict.case and self.source.is_traced:
                    return self._check_with_exact_sigmoids(graph) or verdict
            except CannotRun as error:
                return self.check.failure(f"onnxruntime cannot run the graph: {error}")
            return verdict

    def raise_with_cause(self, verdict: Verdict, result: FoldResult, report: Report) -> NoReturn:
        if result.steps and self._passes_after(0):
            # `steps[n]` is the change that turns the graph after n steps into the one after n + 1.
            done = bisect.bisect(range(1, len(result.steps)), False, key=lambda n: not self._passes_after(n))
            cause = blame_step(result.steps[done])
        elif self.job.options.becomes_half and self._passes(self.build(0, None)[0]):
            remedy = option("--precision float32", "precision=torch.float32")
            cause = f"The cause is rounding to float16, in which this model loses too much. Pass {remedy}"
        elif not self.source.is_traced or self._passes(self.source.model):
            cause = f"The cause is {self.source.finish_name}, not a fold"
        else:
            raise TracedWrongly(report, verdict, self.source.model)
        raise VerificationFailed.of(report, verdict, cause)

    def _check_with_exact_sigmoids(self, graph: OnnxRunner) -> Verdict | None:
        """Pass a file if only onnxruntime's approximation keeps it from the model, and only by a little."""
        if not any(operator(node) == "Sigmoid" for node in self.source.model.graph.all_nodes()):
            return None
        with running(_with_exact_sigmoids(graph.contents())) as exact:
            for case in self.check.cases:
                for x, y in zip(
                    graph.run(case.inputs).values(), exact.run(case.inputs).values(), strict=True
                ):
                    if x.shape != y.shape or not np.allclose(x, y, _SIGMOID_ERROR, _SIGMOID_ERROR):
                        return None
            verdict = self.check.check(exact)
        text = (
            "onnxruntime's sigmoid is inexact near 0, so the file was compared with exact ones in its place."
        )
        return (
            None if verdict.problem else replace(verdict, notes=[*verdict.notes, Note("exact-sigmoid", text)])
        )

    def _passes_after(self, steps: int) -> bool:
        model, _ = self.build(steps, self.job.options.precision)
        with suppress(Overflow):
            self.keep_in_range(model)
        return self._passes(model)

    def _passes(self, model: ir.Model) -> bool:
        with saved(model) as path:
            return self.check_file(path).problem is None


def _with_exact_sigmoids(model: ir.Model) -> ir.Model:
    """Write each as exp(-softplus(-x)), whose error is relative, and which needs no constant of x's type."""
    for node in [node for node in model.graph.all_nodes() if operator(node) == "Sigmoid"]:
        for step in ("Neg", "Softplus", "Neg"):
            node.prepend(before := ir.node(step, node.inputs))
            node.replace_input_with(0, before.outputs[0])
        node.op_type = "Exp"
    ir.passes.common.NameFixPass()(model)
    return model


def _save(model: ir.Model, path: Path) -> None:
    with quiet():  # onnx_ir warns of each value whose shape is known but whose type is not.
        save_onnx(model, path)


def _cause_of_nan(model: ir.Model, result: FoldResult) -> str:
    if result.invalid:
        return (
            f"The statistics or parameters of BatchNorm {listing(result.invalid)} are not finite or have "
            "no positive variance; `sbnconv audit` tells more"
        )
    weights = (item for graph in model.graphs() for item in graph.initializers.items())
    names = [name for name, each in weights if each.const_value and has_nan({name: each.const_value.numpy()})]
    return f"There is NaN in {listing(names)}; `sbnconv audit` tells more" if names else ""
