"""`sbnconv recalibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from sbnconv._cli import options, running
from sbnconv._report import Report
from sbnconv._source import Source

EXAMPLES = options.examples(
    "sbnconv recalibrate model.pt --data train_images/ --input 1x3x224x224 --normalize imagenet",
    "sbnconv recalibrate checkpoint.pt --key ema --data inputs.npy --metric evaluate.py:mean_iou",
    "sbnconv recalibrate weights.pth --model net.py:Net --data train.py:loader --samples 2000",
)


def command(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A checkpoint file or folder.", readable=False)
    ],
    output: options.Output = None,
    data: options.Data = None,
    normalize: options.Normalize = None,
    metric: options.Metric = None,
    samples: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Use at most this many samples. Default: all.")
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Change only these layers or modules, even if they are frozen."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these layers or modules as they are.")
    ] = None,
    model: options.Model = None,
    model_args: options.ModelArgs = None,
    key: options.Key = None,
    inputs: options.Inputs = None,
    trust: options.Trust = False,
    force: options.Force = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Estimate the running statistics again from real data.

    Use it when a model trains well and is bad in eval. It says what that does to the predictions, and writes
    nothing if the labels or --metric show a loss.
    """

    def job(source: Source) -> Report:
        from sbnconv._layers import LayerPatterns
        from sbnconv._recalibrate import recalibrate_file

        return recalibrate_file(source, output, LayerPatterns.of(include, exclude), samples, force=force)

    flags = options.SourceFlags(path, model, model_args, key, trust, inputs, data, normalize, metric)
    raise typer.Exit(running.run("recalibrate", flags, job, running.show_result, as_json=as_json))
