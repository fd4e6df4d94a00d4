"""The terminal view of an audit."""

import math

from rich.cells import cell_len, set_cell_size

from sbnconv._audit import Norm, Spread, Subject
from sbnconv._cli import running
from sbnconv._cli.audit import overview
from sbnconv._cli.terminal import Terminal, short_class
from sbnconv._report import FileReport, Finding, Report
from sbnconv._text import byte_size, count, listing, printable

STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}

_MOST_ROWS = 8
_LONGEST_PROSE = 480
_LABEL_WIDTH = 11
# The bar gives two cells to each power of ten from 1e-6 to 1e4, so that all files compare.
_LEAST_EXPONENT, _CELLS = -6, 20


def show_audit(report: Report, subject: Subject, *, with_layers: bool, follows_another: bool) -> None:
    terminal = Terminal(wrap_when_piped=True)
    if follows_another:
        terminal.line()
    terminal.line((report.input.path or "", "bold"))
    _show_overview(terminal, subject)
    if with_layers and report.layers:
        terminal.line()
        _show_layers(terminal, list(subject.layers))
    previous = None
    for finding in report.findings:
        if previous != "info":
            terminal.line()
        previous = finding.severity
        _show_finding(terminal, finding)
    terminal.line()
    for note in report.notes:
        terminal.paragraph(_shortened(note), "Note: ", "dim")
    verdict, tone = overview.verdict(report, subject)
    terminal.line((verdict, STYLES.get(tone, "green")))


def show_end(statuses: list[int], page: FileReport | None) -> None:
    terminal = Terminal()
    if len(statuses) > 1:
        labels = {running.DONE: "passed", running.FAILED: "failed", running.UNUSABLE: "could not be audited"}
        tally = (
            f"{statuses.count(status):,} {label}" for status, label in labels.items() if status in statuses
        )
        terminal.line()
        terminal.line((f"{count(len(statuses), 'input')}: {', '.join(tally)}", "bold"))
    if page:
        terminal.line("Wrote ", (page.path or "", "bold"))


def _show_overview(terminal: Terminal, subject: Subject) -> None:
    def label(text: str) -> str:
        return f"  {text}".ljust(_LABEL_WIDTH)

    terminal.paragraph(overview.format_text(subject), label("Format"), "dim")
    terminal.paragraph(_shortened(overview.contents_text(subject)), label("Holds"), "dim")
    sizes = overview.sizes(subject)
    shown = sizes[:_MOST_ROWS]
    kinds = [printable(f"{size.device} {size.dtype}".strip())[:40] for size in shown]
    for number, (kind, size) in enumerate(zip(kinds, shown, strict=True)):
        row = (
            f"{kind:<{max(map(len, kinds))}} {byte_size(size.nbytes):>10}  in {count(size.tensors, 'tensor')}"
        )
        terminal.line((label("" if number else "Size"), "dim"), row)
    if len(sizes) > len(shown):
        terminal.line(label(""), f"and {count(len(sizes) - len(shown), 'smaller group')}")
    terminal.paragraph(overview.layers_text(subject), label("Layers"), "dim")
    classes = overview.layer_kinds(subject)
    for name, layers in classes[:_MOST_ROWS]:
        terminal.paragraph(f"{layers:,} {_shortened(name)}", label(""))
    if len(classes) > _MOST_ROWS:
        terminal.line(label(""), f"and {count(len(classes) - _MOST_ROWS, 'other kind')}")


def _show_finding(terminal: Terminal, finding: Finding) -> None:
    lead = f"{finding.severity}[{finding.rule}] "
    places = overview.places(finding)
    room = terminal.console.width - len(lead)
    where = next((text for most in (3, 2) if len(text := listing(places, most)) <= room), listing(places, 1))
    terminal.paragraph(_shortened(where), lead, STYLES[finding.severity])
    advice, lines = overview.remedy_parts(finding)
    # What is only for information stays short, so that a healthy model fits a screen.
    brief = finding.severity == "info"
    terminal.paragraph(_shortened(finding.message, _LONGEST_PROSE // 2 if brief else _LONGEST_PROSE), "  ")
    label = "  Tip: " if brief else "  Fix: "
    if not (brief and lines):
        terminal.paragraph(_shortened(advice), label, "green")
        label = " " * len(label)
    for line in lines:
        terminal.line((label, "green"), (line, "bold"))


def _show_layers(terminal: Terminal, layers: list[Norm]) -> None:
    names = [printable(layer.name or "(top level)") for layer in layers]
    room = max(terminal.console.width - 52, 16)
    if len(names) > 1 and max(map(cell_len, names)) > room:
        pattern, names = _distinguishing_parts(names)
        if pattern != "*":
            terminal.paragraph(_shortened(f"Every name is {pattern}"), "  ")
    width = min(max(*map(cell_len, names), len("Layer")), room)
    marks = "-=" if terminal.console.options.ascii_only else "·█"
    scale = "1e-6".ljust(12) + "1" + "1e4".rjust(_CELLS - 13)
    terminal.line((f"  {'Layer':<{width}} Channels  Min var  Max var  {scale}", "bold"))
    for name, layer in zip(names, layers, strict=True):
        name = name if cell_len(name) <= width else "..." + name[3 - width :]
        start = f"  {set_cell_size(name, width)} {layer.channels or 0:>8,}"
        spread = layer.spreads.get("running_var")
        if spread is None:
            terminal.line(
                start, ("  no finite variance" if "running_var" in layer.entries else "  none", "dim")
            )
            continue
        first, last = _cells(spread)
        sound = spread.all_finite and spread.low >= 0
        terminal.line(
            start,
            (f" {spread.low:>8.2g} {spread.high:>8.2g}  ", "" if sound else "red"),
            (marks[0] * first, "dim"),
            (marks[1] * (last - first + 1), "cyan" if sound else "red"),
            (marks[0] * (_CELLS - last - 1), "dim"),
            ("" if sound else "!", "red"),
        )


def _distinguishing_parts(names: list[str]) -> tuple[str, list[str]]:
    """What all the names start and end with, around a `*`, and what each has in between."""
    paths = [name.split(".") for name in names]
    spare = min(map(len, paths)) - 1
    start = next((n for n in range(spare) if len({path[n] for path in paths}) > 1), spare)
    spare -= start
    end = next((n for n in range(spare) if len({path[-1 - n] for path in paths}) > 1), spare)
    pattern = [*paths[0][:start], "*", *paths[0][len(paths[0]) - end :]]
    return ".".join(pattern), [".".join(path[start : len(path) - end]) for path in paths]


def _cells(spread: Spread) -> tuple[int, int]:
    def cell(value: float) -> int:
        position = 2 * (math.log10(value) - _LEAST_EXPONENT) if value > 0 else 0
        return min(max(int(position), 0), _CELLS - 1)

    return cell(spread.low), cell(spread.high)


def _shortened(text: str, length: int = _LONGEST_PROSE) -> str:
    text = short_class(text[: 4 * length])
    if len(text) <= length:
        return text
    return f"{text[:length].rsplit(' ', 1)[0]} ... (--json has the rest)"
