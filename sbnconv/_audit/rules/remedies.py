"""What to do about a finding, and the commands that several rules suggest."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sbnconv._audit.facts import Facts, LayerFacts, WeightFacts
from sbnconv._audit.options import AuditOptions
from sbnconv._load_options import LoadOptions
from sbnconv._model.recognition import Recognition
from sbnconv._output import default_output
from sbnconv._text import printable, shell_word

RECALIBRATE = "sbnconv.recalibrate(model, loader)"


@dataclass(frozen=True)
class Remedy:
    advice: str
    # One line of code, or a command, in which every name from the file is quoted.
    paste: str | None = None

    @property
    def text(self) -> str:
        """As a Finding has it: a line of advice, then any line to paste. No name from a file can add one."""
        advice = printable(self.advice)
        return f"{advice}\n{self.paste}" if self.paste else advice


def recalibration(
    facts: Facts, options: AuditOptions, weights: WeightFacts, layers: list[LayerFacts], *, first: str = ""
) -> Remedy:
    """For bad statistics in `layers`: the command for a file, or else the call for a live model.

    Args:
        first: What to do before, or instead. The advice goes on from it.
    """
    if facts.has_numpy_weights:
        return Remedy("Estimate the statistics again from training data, in the framework that wrote them.")
    patterns = _patterns(weights, layers)
    if patterns and not first:
        first = "Frozen layers are best loaded again from the pretrained weights. Failing that,"
    verb = f"{first} estimate" if first else "Estimate"
    advice = f"{verb} the statistics again"
    if facts.path is None or not facts.rewritable or weights.kind not in ("model", "state_dict"):
        where = " in the model that it was made from," if facts.path else ""
        include = f", include={patterns!r}" if patterns else ""
        return Remedy(f"{advice}{where} from training data:", f"sbnconv.recalibrate(model, loader{include})")
    flags, blanks = _loading_flags(facts, options, weights)
    if options.data is not None and isinstance(options.data.source, str | os.PathLike):
        flags += _data_flags(options)
    else:
        flags += ["--data", "DATA"]
        blanks.insert(0, "DATA is training inputs, such as a folder of images or a .npy file")
    for pattern in patterns:
        flags += _flag("--include", pattern)
    command = _command("recalibrate", facts.path, ".recalibrated", flags)
    return Remedy(f"{advice}. {'; '.join(blanks)}:" if blanks else f"{advice}:", command)


def _patterns(weights: WeightFacts, layers: list[LayerFacts]) -> list[str]:
    """What must be included for `layers` to be recalibrated. Nothing, unless one of them is frozen."""
    if not any(layer.is_left_alone for layer in layers):
        return []
    if set(layers) >= {layer for layer in weights.layers if layer.is_left_alone}:
        return ["*"]
    return list(dict.fromkeys(glob.escape(layer.name) for layer in layers))


def _loading_flags(facts: Facts, options: AuditOptions, weights: WeightFacts) -> tuple[list[str], list[str]]:
    """The flags that make a model of `weights`, and what to say of any that the user must fill in."""
    load, flags, blanks = options.load, [], []
    if weights.name and (load.key or len(facts.weights) > 1):
        flags += _flag("--key", weights.name)
    if load.model:
        flags += _flag("--model", load.model)
    elif weights.kind == "state_dict" and not (facts.path and LoadOptions().builds_model(facts.path)):
        choices = weights.recognition.choices if isinstance(weights.recognition, Recognition) else []
        if len(choices) == 1:
            flags.append(choices[0].flags)
        elif not (choices or weights.run):  # Among look-alikes, recalibrate lets the data decide.
            flags += ["--model", "MODEL"]
            blanks.append("MODEL builds the model, as in my_models.py:build")
    for name, value in load.model_args.items():
        flags += _flag("--model-arg", f"{name}={value!r}")
    # Never added unasked: a line to paste must not run code that the audit kept from running.
    if load.trust:
        flags.append("--trust")
    return flags, blanks


def _data_flags(options: AuditOptions) -> list[str]:
    assert options.data is not None
    flags = _flag("--data", str(options.data.source))
    if options.data.normalize:
        flags += _flag("--normalize", options.data.normalize)
    for spec in options.inputs:
        flags += _flag("--input", str(spec))
    return flags


def _flag(name: str, value: str) -> list[str]:
    return [name, shell_word(printable(value))]


def _command(name: str, path: Path, tag: str, flags: Sequence[str]) -> str:
    # What a folder's output is called depends on what it holds, so that is left to the command.
    output = [] if path.is_dir() else ["-o", _path_word(default_output(path, tag))]
    return " ".join(["sbnconv", name, _path_word(path), *flags, *output])


def _path_word(path: Path) -> str:
    return shell_word(f"./{path}" if str(path).startswith("-") else str(path))


def export_command(facts: Facts, tag: str) -> str | None:
    """For an ONNX file, which `export` mends and folds."""
    return None if facts.path is None else _command("export", facts.path, tag, ["--onnx"])


def convert_command(facts: Facts, tag: str, *flags: str) -> str | None:
    """None where `convert` cannot rewrite the input."""
    if facts.path is None or not facts.rewritable:
        return None
    return _command("convert", facts.path, tag, flags)


def rewrite_command(facts: Facts, tag: str, *flags: str) -> str | None:
    """A `convert` that leaves the layers as they are."""
    return convert_command(facts, tag, "--to same", *flags)
