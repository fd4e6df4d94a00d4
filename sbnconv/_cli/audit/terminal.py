"""The terminal view of an audit."""

import os
from pathlib import Path

from rich.table import Column

from sbnconv._audit import AuditResult, Facts, Remedy
from sbnconv._cli import running
from sbnconv._cli.audit import overview
from sbnconv._cli.audit.layer_table import show_layers
from sbnconv._cli.terminal import Span, Terminal, short_class
from sbnconv._report import FileReport, Finding
from sbnconv._text import byte_size, count, listing, printable

STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}

_MOST_ROWS = 8
_LONGEST_PROSE = 480
_LABEL_WIDTH = 11


def show_audit(result: AuditResult, *, with_layers: bool, follows_another: bool) -> None:
    report, facts = result.report, result.facts
    terminal = Terminal(wrap_when_piped=True)
    if follows_another:
        terminal.line()
    terminal.line((report.input.path or "", "bold"))
    _show_overview(terminal, facts)
    if with_layers and report.layers:
        show_layers(terminal, facts)
    previous = None
    for finding, remedy in result.findings:
        if previous != "info":
            terminal.line()
        previous = finding.severity
        _show_finding(terminal, finding, remedy)
    terminal.line()
    for note in report.notes:
        terminal.paragraph(_shortened(note), "Note: ", "dim")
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
        terminal.paragraph(_shortened(text), f"  {label}".ljust(_LABEL_WIDTH), "dim")

    show("Format", overview.format_text(facts))
    show("Holds", overview.contents_text(facts))
    for number, text in enumerate(overview.model_texts(facts)):
        show("" if number else "Model", text)
    sizes = overview.sizes(facts)
    rows: list[list[Span]] = []
    for size in sizes[:_MOST_ROWS]:
        kind = printable(f"{size.device} {size.dtype}".strip())[:40]
        label = "" if rows else "Size"
        rows.append([(label, "dim"), kind, byte_size(size.nbytes), f"in {count(size.tensors, 'tensor')}"])
    if rows:
        columns = [Column(width=_LABEL_WIDTH - 4), Column(), Column(justify="right"), Column()]
        terminal.table(columns, rows, indent=2)
    if len(sizes) > _MOST_ROWS:
        show("", f"and {count(len(sizes) - _MOST_ROWS, 'smaller group')}")
    show("Layers", overview.layers_text(facts))
    classes = overview.layer_kinds(facts)
    for name, layers in classes[:_MOST_ROWS]:
        show("", f"{layers:,} {name}")
    if len(classes) > _MOST_ROWS:
        show("", f"and {count(len(classes) - _MOST_ROWS, 'other kind')}")
    if data := overview.data_text(facts):
        show("Data", data)


def _show_finding(terminal: Terminal, finding: Finding, remedy: Remedy) -> None:
    lead = f"{finding.severity}[{finding.rule}] "
    places = overview.places(finding)
    room = terminal.console.width - len(lead)
    where = next((text for most in (3, 2) if len(text := listing(places, most)) <= room), listing(places, 1))
    terminal.paragraph(_shortened(where), lead, STYLES[finding.severity])
    # What is only for information stays short, so that a healthy model fits a screen.
    brief = finding.severity == "info"
    terminal.paragraph(_shortened(finding.message, _LONGEST_PROSE // 2 if brief else _LONGEST_PROSE), "  ")
    label = "  Tip: " if brief else "  Fix: "
    if not (brief and remedy.paste):
        terminal.paragraph(_shortened(remedy.advice), label, "green")
        label = " " * len(label)
    if remedy.paste:
        terminal.line((label, "green"), (remedy.paste, "bold"))


def _shortened(text: str, length: int = _LONGEST_PROSE) -> str:
    text = short_class(text[: 4 * length])
    if len(text) <= length:
        return text
    return f"{text[:length].rsplit(' ', 1)[0]} ... (--json has the rest)"
