"""Folds a graph, writes it, and lets the file appear only if it passes the check."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from sbnconv import _onnx
from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError, describe
from sbnconv._export.layer_reports import fold_notes, layer_reports
from sbnconv._export.metadata import drop_stack_traces
from sbnconv._export.options import ExportOptions, Precision
from sbnconv._fold import FoldResult, fold_model
from sbnconv._inputs.synthetic import has_nan
from sbnconv._layers import Layer
from sbnconv._log import quiet
from sbnconv._output import Destination
from sbnconv._progress import task
from sbnconv._report import FileReport, Note, Report
from sbnconv._runtime.onnx_runner import OnnxRunner
from sbnconv._scratch import temporary_folder
from sbnconv._text import listing
from sbnconv._verify import Case, OutputCheck, Verdict, VerificationFailed

_TYPES: dict[Precision | None, ir.DataType] = {"float32": ir.DataType.FLOAT, "float16": ir.DataType.FLOAT16}
# onnxruntime's sigmoid is off by up to 2e-7 however small its result is. A model may then scale that.
_SIGMOID_ERROR = 1e-4


class CannotExport(SbnconvError):
    """This way to export gives no graph that can be verified. The message is the bare cause."""


class TracedWrongly(CannotExport):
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
class Pipeline:
    """Takes one graph to a verified file, or finds which step broke it.

    Attributes:
        graph: The graph before folding, which is never changed.
        finish: What else to do to it after folding.
        check: Holds the answers that the file must give.
        is_traced: The graph came from a torch model, and so may differ from the original already.
    """

    job: Job
    graph: ir.Model
    finish: Callable[[ir.Model], None]
    check: OutputCheck
    is_traced: bool

    def run(self) -> Report:
        """Write the file, and return the job's completed report.

        Raises:
            CannotExport: The graph was unusable or wrong before any fold.
            VerificationFailed: It is wrong for another reason, which the message names.
        """
        job, options, check = self.job, self.job.options, self.check
        with task("Folding BatchNorm" if options.fold else "Simplifying"):
            model, result = self._build(None if options.fold else 0, options.precision)
        layers = layer_reports(result.uses, job.layers, _onnx.module_paths(self.graph))
        report = replace(job.report, layers=layers, notes=[*job.report.notes, *fold_notes(result)])
        if check.flaw:
            raise VerificationFailed.of(report, check.failure(check.flaw), _cause_of_nan(self.graph, result))
        if not options.precision and report.input.path and _onnx.float_type(model) == ir.DataType.FLOAT16:
            text = "The weights are float16, so the file is too. --precision float32 gives a more exact one."
            report.notes.append(Note("float16-weights", text))
        try:
            if steps := self._keep_in_range(model):
                text = f"Kept in float32, as float16 would overflow or underflow there: {listing(steps)}."
                report.notes.append(Note("kept-in-float32", text))
        except _onnx.Overflow as error:
            raise VerificationFailed.of(report, check.failure(str(error))) from error
        if _onnx.needs_external_data(model):
            job.destination.check(weights := _onnx.external_data_path(job.destination.path.resolve()))
            text = f"The weights exceed 2 GB, so they are in {weights.name}. Keep the files together."
            report.notes.append(Note("external-data", text))
        drop_stack_traces(model)
        model.metadata_props.update(job.metadata)

        with job.destination.writing() as scratch:
            _save(model, scratch)
            _onnx.release_weights(model)
            with task("Verifying in onnxruntime"):
                verdict = self._check_file(scratch)
            if verdict.problem:
                with task("Finding the cause of a mismatch"):
                    if cause := self._cause_after_tracing(result):
                        raise VerificationFailed.of(report, verdict, f"The cause is {cause}")
                raise TracedWrongly(report, verdict, self.graph)
        report.notes += verdict.notes
        output = FileReport(str(job.destination.path), "onnx")
        return replace(report, output=output, verification=verdict.verification)

    def _build(self, max_steps: int | None, precision: Precision | None) -> tuple[ir.Model, FoldResult]:
        try:
            with quiet():
                model = self.graph.clone()
                paths = {str(place) for layer in self.job.layers for place in layer.places}
                result = fold_model(model, paths, max_steps, precision=_TYPES.get(precision))
                self.finish(model)
                if precision == "float16":
                    _onnx.convert_precision(model, ir.DataType.FLOAT16)
        except SbnconvError:
            raise
        except Exception as error:  # The graph is the user's, and passes through two other libraries.
            cause = describe(error.__cause__ or error)
            raise CannotExport(f"its graph could not be simplified ({cause})") from error
        return model, result

    def _keep_in_range(self, model: ir.Model) -> list[str]:
        """Keep the steps that overflow float16 in float32, and name them. Raises `Overflow`."""

        def run(probe: ir.Model) -> list[list[np.ndarray]]:
            with running(probe) as graph:
                return [list(graph.run(case.inputs).values()) for case in self.check.cases]

        try:
            return _onnx.widen_overflows(model, run)
        except CannotRun as error:
            raise _onnx.Overflow(f"onnxruntime cannot run the graph to measure its range: {error}") from error

    def _check_file(self, path: Path) -> Verdict:
        with ExitStack() as stack:
            graph = stack.enter_context(closing(OnnxRunner(path)))
            try:
                if not self.is_traced:
                    return self.check.check(graph)
                verdict = self.check.check(graph, lambda: stack.enter_context(running(self.graph)))
                return (verdict.case and self._check_with_exact_sigmoids(graph)) or verdict
            except CannotRun as error:
                return self.check.failure(f"onnxruntime cannot run the graph: {error}")

    def _check_with_exact_sigmoids(self, graph: OnnxRunner) -> Verdict | None:
        """Pass a file if only onnxruntime's approximation keeps it from the model, and only by a little."""
        if not _sigmoids(self.graph):
            return None
        with running(_with_exact_sigmoids(graph.contents())) as exact:
            for case in self.check.cases:
                pairs = zip(graph.run(case.inputs).values(), exact.run(case.inputs).values(), strict=True)
                for x, y in pairs:
                    if x.shape != y.shape or not np.allclose(x, y, _SIGMOID_ERROR, _SIGMOID_ERROR):
                        return None
            verdict = self.check.check(exact)
        text = "onnxruntime's sigmoid is inexact near 0, so the file was compared with exact ones instead."
        verdict.notes.append(Note("exact-sigmoid", text))
        return None if verdict.problem else verdict

    def _cause_after_tracing(self, result: FoldResult) -> str | None:
        """Name the step that broke the graph, by checking earlier versions. None if it came wrong."""
        options = self.job.options
        if result.steps and self._passes_after(0):
            # `steps[n]` is the change that turns the graph after n steps into the one after n + 1.
            done = bisect.bisect(range(1, len(result.steps)), False, key=lambda n: not self._passes_after(n))
            remedy = option("--no-fold", "fold=False")
            return f"{result.steps[done]}. Pass {remedy} to export without folding, and please report this"
        if options.becomes_half and self._passes(self._build(0, None)[0]):
            remedy = option("--precision float32", "precision=torch.float32")
            return f"rounding to float16, in which this model loses too much. Pass {remedy}"
        if not self.is_traced:
            step = f"conversion to opset {options.opset}" if options.opset else "computing of constants"
            return f"the {step}, not a fold"
        return "the optimiser, not a fold" if self._passes(self.graph) else None

    def _passes_after(self, steps: int) -> bool:
        model, _ = self._build(steps, self.job.options.precision)
        with suppress(_onnx.Overflow):
            self._keep_in_range(model)
        return self._passes(model)

    def _passes(self, model: ir.Model) -> bool:
        with saved(model) as path:
            return self._check_file(path).problem is None


