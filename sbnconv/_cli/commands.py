"""The commands: their flags and their help. A job is imported only when its command runs.

A parameter that its function does not use is read by name from `context.params`: the shared ones by
`running`, which makes a `Source` of them, and audit's own by `audit.batch`.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from sbnconv._caller import user_path
from sbnconv._cli import process, running
from sbnconv._cli.program import command
from sbnconv._errors import SbnconvError
from sbnconv._report import Report
from sbnconv._source import Source
from sbnconv._text import listing

# The headings in the help.
_RULES = "Choosing the checks"
_LOADING = "Finding the model"
_DATA = "Real inputs"


def _start_logging(context: typer.Context, wanted: bool) -> None:
    if wanted:
        context.with_resource(running.logged_to_stderr())


def _expand_home(path: Path | None) -> Path | None:
    """Expand `~`, which a shell leaves alone in quotes, after `--output=`, and on Windows."""
    return path and user_path(path)


# The parameters that several commands share.
Checkpoint = Annotated[
    Path,
    typer.Argument(
        metavar="PATH", help="A checkpoint file or folder.", readable=False, callback=_expand_home
    ),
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
        callback=_expand_home,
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


@command(
    "sbnconv audit checkpoint.pt",
    "sbnconv audit checkpoint.pt --data photos/",
    "sbnconv audit checkpoint.pt --layers --html report.html",
    "sbnconv audit runs/ --json --strict --ignore half-overflow",
    "sbnconv audit weights.pth --model torchvision:resnet50",
    "sbnconv audit rank0.pt rank1.pt --compare",
)
def audit(
    context: typer.Context,
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH", help="Checkpoints, ONNX files, or folders of them.", readable=False),
    ],
    layers: Annotated[
        bool,
        typer.Option(
            "--layers", help="Add a table of the layers: their variances, or with --data their drift."
        ),
    ] = False,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Also write the report as one page, with plots.",
            readable=False,
            callback=_expand_home,
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 on warnings too.", rich_help_panel=_RULES)
    ] = False,
    select: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE", help="Apply only this rule. Repeatable.", rich_help_panel=_RULES),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE", help="Leave this rule out. Repeatable.", rich_help_panel=_RULES),
    ] = None,
    expect_device: Annotated[
        str | None,
        typer.Option(
            metavar="DEV", help="Where the weights should be: cpu, cuda, cuda:0.", rich_help_panel=_RULES
        ),
    ] = None,
    compare: Annotated[
        bool,
        typer.Option("--compare", help="Compare several ranks' files.", rich_help_panel=_RULES),
    ] = False,
    data: Data = None,
    normalize: Normalize = None,
    metric: Metric = None,
    model: Model = None,
    model_args: ModelArgs = None,
    key: Key = None,
    inputs: Inputs = None,
    trust: Trust = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Find what is wrong with a checkpoint: devices, statistics, damage.

    It needs no GPU, and without --data it runs nothing. With --data it also finds running statistics that do
    not fit real inputs, and says what new ones would change. `sbnconv rules` lists what it looks for.
    """
    from sbnconv._cli.audit.batch import run_audits

    raise typer.Exit(run_audits(context, paths))


