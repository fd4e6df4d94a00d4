"""Folds a file that is ONNX already. Never imports torch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from sbnconv._data import BATCH, Arrays, Batch, Examples, Samples
from sbnconv._errors import CannotRun, SbnconvError, describe
from sbnconv._export.onnx_inputs import GraphInputs, graph_inputs
from sbnconv._export.options import ExportOptions, chosen_outputs
from sbnconv._export.pipeline import UnfoldedGraph, fold_verify_write
from sbnconv._log import quiet
from sbnconv._onnx import (
    OLDEST_RUNNABLE_OPSET,
    convert_opset,
    declare_seen_sizes,
    external_files,
    forget_inner_shapes,
    load_onnx,
    mend_spatial,
    node_name,
    node_with_a_size_written_in,
    open_inputs,
    open_negative_sizes,
    opset_of,
    remove_leftovers,
    save_onnx,
    select_outputs,
    set_input_shapes,
)
from sbnconv._output import Destination
from sbnconv._progress import task
from sbnconv._report import FileReport, Report
from sbnconv._scratch import temporary_folder
from sbnconv._text import count, listing
from sbnconv._verify import Case, FixedAxis, OnnxRunner, OutputCheck, make_cases

_USUAL_OPSET = 17
_ROWS_READ_AT_ONCE = 3


def export_onnx_file(path: Path, destination: Destination, options: ExportOptions) -> Report:
    """The `export` command on an ONNX file. A failed check raises `VerificationFailed`."""
    report = Report(command="export", input=FileReport(str(path), "onnx"))
    with ExitStack() as stack:
        with task("Reading the graph"), _reading():
            model = load_onnx(path)
            destination.protect(external_files(model))
            open_negative_sizes(model)
            was_mended = _make_runnable(model, options, report.notes)
        inputs = graph_inputs(model, options)
        with _reading():
            _change_interface(model, inputs, options, report.notes)
            # The file itself is the reference, unless it cannot run or takes or gives something else.
            differs = was_mended or inputs.opened or options.outputs
            reference = stack.enter_context(_saved(model)) if differs else path
            forget_inner_shapes(model)
        original = OnnxRunner(reference, inputs.examples.names, model)
        stack.callback(original.close)

        with task("Running the original"):
            examples, samples = inputs.examples, inputs.samples
            if samples is not None:
                samples = samples.with_best_normalization(partial(_misfit, original, examples))
                examples = replace(examples, data=_Batches(samples))
            cases, output_check = _run_original(original, examples, inputs, options, report.notes)
            original.close()
        _correct_output_shapes(model, cases)
        if samples is not None:
            report.notes.extend(samples.notes())
        return fold_verify_write(
            _unfolded(model, examples, options), output_check, destination, options, report
        )


@contextmanager
def _reading() -> Iterator[None]:
    """A graph can be damaged in more ways than any list of checks would cover."""
    try:
        with quiet():
            yield
    except (SbnconvError, OSError):
        raise
    except Exception as error:
        raise SbnconvError(f"its graph is not valid ({describe(error)}). Copy or export it again.") from error


def _make_runnable(model: ir.Model, options: ExportOptions, notes: list[str]) -> bool:
    """Mends what onnxruntime refuses in older files. Returns whether there was anything."""
    opset = opset_of(model) or OLDEST_RUNNABLE_OPSET
    if options.opset is not None and options.opset < OLDEST_RUNNABLE_OPSET:
        raise SbnconvError(
            f"onnxruntime needs opset {OLDEST_RUNNABLE_OPSET} or later, so opset {options.opset} could "
            "not be verified. Pass a later one."
        )
    if mended := mend_spatial(model):
        notes.append(
            f"The file has spatial=0 on {count(mended, 'layer')} with one number for each channel, as MXNet "
            "wrote them. onnxruntime cannot run that, so they were taken as ordinary BatchNorm."
        )
    if opset >= OLDEST_RUNNABLE_OPSET:
        return bool(mended)
    if options.opset is None:
        raise SbnconvError(
            f"it uses opset {opset}, and onnxruntime needs {OLDEST_RUNNABLE_OPSET} or later. "
            f"Pass --opset {_USUAL_OPSET} to upgrade it."
        )
    convert_opset(model, OLDEST_RUNNABLE_OPSET)
    notes.append(
        f"onnxruntime cannot run opset {opset}, so the result was compared with the file as upgraded to "
        f"opset {OLDEST_RUNNABLE_OPSET}. That first step is not verified."
    )
    return True


def _change_interface(model: ir.Model, inputs: GraphInputs, options: ExportOptions, notes: list[str]) -> None:
    if options.outputs:
        names = [str(value.name) for value in model.graph.outputs]
        taken = [str(value.name) for value in model.graph.inputs]
        select_outputs(model, chosen_outputs(options.outputs, names, taken))
    if inputs.opened:
        open_inputs(model, inputs.opened)
        if (node := node_with_a_size_written_in(model)) is not None:
            raise SbnconvError(
                f"its sizes cannot be opened: the {node.op_type} {node_name(node)} has the old size written "
                "into it. Export the model again with those axes open."
            )
        notes.append(
            f"The file fixed sizes of {listing(inputs.opened)} that are now open. At other sizes the result "
            "was compared with the same graph, which cannot show what the model's own code would do there."
        )
    if inputs.guessed:
        notes.append(
            f"The graph leaves sizes open, so the input was guessed: {listing(map(str, inputs.guessed), 8)}. "
            "Pass --input to choose."
        )


@contextmanager
def _saved(model: ir.Model) -> Iterator[Path]:
    """A temporary file of `model`, with only what its outputs need."""
    with temporary_folder() as folder:
        path, needed = folder / "original.onnx", model.clone()
        needed.ir_version = max(needed.ir_version, 4)  # Before 4, an initializer had to be an input.
        remove_leftovers(needed)
        save_onnx(needed, path)
        yield path


def _misfit(original: OnnxRunner, examples: Examples, batch: Batch) -> float:
    """Sample by sample if the batch is fixed."""
    arrays = list(batch.values())
    calls = [arrays]
    if BATCH not in examples.sizes:
        starts = range(len(arrays[0]))
        calls = [[a.take(range(i, i + examples.batch_size), 0, mode="wrap") for a in arrays] for i in starts]
    misfits = [fit.misfit for fit in map(original.first_layer_fit, calls) if fit is not None]
    return sum(misfits) / len(misfits) if misfits else math.nan


@dataclass(frozen=True)
class _Batches:
    samples: Samples

    def __iter__(self) -> Iterator[Arrays]:
        return (list(batch.values()) for batch in self.samples.batches(_ROWS_READ_AT_ONCE))


def _run_original(
    original: OnnxRunner, examples: Examples, inputs: GraphInputs, options: ExportOptions, notes: list[str]
) -> tuple[list[Case], OutputCheck]:
    """An axis may be open only in name. It is then tested at one size, unless the user asked for it."""
    while True:
        try:
            cases = make_cases(original, examples)
            return cases, OutputCheck(original, cases, precision=options.rounded_to)
        except FixedAxis as error:
            size = examples.sizes[error.axis]
            where = f"batch size {size}" if error.axis == BATCH else f"{error.axis}={size}"
            if error.axis in inputs.asked:
                raise SbnconvError(
                    f"{error.axis} cannot stay open, as the graph runs only at {where}: {error}. "
                    "Give a size in --input to fix it."
                ) from error
            notes.append(f"The file declares a dynamic {error.axis}, but runs only at {where}.")
            examples = examples.fixed(error.axis)
        except CannotRun as error:
            advice = " If the input's size is the trouble, pass --input." if examples.sizes else ""
            raise SbnconvError(
                f"onnxruntime cannot run it, so no fold could be verified: {error}.{advice}"
            ) from error


def _correct_output_shapes(model: ir.Model, cases: Sequence[Case]) -> None:
    """Runtimes take a declared size for a fact, so one that the runs have disproved must go."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    axes: dict[str, list[int]] = {}
    for index, value in enumerate(inputs):
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, ir.SymbolicDim) and dim.value:
                axes.setdefault(dim.value, [case.inputs[index].shape[axis] for case in cases])
    for index, value in enumerate(model.graph.outputs):
        declare_seen_sizes(value, [case.expected[index].shape for case in cases], axes)


def _unfolded(model: ir.Model, examples: Examples, options: ExportOptions) -> UnfoldedGraph:
    shapes: dict[str, list[int | str]] = {}
    if options.static:
        for name, array, axes in zip(examples.names, examples.arrays, examples.axes, strict=True):
            shapes[name] = [axes.get(axis, size) for axis, size in enumerate(array.shape)]
    step = f"the conversion to opset {options.opset}" if options.opset else "the computing of constants"
    finish = partial(_finish, shapes=shapes, opset=options.opset)
    return UnfoldedGraph(model, examples.names, finish, step, is_traced=False)


def _finish(model: ir.Model, *, shapes: Mapping[str, Sequence[int | str]], opset: int | None) -> None:
    if shapes:
        set_input_shapes(model, shapes)
    if opset is not None:
        convert_opset(model, opset)
