"""Puts a job's question to the user: as a prompt at a terminal, and otherwise as a command to run."""

import shutil
import sys
import textwrap
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from sbnconv._question import Unknown
from sbnconv._report import QuestionReport
from sbnconv._text import printable, shell_line

# The words of the user's own call.
typed_call: ContextVar[list[str]] = ContextVar("typed_call")
# The question that the user has read and declined, which need not be explained again.
_declined: ContextVar[list[Unknown] | None] = ContextVar("declined", default=None)


def call_with(*rounds: Sequence[Unknown]) -> list[str]:
    """Spell out the user's call with each round of answers in place of what it said of the same options."""
    call = typed_call.get()
    end = call.index("--") if "--" in call else len(call)
    words = call[:end]
    for unknowns in rounds:
        words = _without(words, {unknown.option for unknown in unknowns})
        words += [word for unknown in unknowns for word in unknown.words]
    return words + call[end:]


def _without(words: Sequence[str], options: set[str]) -> list[str]:
    kept = []
    rest = iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if not any(option.partition(" ")[0] == flag for option in options):
            kept.append(word)
            continue
        value = value if equals else next(rest, "")
        if not {flag, f"{flag} {value.partition('=')[0].strip()}"} & options:
            kept += [flag, value]
    return kept


def show(path: str | None, question: QuestionReport) -> None:
    """Say what is lacking, and the command that supplies it."""
    if _declined.get() != question.unknowns:
        _explain(path, question.unknowns)
    if all(unknown.proposal is not None for unknown in question.unknowns):
        _say("Nothing was written. Correct what is wrong in this command, if anything, and run it:")
    else:
        _say("Nothing was written. Fill in the words in capitals, and run:")
    _say(f"  {shell_line(question.command)}")


def prompt(path: Path, unknowns: list[Unknown], earlier: Sequence[Unknown]) -> list[Unknown]:
    """Ask at the terminal. Return the unknowns with their answers, or none if the user declines."""
    _explain(str(path), unknowns)
    _declined.set(unknowns)
    answers = []
    for unknown in unknowns:
        if unknown.proposal is None:
            if not (typed := _read(f"{printable(unknown.option)}: ")):
                return []
            unknown = replace(unknown, proposal=typed)
        answers.append(unknown)
    has_proposals = any(unknown.proposal is not None for unknown in unknowns)
    if has_proposals and _read("Is that right? [Y/n] ") not in ("", "y", "Y", "yes", "Yes"):
        return []
    _say(f"Next time, run:\n  {shell_line(call_with(earlier, answers))}\n")
    return answers


def _explain(path: str | None, unknowns: Sequence[Unknown]) -> None:
    _say(printable(f"sbnconv: {path}: the result depends on something that is not known."))
    width = shutil.get_terminal_size().columns if sys.stderr.isatty() else sys.maxsize
    for unknown, following in zip(unknowns, [*unknowns[1:], None], strict=True):
        _say(f"  {shell_line(unknown.words)}")
        if following is None or following.reason != unknown.reason:
            lines = textwrap.wrap(printable(unknown.reason), max(width - 6, 20), break_on_hyphens=False)
            _say("\n".join(f"      {line}" for line in lines))
        if unknown.template:
            _say("\n".join(map(printable, ["", *unknown.template.split("\n"), ""])))


def _read(label: str) -> str | None:
    """None at the end of input."""
    print(label, end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    return line.strip() if line else None


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
