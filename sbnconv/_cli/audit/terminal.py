"""The terminal view of an audit."""

import os
from pathlib import Path

from rich.table import Column

from sbnconv._audit import AuditResult, Facts, Remedy
from sbnconv._cli import running
from sbnconv._cli.audit import overview
from sbnconv._cli.audit.layer_table import show_layers
from sbnconv._cli.terminal import Span, Terminal, shortened
from sbnconv._log import is_verbose
from sbnconv._report import FileReport, Finding
from sbnconv._text import count, listing

STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}

_MAX_LISTED = 6
_LABEL_WIDTH = 11


def show_audit(result: AuditResult, *, with_layers: bool, with_info: bool, follows_another: bool) -> None:
    report, facts = result.report, result.facts
    terminal = Terminal(wrap_when_piped=True)
    if follows_another:
        terminal.line()
    terminal.line((report.input.path or "", "bold"))
    _show_overview(terminal, facts)
    if with_layers and report.layers:
        show_layers(terminal, facts)
    withheld = []
    for finding, remedy in result.findings:
        if finding.severity == "info" and not (with_info or is_verbose()):
            withheld.append(finding.rule)
        else:
            terminal.line()
            _show_finding(terminal, finding, remedy)
    terminal.line()
    terminal.notes(report.notes, withheld)
    verdict, tone = overview.verdict(report, facts)
    terminal.line((verdict, STYLES.get(tone, "green")))


def show_end(summaries: list[overview.Summary], page: FileReport | None, *, with_table: bool) -> None:
    terminal = Terminal()
    if with_table:
        terminal.line()
        _show_summaries(terminal, summaries)
        statuses = [each.status for each in summaries]
        labels = {running.DONE: "passed", running.FAILED: "failed", running.UNUSABLE: "could not be audited"}
        tally = (
            f"{statuses.count(status):,} {label}" for status, label in labels.items() if status in statuses
        )
        terminal.line((f"{count(len(statuses), 'input')}: {', '.join(tally)}", "bold"))
    if page:
        terminal.line("Wrote ", (page.path or "", "bold"))


def _show_summaries(terminal: Terminal, summaries: list[overview.Summary]) -> None:
    above = (f"{parent}{os.sep}" for parent in Path(summaries[0].path).parents)
    folder = next((start for start in above if all(each.path.startswith(start) for each in summaries)), "")
    rows: list[list[Span]] = []
    for each in summaries:
        layers = "" if each.layers is None else f"{each.layers:,}"
        verdict = "ok" if each.tone == "ok" else each.verdict
        style = STYLES.get(each.tone, "green")
        rows.append([each.path.removeprefix(folder), layers, (verdict, style), listing(each.rules)])
    if folder:
        terminal.line("In ", (folder, "bold"))
    terminal.table(
        [Column("Input"), Column("Layers", justify="right"), Column("Result"), Column("Rules")], rows
    )


def _show_overview(terminal: Terminal, facts: Facts) -> None:
    def show(label: str, text: str) -> None:
        terminal.paragraph(shortened(text), f"  {label}".ljust(_LABEL_WIDTH), "dim")

    show("Format", overview.format_text(facts))
    show("Holds", overview.contents_text(facts))
    for number, text in enumerate(overview.model_texts(facts)):
        show("" if number else "Model", text)
    if sizes := overview.size_texts(facts):
        show("Tensors", listing(sizes, _MAX_LISTED))
    kinds = listing(overview.class_texts(facts), _MAX_LISTED)
    show("Layers", overview.layers_text(facts) + (f": {kinds}" if kinds else ""))
    for number, text in enumerate(overview.data_texts(facts)):
        show("" if number else "Data", text)


def _show_finding(terminal: Terminal, finding: Finding, remedy: Remedy) -> None:
    lead = f"{finding.severity}[{finding.rule}] "
    places = overview.places(finding)
    room = terminal.console.width - len(lead)
    where = next((text for most in (3, 2) if len(text := listing(places, most)) <= room), listing(places, 1))
    terminal.paragraph(shortened(where), lead, STYLES[finding.severity])
    terminal.paragraph(shortened(finding.message), "  ")
    label = "  Tip: " if finding.severity == "info" else "  Fix: "
    terminal.paragraph(shortened(remedy.advice), label, "green")
    if remedy.paste:
        terminal.line(" " * len(label), (remedy.paste, "bold"))
