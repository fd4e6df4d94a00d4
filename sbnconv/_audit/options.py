"""Everything that an audit was asked, but for what to audit and how to show it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sbnconv._load_options import LoadOptions

if TYPE_CHECKING:
    from sbnconv._data import DataOptions
    from sbnconv._source import InputSpec

DATA_RULES = ("input-mismatch", "stale-statistics")


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    # The names of the rules to apply. None for all.
    rules: frozenset[str] | None = None
    # Warnings fail the audit too.
    strict: bool = False
    # As a file would tag it, or without an index for any device of that type.
    expected_device: str | None = None
    load: LoadOptions = field(default_factory=LoadOptions)
    # Real inputs to run the model on, and the shapes that they are to have.
    data: "DataOptions | None" = None
    inputs: "Sequence[InputSpec]" = ()

    @property
    def runs_model(self) -> bool:
        return self.data is not None and any(map(self.applies, DATA_RULES))

    def applies(self, rule: str) -> bool:
        return self.rules is None or rule in self.rules


def data_options(source: object, normalize: str | None = None) -> "DataOptions | None":
    """`DataOptions.of`, without its imports for an audit that has no data."""
    if source is None and normalize is None:
        return None
    from sbnconv._data import DataOptions

    return DataOptions.of(source, normalize)
