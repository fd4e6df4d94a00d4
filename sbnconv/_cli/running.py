"""Runs a command's job, and turns its result or failure into output and an exit status."""

import errno
import json
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from sbnconv import _progress
from sbnconv._caller import from_command_line
from sbnconv._cli import questions
from sbnconv._cli.options import SourceFlags
from sbnconv._errors import SbnconvError, describe, naming
from sbnconv._log import is_verbose, without_native_stdout
from sbnconv._question import Question, Unknown
from sbnconv._report import FileReport, Note, QuestionReport, Report
from sbnconv._scratch import NO_ROOM
from sbnconv._source import Source
from sbnconv._text import printable

DONE, FAILED, UNUSABLE = 0, 1, 2

Job = Callable[[Source], Report]


def run(command: str, source: SourceFlags, job: Job, show: Callable[[Report], None], *, as_json: bool) -> int:
    """Return the exit status. A report that is not `ok` gives 1; its `error`, if any, goes to stderr."""
    report, status = attempt(command, source, job, as_json=as_json)
    present(report, show, as_json=as_json)
    return status


def attempt(command: str, source: SourceFlags, job: Job, *, as_json: bool) -> tuple[Report, int]:
    """Run `job`. At a terminal its questions are put to the user, and it runs again with the answers."""
    path = source.path
    interactive = not as_json and all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))
    answers: list[Unknown] = []
    while True:
        try:
            with naming(path), from_command_line(interactive=interactive), _working():
                report = job(source.parse().answered(answers))
            return report, DONE if report.ok else FAILED
        except Question as question:
            if interactive and (more := questions.prompt(path, question.unknowns, answers)):
                answers += more
                continue
            report = failure(command, path, str(question))
            report.notes += [Note("template", each.template) for each in question.unknowns if each.template]
            report.question = QuestionReport(
                question.unknowns, questions.call_with(answers, question.unknowns)
            )
        except SbnconvError as error:
            report = failure(command, path, str(error))
            report.notes += [Note("advice", note) for note in getattr(error, "__notes__", ())]
        except Exception as error:
            # Python's own status would be 1, which a script would read as "the audit found errors".
            message = _shortage(error)
            if message is None or is_verbose():
                traceback.print_exc()
            message = (
                message or f"sbnconv failed unexpectedly ({describe(error)}). Please report this as a bug."
            )
            report = failure(command, path, f"{path}: {message}")
        return report, UNUSABLE


def _shortage(error: Exception) -> str | None:
    """What the machine ran out of, if that is the cause. torch, for one, makes files as it is imported."""
    if isinstance(error, MemoryError):
        return "there is not enough memory."
    if not isinstance(error, OSError):
        return None
    if error.errno in NO_ROOM or "usable temporary directory" in str(error):
        return f"there is no room for temporary files ({error}). Make room, or set TMPDIR to another folder."
    if error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
        return f"the system is short of resources ({error.strerror})."
    return None


def present(report: Report, show: Callable[[Report], None], *, as_json: bool) -> None:
    if as_json:
        print_json(report)
    elif not report.error:
        show(report)
    if report.question:
        questions.show(report.input.path, report.question)
    elif report.error:
        print_error(report.error)
        # Those of an error, as against those of a finished job, may have lines to copy.
        for note in report.notes if report.input.format is None else ():
            print("", *map(printable, note.split("\n")), sep="\n", file=sys.stderr, flush=True)


def show_result(report: Report) -> None:
    from sbnconv._cli import terminal  # rich is slow to import, and `--json` does without it

    terminal.show_result(report)


def failure(command: str, path: Path | None, message: str) -> Report:
    source = FileReport(None if path is None else str(path), None)
    return Report(command=command, input=source, ok=False, error=message)


def print_json(report: Report) -> None:
    print(json.dumps(report.to_dict(), allow_nan=False), flush=True)


def print_error(message: str) -> None:
    print(f"sbnconv: {printable(message)}", file=sys.stderr, flush=True)


@contextmanager
def _working() -> Iterator[None]:
    with ExitStack() as stack:
        if sys.stderr.isatty() and not is_verbose():
            from sbnconv._cli.progress import display

            stack.enter_context(_progress.reported_to(stack.enter_context(display())))
        # A model's own code may print, and standard output belongs to the result.
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(without_native_stdout())
        stack.enter_context(warnings.catch_warnings())
        if not (sys.warnoptions or is_verbose()):
            warnings.simplefilter("ignore")
        yield
