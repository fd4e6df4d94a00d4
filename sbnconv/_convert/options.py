"""Everything that `sbnconv convert` was asked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sbnconv._layers import Goal, LayerPatterns
from sbnconv._load_options import LoadOptions
from sbnconv._source import InputSpec


@dataclass(frozen=True)
class ConvertOptions:
    path: Path
    goal: Goal
    output: Path | None = None
    patterns: LayerPatterns = field(default_factory=LayerPatterns)
    load: LoadOptions = field(default_factory=LoadOptions)
    inputs: Sequence[InputSpec] = ()
    strip_prefix: bool = False
    device: str | None = None
    dry_run: bool = False
    force: bool = False

    @property
    def tag(self) -> str:
        """What the default output has in its name, as in `model.sync.pt`."""
        return f".{self.goal.to}"
