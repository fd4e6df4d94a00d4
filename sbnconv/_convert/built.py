"""`convert --model`: build the model, load its weights, convert it and save it whole."""

import errno
import pickle
from pathlib import Path

import torch

from sbnconv import _progress
from sbnconv._checkpoint import move_tensors, read_checkpoint, write_checkpoint
from sbnconv._convert.live import plan_live
from sbnconv._convert.request import Request
from sbnconv._errors import SbnconvError, describe
from sbnconv._load import example_tensors, load_model
from sbnconv._report import FileReport, Report


def build_and_convert(request: Request) -> Report:
    keeps_suffix = request.path.suffix in (".pth", ".th", ".tar", ".ckpt") and request.path.is_file()
    path = request.destination("torch-zip", None if keeps_suffix else ".pt")
    loaded = load_model(request.path, request.load)
    model = loaded.module
    call = example_tensors(model, request.inputs) if request.inputs else None
    plan = plan_live(model, request.goal, request.selection, call)
    report = Report(
        command="convert",
        input=FileReport(str(request.path), loaded.format),
        devices=loaded.devices,
        layers=plan.reports(),
        notes=[*loaded.notes, *plan.notes()],
    )
    plan.apply()
    device = request.device or "cpu"
    report.notes.append(
        f"The result is the whole model, on {device} and in {'train' if model.training else 'eval'} mode, "
        f"and nothing else from the input. Loading it imports {type(model).__module__}."
    )
    request.deliver(report, path, "torch-zip", lambda scratch: _save(model, scratch, device))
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
