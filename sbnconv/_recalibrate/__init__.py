"""Estimates running statistics again from real data. Importing this does not import torch."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sbnconv._checkpoint import is_onnx_file
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents, LayerPatterns, class_name, is_module
from sbnconv._output import CheckpointDestination
from sbnconv._report import Report
from sbnconv._source import Source

if TYPE_CHECKING:
    import torch

__all__ = ["recalibrate", "recalibrate_file"]


def recalibrate(
    model: "torch.nn.Module",
    data: object,
    *,
    samples: int | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    local: bool = False,
    inputs: str | Sequence[object] | None = None,
    normalize: str | None = None,
    metric: Callable[[Any], Any] | str | None = None,
) -> Report:
    """Estimate the running statistics of `model` again, in place, unless that would make it worse.

    The result is that of all of `data` taken as one batch with dropout off, whatever its batch size and
    order. Under torch.distributed every rank must call it, and all get the statistics of all their data.

    Args:
        model: Any module, on any one device, also inside DataParallel, DDP or `torch.compile`.
        data: Batches such as a DataLoader's, a Dataset, a tensor, or a path as `--data` takes it. Its labels
            show the effect, and samples with NaN or Inf are left out.
        samples: The most to use, on each rank.
        include, exclude: Globs for the names of layers, or of modules that contain them. A frozen layer
            changes only if `include` names it. So does any, if unlabelled data suggests a loss.
        local: Use this process's data alone, and wait for no other rank.
        inputs, normalize: The size and the scaling of images, as `--input` and `--normalize` take them.
        metric: Takes the model in eval mode, and returns a number for which higher is better.

    Returns:
        A report whose `effect` says what changed, and whose `layers` say how far each moved.

    Raises:
        SbnconvError: The labels or the metric show a loss, unlabelled data suggests one, the data or the
            model cannot be used, or a rank did not call. Nothing has changed.
    """
    if not is_module(model):
        raise SbnconvError(
            f"recalibrate takes a torch.nn.Module, not a {type(model).__name__}. For a file, use the "
            "`sbnconv recalibrate` command."
        )
    if samples is not None and not (isinstance(samples, int) and samples > 0):
        raise SbnconvError(f"samples is {samples!r}. Give an integer above zero, or None for all.")
    if data is None:
        raise SbnconvError("recalibrate needs data. A rank that has none passes an empty list.")
    for _, module in model.named_modules():
        if any(".fsdp." in cls.__module__ for cls in type(module).__mro__):
            raise SbnconvError(
                f"the model is sharded ({class_name(module)}), so its ranks cannot run different batches. "
                "Recalibrate it before sharding, or a saved full state_dict with `sbnconv recalibrate`."
            )
    from sbnconv._recalibrate.job import recalibrate_live

    source = Source.of(model, data=data, inputs=inputs, normalize=normalize, metric=metric)
    return recalibrate_live(source, LayerPatterns.of(include, exclude), samples, local=local)


def recalibrate_file(
    source: Source, output: Path | None, patterns: LayerPatterns, samples: int | None, *, force: bool
) -> Report:
    """Write a checkpoint again with new statistics, unless the report has an error."""
    assert source.path is not None
    if source.data is None:
        raise SbnconvError("recalibrate needs --data: inputs like those that the model will be given.")
    if is_onnx_file(source.path):
        raise SbnconvError(
            "it is an ONNX file. Recalibrate the checkpoint that it came from, and export again."
        )
    contents = Contents(source.path, source.key)
    contents.require_torch_statistics()
    destination = CheckpointDestination(contents.checkpoint, source, output, ".recalibrated", force=force)
    from sbnconv._recalibrate.job import recalibrate_contents

    report = recalibrate_contents(source, contents, patterns, samples)
    if report.ok:
        destination.write(report)
    return report
