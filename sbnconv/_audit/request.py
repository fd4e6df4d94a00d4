"""What an audit was asked, beyond its subject."""

from dataclasses import dataclass, field

from sbnconv._audit.facts import Subject
from sbnconv._load_options import LoadOptions


@dataclass(frozen=True)
class Request:
    # The names of the rules to apply. None for all.
    rules: frozenset[str] | None = None
    strict: bool = False
    # As a file would tag it, or without an index for any device of that type.
    expected_device: str | None = None
    load: LoadOptions = field(default_factory=LoadOptions)
    # Another rank's file, to compare with.
    reference: Subject | None = None

    def applies(self, rule: str) -> bool:
        return self.rules is None or rule in self.rules
