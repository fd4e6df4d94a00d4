"""Where a rewritten checkpoint goes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sbnconv._checkpoint import Format
from sbnconv._errors import SbnconvError
from sbnconv._output import atomic_output, check_destination
from sbnconv._report import FileReport, Report


@dataclass(frozen=True)
class Destination:
    """An output that is checked as it is made. A dry run is refused wherever the real one would be."""

    path: Path
    format: Format
    force: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        suffix = self.path.suffix
        if suffix == ".gz" or (suffix == ".safetensors" and not self.format.is_safetensors):
            raise SbnconvError(
                f"the result is an uncompressed {self.format.name} file, which the name {self.path.name} "
                "would misdescribe. Name it otherwise with -o."
            )
        check_destination(self.path, force=self.force)

    def write(self, writer: Callable[[Path], None], report: Report) -> None:
        """Have `writer` fill a scratch file, put that in place, and record it in `report`."""
        if self.dry_run:
            report.notes.append(f"This was a dry run. Without --dry-run, {self.path} is written.")
            return
        with atomic_output(self.path, force=self.force) as scratch:
            writer(scratch)
        report.output = FileReport(str(self.path), self.format.name)
