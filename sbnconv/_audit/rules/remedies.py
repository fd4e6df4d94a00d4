"""What to do about a finding, and the commands that several rules suggest."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sbnconv._audit.facts import Facts, LayerFacts, WeightFacts
from sbnconv._output import default_output
from sbnconv._text import printable, shell_word

_UPDATE = "torch.optim.swa_utils.update_bn(loader, {model}, device)"
UPDATE_STATISTICS = _UPDATE.format(model="model")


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


def recalibration(weights: WeightFacts, layers: Iterable[LayerFacts], *, overflowed: bool = False) -> Remedy:
    """For bad statistics in `layers`. `overflowed` says that float16 was too small for them."""
    if any(layer.is_frozen for layer in layers):
        return Remedy("Frozen layers cannot estimate them again. Load them from the pretrained weights.")
    where = ", in the model that it was exported from" if weights.kind == "graph" else ""
    if overflowed:
        advice = f"float16 ends at 65,504. Estimate the statistics again in float32{where}, and keep them so:"
        return Remedy(advice, _UPDATE.format(model="model.float()"))
    return Remedy(f"Estimate the statistics again from training data{where}:", UPDATE_STATISTICS)


def path_word(path: Path) -> str:
    return shell_word(f"./{path}" if str(path).startswith("-") else str(path))


def convert_command(facts: Facts, tag: str, *flags: str) -> str | None:
    """None where `convert` cannot rewrite the input."""
    if facts.path is None or not facts.rewritable or facts.path.is_dir():
        return None
    output = default_output(facts.path, tag)
    return " ".join(["sbnconv convert", path_word(facts.path), *flags, "-o", path_word(output)])


def rewrite_command(facts: Facts, tag: str, *flags: str) -> str | None:
    """A `convert` that leaves the layers as they are. None if the file mixes kinds, so that it could not."""
    models = (weights for weights in facts.weights if weights.kind == "model")
    families = (layer.family for weights in models for layer in weights.layers)
    kinds = {family.kind for family in families if family and not family.keep} or {"sync"}
    if len(kinds) > 1 or None in kinds:
        return None
    return convert_command(facts, tag, *flags, *(f"--to {kind}" for kind in kinds - {"sync"}))
