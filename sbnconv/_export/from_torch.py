"""Exports a torch model: a caller's live one, or one loaded from a file."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch.export import ExportedProgram

from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._export.attempts import ModuleExport
from sbnconv._export.metadata import describe_file, image_size
from sbnconv._export.options import MAX_DATA_BYTES, MAX_SAMPLES, ExportOptions
from sbnconv._export.original import Original
from sbnconv._export.pipeline import Job
from sbnconv._export.programs import runnable
from sbnconv._inputs import BATCH, Inputs, flags_from_dynamic_axes, open_inputs, settle_sizes
from sbnconv._layers import find_layers
from sbnconv._model import Model, load_model
from sbnconv._output import Destination
from sbnconv._progress import task
from sbnconv._question import asking
from sbnconv._report import Note, Report
from sbnconv._runtime.state import tensors_of
from sbnconv._source import InputSpec, Source, as_call
from sbnconv._statistics import batch_dependence
from sbnconv._text import listing
from sbnconv._verify import VerificationFailed

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]

_MIN_OPSET = 9
# To tell whether a model needs each batch's statistics: this many input numbers, within these many samples.
_DEPENDENCE_NUMBERS, _DEPENDENCE_SAMPLES = 2**21, (16, 128)


def export_torch_model(
    source: Source, destination: Destination, options: ExportOptions, dynamic_axes: DynamicAxes | None = None
) -> Report:
    """Load the model, settle its inputs, and write a verified ONNX file. A live model is left as it was."""
    if options.opset is not None and options.opset < _MIN_OPSET:
        oldest = option(f"--opset {_MIN_OPSET}", f"opset={_MIN_OPSET}")
        raise SbnconvError(f"opset {options.opset} is too old. Pass {oldest} or later, or leave it out.")
    if source.path is None and not isinstance(source.target, torch.nn.Module | ExportedProgram):
        raise SbnconvError(f"export_onnx needs a torch.nn.Module, not a {type(source.target).__name__}.")
    model = load_model(source)
    model.prepare_for_onnx()
    original, report = _original(model, source), model.report("export")
    with original.opened(None if source.path else "cpu"):
        if original.program is None:
            report.notes += _widen(original, options)
        with asking(model.unknowns):
            if dynamic_axes is not None:
                source = replace(source, inputs=_flags(dynamic_axes, original, source))
            inputs = open_inputs(
                source, original, model.config, max_samples=MAX_SAMPLES, max_bytes=MAX_DATA_BYTES
            )
            inputs = settle_sizes(original.widened(inputs), original)
        if options.static and BATCH in inputs.signature.sizes:
            static, axes = option("--static", "static=True"), option("--input", "dynamic_axes")
            raise SbnconvError(f"{static} fixes the batch size, but {axes} leaves it dynamic. Choose one.")
        if "batch" in model.metadata and BATCH not in inputs.signature.sizes:
            # ultralytics takes a dynamic batch to mean that images of any size will do.
            options = replace(options, static=True)
        job = Job(destination, options, report, _metadata(model, inputs))
        original.kept = options.outputs
        if original.program is None:
            report = _export_module(original, inputs, job)
        else:
            report = ModuleExport(original, inputs, job).run()
    report.notes += inputs.notes
    return report


def _original(model: Model, source: Source) -> Original:
    module, example = model.module, None if source.example is None else as_call(source.example)
    if not isinstance(module, ExportedProgram):
        return Original(module, example, is_owned=source.path is not None)
    if example is None and not source.inputs:
        example = module.example_inputs or None
    original = Original(runnable(module), example, is_owned=source.path is not None)
    original.program = module
    return original


def _flags(dynamic_axes: DynamicAxes, original: Original, source: Source) -> tuple[InputSpec, ...]:
    if original.example is None or source.inputs:
        raise SbnconvError(
            "dynamic_axes goes with example_inputs. With inputs=, name the axes there: Nx3xHxW."
        )
    try:
        return flags_from_dynamic_axes(dynamic_axes, original, original.example)
    except CannotRun as error:
        raise SbnconvError(f"the model does not run on the example inputs: {error}.") from error


def _widen(original: Original, options: ExportOptions) -> list[Note]:
    """Cast what is to be traced in float32. A float16 file that was asked for is rounded after folding."""
    if options.precision is not None:
        original.widen({torch.float16, torch.bfloat16, torch.float64})
        return []
    unusable = {torch.bfloat16} & {tensor.dtype for tensor in tensors_of(original.module)}
    # onnxruntime has no float64 convolution.
    unusable |= {torch.float64} & {
        tensor.dtype for tensor in original.module.parameters() if tensor.dim() > 2
    }
    original.widen(unusable)
    names = sorted(str(dtype).removeprefix("torch.") for dtype in unusable)
    text = f"onnxruntime cannot run this model in {listing(names)}, so it was exported in float32."
    return [Note("widened", text)] if names else []


def _metadata(model: Model, inputs: Inputs) -> dict[str, str]:
    """Describe the model. One of the user's own goes by its class, as `--model` would show their folders."""
    name = getattr(model.module, "original_name", type(model.module).__name__)
    if model.architecture and model.architecture.model.startswith(("timm:", "torchvision:")):
        name = model.architecture.model
    own = dict(model.metadata)
    if "imgsz" in own and (size := image_size(inputs)):
        own |= {"imgsz": str(size), "batch": str(inputs.signature.batch_size)}
    return (
        describe_file(None if isinstance(model.module, ExportedProgram) else name, inputs, model.config) | own
    )


def _export_module(original: Original, inputs: Inputs, job: Job) -> Report:
    """Export a module, with notes on what eval mode means for its BatchNorm layers."""
    job = replace(job, layers=find_layers({"": original.module})).noting(*_dependence_notes(original, inputs))
    if training := [layer.name for layer in job.layers if getattr(layer.module, "training", False)]:
        text = f"The model's own train() keeps {listing(training)} in training mode. The graph does the same."
        job = job.noting(Note("stays-in-training", text))
    try:
        return ModuleExport(original, inputs, job).run()
    except VerificationFailed as failure:
        if original.float_dtype != np.float16:
            raise
        # It may overflow in float16 itself. Then its float32 form shows what the file must give.
        original.widen({torch.float16})
        job = replace(job, options=replace(job.options, precision="float16"))
        try:
            return ModuleExport(original, original.widened(inputs), job).run()
        except VerificationFailed:
            raise
        except SbnconvError:  # Its code may insist on float16.
            raise failure from None


def _dependence_notes(original: Original, inputs: Inputs) -> list[Note]:
    """Say if the data shows that eval mode, in which the model is exported, cannot serve it."""
    if not inputs.samples:
        return []
    numbers = sum(array.size for array in inputs.example.values()) / inputs.signature.batch_size
    samples = inputs.samples.subset(int(np.clip(_DEPENDENCE_NUMBERS / numbers, *_DEPENDENCE_SAMPLES)))
    with task("Comparing eval mode with training mode"), suppress(CannotRun):
        if finding := batch_dependence(original, samples):
            text = "The file computes what eval mode does, but the model answers otherwise in training mode."
            return [Note(finding.rule, f"{text} {finding.message} {finding.remedy}")]
    return []
