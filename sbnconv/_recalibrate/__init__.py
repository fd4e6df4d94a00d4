"""Estimates running statistics again from real data. Importing this does not import torch."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from sbnconv._checkpoint import count_devices, is_onnx_file
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents, LayerPatterns, is_module
from sbnconv._output import CheckpointDestination
from sbnconv._recalibrate.options import RecalibrateOptions
from sbnconv._report import FileReport, Report
from sbnconv._source import Source

if TYPE_CHECKING:
    import torch

__all__ = ["RecalibrateOptions", "recalibrate", "recalibrate_file"]


def recalibrate(
    model: "torch.nn.Module",
    data: object,
    *,
    samples: int | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    local: bool = False,
) -> Report:
    """Estimate the running statistics of `model` again, in place, and change nothing else.

    The result is that of all of `data` taken as one batch with dropout off, whatever its batch size and
    order. Under torch.distributed every rank must call it, and all get the statistics of all their data.

    Args:
        model: Any module, on any one device, also inside DataParallel, DDP or `torch.compile`.
        data: Batches such as a DataLoader's, a Dataset, a tensor, or a path as `--data` takes it. Labels are
            ignored, and samples with NaN or Inf are left out.
        samples: The most to use, on each rank.
        include, exclude: Globs for the names of layers, or of modules that contain them. A frozen layer
            changes only if `include` names it.
        local: Use this process's data alone, and wait for no other rank.

    Returns:
        A report whose `layers` say how far each one moved, or why it was kept.

    Raises:
        SbnconvError: The data or the model cannot be used, or a rank did not call. Nothing has changed.
    """
    if not is_module(model):
        raise SbnconvError(
            f"recalibrate takes a torch.nn.Module, not a {type(model).__name__}. For a file, use the "
            "`sbnconv recalibrate` command."
        )
    if samples is not None and not (isinstance(samples, int) and samples > 0):
        raise SbnconvError(f"samples is {samples!r}. Give a whole number above zero, or None for all.")
    from sbnconv._data import DataOptions
    from sbnconv._recalibrate.live import recalibrate_live

    options = DataOptions.of(data)
    if options is None:
        raise SbnconvError("recalibrate needs data. A rank that has none passes an empty list.")
    return recalibrate_live(model, options, LayerPatterns.of(include, exclude), samples, local=local)


def recalibrate_file(source: Source, options: RecalibrateOptions) -> Report:
    """The `recalibrate` command."""
    if is_onnx_file(options.path):
        raise SbnconvError(
            "it is an ONNX file. Recalibrate the checkpoint that it came from, and export again."
        )
    contents = Contents(options.path, options.load.key)
    checkpoint = contents.checkpoint
    report = Report(
        command="recalibrate",
        input=FileReport(str(options.path), checkpoint.format.name),
        devices=count_devices(checkpoint.root),
    )
    contents.require_torch_statistics()
    destination = CheckpointDestination(
        checkpoint, source, options.output, ".recalibrated", force=options.force
    )
    from sbnconv._recalibrate.file import recalibrate_contents

    recalibrate_contents(contents, options, report)
    destination.write(report)
    return report
