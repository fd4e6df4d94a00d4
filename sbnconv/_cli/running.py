"""Runs a command's job, and turns its result or failure into output and an exit status."""

import errno
import json
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

import typer

from sbnconv._caller import from_command_line
from sbnconv._cli import questions
from sbnconv._errors import SbnconvError, describe, naming
from sbnconv._log import is_verbose, without_native_stdout
from sbnconv._question import Question, Unknown
from sbnconv._report import FileReport, Note, QuestionReport, Report
from sbnconv._scratch import NO_ROOM
from sbnconv._source import Source
from sbnconv._text import printable

DONE, FAILED, UNUSABLE = 0, 1, 2
# The key in `context.meta` for the words of the user's own call.
TYPED_CALL = "sbnconv.typed_call"
_SOURCE_FLAGS = ("model", "model_args", "key", "trust", "inputs", "data", "normalize", "metric")

Job = Callable[[Source], Report]


class Failure(Report):
    """The report of a job that could not be done. Its notes are lines for the user to copy."""


def run(context: typer.Context, path: Path, job: Job) -> int:
    """Run a job on one path, print its report, and return the exit status."""
    return present(context, attempt(context, path, job))


def source_for(context: typer.Context, path: Path) -> Source:
    """Read what the command's flags say about the model and its inputs."""
    return Source.of(path, **{name: context.params[name] for name in _SOURCE_FLAGS if name in context.params})


def attempt(context: typer.Context, path: Path, job: Job) -> Report:
    """Run `job`. At a terminal its questions are put to the user, and it runs again with the answers."""
    call, interactive = context.meta[TYPED_CALL], _is_interactive(context)
    answers: list[Unknown] = []
    while True:
        try:
            with naming(path), from_command_line(interactive=interactive), _working():
                return job(source_for(context, path).answered(answers))
        except Question as question:
            if interactive and (more := questions.prompt(str(path), question.unknowns, call)):
                answers, call = answers + more, questions.call_with(call, more)
                continue
            report = failure(context, path, str(question))
            report.notes += [Note("template", each.template) for each in question.unknowns if each.template]
            report.question = QuestionReport(question.unknowns, questions.call_with(call, question.unknowns))
        except SbnconvError as error:
            report = failure(context, path, str(error))
            report.notes += [Note("advice", note) for note in getattr(error, "__notes__", ())]
        except Exception as error:
            # Python's own status would be 1, which a script would read as "the audit found errors".
            shortage = _shortage(error)
            if shortage is None or is_verbose():
                traceback.print_exc()
            bug = f"sbnconv failed unexpectedly ({describe(error)}). Please report this as a bug."
            report = failure(context, path, f"{path}: {shortage or bug}")
        return report


def _is_interactive(context: typer.Context) -> bool:
    return not context.params["as_json"] and all(s and s.isatty() for s in (sys.stdin, sys.stderr))


def _shortage(error: Exception) -> str | None:
    """Say what the machine ran out of, if that is the cause. Even importing torch makes files."""
    if isinstance(error, MemoryError):
        return "there is not enough memory."
    if not isinstance(error, OSError):
        return None
    if error.errno in NO_ROOM or "usable temporary directory" in str(error):
        return f"there is no room for temporary files ({error}). Make room, or set TMPDIR to another folder."
    if error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
        return f"the system is short of resources ({error.strerror})."
    return None


def _show_result(report: Report) -> None:
    from sbnconv._cli import terminal  # rich is slow to import, and `--json` does without it

    terminal.show_result(report)


def present(context: typer.Context, report: Report, show: Callable[[Report], None] = _show_result) -> int:
    """Print a report, with any error or question on standard error, and return its exit status."""
    if context.params["as_json"]:
        print_json(report)
    elif not report.error:
        show(report)
    if report.question:
        if not _is_interactive(context):  # Otherwise the user has read it, and declined.
            questions.explain(report.input.path, report.question.unknowns)
        questions.show_command(report.question)
    elif report.error:
        print_error(report.error)
        for note in report.notes if isinstance(report, Failure) else ():
            print("", *map(printable, note.split("\n")), sep="\n", file=sys.stderr, flush=True)
    return exit_status(report)


def exit_status(report: Report) -> int:
    return UNUSABLE if isinstance(report, Failure) else DONE if report.ok else FAILED


def failure(context: typer.Context, path: Path | None, message: str) -> Failure:
    source = FileReport(str(path) if path else None, None)
    return Failure(command=context.command.name or "", input=source, ok=False, error=message)


def print_json(report: Report) -> None:
    print(json.dumps(report.to_dict(), allow_nan=False), flush=True)


def print_error(message: str) -> None:
    print(f"sbnconv: {printable(message)}", file=sys.stderr, flush=True)


@contextmanager
def _working() -> Iterator[None]:
    """Show a job's progress on a terminal, and keep its noise out of the result."""
    with ExitStack() as stack:
        if sys.stderr.isatty() and not is_verbose():
            from sbnconv._cli.terminal import progress_display

            stack.enter_context(progress_display())
        # A model's own code may print, and standard output belongs to the result.
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(without_native_stdout())
        stack.enter_context(warnings.catch_warnings())
        if not (sys.warnoptions or is_verbose()):
            warnings.simplefilter("ignore")
        yield


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


@contextmanager
def logged_to_stderr() -> Iterator[None]:
    """Show the library's log. At this level it also stops silencing torch and onnxruntime."""
    logger, handler = logging.getLogger("sbnconv"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter("[{asctime}] {message}", "%H:%M:%S", style="{"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
