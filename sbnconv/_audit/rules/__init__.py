"""The rules, a file per theme. A new rule is one decorated function, whose docstring is its manual."""

import difflib
from collections.abc import Iterable

from sbnconv._audit.options import DATA_RULES
from sbnconv._audit.rules import data, devices, loading, statistics, structure, synchronisation, values
from sbnconv._audit.rules.registry import RULES, SEVERITIES, AuditRule
from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._source import Source

Names = str | Iterable[str] | None

# What a rule checks nothing without.
_NEEDS = {"model-mismatch": "model", "rank-drift": "compare"} | dict.fromkeys(DATA_RULES, "data")


def rules_by_severity() -> list[AuditRule]:
    return sorted(RULES.values(), key=lambda rule: (SEVERITIES.index(rule.severity), rule.name))


def rule_named(name: str) -> AuditRule:
    if name not in RULES:
        similar = difflib.get_close_matches(name, RULES, n=1)
        advice = f"Did you mean {similar[0]}? " if similar else ""
        raise SbnconvError(f"there is no rule called {name!r}. {advice}`sbnconv rules` lists them.")
    return RULES[name]


def choose_rules(select: Names, ignore: Names, source: Source, *, compares: bool = False) -> frozenset[str]:
    """Take the rules in `select`, or else all, less those in `ignore`. Commas may separate names."""
    given = {"data": source.data is not None, "model": source.model is not None, "compare": compares}
    selected = _rule_names(select)
    chosen = (selected or frozenset(RULES)) - _rule_names(ignore)
    if not chosen:
        flag = option("--ignore", "ignore")
        raise SbnconvError(f"{flag} leaves no rule to apply. Ignore fewer, or select more.")
    for name, need in _NEEDS.items():
        if name in selected & chosen and not given[need]:
            in_python = "the command's --compare." if need == "compare" else f"{need}. Pass that too."
            advice = option(f"--{need}. Pass that too.", in_python)
            raise SbnconvError(f"the rule {name} checks nothing without {advice}")
    return chosen


def _rule_names(texts: Names) -> frozenset[str]:
    texts = [texts] if isinstance(texts, str) else texts or ()
    return frozenset(rule_named(name.strip()).name for text in texts for name in str(text).split(","))
