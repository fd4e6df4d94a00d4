"""Puts a job's question to the user: as a prompt at a terminal, and otherwise as a command to run."""

import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from sbnconv._question import Unknown
from sbnconv._report import QuestionReport
from sbnconv._text import printable, shell_line


def call_with(call: list[str], unknowns: Sequence[Unknown]) -> list[str]:
    """Spell out the user's call with these answers in place of what it said of the same options."""
    end = call.index("--") if "--" in call else len(call)
    kept = _without(call[:end], {unknown.option for unknown in unknowns})
    return [*kept, *(word for unknown in unknowns for word in unknown.words), *call[end:]]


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


def show_command(question: QuestionReport) -> None:
    """Print the command that supplies what is lacking."""
    if all(unknown.proposal is not None for unknown in question.unknowns):
        _say("Nothing was written. Correct what is wrong in this command, if anything, and run it:")
    else:
        _say("Nothing was written. Fill in the words in capitals, and run:")
    _say(f"  {shell_line(question.command)}")


def prompt(path: str, unknowns: list[Unknown], call: list[str]) -> list[Unknown]:
    """Ask at the terminal. Return the unknowns with their answers, or none if the user declines."""
    explain(path, unknowns)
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
    _say(f"Next time, run:\n  {shell_line(call_with(call, answers))}\n")
    return answers


def explain(path: str | None, unknowns: Sequence[Unknown]) -> None:
    """Say what is lacking, what is proposed, and why it cannot be known."""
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
    """Read a line from the user. None at the end of input."""
    print(label, end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    return line.strip() if line else None


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
