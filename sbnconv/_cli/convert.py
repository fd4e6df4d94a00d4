"""`sbnconv convert`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sbnconv._cli import options, running
from sbnconv._report import Report
from sbnconv._source import Source

EXAMPLES = options.examples(
    "sbnconv convert model.pt",
    "sbnconv convert model.sync.pt --to plain -o model.plain.pt",
    "sbnconv convert model.pt --freeze 'backbone.*'",
    "sbnconv convert old.pth --to same --device cpu --strip-prefix -o rescued.pth",
    "sbnconv convert weights.pth --model torchvision:resnet50",
)


def command(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A checkpoint file or folder.", readable=False)
    ],
    output: options.Output = None,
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
    model: options.Model = None,
    model_args: options.ModelArgs = None,
    key: options.Key = None,
    inputs: options.Inputs = None,
    trust: options.Trust = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and write nothing.")
    ] = False,
    force: options.Force = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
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

    flags = options.SourceFlags(path, model, model_args, key, trust, inputs)
    raise typer.Exit(running.run("convert", flags, job, running.show_result, as_json=as_json))
