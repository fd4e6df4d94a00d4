"""`sbnconv rules`."""

from typing import Annotated

import typer

from sbnconv._cli import options, running
from sbnconv._errors import SbnconvError

EXAMPLES = options.examples("sbnconv rules", "sbnconv rules mixed-devices")


def command(
    name: Annotated[str | None, typer.Argument(metavar="RULE", help="The rule to explain.")] = None,
    verbose: options.Verbose = False,
) -> None:
    """List the rules of audit, or explain one."""
    from rich.table import Column

    from sbnconv._audit import rule_named, rules_by_severity
    from sbnconv._cli.audit.terminal import STYLES
    from sbnconv._cli.terminal import Span, Terminal

    terminal = Terminal(wrap_when_piped=True)
    if name is None:
        rows: list[list[Span]] = []
        for rule in rules_by_severity():
            style = STYLES[rule.severity]
            rows.append([(rule.name, style), (rule.severity, style), rule.summary])
        terminal.table([Column(no_wrap=True), Column(no_wrap=True), Column()], rows)
        terminal.line()
        terminal.line("`sbnconv rules RULE` explains one.")
        return
    try:
        rule = rule_named(name)
    except SbnconvError as error:
        running.print_error(str(error))
        raise typer.Exit(running.UNUSABLE) from None
    terminal.line((rule.name, "bold"), " ", (f"({rule.severity})", STYLES[rule.severity]))
    for paragraph in (rule.summary, *rule.paragraphs):
        terminal.line()
        terminal.paragraph(paragraph)
