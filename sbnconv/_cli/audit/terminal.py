"""The terminal view of an audit, its table of layers, and the rules."""

import math
import os
from collections import Counter
from pathlib import Path

from rich.cells import cell_len
from rich.table import Column

from sbnconv._audit.facts import DataRun, Facts, LayerFacts
from sbnconv._audit.rules import rule_named, rules_by_severity
from sbnconv._cli import running
from sbnconv._cli.audit import overview
from sbnconv._cli.terminal import Span, Terminal, shortened
from sbnconv._log import is_verbose
from sbnconv._report import Finding, Report
from sbnconv._text import count, listing, printable

STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}

# The bar gives two cells to each power of ten from 1e-6 to 1e4, so that all files compare.
_MIN_EXPONENT, _CELLS = -6, 20
_SCALE = "1e-6        1    1e4"
# The drift's bar reaches its middle at the limit.
_DRIFT_CELLS = 14
_DRIFT_SCALE = "0    limit"
# What the indent and the other columns leave no room for.
_OTHER_COLUMNS = 55
_MIN_NAME_WIDTH = 16


def show_audit(report: Report, facts: Facts, *, with_layers: bool, with_info: bool) -> None:
    """Print what was audited, the findings, the notes and the verdict."""
    terminal = Terminal(wrap_when_piped=True)
    terminal.line((report.input.path or "", "bold"))
    for label, text in overview.rows(facts):
        terminal.paragraph(shortened(text), f"  {label:9}", "dim")
    if with_layers and report.layers:
        _show_layers(terminal, facts)
    withheld = []
    for finding in report.findings:
        if finding.severity == "info" and not (with_info or is_verbose()):
            withheld.append(finding.rule)
        else:
            terminal.line()
            _show_finding(terminal, finding)
    terminal.line()
    terminal.notes(report.notes, withheld)
    verdict, tone = overview.verdict(report)
    terminal.line((verdict, STYLES.get(tone, "green")))


def show_end(reports: list[Report], *, with_table: bool) -> None:
    """Print a row for each input, and the name of any page."""
    terminal = Terminal()
    if with_table:
        terminal.line()
        _show_table(terminal, reports)
        statuses = Counter(map(running.exit_status, reports))
        labels = {running.DONE: "passed", running.FAILED: "failed", running.UNUSABLE: "could not be audited"}
        tally = (f"{statuses[status]:,} {labels[status]}" for status in sorted(statuses))
        terminal.line((f"{count(len(reports), 'input')}: {', '.join(tally)}", "bold"))
    if page := reports[0].output:
        terminal.line("Wrote ", (page.path or "", "bold"))


def show_rules(name: str | None) -> None:
    """Explain the rule of this name, or else list them all."""
    terminal = Terminal(wrap_when_piped=True)
    if name is None:
        rows = (
            [(each.name, STYLES[each.severity]), each.severity, each.summary] for each in rules_by_severity()
        )
        terminal.table([Column(no_wrap=True), Column(no_wrap=True), Column()], rows)
        terminal.line()
        terminal.line("`sbnconv rules RULE` explains one.")
        return
    rule = rule_named(name)
    terminal.line((rule.name, "bold"), " ", (f"({rule.severity})", STYLES[rule.severity]))
    for paragraph in (rule.summary, *rule.paragraphs):
        terminal.line()
        terminal.paragraph(paragraph)


def _show_table(terminal: Terminal, reports: list[Report]) -> None:
    paths = [report.input.path or "" for report in reports]
    above = (f"{parent}{os.sep}" for parent in Path(paths[0]).parents)
    if folder := next((start for start in above if all(path.startswith(start) for path in paths)), ""):
        terminal.line("In ", (folder, "bold"))
    rows: list[list[Span]] = []
    for path, report in zip(paths, reports, strict=True):
        verdict, tone = overview.verdict(report)
        result = "ok" if tone == "ok" else verdict, STYLES.get(tone, "green")
        rules = dict.fromkeys(finding.rule for finding in report.findings if finding.severity != "info")
        layers = "" if report.error else f"{len(report.layers):,}"
        rows.append([path.removeprefix(folder), layers, result, listing(rules)])
    terminal.table(
        [Column("Input"), Column("Layers", justify="right"), Column("Result"), Column("Rules")], rows
    )


