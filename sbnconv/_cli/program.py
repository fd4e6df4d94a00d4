"""Sets typer up: the program's own help, and what holds for every command."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import sbnconv
from sbnconv._cli import running

# For these, typer's conversion does no more than this.
_PLAIN_TYPES: dict[object, Callable[[Any], object]] = {
    str: str,
    Path: Path,
    list[str]: list,
    list[Path]: lambda texts: [Path(text) for text in texts],
}


class _PlainConversion:
    """Typer converts with pydantic, whose import takes a quarter of an audit. Most values need none of it."""

    def coerce(self, value: Any, param: Any, ctx: Any) -> object:
        if value is None:
            return () if param.multiple or param.nargs == -1 else None
        if value is param.default:
            return value
        if convert := _PLAIN_TYPES.get(param.type_descriptor.annotation):
            return convert(value)
        return type(param).get_runtime_param(param).coerce(value, param=param, ctx=ctx)


def _adjusted(parameters: Any) -> Any:
    """Adjust how typer shows and converts parameters. A release that lacks a hook has no need of it."""
    for parameter in parameters:
        # Otherwise the help shows Python's types: `--force <bool>`, `PATH <list[path]>`.
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
        elif parameter.param_type_name == "argument":
            parameter.display_type_rich = lambda ctx: None
        if hasattr(parameter, "get_runtime_param") and hasattr(parameter, "type_descriptor"):
            parameter.get_runtime_param = _PlainConversion
    return parameters


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> Any:
        return _adjusted(super().get_params(ctx))


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> Any:
        return _adjusted(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Record the call for questions to quote. If it is wrong, still print what `--json` promises."""
        as_json = "--json" in args
        ctx.meta[running.TYPED_CALL] = ["sbnconv", self.name, *args]
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if as_json and hasattr(error, "format_message"):
                running.print_json(running.failure(ctx, None, error.format_message()))
            raise


def _epilog(*examples: str) -> str:
    return "\n\n".join(["Examples:", *examples])


app = typer.Typer(
    name="sbnconv",
    cls=_Group,
    help="Convert, fold and audit the BatchNorm layers of PyTorch models and checkpoints.",
    epilog=_epilog(
        "sbnconv audit checkpoint.pt", "sbnconv convert model.pt", "sbnconv export --onnx model.pt"
    ),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def command(*examples: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a function as the command of its name, with these examples at the end of its help."""
    return lambda function: app.command(function.__name__, cls=_Command, epilog=_epilog(*examples))(function)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sbnconv {sbnconv.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Exists to carry `--version`."""
