"""The command line: the only code that prints. A job is imported only when its command runs."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import sbnconv
from sbnconv._cli import (
    audit,
    convert,
    export,
    options,
    parameters,
    process,
    questions,
    recalibrate,
    rules,
    running,
    supervisor,
)


def _adjusted(params: Any) -> Any:
    for param in params:
        parameters.adjust(param)
    return params


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> Any:
        return _adjusted(super().get_params(ctx))


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> Any:
        return _adjusted(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """`--json` promises an object on standard output even when the call is wrong."""
        as_json = "--json" in args
        questions.typed_call.set(["sbnconv", self.name or "", *args])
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
    app.command(_name, cls=_Command, epilog=_module.EXAMPLES)(parameters.with_home_expanded(_module.command))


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
    # Typer would build every command's parameters before it looks at the arguments.
    called = [each for each in app.registered_commands if [each.name] == sys.argv[1:2]]
    app.registered_commands = called or app.registered_commands
    supervisor.allow_forking()
    with process.command_process():
        app(prog_name="sbnconv")
