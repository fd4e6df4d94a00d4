"""`convert --model`: build the model, load its weights, convert it and save it whole."""

import errno
import pickle
from pathlib import Path

import torch

from sbnconv import _progress
from sbnconv._checkpoint import TORCH_ZIP, move_tensors, read_checkpoint, write_checkpoint
from sbnconv._convert.file import dry_run_note
from sbnconv._convert.live import plan_live
from sbnconv._convert.options import ConvertOptions
from sbnconv._errors import SbnconvError, describe
from sbnconv._model import load_model
from sbnconv._output import Destination, check_suffix, default_output
from sbnconv._question import Question
from sbnconv._report import FileReport, Report
from sbnconv._run import example_tensors
from sbnconv._source import Source


def build_and_convert(source: Source, options: ConvertOptions) -> Report:
    """The output is a pickled model, whatever the input was."""
    keeps_suffix = source.target.suffix in (".pth", ".th", ".tar", ".ckpt") and source.target.is_file()
    path = options.output or default_output(source.target, options.tag, None if keeps_suffix else ".pt")
    check_suffix(path, TORCH_ZIP)
    destination = Destination(path, source, force=options.force)
    loaded = load_model(source)
    if loaded.unknowns:
        raise Question(loaded.unknowns)
    model = loaded.module
    call = example_tensors(model, source.inputs) if source.inputs else None
    plan = plan_live(model, options.goal, options.patterns, call)
    report = loaded.report("convert")
    report.layers = plan.reports()
    report.notes += plan.notes()
    plan.apply()
    device = options.device or "cpu"
    report.notes.append(
        f"The result is the whole model, on {device} and in {'train' if model.training else 'eval'} mode, "
        f"and nothing else from the input. Loading it imports {type(model).__module__}."
    )
    if options.dry_run:
        report.notes.append(dry_run_note(destination))
    else:
        with destination.writing() as scratch:
            _save(model, scratch, device)
        report.output = FileReport(str(path), TORCH_ZIP.name)
    return report


def _save(model: torch.nn.Module, path: Path, device: str) -> None:
    try:
        # Through a file object, so that a full disk is an OSError.
        with _progress.task("Saving"), path.open("wb") as file:
            torch.save(model, file)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        if isinstance(error.__context__, OSError) or "PytorchStreamWriter" in str(error):
            raise OSError(errno.EIO, getattr(error.__context__, "strerror", "the write failed")) from error
        raise SbnconvError(
            f"the model cannot be pickled whole ({describe(error)}). Keep the weights as they are, and call "
            "sbnconv.convert(model) in your script."
        ) from error
    if device != "cpu":
        # Only the tags change, so this works on a machine without that device.
        on_cpu = path.rename(path.with_name(f"{path.name}.cpu"))
        checkpoint = read_checkpoint(on_cpu)
        move_tensors(checkpoint.root, device)
        write_checkpoint(checkpoint, path)
        on_cpu.unlink()
