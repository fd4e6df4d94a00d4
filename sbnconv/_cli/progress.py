"""The progress display, on a terminal's standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from sbnconv._progress import Advance, Listener
from sbnconv._text import printable


@contextmanager
def display() -> Iterator[Listener]:
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    # The stream is fixed now, because the exporter's noise is silenced by swapping sys.stderr.
    with Progress(*columns, console=Console(file=sys.stderr), transient=True) as progress:

        @contextmanager
        def listen(description: str, total_bytes: int | None) -> Iterator[Advance]:
            task = progress.add_task(printable(description), total=total_bytes)
            try:
                yield lambda done: progress.advance(task, done)
            finally:
                progress.remove_task(task)

        yield listen
