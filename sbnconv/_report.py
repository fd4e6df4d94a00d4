"""What every command returns. The terminal, JSON and HTML are views of it."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from sbnconv._question import Unknown
from sbnconv._text import shell_line

Severity = Literal["error", "warning", "info"]
Action = Literal["converted", "folded", "recalibrated", "kept"]

SCHEMA = 1


class Note(str):
    """A remark on a result. As a string it is the text, followed by any command on a line of its own.

    Attributes:
        code: Names the kind of remark, such as `left-out`. It stays when the wording changes.
        text: The remark alone.
        command: The words of a command to paste.
    """

    code: str
    text: str
    command: Sequence[str] | None

    def __new__(cls, code: str, text: str, command: Sequence[str] | None = None) -> "Note":
        note = super().__new__(cls, f"{text}\n{shell_line(command)}" if command else text)
        note.code, note.text, note.command = code, text, command
        return note

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.code, self.text, self.command)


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
    # The sizes compared of each dynamic axis but the batch.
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


@dataclass(frozen=True)
class Effect:
    """What recalibrating does, or would do, to the model's answers. What was not measured is None."""

    samples: int
    # These three are shares, from 0 to 1.
    changed_predictions: float | None = None
    accuracy_before: float | None = None
    accuracy_after: float | None = None
    metric_before: float | None = None
    metric_after: float | None = None
    # The same in words, with any other figure that tells of it. JSON has the numbers alone.
    text: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class QuestionReport:
    """What a command lacks, and the user's own call with the proposals filled in."""

    unknowns: list[Unknown]
    command: list[str]

    @property
    def options(self) -> list[str]:
        return list(dict.fromkeys(unknown.option for unknown in self.unknowns))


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
    notes: list[Note] = field(default_factory=list)
    architecture: Architecture | None = None
    effect: Effect | None = None
    question: QuestionReport | None = None

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. It holds only what strict JSON can."""
        effect = self.effect and _without_nonfinite(asdict(self.effect))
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
            "notes": [str(note) for note in self.notes],
            "note_codes": [note.code for note in self.notes],
            "architecture": self.architecture and asdict(self.architecture),
            "effect": effect and {name: value for name, value in effect.items() if name != "text"},
            "question": self.question
            and {"options": self.question.options, "command": self.question.command},
        }


def _without_nonfinite(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }
