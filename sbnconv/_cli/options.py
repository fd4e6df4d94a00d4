"""The parameters that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from sbnconv._caller import user_path
from sbnconv._cli.running import logged_to_stderr

_LOADING = "Finding the model"
_DATA = "Real inputs"


def _start_logging(context: typer.Context, wanted: bool) -> None:
    if wanted:
        context.with_resource(logged_to_stderr())


def expand_home(path: Path | None) -> Path | None:
    """Expand `~`, which a shell leaves alone in quotes, after `--output=`, and on Windows."""
    return path and user_path(path)


Checkpoint = Annotated[
    Path,
    typer.Argument(metavar="PATH", help="A checkpoint file or folder.", readable=False, callback=expand_home),
]
Verbose = Annotated[
    bool,
    typer.Option(
        "--verbose",
        "-v",
        help="Log each step, its time, and what torch and onnxruntime say.",
        callback=_start_logging,
    ),
]
Output = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        metavar="OUT",
        help="Where to write. Default: beside the input.",
        readable=False,
        callback=expand_home,
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object per input, and nothing else.")]
Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="SPEC",
        help="The model for a file of weights: auto, a name like resnet18 or timm:resnet18, or your own "
        "file.py or package.module, with :callable if you like.",
        rich_help_panel=_LOADING,
    ),
]
ModelArgs = Annotated[
    list[str] | None,
    typer.Option(
        "--model-arg",
        metavar="NAME=VALUE",
        help="An argument for --model, such as num_classes=10. Repeatable.",
        rich_help_panel=_LOADING,
    ),
]
Key = Annotated[
    str | None,
    typer.Option(
        "--key",
        metavar="KEY",
        help="Which weights, in a file with several: ema, or state.model when nested.",
        rich_help_panel=_LOADING,
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="SHAPE",
        help="An input of the model, such as 1x3x224x224 or ids=1x128:int64. Repeatable.",
        rich_help_panel=_LOADING,
    ),
]
Data = Annotated[
    str | None,
    typer.Option(
        "--data",
        metavar="DATA",
        help="Real inputs: a folder of images, a .npy, .npz, .pt or .safetensors file, or file.py:callable "
        "that returns batches.",
        rich_help_panel=_DATA,
    ),
]
Metric = Annotated[
    str | None,
    typer.Option(
        "--metric",
        metavar="FILE.py:NAME",
        help="Your own function, which takes the model and returns a number. Higher is better.",
        rich_help_panel=_DATA,
    ),
]
Normalize = Annotated[
    str | None,
    typer.Option(
        "--normalize",
        metavar="HOW",
        help="How images become numbers: imagenet, 0..1, -1..1, 0..255 or MEAN/STD. Default: the model's "
        "own config.",
        rich_help_panel=_DATA,
    ),
]
Trust = Annotated[
    bool,
    typer.Option(
        "--trust", help="Let a pickled model import and run its own code.", rich_help_panel=_LOADING
    ),
]
