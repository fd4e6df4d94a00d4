"""Names the library models that a set of weights may belong to. Keys only ever propose a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sbnconv._caller import option
from sbnconv._checkpoint import WeightSet
from sbnconv._layers import Contents
from sbnconv._model.recognition.index import LibraryModel, Match, best_matches
from sbnconv._model.recognition.keys import Shape, shapes_of
from sbnconv._model.recognition.record import Record, read_record, spelling_of
from sbnconv._question import Unknown
from sbnconv._report import Architecture
from sbnconv._text import count, listing


@dataclass(frozen=True)
class Candidate:
    """`spec` is what `--model` takes, and `arguments` are those that differ from its defaults."""

    spec: str
    arguments: Mapping[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(Architecture(self.spec, dict(self.arguments)))

    @property
    def library(self) -> str:
        return self.spec.partition(":")[0]

    @property
    def name(self) -> str:
        return self.spec.rpartition(":")[2]


@dataclass(frozen=True)
class Recognition:
    """The models whose keys and shapes are exactly those of the weights. None has been built.

    Attributes:
        variants: In groups that compute the same. The likeliest come first.
        is_decided: Whether the first group is the only one, the one on record, or by far the usual one.
        wrapper: The path under which a module of the owner's holds the model, such as Lightning's `model`.
        is_named: Whether the file itself says that it holds the first, with no wrapper around it.
    """

    variants: list[list[Candidate]]
    is_decided: bool
    wrapper: str = ""
    is_named: bool = False

    @property
    def summary(self) -> str:
        """`torchvision:resnet18(num_classes=10)`, or the common look-alikes joined by "or"."""
        return " or ".join(str(twins[0]) for twins in self.variants[: 1 if self.is_decided else None])

    @property
    def architecture(self) -> Architecture:
        first = self.variants[0][0]
        return Architecture(first.spec, dict(first.arguments), self.alternatives_to(first.spec))

    @property
    def unknowns(self) -> list[Unknown]:
        """The question about the model. There is none if the file names it."""
        if self.is_named:
            return []
        first, *others = (twins[0].spec for twins in self.variants)
        reason = "The keys and shapes fit, but weights do not show strides, pooling or activations."
        if others and not self.is_decided:
            reason = f"The keys and shapes also fit {listing(others, 6)}, with other strides, padding or eps."
        if self.wrapper:
            reason += f" {wrapper_reason(self.wrapper)}"
        own = option("--model FILE.py", "model='FILE.py'")
        return [Unknown("--model", first, f"{reason} For a model that you changed, pass {own}.")]

    def alternatives_to(self, spec: str) -> list[str]:
        return [each.spec for twins in self.variants for each in twins if each.spec != spec]


@dataclass(frozen=True)
class Part:
    """Weights that are in part those of a library's model, at each of `matches`. The first is described."""

    matches: list[Match]

    @property
    def match(self) -> Match:
        return self.matches[0]

    @property
    def summary(self) -> str:
        """`the body of torchvision:resnet18 under backbone, beside 2 other tensors (head.weight, ...)`."""
        match = self.match
        usual = match.layout.variants[: 1 if match.layout.has_usual else 3]
        text = " or ".join(twins[0].spec for twins in usual)
        text = f"the body of {text}" if _is_headless(usual[0][0].arguments) else text
        text += " with other names for its layers" if match.is_renamed else ""
        if paths := list(dict.fromkeys(each.path for each in self.matches if each.path)):
            text += f" under {listing(paths)}"
        if match.rest and len(paths) < 2:
            text += f", beside {count(len(match.rest), 'other tensor')} ({listing(match.rest, 2)})"
        return text


def wrapper_reason(path: str) -> str:
    return (
        f"The weights were saved as `{path}` of another module, whose own forward may scale the inputs or "
        "change the outputs."
    )


def recognise(contents: Contents, weights: WeightSet) -> Recognition | Part | None:
    """Look up the keys and shapes of `weights`, one of the sets in `contents`.

    Returns:
        A Recognition if they are all a library model's, a Part if some are, and otherwise None.
    """
    found = recognise_shapes(shapes_of(weights))
    if not isinstance(found, Recognition):
        return found
    if contents.checkpoint.may_be_incomplete:  # Half of a classifier looks like one with fewer classes.
        variants = [[Candidate(each.spec) for each in twins] for twins in found.variants]
        found = replace(found, variants=variants)
    return _as_recorded(found, read_record(contents))


def recognise_shapes(shapes: Mapping[str, Shape]) -> Recognition | Part | None:
    matches = best_matches(shapes)
    if not matches:
        return None
    first = matches[0]
    if first.rest or first.is_renamed:
        return Part(matches)
    variants = [twins for match in matches for twins in _variants(match)]
    return Recognition(variants, len(matches) == 1 and first.layout.has_usual, first.path)


def _as_recorded(found: Recognition, record: Record) -> Recognition:
    """Put the look-alike that the record names first. The file's own word counts for more than a setting."""
    for names in (record.own_names, record.names):
        named = [twins for twins in found.variants if any(spelling_of(each.name, names) for each in twins)]
        if len(named) == 1:
            is_timms = bool(record.timm) or any("timm" in name or "." in name for name in names)  # or a tag
            twins = sorted(
                named[0], key=lambda k: (not spelling_of(k.name, names), is_timms and k.library != "timm")
            )
            variants = [twins, *(each for each in found.variants if each is not named[0])]
            return Recognition(variants, True, found.wrapper, names is record.own_names and not found.wrapper)
    return found


def _variants(match: Match) -> list[list[Candidate]]:
    """List the models with these keys and shapes, in groups that compute the same, the likeliest first."""

    def candidate(model: LibraryModel) -> Candidate:
        # Auxiliary heads follow the main one.
        defaults = {
            **model.defaults,
            "aux_classes": match.values.get("num_classes", model.defaults.get("aux_classes")),
        }
        changed = {name: value for name, value in match.values.items() if value != defaults.get(name)}
        return Candidate(model.spec, dict(sorted((changed | model.arguments).items(), reverse=True)))

    def is_altered(each: Candidate) -> bool:  # torchvision has no such arguments, so its twin comes first.
        return each.library == "torchvision" and (
            "in_chans" in each.arguments or _is_headless(each.arguments)
        )

    return [sorted(map(candidate, twins), key=is_altered) for twins in match.layout.variants]


def _is_headless(arguments: Mapping[str, object]) -> bool:
    return arguments.get("num_classes") == 0 or "classifier" in arguments
