"""`sbnconv audit`."""

from pathlib import Path
from typing import Annotated

import typer

from sbnconv._cli import options

EXAMPLES = options.examples(
    "sbnconv audit checkpoint.pt",
    "sbnconv audit checkpoint.pt --data photos/",
    "sbnconv audit checkpoint.pt --layers --html report.html",
    "sbnconv audit runs/ --json --strict --ignore half-overflow",
    "sbnconv audit weights.pth --model torchvision:resnet50",
    "sbnconv audit rank0.pt rank1.pt --compare",
)

_RULES = "Choosing the checks"


def command(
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
        typer.Option(metavar="FILE", help="Also write the report as one page, with plots.", readable=False),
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
    data: options.Data = None,
    normalize: options.Normalize = None,
    metric: options.Metric = None,
    model: options.Model = None,
    model_args: options.ModelArgs = None,
    key: options.Key = None,
    inputs: options.Inputs = None,
    trust: options.Trust = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Find what is wrong with a checkpoint: devices, statistics, damage.

    It needs no GPU, and without --data it runs nothing. With --data it also finds running statistics that do
    not fit real inputs, and says what new ones would change. `sbnconv rules` lists what it looks for.
    """
    from sbnconv._cli.audit.session import AuditFlags, run_audits

    flags = AuditFlags(
        paths=paths,
        source=options.SourceFlags(paths[0], model, model_args, key, trust, inputs, data, normalize, metric),
        layers=layers,
        html=html,
        strict=strict,
        select=select or [],
        ignore=ignore or [],
        expect_device=expect_device,
        compare=compare,
        as_json=as_json,
    )
    raise typer.Exit(run_audits(flags))
