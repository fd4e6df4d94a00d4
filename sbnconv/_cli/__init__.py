"""The command line: the only code that prints. A job is imported only when its command runs."""

import atexit
import gc
import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import sbnconv
from sbnconv._cli import audit, convert, export, options, recalibrate, rules, running


def _with_bare_flags(params: Any) -> Any:
    """Otherwise the help shows `--force <bool>`, as if it took a value."""
    for param in params:
        if getattr(param, "is_flag", False):
            param.metavar = ""
    return params


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> Any:
        return _with_bare_flags(super().get_params(ctx))


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> Any:
        return _with_bare_flags(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """`--json` promises an object on standard output even when the call is wrong."""
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if as_json and hasattr(error, "format_message"):
                running.print_json(running.failure(self.name or "", None, error.format_message()))
            raise


app = typer.Typer(
    name="sbnconv",
    cls=_Group,
    help="Convert, fold and audit the BatchNorm layers of PyTorch models and checkpoints.",
    epilog=options.examples(
        "sbnconv audit checkpoint.pt", "sbnconv convert model.pt", "sbnconv export --onnx model.pt"
    ),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = {"audit": audit, "convert": convert, "export": export, "recalibrate": recalibrate, "rules": rules}
for _name, _module in _COMMANDS.items():
    app.command(_name, cls=_Command, epilog=_module.EXAMPLES)(_module.command)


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


def main() -> None:
    # As an exception, so that a job that a scheduler ends removes its partial output.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Most of a short command is start-up. Collections during imports and at exit find nothing to free,
    # and typer's pydantic would search every installed package for plug-ins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    app(prog_name="sbnconv")
