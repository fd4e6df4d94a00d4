"""Everything that `sbnconv convert` was asked, beyond its source."""

from dataclasses import dataclass, field
from pathlib import Path

from sbnconv._layers import Goal, LayerPatterns


@dataclass(frozen=True)
class ConvertOptions:
    goal: Goal
    output: Path | None = None
    patterns: LayerPatterns = field(default_factory=LayerPatterns)
    strip_prefix: bool = False
    device: str | None = None
    dry_run: bool = False
    force: bool = False

    @property
    def tag(self) -> str:
        """What the default output has in its name, as in `model.sync.pt`."""
        return f".{self.goal.to}"
