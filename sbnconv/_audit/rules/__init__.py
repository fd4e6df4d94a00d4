"""The rules, a file per theme. A new rule is one decorated function, whose docstring is its manual."""

import difflib
from collections.abc import Iterable

from sbnconv._audit.rules import devices, loading, statistics, structure, synchronisation, values
from sbnconv._audit.rules.registry import RULES, SEVERITIES, AuditRule, Violation
from sbnconv._caller import option
from sbnconv._errors import SbnconvError

__all__ = [
    "RULES",
    "SEVERITIES",
    "AuditRule",
    "Violation",
    "choose_rules",
    "devices",
    "loading",
    "rule_named",
    "rules_by_severity",
    "statistics",
    "structure",
    "synchronisation",
    "values",
]


def rules_by_severity() -> list[AuditRule]:
    return sorted(RULES.values(), key=lambda rule: (SEVERITIES.index(rule.severity), rule.name))


def rule_named(name: str) -> AuditRule:
    if name not in RULES:
        similar = difflib.get_close_matches(name, RULES, n=1)
        advice = f"Did you mean {similar[0]}? " if similar else ""
        raise SbnconvError(f"there is no rule called {name!r}. {advice}`sbnconv rules` lists them.")
    return RULES[name]


def choose_rules(select: Iterable[str], ignore: Iterable[str]) -> frozenset[str]:
    """The rules in `select`, or all if it is empty, less those in `ignore`. Commas may separate names."""

    def names(texts: Iterable[str]) -> frozenset[str]:
        return frozenset(rule_named(name.strip()).name for text in texts for name in text.split(","))

    chosen = (names(select) or frozenset(RULES)) - names(ignore)
    if not chosen:
        raise SbnconvError(
            f"{option('--ignore', 'ignore')} leaves no rule to apply. Ignore fewer, or select more."
        )
    return chosen
