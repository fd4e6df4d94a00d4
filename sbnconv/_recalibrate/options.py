"""Everything that `sbnconv recalibrate` was asked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from sbnconv._layers import LayerPatterns
from sbnconv._load_options import LoadOptions
from sbnconv._source import InputSpec

if TYPE_CHECKING:
    from sbnconv._data import DataOptions


@dataclass(frozen=True)
class RecalibrateOptions:
    path: Path
    data: "DataOptions"
    output: Path | None = None
    samples: int | None = None
    patterns: LayerPatterns = field(default_factory=LayerPatterns)
    load: LoadOptions = field(default_factory=LoadOptions)
    inputs: Sequence[InputSpec] = ()
    force: bool = False
