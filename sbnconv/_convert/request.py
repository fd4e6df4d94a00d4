"""Everything that `sbnconv convert` was asked, and where its result goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sbnconv._convert.selection import Selection
from sbnconv._errors import SbnconvError
from sbnconv._inputs import InputSpec
from sbnconv._layers.targets import Goal
from sbnconv._load.options import LoadOptions
from sbnconv._output import atomic_output, check_destination, default_output
from sbnconv._report import FileReport, Report


@dataclass(frozen=True)
class Request:
    path: Path
    goal: Goal
    output: Path | None = None
    selection: Selection = field(default_factory=Selection)
    load: LoadOptions = field(default_factory=LoadOptions)
    inputs: Sequence[InputSpec] = ()
    strip_prefix: bool = False
    device: str | None = None
    dry_run: bool = False
    force: bool = False

    def destination(self, output_format: str, suffix: str | None = None) -> Path:
        """The checked output path. A dry run is refused wherever the real one would be."""
        path = self.output or default_output(self.path, f".{self.goal.to}", suffix)
        if path.suffix == ".gz" or (path.suffix == ".safetensors" and output_format != "safetensors"):
            raise SbnconvError(
                f"the result is an uncompressed {output_format} file, which the name {path.name} would "
                "misdescribe. Name it otherwise with -o."
            )
        check_destination(path, force=self.force)
        return path

    def deliver(self, report: Report, path: Path, output_format: str, write: Callable[[Path], None]) -> None:
        if self.dry_run:
            report.notes.append(f"This was a dry run. Without --dry-run, {path} is written.")
            return
        with atomic_output(path) as scratch:
            write(scratch)
        report.output = FileReport(str(path), output_format)
