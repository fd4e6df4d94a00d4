"""Prints to the terminal. Every string goes in as text, never as markup."""

import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from sbnconv import _progress
from sbnconv._log import is_verbose
from sbnconv._report import Note, Report, Verification
from sbnconv._text import count, listing, printable, shell_line

_TORCH_INTERNAL_PATH = re.compile(r"\btorch\.nn\.(modules|parallel)\.\w+\.")

_VERBS = {"convert": "converted", "export": "folded", "recalibrate": "recalibrated"}
# The codes of notes that tell of nothing assumed, lost or failed. A default run only names them.
_MERELY_TRUE = frozenset(
    {
        "layers-from-keys",
        "wrapper-converted",
        "harmless-drift",
        "idle-layers",
        "other-exporter",
        "exact-sigmoid",
    }
)
_MAX_PROSE = 480

Span = str | tuple[str, str]


class Terminal:
    def __init__(self, *, wrap_when_piped: bool = False) -> None:
        self.console = Console(highlight=False, markup=False, emoji=False)
        self._wraps = wrap_when_piped or self.console.is_terminal

    def line(self, *spans: Span) -> None:
        """Print one line, never broken, so that it can be pasted. A span is text, or (text, style)."""
        self.console.print(self._text(spans), soft_wrap=True)

    def table(
        self, columns: Sequence[Column], rows: Iterable[Sequence[Span | list[Span]]], indent: int = 0
    ) -> None:
        """Print aligned columns without borders. A cell is one span, or a list of them."""
        for column in columns:
            column.overflow = "fold"
        has_headers = any(column.header for column in columns)
        table = Table(*columns, box=None, pad_edge=False, show_header=has_headers)
        for row in rows:
            table.add_row(*(self._text(cell if isinstance(cell, list) else [cell]) for cell in row))
        for segments in self.console.render_lines(Padding.indent(table, indent), pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            self.console.print(line, soft_wrap=True)

    def paragraph(self, text: str, lead: str = "", style: str = "") -> None:
        """Print prose after `lead`, with a hanging indent. By default it wraps only for a terminal."""
        width = self.console.width - len(lead) if self._wraps else len(text) * 12 + 1
        lines = textwrap.wrap(printable(text), max(width, 20), break_long_words=False, break_on_hyphens=False)
        for number, line in enumerate(lines):
            self.line((" " * len(lead) if number else lead, style), line)

    def notes(self, notes: Iterable[Note], withheld: Iterable[str] = ()) -> None:
        """Show the notes that matter. One line names the rest, and the findings that were `withheld`."""
        withheld = list(withheld)
        for note in notes:
            if note.code in _MERELY_TRUE and not is_verbose():
                withheld.append(note.code)
                continue
            self.paragraph(shortened(note.text), "Note: ", "cyan")
            if note.command:
                self.line("      ", (shell_line(note.command), "bold"))
        if withheld:
            self.paragraph(f"{', '.join(dict.fromkeys(withheld))} (-v shows all)", "Info: ", "dim")

    def _text(self, spans: Iterable[Span]) -> Text:
        parts = [(span, "") if isinstance(span, str) else span for span in spans]
        return Text.assemble(*((self._safe(text), style) for text, style in parts))

    def _safe(self, text: str) -> str:
        encoding = self.console.encoding
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def progress_display() -> Iterator[None]:
    """Show the steps of the job in this block on standard error."""
    from rich import progress

    text = progress.TextColumn("{task.description}", markup=False)
    measures = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    # The stream is fixed now, because the exporter's noise is silenced by swapping sys.stderr.
    console = Console(file=sys.stderr)
    display = progress.Progress(progress.SpinnerColumn(), text, *measures, console=console, transient=True)

    @contextmanager
    def listen(description: str, total: int | None) -> Iterator[_progress.Advance]:
        task = display.add_task(printable(description), total=total)
        try:
            yield lambda done: display.advance(task, done)
        finally:
            display.remove_task(task)

    with display, _progress.reported_to(listen):
        yield


def shortened(text: str) -> str:
    """Give torch's classes their short names, and cut what would fill a screen."""
    text = _TORCH_INTERNAL_PATH.sub("torch.nn.", text[: 4 * _MAX_PROSE])
    if len(text) <= _MAX_PROSE:
        return text
    return f"{text[:_MAX_PROSE].rsplit(' ', 1)[0]} ... (--json has the rest)"


def show_result(report: Report) -> None:
    """Print the summary that `convert`, `export` and `recalibrate` end with."""
    terminal = Terminal()
    if report.effect:
        terminal.paragraph(report.effect.text)
    assumed = f"  {report.architecture}" if report.architecture else ""
    terminal.line((report.input.path or "", "bold"), f"  {report.input.format}", (assumed, "cyan"))
    verb = _VERBS[report.command]
    done = [layer for layer in report.layers if layer.action == verb]
    if done:
        total = count(len(report.layers), "BatchNorm layer")
        terminal.line((f"{verb.capitalize()} {len(done):,} of {total}", "green"))
    elif report.layers:
        terminal.line((f"Nothing was {verb}", "bold yellow"))
    else:
        terminal.line((f"Nothing was {verb}: there are no BatchNorm layers", "bold yellow"))
    if verb == "converted":
        for change, number in Counter(f"{layer.class_name} {layer.reason}" for layer in done).items():
            terminal.paragraph(shortened(change), f"{number:>6,}  ")
    if verb == "recalibrated" and is_verbose():
        rows = [(layer.name or "the model itself", layer.reason or "") for layer in done]
        terminal.table([Column(), Column()], rows, indent=2)
    kept = [layer for layer in report.layers if layer.action == "kept"]
    if kept:
        terminal.line((f"Kept {count(len(kept), 'layer')}", "yellow"))
    by_reason: dict[str | None, list[str]] = {}
    for layer in kept:
        by_reason.setdefault(layer.reason, []).append(layer.name or "the model itself")
    for reason, names in by_reason.items():
        terminal.paragraph(f"{listing(names)}: {reason}", f"{len(names):>6,}  ")
    for finding in report.findings:
        terminal.paragraph(
            f"{finding.message} {finding.remedy}", f"{finding.severity}[{finding.rule}] ", "yellow"
        )
    terminal.notes(report.notes)
    if report.verification:
        _show_verification(terminal, report.verification)
    if report.output:
        terminal.line("Wrote ", (report.output.path or "", "bold"))
    else:
        terminal.line("No file was written")


def _show_verification(terminal: Terminal, check: Verification) -> None:
    if check.unchecked:
        terminal.line(
            ("Not verified", "bold yellow"),
            f": {listing(check.unchecked, 8)}, of which the inputs showed nothing",
        )
    where = ""
    if check.batch_sizes:
        noun = "batch sizes" if len(check.batch_sizes) > 1 else "batch size"
        where = f" at {noun} {_in_words(check.batch_sizes)}"
    for name, sizes in check.sizes.items():
        where += f", {name} = {_in_words(sizes)}"
    if check.real_samples:
        where += f", with {count(check.real_samples, 'real sample')}"
    terminal.line(
        ("Compared", "yellow") if check.unchecked else ("Verified", "green"),
        f"{where}: largest error {check.max_error:.1e}, tolerance {check.tolerance:.1e}",
    )


def _in_words(sizes: list[int]) -> str:
    """Join sizes as in `1, 2 and 3`."""
    *others, last = map(str, sizes)
    return f"{', '.join(others)} and {last}" if others else last
