"""The terminal view of an audit, and its table of layers."""

import math
import os
from pathlib import Path

from rich.cells import cell_len
from rich.table import Column

from sbnconv._audit import AuditResult, DataRun, Facts, LayerFacts, Remedy, Spread
from sbnconv._cli import running
from sbnconv._cli.audit import overview
from sbnconv._cli.terminal import Span, Terminal, shortened
from sbnconv._log import is_verbose
from sbnconv._report import FileReport, Finding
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


def show_audit(result: AuditResult, *, with_layers: bool, with_info: bool, follows_another: bool) -> None:
    report, facts = result.report, result.facts
    terminal = Terminal(wrap_when_piped=True)
    if follows_another:
        terminal.line()
    terminal.line((report.input.path or "", "bold"))
    for label, text in overview.rows(facts):
        terminal.paragraph(shortened(text), f"  {label:9}", "dim")
    if with_layers and report.layers:
        _show_layers(terminal, facts)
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


def _show_finding(terminal: Terminal, finding: Finding, remedy: Remedy) -> None:
    lead = f"{finding.severity}[{finding.rule}] "
    terminal.paragraph(shortened(listing(overview.places(finding), 2)), lead, STYLES[finding.severity])
    terminal.paragraph(shortened(finding.message), "  ")
    label = "  Tip: " if finding.severity == "info" else "  Fix: "
    terminal.paragraph(shortened(remedy.advice), label, "green")
    if remedy.paste:
        terminal.line(" " * len(label), (remedy.paste, "bold"))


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
    names = _fitted_names(terminal, layers)
    numbers = [Column(header, justify="right") for header in ("Channels", "Min var", "Max var")]
    rows = (
        [name, f"{layer.channels or 0:,}", *_variance_cells(layer, _marks(terminal))]
        for name, layer in zip(names, layers, strict=True)
    )
    terminal.table([Column("Layer"), *numbers, Column(_SCALE)], rows, indent=2)


def _show_drifts(terminal: Terminal, run: DataRun) -> None:
    terminal.line()
    names = _fitted_names(terminal, list(run.drifts))
    empty, full = _marks(terminal)
    rows: list[list[Span | list[Span]]] = []
    for name, (layer, found) in zip(names, run.drifts.items(), strict=True):
        verdict = _drift_verdict(run, layer)
        style = "red" if layer in run.at_fault else ""
        length = round(min(found.score / 2, 1) * _DRIFT_CELLS)
        bar: list[Span] = [(full * length, style or "cyan"), (empty * (_DRIFT_CELLS - length), "dim")]
        mean, factor = (
            f"{found.drift.mean:.2f}",
            f"{found.variance_factor:.{2 if found.variance_factor < 100 else 0}f}x",
        )
        rows.append([name, (mean, style), (factor, style), bar, (verdict, style or "dim")])
    numbers = [Column(header, justify="right") for header in ("Mean off", "Var off")]
    terminal.table([Column("Layer"), *numbers, Column(_DRIFT_SCALE), Column()], rows, indent=2)
    terminal.paragraph(
        "The median channel's drift: means in standard deviations, variances as a factor. The bar is what is "
        "left of it beyond sampling noise.",
        "  ",
    )


def _drift_verdict(run: DataRun, layer: LayerFacts) -> str:
    """Give a word for a layer that does not fit the data, and nothing for one that does."""
    if layer in run.stale:
        return "stale"
    if layer in run.at_fault:
        return "input scale"
    return "frozen" if layer.is_left_alone and run.drifts[layer].is_excessive else ""


def _marks(terminal: Terminal) -> tuple[str, str]:
    """Choose the empty and the full cell of a bar."""
    return ("-", "=") if terminal.console.options.ascii_only else ("·", "█")


def _fitted_names(terminal: Terminal, layers: list[LayerFacts]) -> list[str]:
    """Shorten the names to fit. A long start that they all share is printed once."""
    room = max(terminal.console.width - _OTHER_COLUMNS, _MIN_NAME_WIDTH)
    names = [printable(layer.name or "(top level)") for layer in layers]
    shared = os.path.commonprefix(names).rpartition(".")[0]  # noqa: RUF071 (cut back to a whole part)
    if shared and max(map(cell_len, names)) > room:
        terminal.paragraph(f"In {shortened(shared)}", "  ")
        names = [name[len(shared) + 1 :] for name in names]
    return [name if cell_len(name) <= room else "..." + name[3 - room :] for name in names]


def _variance_cells(layer: LayerFacts, marks: tuple[str, str]) -> list[Span | list[Span]]:
    spread = layer.spreads.get("running_var")
    if spread is None:
        return ["", "", ("no finite variance" if "running_var" in layer.entries else "none", "dim")]
    empty, full = marks
    first, last = _cells(spread)
    sound = spread.all_finite and spread.low >= 0
    bar: list[Span] = [
        (empty * first, "dim"),
        (full * (last - first + 1), "cyan" if sound else "red"),
        (empty * (_CELLS - last - 1), "dim"),
        ("" if sound else "!", "red"),
    ]
    style = "" if sound else "red"
    return [(f"{spread.low:.2g}", style), (f"{spread.high:.2g}", style), bar]


def _cells(spread: Spread) -> tuple[int, int]:
    def cell(value: float) -> int:
        position = 2 * (math.log10(value) - _MIN_EXPONENT) if value > 0 else 0
        return min(max(int(position), 0), _CELLS - 1)

    return cell(spread.low), cell(spread.high)
