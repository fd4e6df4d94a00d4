"""What every command returns. The terminal, JSON and HTML are views of it."""

import math
import reprlib
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]
Action = Literal["converted", "folded", "recalibrated", "kept"]

SCHEMA = 1


@dataclass(frozen=True)
class Finding:
    """One cause of trouble. `where` holds every dotted path that it touches."""

    rule: str
    severity: Severity
    where: list[str]
    message: str
    remedy: str


@dataclass(frozen=True)
class LayerReport:
    """One BatchNorm layer of the input. `reason` says why it was kept, or what it went into."""

    name: str
    class_name: str | None
    channels: int | None
    action: Action | None = None
    reason: str | None = None


@dataclass(frozen=True)
class FileReport:
    """An input or output. A live model has no path."""

    path: str | None
    format: str | None


@dataclass(frozen=True)
class Verification:
    """How the exported graph compared with the original, on the output that came nearest to failing."""

    max_error: float
    tolerance: float
    batch_sizes: list[int]
    # The outputs that the comparison could say nothing about.
    unchecked: list[str] = field(default_factory=list)
    # The sizes compared of each open axis but the batch.
    sizes: dict[str, list[int]] = field(default_factory=dict)
    # How many samples of real data were among the inputs.
    real_samples: int = 0


@dataclass(frozen=True)
class Architecture:
    """The model that a file's weights were taken to belong to."""

    # As `--model` takes it, such as `torchvision:resnet18`.
    model: str
    # Only those that differ from the defaults.
    arguments: dict[str, Any] = field(default_factory=dict)
    # Other models with the same keys and shapes.
    alternatives: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        """`timm:resnet18(num_classes=10)`."""
        arguments = ", ".join(f"{name}={reprlib.repr(value)}" for name, value in self.arguments.items())
        return f"{self.model}({arguments})" if arguments else self.model


@dataclass(kw_only=True)
class Report:
    """The result of `audit`, `convert`, `export` or `recalibrate`."""

    command: str
    input: FileReport
    output: FileReport | None = None
    ok: bool = True
    error: str | None = None
    devices: dict[str, int] = field(default_factory=dict)
    layers: list[LayerReport] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    verification: Verification | None = None
    notes: list[str] = field(default_factory=list)
    architecture: Architecture | None = None

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. It holds only what strict JSON can."""
        return {
            "schema": SCHEMA,
            "command": self.command,
            "ok": self.ok,
            "error": self.error,
            "input": asdict(self.input),
            "output": self.output and asdict(self.output),
            "devices": dict(self.devices),
            "layers": [
                {
                    "name": layer.name,
                    "class": layer.class_name,
                    "channels": layer.channels,
                    "action": layer.action,
                    "reason": layer.reason,
                }
                for layer in self.layers
            ],
            "findings": [asdict(finding) for finding in self.findings],
            "verification": self.verification and _without_nonfinite(asdict(self.verification)),
            "notes": list(self.notes),
            "architecture": self.architecture and asdict(self.architecture),
        }


def _without_nonfinite(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }
