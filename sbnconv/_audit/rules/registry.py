"""What a rule is."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from sbnconv._audit.facts import Subject
from sbnconv._audit.request import Request
from sbnconv._report import Severity
from sbnconv._text import printable

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Hit:
    """One cause. `paste` is code or a command, in which every name from the file is quoted."""

    where: list[str]
    message: str
    advice: str
    paste: str | None = None
    # Where it is not the rule's own.
    severity: Severity | None = None

    @property
    def remedy(self) -> str:
        """One line of advice, then any lines to paste. No name from a file can add a line."""
        return printable(self.advice) + (f"\n{self.paste}" if self.paste else "")


# A string is a note: something that the rule could not judge, or chose not to.
Results = Iterator[Hit | str]
Check = Callable[[Subject, Request], Iterable[Hit | str]]


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Severity
    summary: str
    paragraphs: list[str]
    check: Check


RULES: dict[str, Rule] = {}


def rule(severity: Severity) -> Callable[[Check], Check]:
    """Register a check. Its name is the rule's, and its docstring the summary and the explanation."""

    def register(check: Check) -> Check:
        name = check.__name__.replace("_", "-")
        summary, *paragraphs = (
            " ".join(part.split()) for part in (inspect.getdoc(check) or "").split("\n\n")
        )
        RULES[name] = Rule(name, severity, summary, paragraphs, check)
        return check

    return register
