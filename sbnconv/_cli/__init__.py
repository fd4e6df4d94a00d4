"""The command line: the only code that prints."""

import sys

from sbnconv._cli import commands, process
from sbnconv._cli.program import app

__all__ = ["app", "commands", "main"]


def main() -> None:
    # Typer would build every command's parameters before it looks at the arguments.
    called = [each for each in app.registered_commands if [each.name] == sys.argv[1:2]]
    app.registered_commands = called or app.registered_commands
    with process.command_process():
        app(prog_name="sbnconv")
