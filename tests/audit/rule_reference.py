"""Writes docs/rules.md from the rules' own text: `python -m tests.audit.rule_reference`."""

from pathlib import Path

from sbnconv._audit.rules import rules_by_severity

PATH = Path(__file__).parents[2] / "docs" / "rules.md"


def markdown():
    rules = rules_by_severity()
    table = ["| Rule | Severity | Finds |", "| --- | --- | --- |"]
    table += [f"| `{rule.name}` | {rule.severity} | {rule.summary} |" for rule in rules]
    blocks = [
        "<!-- Written by `python -m tests.audit.rule_reference`. Edit sbnconv/_audit/rules/ instead. -->",
        "# Audit rules",
        "What [`sbnconv audit`](audit.md) looks for. `sbnconv rules RULE` explains each one.",
        "\n".join(table),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PATH.write_text(markdown(), encoding="utf-8", newline="\n")