def _show_finding(terminal: Terminal, finding: Finding) -> None:
    lead = f"{finding.severity}[{finding.rule}] "
    terminal.paragraph(shortened(listing(overview.places(finding), 2)), lead, STYLES[finding.severity])
    terminal.paragraph(shortened(finding.message), "  ")
    label = "  Tip: " if finding.severity == "info" else "  Fix: "
    advice, _, paste = finding.remedy.partition("\n")
    terminal.paragraph(shortened(advice), label, "green")
    if paste:
        terminal.line(" " * len(label), (paste, "bold"))


def _show_layers(terminal: Terminal, facts: Facts) -> None:
    """Show the drift of the layers that were run on data, and the variances of all others."""
    runs = [weights.run for weights in facts.weights if weights.run and weights.run.drifts]
    for run in runs:
        _show_drifts(terminal, run)
    compared = {layer for run in runs for layer in run.drifts}
    if others := [layer for layer in facts.layers if layer not in compared]:
        _show_variances(terminal, others)


def _show_variances(terminal: Terminal, layers: list[LayerFacts]) -> None:
    terminal.line()
    rows = []
    for name, layer in zip(_fitted_names(terminal, layers), layers, strict=True):
        cells: list[Span | list[Span]]
        if spread := layer.spreads.get("running_var"):
            style = "" if spread.all_finite and spread.low >= 0 else "red"
            bar = _bar(terminal, _cell(spread.low), _cell(spread.high) + 1, _CELLS, style)
            cells = [
                (f"{spread.low:.2g}", style),
                (f"{spread.high:.2g}", style),
                [*bar, ("!" if style else "", style)],
            ]
        else:
            cells = ["", "", ("no finite variance" if "running_var" in layer.entries else "none", "dim")]
        rows.append([name, f"{layer.channels or 0:,}", *cells])
    numbers = [Column(header, justify="right") for header in ("Channels", "Min var", "Max var")]
    terminal.table([Column("Layer"), *numbers, Column(_SCALE)], rows, indent=2)


def _cell(variance: float) -> int:
    position = 2 * (math.log10(variance) - _MIN_EXPONENT) if variance > 0 else 0
    return min(max(int(position), 0), _CELLS - 1)


def _show_drifts(terminal: Terminal, run: DataRun) -> None:
    terminal.line()
    rows: list[list[Span | list[Span]]] = []
    for name, (layer, found) in zip(
        _fitted_names(terminal, list(run.drifts)), run.drifts.items(), strict=True
    ):
        if layer in run.at_fault:
            verdict, style = "stale" if layer in run.stale else "input scale", "red"
        else:
            verdict, style = "frozen" if layer.is_left_alone and found.is_excessive else "", ""
        factor = f"{found.variance_factor:.{2 if found.variance_factor < 100 else 0}f}x"
        bar = _bar(terminal, 0, round(min(found.score / 2, 1) * _DRIFT_CELLS), _DRIFT_CELLS, style)
        rows.append(
            [name, (f"{found.drift.mean:.2f}", style), (factor, style), bar, (verdict, style or "dim")]
        )
    numbers = [Column(header, justify="right") for header in ("Mean off", "Var off")]
    terminal.table([Column("Layer"), *numbers, Column(_DRIFT_SCALE), Column()], rows, indent=2)
    terminal.paragraph(
        "The median channel's drift: means in standard deviations, variances as a factor. The bar is what is "
        "left of it beyond sampling noise.",
        "  ",
    )


def _bar(terminal: Terminal, start: int, stop: int, cells: int, style: str) -> list[Span]:
    """Draw a row of cells, of which those from `start` up to `stop` are full."""
    empty, full = ("-", "=") if terminal.console.options.ascii_only else ("·", "█")
    return [(empty * start, "dim"), (full * (stop - start), style or "cyan"), (empty * (cells - stop), "dim")]


def _fitted_names(terminal: Terminal, layers: list[LayerFacts]) -> list[str]:
    """Shorten the names to fit. A long start that they all share is printed once."""
    room = max(terminal.console.width - _OTHER_COLUMNS, _MIN_NAME_WIDTH)
    names = [printable(layer.name or "(top level)") for layer in layers]
    shared = os.path.commonprefix(names).rpartition(".")[0]  # noqa: RUF071 (cut back to a whole part)
    if shared and max(map(cell_len, names)) > room:
        terminal.paragraph(f"In {shortened(shared)}", "  ")
        names = [name[len(shared) + 1 :] for name in names]
    return [name if cell_len(name) <= room else "..." + name[3 - room :] for name in names]