@contextmanager
def saved(model: ir.Model) -> Iterator[Path]:
    """Save a graph in a temporary file."""
    with temporary_folder() as folder:
        _save(model, folder / "graph.onnx")
        yield folder / "graph.onnx"


@contextmanager
def running(model: ir.Model) -> Iterator[OnnxRunner]:
    """Open a graph in onnxruntime."""
    with saved(model) as path, closing(OnnxRunner(path)) as runner:
        yield runner


def correct_output_shapes(model: ir.Model, cases: Sequence[Case]) -> None:
    """Remove the declared sizes that the runs have disproved, since runtimes take them for facts."""
    axes: dict[str, list[int]] = {}
    for value in model.graph.inputs:
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, ir.SymbolicDim) and dim.value and value.name in cases[0].inputs:
                axes.setdefault(dim.value, [case.inputs[value.name].shape[axis] for case in cases])
    for value, name in zip(model.graph.outputs, cases[0].expected, strict=False):
        _onnx.declare_seen_sizes(value, [case.expected[name].shape for case in cases], axes)


def _sigmoids(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if _onnx.operator(node) == "Sigmoid"]


def _with_exact_sigmoids(model: ir.Model) -> ir.Model:
    """Write each as exp(-softplus(-x)), whose error is relative, and which needs no constant of x's type."""
    for node in _sigmoids(model):
        for step in ("Neg", "Softplus", "Neg"):
            node.prepend(before := ir.node(step, node.inputs))
            node.replace_input_with(0, before.outputs[0])
        node.op_type = "Exp"
    ir.passes.common.NameFixPass()(model)
    return model


def _save(model: ir.Model, path: Path) -> None:
    with quiet():  # onnx_ir warns of each value whose shape is known but whose type is not.
        _onnx.save_onnx(model, path)


def _cause_of_nan(model: ir.Model, result: FoldResult) -> str:
    if result.invalid:
        return (
            f"The statistics or parameters of BatchNorm {listing(result.invalid)} are not finite or have "
            "no positive variance; `sbnconv audit` tells more"
        )
    weights = (item for graph in model.graphs() for item in graph.initializers.items())
    names = [name for name, each in weights if each.const_value and has_nan({name: each.const_value.numpy()})]
    return f"There is NaN in {listing(names)}; `sbnconv audit` tells more" if names else ""
