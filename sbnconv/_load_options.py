"""What a command was told about getting a model out of a file."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sbnconv._checkpoint import unreadable
from sbnconv._errors import SbnconvError
from sbnconv._source import Source

CONFIG = "config.json"
# The `--model` that asks for the architecture to be recognised.
AUTO = "auto"


@dataclass(frozen=True)
class LoadOptions:
    """The flags that every command shares for finding a model.

    Attributes:
        model: How to build the model, as `--model` spells it.
        model_args: Keyword arguments for its constructor.
        key: Which weights to take from a file with several.
        trust: Whether the file's own code may be imported and run.
    """

    model: str | None = None
    model_args: Mapping[str, object] = field(default_factory=dict)
    key: str | None = None
    trust: bool = False

    def source(self, path: Path) -> Source:
        return Source(path, self.model, self.model_args, self.key, self.trust)

    def builds_model(self, path: Path) -> bool:
        """Whether the model comes from `--model` or a folder's config, and only its weights from `path`."""
        try:
            builds = (path / CONFIG).is_file() or self.model is not None
        except OSError as error:
            raise unreadable(error) from error
        if self.model_args and not builds:
            raise SbnconvError("--model-arg has no model to go to. Pass --model too.")
        return builds


def parse_model_args(texts: Iterable[str]) -> dict[str, object]:
    """`NAME=VALUE`, where the value is a Python literal, or else a string."""
    arguments: dict[str, object] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (equals and name.isidentifier()):
            raise SbnconvError(f"--model-arg {text!r} is not NAME=VALUE. Write it like num_classes=10.")
        try:
            arguments[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError):
            arguments[name] = value
    return arguments