@command(
    "sbnconv convert model.pt",
    "sbnconv convert model.sync.pt --to plain -o model.plain.pt",
    "sbnconv convert model.pt --freeze 'backbone.*'",
    "sbnconv convert old.pth --to same --device cpu --strip-prefix -o rescued.pth",
    "sbnconv convert weights.pth --model torchvision:resnet50",
)
def convert(
    context: typer.Context,
    path: Checkpoint,
    output: Output = None,
    to: Annotated[
        str,
        typer.Option(
            metavar="KIND",
            help="sync: the bundled layers. plain: torch.nn.BatchNorm1d/2d/3d. "
            "torch-sync: torch.nn.SyncBatchNorm. same: change no class, for --device, --strip-prefix or "
            "--freeze alone.",
        ),
    ] = "sync",
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Convert only these layers, or those inside these modules."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these layers or modules as they are.")
    ] = None,
    freeze: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB",
            help="Make these layers, or those inside these modules, use their running statistics in "
            "training too, and never update them.",
        ),
    ] = None,
    eps_mode: Annotated[
        Literal["plus", "clamp"] | None,
        typer.Option(
            metavar="MODE",
            case_sensitive=False,
            help="plus: var + eps, as in torch. clamp: max(var, eps), as "
            "Synchronized-BatchNorm-PyTorch trained.",
        ),
    ] = None,
    strip_prefix: Annotated[
        bool, typer.Option("--strip-prefix", help="Take module. and _orig_mod. off the keys.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(metavar="DEV", help="Save the tensors as being on this device, such as cpu.")
    ] = None,
    model: Model = None,
    model_args: ModelArgs = None,
    key: Key = None,
    inputs: Inputs = None,
    trust: Trust = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and write nothing.")
    ] = False,
    force: Force = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Turn every BatchNorm layer into the bundled SyncBatchNorm, or back.

    A whole model is rewritten with everything else in its file, and needs no GPU and none of its code.

    Weights have no class to change. --model runs code to build the model, and saves only that model, whole.
    """

    def job(source: Source) -> Report:
        from sbnconv._checkpoint import parse_device
        from sbnconv._convert import ConvertOptions, convert_file
        from sbnconv._layers import Goal, LayerPatterns, parse_target

        request = ConvertOptions(
            Goal(parse_target(to), eps_mode=eps_mode),
            output=output,
            patterns=LayerPatterns(include or (), exclude or (), freeze or ()),
            strip_prefix=strip_prefix,
            device=None if device is None else parse_device(device),
            dry_run=dry_run,
            force=force,
        )
        return convert_file(source, request)

    raise typer.Exit(running.run(context, path, job))


@command(
    "sbnconv export --onnx model.pt",
    "sbnconv export --onnx weights.pth --model torchvision:resnet50",
    "sbnconv export --onnx segmenter.pt --input Nx3xHxW --outputs mask=out",
    "sbnconv export --onnx detector.pt --data photos/ --precision float32",
    "sbnconv export --onnx model.pt --input ids=1x128:int64 --input mask=1x128:int64",
    "sbnconv export --onnx model.onnx -o folded.onnx",
    "sbnconv export --torch model.pt",
)
def export(
    context: typer.Context,
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH",
            help="A checkpoint, a model's folder or an ONNX file.",
            readable=False,
            callback=_expand_home,
        ),
    ],
    onnx: Annotated[bool, typer.Option("--onnx", help="Write an ONNX file. This is the default.")] = False,
    as_torch: Annotated[
        bool, typer.Option("--torch", help="Write a whole PyTorch model, as NAME.folded.pt.")
    ] = False,
    output: Output = None,
    model: Model = None,
    model_args: ModelArgs = None,
    key: Key = None,
    inputs: Inputs = None,
    data: Data = None,
    normalize: Normalize = None,
    static: Annotated[
        bool, typer.Option("--static", help="Fix the batch size at the input's. Default: dynamic.")
    ] = False,
    opset: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="The ONNX opset. Default: torch's choice, or an ONNX file's own."
        ),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="float32|float16",
            help="The type of the file's weights, inputs and outputs. Default: the model's own.",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            "--outputs",
            metavar="[NEW=]OLD,...",
            help="Keep only these outputs, in this order, and rename them.",
        ),
    ] = None,
    no_fold: Annotated[bool, typer.Option("--no-fold", help="Leave BatchNorm layers in the graph.")] = False,
    trust: Trust = False,
    force: Force = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export to ONNX, or as a PyTorch model, with BatchNorm folded into the weights around it.

    The file appears only if it gives the original model's outputs.
    """

    def job(source: Source) -> Report:
        from sbnconv._export import ExportOptions, export_file, parse_outputs, parse_precision
        from sbnconv._verify import VerificationFailed

        choices = ExportOptions(
            static=static,
            opset=opset,
            precision=parse_precision(precision),
            outputs=parse_outputs(outputs),
            fold=not no_fold,
        )
        given = {"--onnx": onnx, "--static": static, "--opset": opset, "--precision": precision}
        given |= {"--outputs": bool(outputs), "--no-fold": no_fold}
        if as_torch and (for_onnx := [flag for flag, value in given.items() if value]):
            raise SbnconvError(f"--torch writes no ONNX file, so leave out {listing(for_onnx)}.")
        try:
            if as_torch:
                from sbnconv._export.to_torch import export_torch

                return export_torch(source, output, force=force)
            return export_file(source, output, choices, force=force)
        except VerificationFailed as failure:
            return replace(failure.report, error=f"{source.path}: {failure}")

    beside = output or path.absolute().parent / "output"  # The input itself may be a link to elsewhere.
    try:
        status = process.supervised(partial(running.run, context, path, job), beside)
    except process.Crashed as crash:
        status = running.present(context, running.failure(context, path, f"{path}: {crash}"))
    raise typer.Exit(status)


@command(
    "sbnconv recalibrate model.pt --data train_images/ --input 1x3x224x224 --normalize imagenet",
    "sbnconv recalibrate checkpoint.pt --key ema --data inputs.npy --metric evaluate.py:mean_iou",
    "sbnconv recalibrate weights.pth --model net.py:Net --data train.py:loader --samples 2000",
)
def recalibrate(
    context: typer.Context,
    path: Checkpoint,
    output: Output = None,
    data: Data = None,
    normalize: Normalize = None,
    metric: Metric = None,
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
    model: Model = None,
    model_args: ModelArgs = None,
    key: Key = None,
    inputs: Inputs = None,
    trust: Trust = False,
    force: Force = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Estimate the running statistics again from real data.

    Use it when a model trains well and is bad in eval. It says what that does to the predictions, and writes
    nothing if the labels or --metric show a loss.
    """

    def job(source: Source) -> Report:
        from sbnconv._layers import LayerPatterns
        from sbnconv._recalibrate import recalibrate_file

        return recalibrate_file(source, output, LayerPatterns.of(include, exclude), samples, force=force)

    raise typer.Exit(running.run(context, path, job))


@command("sbnconv rules", "sbnconv rules mixed-devices")
def rules(
    name: Annotated[str | None, typer.Argument(metavar="RULE", help="The rule to explain.")] = None,
    verbose: Verbose = False,
) -> None:
    """List the rules of audit, or explain one."""
    from sbnconv._cli.audit.terminal import show_rules

    try:
        show_rules(name)
    except SbnconvError as error:
        running.print_error(str(error))
        raise typer.Exit(running.UNUSABLE) from None
