"""Folds a file that is ONNX already. Never imports torch."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import onnx_ir as ir

from sbnconv import _onnx
from sbnconv._errors import CannotRun, SbnconvError, describe
from sbnconv._export.metadata import describe_file
from sbnconv._export.options import MAX_DATA_BYTES, MAX_SAMPLES, ExportOptions, check_outputs
from sbnconv._export.pipeline import Job, Pipeline, correct_output_shapes, saved
from sbnconv._inputs import BATCH, Inputs, Known, open_inputs
from sbnconv._log import quiet
from sbnconv._onnx import OLDEST_RUNNABLE_OPSET
from sbnconv._output import Destination
from sbnconv._progress import task
from sbnconv._report import FileReport, Note, Report
from sbnconv._runtime.onnx_runner import OnnxRunner
from sbnconv._source import InputConfig, Source
from sbnconv._text import count, listing
from sbnconv._verify import Case, FixedAxis, OutputCheck, make_cases

_USUAL_OPSET = 17


def export_onnx_file(source: Source, destination: Destination, options: ExportOptions) -> Report:
    """Fold the graph in an ONNX file, and write it if it gives the same outputs as before."""
    if source.model or source.model_args or source.key:
        raise SbnconvError("it is an ONNX graph already, so --model, --model-arg and --key do not apply.")
    path = source.target
    report = Report(command="export", input=FileReport(str(path), "onnx"))
    with ExitStack() as stack:
        with task("Reading the graph"), _reading():
            model = _onnx.load_onnx(path, lazy=True)
            destination.protect(_onnx.external_files(model))
            _onnx.open_negative_sizes(model)
            report.notes += _make_runnable(model, options)
            config = _declared_input(OnnxRunner(path, model))
            report.notes += _change_interface(model, source, options)
            # The file itself is the reference, unless it cannot run, or takes or gives something else.
            if report.notes or options.outputs:
                needed = model.clone()
                needed.ir_version = max(needed.ir_version, 4)  # Before 4, an initializer had to be an input.
                _onnx.remove_leftovers(needed)
                path = stack.enter_context(saved(needed))
            _onnx.forget_inner_shapes(model)
        original = stack.enter_context(closing(OnnxRunner(path, model)))
        with task("Running the original"):
            inputs = _open_inputs(source, original, config, options)
            cases = _run_original(original, inputs, options, report)
            check = OutputCheck(original, cases, becomes_half=options.becomes_half)
            original.close()
        correct_output_shapes(model, cases)
        report.notes += inputs.notes

        def finish(model: ir.Model) -> None:
            if options.static:
                _onnx.set_input_shapes(model, {str(spec.name): spec.shape for spec in inputs.signature.specs})
            if options.opset is not None:
                _onnx.convert_opset(model, options.opset)

        job = Job(destination, options, report, describe_file(None, inputs, InputConfig()))
        return Pipeline(job, model, finish, check, is_traced=False).run()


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


def _make_runnable(model: ir.Model, options: ExportOptions) -> Iterator[Note]:
    """Mend what onnxruntime refuses in older files, with a note for each change."""
    needs = f"onnxruntime needs opset {OLDEST_RUNNABLE_OPSET} or later"
    if options.opset is not None and options.opset < OLDEST_RUNNABLE_OPSET:
        raise SbnconvError(f"{needs}, so opset {options.opset} could not be verified. Pass a later one.")
    if mended := _onnx.mend_spatial(model):
        text = (
            f"The file has spatial=0 on {count(mended, 'layer')} with one number for each channel, as MXNet "
        )
        yield Note("spatial-mended", f"{text}wrote them. They were taken as ordinary BatchNorm.")
    if (opset := _onnx.opset_of(model) or OLDEST_RUNNABLE_OPSET) < OLDEST_RUNNABLE_OPSET:
        if options.opset is None:
            raise SbnconvError(
                f"it uses opset {opset}, and {needs}. Pass --opset {_USUAL_OPSET} to upgrade it."
            )
        _onnx.convert_opset(model, OLDEST_RUNNABLE_OPSET)
        yield Note("opset-upgraded", f"{needs}, so the step from opset {opset} to that one is not verified.")


def _declared_input(graph: OnnxRunner) -> InputConfig:
    """Propose the first input's fixed shape for its tests, even if `--input` then makes it dynamic."""
    shape = next((each.shape for each in graph.parameters), None) or ()
    sizes = tuple(size for size in shape[1:] if isinstance(size, int))
    return InputConfig((1, *sizes) if len(sizes) == len(shape) - 1 else None)


