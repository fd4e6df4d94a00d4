"""Everything that `sbnconv convert` was asked, beyond its source."""

from dataclasses import dataclass, field
from pathlib import Path

from sbnconv._layers import Goal, LayerPatterns
from sbnconv._output import Destination
from sbnconv._report import Note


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

    @property
    def keywords(self) -> dict[str, str | list[str]]:
        """The arguments of `sbnconv.convert` that ask for the same, where they are not its defaults."""
        globs = {name: list(each) for name, each in vars(self.patterns).items() if each}
        goal = {"to": "" if self.goal.to == "sync" else self.goal.to, "eps_mode": self.goal.eps_mode}
        return {**{name: value for name, value in goal.items() if value}, **globs}


def dry_run_note(destination: Destination) -> Note:
    return Note("dry-run", f"This was a dry run. Without --dry-run, {destination.path} is written.")
