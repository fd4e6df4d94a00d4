"""Phrases and commands that several rules share."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from sbnconv._audit.facts import Entry, Norm, Subject, Weights
from sbnconv._audit.scan import Channels
from sbnconv._output import default_output
from sbnconv._text import count, listing, shell_word

T = TypeVar("T")

_UPDATE = "torch.optim.swa_utils.update_bn(loader, {model}, device)"
UPDATE_STATISTICS = _UPDATE.format(model="model")


def names(things: Iterable[Entry | Norm]) -> list[str]:
    return list(dict.fromkeys(thing.name for thing in things))


def within(weights: Weights) -> str:
    return f" in {weights.name}" if weights.name else ""


def some_layers(layers: Sequence[Norm], weights: Weights, singular: str, plural: str) -> str:
    """`3 layers in ema have`."""
    return f"{count(len(layers), 'layer')}{within(weights)} {verb(layers, singular, plural)}"


def verb(things: Sequence[object], singular: str, plural: str) -> str:
    return singular if len(things) == 1 else plural


def by_device(entries: Iterable[Entry]) -> str:
    """`5 tensors on cpu, 2 on cuda:1`."""
    (first, number), *rest = Counter(entry.tensor.device for entry in entries).most_common()
    return listing([f"{count(number, 'tensor')} on {first}", *(f"{n:,} on {name}" for name, n in rest)], 8)


def first_few(things: Sequence[T], describe: Callable[[T], str]) -> str:
    more = f"; and {len(things) - 3:,} more" if len(things) > 3 else ""
    return "; ".join(map(describe, things[:3])) + more


def channel_list(channels: Channels) -> str:
    """`channels 3, 7`."""
    unlisted = channels.total - len(channels.first)
    more = f" and {unlisted:,} more" if unlisted else ""
    return f"{verb(channels.first, 'channel', 'channels')} {', '.join(map(str, channels.first))}{more}"


def recalibration(
    weights: Weights, layers: Iterable[Norm], *, overflowed: bool = False
) -> tuple[str, str | None]:
    """The advice for bad statistics, and the code to paste."""
    if any(layer.is_frozen for layer in layers):
        return "Frozen layers cannot estimate them again. Load them from the pretrained weights.", None
    where = ", in the model that it was exported from" * (weights.kind == "graph")
    if overflowed:
        advice = f"float16 ends at 65,504. Estimate the statistics again in float32{where}, and keep them so:"
        return advice, _UPDATE.format(model="model.float()")
    return f"Estimate the statistics again from training data{where}:", UPDATE_STATISTICS


def path_word(path: Path) -> str:
    return shell_word(f"./{path}" if str(path).startswith("-") else str(path))


def convert_command(subject: Subject, tag: str, *flags: str) -> str | None:
    """None where `convert` cannot rewrite the subject."""
    if subject.path is None or not subject.rewritable or subject.path.is_dir():
        return None
    output = default_output(subject.path, tag)
    return " ".join(["sbnconv convert", path_word(subject.path), *flags, "-o", path_word(output)])


def rewrite_command(subject: Subject, tag: str, *flags: str) -> str | None:
    """A `convert` that leaves the layers as they are. None if the file mixes kinds, so that it could not."""
    models = (weights for weights in subject.weights if weights.kind == "model")
    families = (layer.family for weights in models for layer in weights.layers)
    kinds = {family.kind for family in families if family and not family.keep} or {"sync"}
    if len(kinds) > 1 or None in kinds:
        return None
    return convert_command(subject, tag, *flags, *(f"--to {kind}" for kind in kinds - {"sync"}))
