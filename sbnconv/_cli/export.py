"""`sbnconv export`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from sbnconv._cli import options, running, supervisor
from sbnconv._errors import SbnconvError
from sbnconv._report import Report
from sbnconv._source import Source
from sbnconv._text import listing

EXAMPLES = options.examples(
    "sbnconv export --onnx model.pt",
    "sbnconv export --onnx weights.pth --model torchvision:resnet50",
    "sbnconv export --onnx segmenter.pt --input Nx3xHxW --outputs mask=out",
    "sbnconv export --onnx detector.pt --data photos/ --precision float32",
    "sbnconv export --onnx model.pt --input ids=1x128:int64 --input mask=1x128:int64",
    "sbnconv export --onnx model.onnx -o folded.onnx",
    "sbnconv export --torch model.pt",
)


def command(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH", help="A checkpoint, a model's folder or an ONNX file.", readable=False
        ),
    ],
    onnx: Annotated[bool, typer.Option("--onnx", help="Write an ONNX file. This is the default.")] = False,
    as_torch: Annotated[
        bool, typer.Option("--torch", help="Write a whole PyTorch model, as NAME.folded.pt.")
    ] = False,
    output: options.Output = None,
    model: options.Model = None,
    model_args: options.ModelArgs = None,
    key: options.Key = None,
    inputs: options.Inputs = None,
    data: options.Data = None,
    normalize: options.Normalize = None,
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
    trust: options.Trust = False,
    force: options.Force = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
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
            return replace(failure.report, error=f"{path}: {failure}")

    flags = options.SourceFlags(path, model, model_args, key, trust, inputs, data, normalize)
    work = partial(running.run, "export", flags, job, running.show_result, as_json=as_json)
    try:
        status = supervisor.supervised(work, output or path.absolute().parent / "output")
    except supervisor.Crashed as crash:
        running.present(
            running.failure("export", path, f"{path}: {crash}"), running.show_result, as_json=as_json
        )
        status = running.UNUSABLE
    raise typer.Exit(status)
