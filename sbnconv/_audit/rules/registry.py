"""What a rule is, and the phrases that several share."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from sbnconv._audit.facts import Entry, Facts, LayerFacts, WeightFacts
from sbnconv._audit.options import AuditOptions
from sbnconv._audit.rules.remedies import Remedy
from sbnconv._report import Note, Severity
from sbnconv._text import count, listing

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")

T = TypeVar("T")


@dataclass(frozen=True)
class Violation:
    """One cause of trouble, with every dotted path that it touches."""

    where: list[str]
    message: str
    remedy: Remedy
    # Where it is not the rule's own.
    severity: Severity | None = None


# A note tells of something that the rule could not judge, or chose not to.
Results = Iterator[Violation | Note]
Check = Callable[[Facts, AuditOptions], Iterable[Violation | Note]]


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


def names(things: Iterable[Entry | LayerFacts]) -> list[str]:
    return list(dict.fromkeys(thing.name for thing in things))


def within(weights: WeightFacts, preposition: str = "in") -> str:
    return f" {preposition} {weights.name}" if weights.name else ""


def some_layers(layers: Sequence[LayerFacts], weights: WeightFacts, singular: str, plural: str) -> str:
    """`3 layers in ema have`."""
    return f"{count(len(layers), 'layer')}{within(weights)} {verb(layers, singular, plural)}"


def verb(things: Sequence[object], singular: str, plural: str) -> str:
    return singular if len(things) == 1 else plural


def by_device(entries: Iterable[Entry]) -> str:
    """`5 tensors on cpu, 2 on cuda:1`."""
    (first, number), *rest = Counter(entry.tensor.device for entry in entries).most_common()
    return listing([f"{count(number, 'tensor')} on {first}", *(f"{n:,} on {name}" for name, n in rest)], 8)


def first_few(things: Sequence[T], describe: Callable[[T], str]) -> str:
    more = f"; and {len(things) - 3:,} more" if len(things) > 3 else ""
    return "; ".join(map(describe, things[:3])) + more
