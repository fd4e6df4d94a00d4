"""Everything that an audit was asked, but for what to audit and how to show it."""

from dataclasses import dataclass, field

from sbnconv._load_options import LoadOptions


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    # The names of the rules to apply. None for all.
    rules: frozenset[str] | None = None
    # Warnings fail the audit too.
    strict: bool = False
    # As a file would tag it, or without an index for any device of that type.
    expected_device: str | None = None
    load: LoadOptions = field(default_factory=LoadOptions)

    def applies(self, rule: str) -> bool:
        return self.rules is None or rule in self.rules
