"""What a rule is."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from sbnconv._audit.facts import Facts
from sbnconv._audit.options import AuditOptions
from sbnconv._audit.rules.remedies import Remedy
from sbnconv._report import Severity

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Violation:
    """One cause of trouble, with every dotted path that it touches."""

    where: list[str]
    message: str
    remedy: Remedy
    # Where it is not the rule's own.
    severity: Severity | None = None


# A string is a note: something that the rule could not judge, or chose not to.
Results = Iterator[Violation | str]
Check = Callable[[Facts, AuditOptions], Iterable[Violation | str]]


@dataclass(frozen=True)
class AuditRule:
    name: str
    severity: Severity
    summary: str
    paragraphs: list[str]
    check: Check


RULES: dict[str, AuditRule] = {}


def rule(severity: Severity) -> Callable[[Check], Check]:
    """Register a check. Its name is the rule's, and its docstring the summary and the explanation."""

    def register(check: Check) -> Check:
        name = check.__name__.replace("_", "-")
        summary, *paragraphs = (
            " ".join(part.split()) for part in (inspect.getdoc(check) or "").split("\n\n")
        )
        RULES[name] = AuditRule(name, severity, summary, paragraphs, check)
        return check

    return register
