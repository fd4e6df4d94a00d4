"""Which checks an audit was asked for."""

from dataclasses import dataclass

DATA_RULES = ("batch-dependent", "input-mismatch", "stale-statistics")


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    # The names of the rules to apply. None for all.
    rules: frozenset[str] | None = None
    # Warnings fail the audit too.
    strict: bool = False
    # As a file would tag it, or without an index for any device of that type.
    expected_device: str | None = None

    def applies(self, rule: str) -> bool:
        return self.rules is None or rule in self.rules