def _change_interface(model: ir.Model, source: Source, options: ExportOptions) -> Iterator[Note]:
    """Keep the chosen outputs, and make dynamic the fixed axes that `--input` names."""
    values = {str(value.name): value for value in model.graph.inputs}
    if options.outputs:
        check_outputs(options.outputs, [str(value.name) for value in model.graph.outputs], list(values))
        _onnx.select_outputs(model, options.outputs)
    shapes = {}
    for name, flag in Known(source, OnnxRunner(source.target, model)).flags.items():
        own = values[name].shape
        if own is not None and len(own) == len(flag.shape) and any(map(own.is_static, flag.dynamic_axes)):
            declared = [dim if isinstance(dim, int) else dim.value for dim in own]
            shapes[name] = [flag.dynamic_axes.get(axis, dim) for axis, dim in enumerate(declared)]
    if shapes:
        _onnx.make_dynamic(model, shapes)
        if (node := _onnx.node_with_a_size_written_in(model)) is not None:
            raise SbnconvError(
                f"its sizes cannot be made dynamic: the {node.op_type} {_onnx.node_name(node)} has the old "
                "size written into it. Export the model again with those axes dynamic."
            )
        text = f"Sizes of {listing(shapes)} are now dynamic. At new sizes the file was compared with the "
        yield Note("sizes-made-dynamic", f"{text}same graph, as the model's own code is not at hand.")


def _open_inputs(source: Source, original: OnnxRunner, config: InputConfig, options: ExportOptions) -> Inputs:
    """With `--static`, fix the axes that `--input` does not name. A size that nobody gave is asked for."""
    try:
        original.load()
    except CannotRun as error:
        raise SbnconvError(f"onnxruntime cannot run it, so no fold could be verified: {error}.") from error
    inputs = open_inputs(source, original, config, max_samples=MAX_SAMPLES, max_bytes=MAX_DATA_BYTES)
    signature = inputs.signature
    if not options.static:
        return inputs
    given = {label for name in Known(source, original).flags for label in signature.axes[name].values()}
    is_assumed = not inputs.samples or any(unknown.option == "--input" for unknown in inputs.unknowns)
    if is_assumed and signature.sizes.keys() - given - {BATCH}:
        raise inputs.size_question("--static would fix it")
    return replace(inputs, signature=signature.fixed(*(signature.sizes.keys() - signature.requested)))


def _run_original(original: OnnxRunner, inputs: Inputs, options: ExportOptions, report: Report) -> list[Case]:
    """An axis may be dynamic only in name. It is then tested at one size, unless the user asked for it."""
    signature = inputs.signature
    try:
        return make_cases(original, inputs, becomes_half=options.becomes_half)
    except FixedAxis as error:
        size = signature.sizes[error.axis]
        where = f"batch size {size}" if error.axis == BATCH else f"{error.axis}={size}"
        if error.axis in signature.requested:
            raise SbnconvError(
                f"{error.axis} cannot stay dynamic, as the graph runs only at {where}: {error}. "
                "Give a size in --input to fix it."
            ) from error
        report.notes.append(
            Note("fixed-axis", f"The file declares a dynamic {error.axis}, but runs only at {where}.")
        )
        return _run_original(
            original, replace(inputs, signature=signature.fixed(error.axis)), options, report
        )
    except CannotRun as error:
        advice = " If the input's size is the trouble, pass --input." if signature.sizes else ""
        raise SbnconvError(
            f"onnxruntime cannot run it, so no fold could be verified: {error}.{advice}"
        ) from error
