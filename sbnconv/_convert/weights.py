"""Converts a file of weights, which has no class to change: by building its model, or else with advice."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sbnconv._checkpoint import TORCH_ZIP, candidates, move_tensors, read_checkpoint, write_checkpoint
from sbnconv._convert.live import plan_live
from sbnconv._convert.options import ConvertOptions, dry_run_note
from sbnconv._layers import Contents
from sbnconv._model import load_model
from sbnconv._model.recognition import Recognition, recognise
from sbnconv._output import Destination, check_suffix, default_output, save_whole
from sbnconv._question import Question, asking
from sbnconv._report import FileReport, Note, Report
from sbnconv._source import Source

if TYPE_CHECKING:
    import torch


def build_and_convert(contents: Contents, source: Source, options: ConvertOptions) -> Report:
    """Build the model, give it the file's weights, convert it and pickle it whole."""
    keeps_suffix = contents.path.suffix in (".pth", ".th", ".tar", ".ckpt") and contents.path.is_file()
    path = options.output or default_output(contents.path, options.tag, None if keeps_suffix else ".pt")
    check_suffix(path, TORCH_ZIP)
    destination = Destination(path, source, force=options.force)
    model = load_model(source, contents)
    with asking(model.unknowns):
        plan = plan_live(model.module, source, options.goal, options.patterns)
    report = model.report("convert")
    report.layers = plan.reports()
    device, mode = options.device or "cpu", "train" if model.module.training else "eval"
    text = f"The result is the model alone, on {device} and in {mode} mode."
    report.notes += [
        *plan.notes(),
        Note("whole-model", f"{text} Loading it imports {type(model.module).__module__}."),
    ]
    plan.apply()
    if options.dry_run:
        report.notes.append(dry_run_note(destination))
    else:
        with destination.writing() as scratch:
            _save(model.module, scratch, device)
        report.output = FileReport(str(path), TORCH_ZIP.name)
    return report


def ask_and_convert(contents: Contents, source: Source, options: ConvertOptions) -> Report:
    """As `build_and_convert`, for someone at a terminal who may not know that weights need no converting."""
    try:
        return build_and_convert(contents, source, options)
    except Question as question:
        raise Question(
            replace(each, reason=f"{each.reason} {_no_class(options)}") if each.option == "--model" else each
            for each in question.unknowns
        ) from None


def advise(contents: Contents, source: Source, options: ConvertOptions, report: Report) -> None:
    """Add the ways on to the notes of `report`, and the architecture if the weights suggest one."""
    if fragment := contents.fragment:
        report.notes.append(Note(fragment.kind, f"It is {fragment.description}. {fragment.remedy}"))
        return
    if contents.is_from_another_framework:
        reason = "only its weights are in the file, as another framework saved them"
        report.layers = [replace(layer, reason=reason) for layer in report.layers]
        text = "Load the weights into a torch model with their own project's tools, and convert that"
        report.notes.append(Note("foreign-weights", f"{text}: {_python_call(options)}"))
        return
    report.notes.append(Note("weights-only", _no_class(options)))
    # A model and its moving average have one architecture, so the first set speaks for all.
    weights = next(each for each in contents.sets if each.name == contents.layers[0].places[0].root)
    found = recognise(contents, weights)
    if not isinstance(found, Recognition):
        known = f"The weights hold {found.summary}. " if found else ""
        text = f"{known}To save a whole converted model, name its code: --model my_models.py"
        report.notes.append(Note("needs-model", text))
        return
    report.architecture = found.architecture
    key = weights.name if len(candidates(contents.all_sets)) > 1 else source.key
    command = replace(source, model=found.architecture.model, key=key).command("convert", *_flags(options))
    reasons = (unknown.reason for unknown in found.unknowns)
    report.notes.append(
        Note("proposed-model", " ".join([*reasons, "To save it whole and converted:"]), command)
    )


def _no_class(options: ConvertOptions) -> str:
    return (
        "Weights load into BatchNorm and SyncBatchNorm alike, so a training script needs only: "
        f"{_python_call(options)}"
    )


def _python_call(options: ConvertOptions) -> str:
    arguments = ["model", *(f"{name}={value!r}" for name, value in options.keywords.items())]
    return f"model = sbnconv.convert({', '.join(arguments)})"


def _flags(options: ConvertOptions) -> list[str]:
    words = ["--device", options.device] if options.device else []
    for name, value in options.keywords.items():
        for each in [value] if isinstance(value, str) else value:
            words += [f"--{name.replace('_', '-')}", each]
    return words


def _save(model: "torch.nn.Module", path: Path, device: str) -> None:
    save_whole(model, path, "Keep the weights as they are, and call sbnconv.convert(model) in your script.")
    if device != "cpu":
        # Only the tags change, so this works on a machine without that device.
        on_cpu = path.rename(path.with_name(f"{path.name}.cpu"))
        checkpoint = read_checkpoint(on_cpu)
        move_tensors(checkpoint.root, device)
        write_checkpoint(checkpoint, path)
        on_cpu.unlink()
