"""Recognises torchvision's and timm's models by their keys and shapes, without importing torch.

Keys only ever propose a model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from sbnconv._caller import option
from sbnconv._checkpoint import WeightSet
from sbnconv._layers import Contents
from sbnconv._model.recognition.index import LibraryModel, Match, best_matches
from sbnconv._model.recognition.keys import Shape, copy_keys, shapes_of
from sbnconv._model.recognition.record import Record, is_among, read_record
from sbnconv._question import Unknown
from sbnconv._report import Architecture
from sbnconv._text import count, listing

__all__ = ["Part", "Recognition", "copy_keys", "recognise", "recognise_shapes", "wrapper_reason"]


@dataclass(frozen=True)
class Recognition:
    """The models whose keys and shapes are exactly those of the weights. None has been built.

    Attributes:
        variants: In groups that compute the same. The likeliest come first.
        is_decided: Whether the first group is the only one, the one on record, or by far the usual one.
        wrapper: The path under which a module of the owner's holds the model, such as Lightning's `model`.
        is_named: Whether the file itself says that it holds the first, with no wrapper around it.
    """

    variants: list[list[Architecture]]
    is_decided: bool
    wrapper: str = ""
    is_named: bool = False

    @property
    def summary(self) -> str:
        """`torchvision:resnet18(num_classes=10)`, or the common look-alikes joined by "or"."""
        return " or ".join(str(twins[0]) for twins in self.variants[: 1 if self.is_decided else None])

    @property
    def models(self) -> dict[str, Architecture]:
        """Every variant, as `--model` names it."""
        return {each.model: each for twins in self.variants for each in twins}

    @property
    def architecture(self) -> Architecture:
        return replace(self.variants[0][0], alternatives=list(self.models)[1:])

    @property
    def unknowns(self) -> list[Unknown]:
        """The question about the model. There is none if the file names it."""
        if self.is_named:
            return []
        first, *others = (twins[0].model for twins in self.variants)
        reason = "The keys and shapes fit, but weights do not show strides, pooling or activations."
        if others and not self.is_decided:
            reason = f"The keys and shapes also fit {listing(others, 6)}, with other strides, padding or eps."
        if self.wrapper:
            reason += f" {wrapper_reason(self.wrapper)}"
        own = option("--model FILE.py", "model='FILE.py'")
        return [Unknown("--model", first, f"{reason} For a model that you changed, pass {own}.")]


@dataclass(frozen=True)
class Part:
    """Weights that are in part those of a library's model, at each of `matches`."""

    matches: list[Match]

    @property
    def summary(self) -> str:
        """`the body of torchvision:resnet18 under backbone, beside 2 other tensors (head.weight, ...)`."""
        layout, rest = self.matches[0].layout, self.matches[0].rest
        text = " or ".join(twins[0].spec for twins in layout.variants[: 1 if layout.has_usual else 3])
        if layout.variants[0][0].arguments.keys() & {"num_classes", "classifier"}:
            text = f"the body of {text}"
        if paths := list(dict.fromkeys(each.path for each in self.matches if each.path)):
            text += f" under {listing(paths)}"
        if len(paths) < 2:
            text += f", beside {count(len(rest), 'other tensor')} ({listing(rest, 2)})"
        return text


def wrapper_reason(path: str) -> str:
    """Say why a model that was saved at `path` of another module may not be all of the model."""
    return (
        f"The weights were saved as `{path}` of another module, whose own forward may scale the inputs or "
        "change the outputs."
    )


def recognise(contents: Contents, weights: WeightSet) -> Recognition | Part | None:
    """Look up the keys and shapes of `weights`, one of the sets in `contents`, and heed the file's record."""
    found = recognise_shapes(shapes_of(weights))
    if not isinstance(found, Recognition):
        return found
    if contents.checkpoint.may_be_incomplete:  # Half of a classifier looks like one with fewer classes.
        variants = [[Architecture(each.model) for each in twins] for twins in found.variants]
        found = replace(found, variants=variants)
    return _as_recorded(found, read_record(contents))


def recognise_shapes(shapes: Mapping[str, Shape]) -> Recognition | Part | None:
    """Give a Recognition if all of `shapes` are a library model's, a Part if some are, and otherwise None."""
    matches = best_matches(shapes)
    if not matches:
        return None
    if matches[0].rest:
        return Part(matches)
    variants = [
        [_with_values(model, match.values) for model in twins]
        for match in matches
        for twins in match.layout.variants
    ]
    return Recognition(variants, len(matches) == 1 and matches[0].layout.has_usual, matches[0].path)


def _with_values(model: LibraryModel, values: Mapping[str, int]) -> Architecture:
    """Give a model those of the arguments in `values` that differ from its defaults."""
    defaults = dict(model.defaults)
    if "num_classes" in values:  # Auxiliary heads follow the main one.
        defaults["aux_classes"] = values["num_classes"]
    changed = {name: value for name, value in values.items() if value != defaults.get(name)}
    return Architecture(model.spec, dict(sorted((changed | model.arguments).items(), reverse=True)))


def _as_recorded(found: Recognition, record: Record) -> Recognition:
    """Put the look-alike that the record names first. The file's own word counts for more than a setting."""
    for names in (record.own_names, record.names):
        named = [twins for twins in found.variants if any(is_among(each.model, names) for each in twins)]
        if len(named) == 1:
            is_timms = bool(record.timm) or any("timm" in name or "." in name for name in names)  # or a tag
            library = "timm:" if is_timms else ""
            twins = sorted(
                named[0], key=lambda k: (not is_among(k.model, names), not k.model.startswith(library))
            )
            variants = [twins, *(each for each in found.variants if each is not named[0])]
            return Recognition(variants, True, found.wrapper, names is record.own_names and not found.wrapper)
    return found
