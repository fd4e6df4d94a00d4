"""The rules, a file per theme. A new rule is one decorated function, whose docstring is its manual."""

from sbnconv._audit.rules import data, devices, loading, statistics, structure, synchronisation, values
from sbnconv._audit.rules.registry import RULES, SEVERITIES, ignored_rules, rule_named, rules_by_severity
