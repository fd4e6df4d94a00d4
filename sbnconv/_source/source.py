"""What a command or a Python call was told about the model and its inputs."""

import ast
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sbnconv._caller import option, user_path
from sbnconv._errors import SbnconvError
from sbnconv._question import Unknown
from sbnconv._source.preprocessing import Normalization
from sbnconv._source.specs import InputSpec, parse_inputs

# The `--model` that accepts the recognised architecture, unchanged.
AUTO = "auto"

_CALLABLE = re.compile(r"(.+\.py|[A-Za-z_][\w.]+)::?([A-Za-z_]\w*)")
_CODE_FILE = re.compile(r"(.+\.py)(?::.*)?")
_LITERALS = {"true": "True", "false": "False"}


@dataclass(frozen=True, eq=False)
class Source:
    """The part of a call that every job shares.

    Attributes:
        target: A path, or a live object such as a module.
        model: How to build the model for a file of weights, as `--model` spells it.
        model_args: Keyword arguments for its constructor.
        key: Which weights to take from a file with several.
        trust: Whether the file's own code may be imported and run.
        inputs: Each `--input`.
        data: A path, `file.py:callable`, a tensor, a tuple or dict of them, a Dataset, or batches.
        normalize: How pixels become numbers.
        metric: A function of the model that says how good it is, or `file.py:callable`.
        example: A Python caller's example inputs.
    """

    target: Any
    model: str | None = None
    model_args: Mapping[str, object] = field(default_factory=dict)
    key: str | None = None
    trust: bool = False
    inputs: tuple[InputSpec, ...] = ()
    data: object = None
    normalize: Normalization | None = None
    metric: Callable[[Any], Any] | str | None = None
    example: object = None

    @classmethod
    def of(
        cls,
        target: object,
        *,
        model: str | None = None,
        model_args: Mapping[str, object] | Iterable[str] | None = None,
        key: str | None = None,
        trust: bool = False,
        inputs: str | Sequence[object] | None = None,
        data: object = None,
        normalize: str | None = None,
        metric: Callable[[Any], Any] | str | None = None,
        example: object = None,
    ) -> "Source":
        """Read the arguments as users write them, and refuse what is wrong before anything is loaded."""
        source = cls(
            user_path(target) if isinstance(target, str | os.PathLike) else target,
            model,
            _parse_model_args(model_args or ()),
            key,
            trust,
            parse_inputs(inputs),
            data,
            None if normalize is None else Normalization.parse(normalize),
            metric,
            example,
        )
        if not (metric is None or callable(metric) or _CALLABLE.fullmatch(str(metric))):
            flag = option("--metric ", "metric=")
            raise SbnconvError(
                f"{flag}{metric} does not name a function. Write it like evaluate.py:accuracy."
            )
        if source.path is None and (model is not None or model_args):
            raise SbnconvError("model= and model_args= build a model for a file. This one is built already.")
        if (path := source.data_path) is not None:
            if not os.path.exists(path):  # noqa: PTH110 (never raises)
                raise SbnconvError(f"the data {data} does not exist. Check the path.")
            if path.suffix == ".py":
                flag = option("--data ", "data=")
                raise SbnconvError(f"{flag}{data} does not say what to call. Write {data}:NAME.")
        return source

    @property
    def path(self) -> Path | None:
        """None for a live object."""
        return self.target if isinstance(self.target, Path) else None

    @property
    def data_path(self) -> Path | None:
        """The file or folder that `data` names, if it names one."""
        if not isinstance(self.data, str | os.PathLike):
            return None
        path = user_path(self.data)
        return None if _CALLABLE.fullmatch(str(self.data)) and not os.path.lexists(path) else path

    @property
    def data_callable(self) -> tuple[str, str] | None:
        """The file or module, and the name in it, if `data` is `file.py:callable`."""
        parts = _CALLABLE.fullmatch(self.data) if isinstance(self.data, str) else None
        return (parts[1], parts[2]) if parts and self.data_path is None else None

    @property
    def files(self) -> list[Path]:
        """The files and folders that were named. No output may replace one, or anything in one."""
        named = (
            _CODE_FILE.fullmatch(each)
            for each in (self.model, self.data, self.metric)
            if isinstance(each, str)
        )
        code = (user_path(parts[1]) for parts in named if parts)
        return [path for path in (self.path, self.data_path, *code) if path is not None]

    def answered(self, unknowns: Iterable[Unknown]) -> "Source":
        """Return this source as if each proposal had been given."""
        values: dict[str, list[str]] = {}
        for unknown in unknowns:
            if unknown.proposal is not None:
                flag, value = unknown.words
                values.setdefault(flag, []).append(value)
        return replace(
            self,
            model=values.get("--model", [self.model])[-1],
            model_args={**self.model_args, **_parse_model_args(values.get("--model-arg", ()))},
            key=values.get("--key", [self.key])[-1],
            inputs=parse_inputs(values.get("--input")) or self.inputs,
            normalize=Normalization.parse(scaling[-1])
            if (scaling := values.get("--normalize"))
            else self.normalize,
        )

    def command(self, name: str, *words: str) -> list[str]:
        """Spell out a command on this source's file, with `words` at its end.

        It never gains `--trust`, so that a line to paste runs no code that this call kept from running.
        """
        assert self.path is not None
        flags = [("--key", self.key), ("--model", self.model)]
        flags += [("--model-arg", f"{argument}={value!r}") for argument, value in self.model_args.items()]
        if name != "convert":
            flags += [("--data", str(self.data) if isinstance(self.data, str | os.PathLike) else None)]
            flags += [("--normalize", str(self.normalize) if self.normalize else None)]
        if name in ("audit", "recalibrate") and isinstance(self.metric, str):
            flags += [("--metric", self.metric)]
        flags += [("--input", str(spec)) for spec in self.inputs]
        given = [word for flag, value in flags if value is not None for word in (flag, value)]
        path = f"./{self.path}" if str(self.path).startswith("-") else str(self.path)
        return ["sbnconv", name, path, *given, *(["--trust"] if self.trust else []), *words]


def _parse_model_args(given: Mapping[str, object] | Iterable[str]) -> dict[str, object]:
    """Read each `NAME=VALUE`, where the value is a Python literal, or else a string."""
    if isinstance(given, Mapping):
        return dict(given)
    arguments: dict[str, object] = {}
    for text in [given] if isinstance(given, str) else given:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and name.isidentifier()):
            flag = option("--model-arg", "model_args")
            raise SbnconvError(f"{flag} {text!r} is not NAME=VALUE. Write it like num_classes=10.")
        try:
            # As a string, "false" would be true.
            arguments[name] = ast.literal_eval(_LITERALS.get(value.lower(), value))
        except (ValueError, SyntaxError, TypeError):
            arguments[name] = value
    return arguments
