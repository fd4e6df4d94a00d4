"""Names the library model that a set of weights belongs to."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from sbnconv._architectures.candidates import Candidate, variants_of
from sbnconv._architectures.keys import Shape, shapes_of
from sbnconv._architectures.matching import Holding, best_matches
from sbnconv._architectures.parts import Part
from sbnconv._architectures.record import Record, read_record
from sbnconv._checkpoint import WeightSet
from sbnconv._layers import Contents
from sbnconv._report import Architecture

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recognition:
    """The models whose keys and shapes are exactly those of the weights. None has been built.

    Attributes:
        variants: In groups that compute the same. The likeliest come first.
        is_decided: Whether the first group is the only one, the one on record, or by far the usual one.
        is_recorded: Whether the file or its config names the first.
    """

    variants: list[list[Candidate]]
    is_decided: bool
    is_recorded: bool = False

    @property
    def choices(self) -> list[Candidate]:
        """The one answer, or those that the weights leave open."""
        return [twins[0] for twins in (self.variants[:1] if self.is_decided else self.variants)]

    @property
    def summary(self) -> str:
        """`torchvision:resnet18(num_classes=10)`, or several joined by "or"."""
        return " or ".join(map(str, self.choices))

    @property
    def architecture(self) -> Architecture:
        first = self.variants[0][0]
        return Architecture(first.spec, dict(first.arguments), self.alternatives_to(first.spec))

    def alternatives_to(self, spec: str) -> list[str]:
        return [each.spec for twins in self.variants for each in twins if each.spec != spec]


def recognise(contents: Contents, weights: WeightSet) -> Recognition | Part | None:
    """What the keys and shapes say that `weights`, one of the sets in `contents`, belong to.

    Returns:
        A Recognition if they are all a library model's, a Part if some are, and otherwise None.
    """
    found = recognise_shapes(shapes_of(weights))
    return _as_recorded(found, read_record(contents)) if isinstance(found, Recognition) else found


def recognise_shapes(shapes: Mapping[str, Shape]) -> Recognition | Part | None:
    matches = best_matches(shapes)
    if not matches:
        logger.debug("No model in the index has these keys and shapes")
        return None
    first = matches[0]
    if first.rest or first.is_folded or first.holding is not Holding.ITSELF:
        return Part(matches, shapes)
    variants = [twins for match in matches for twins in variants_of(match)]
    return Recognition(variants, is_decided=len(matches) == 1 and first.layout.has_usual)


def _as_recorded(found: Recognition, record: Record) -> Recognition:
    def is_named(candidate: Candidate) -> bool:
        return record.name_for(candidate.name) is not None

    named = [twins for twins in found.variants if any(map(is_named, twins))]
    if len(named) != 1:
        return found

    def precedence(candidate: Candidate) -> tuple[bool, bool]:
        # Only timm's names have tags.
        spelling = record.name_for(candidate.name) or ""
        is_timms = "timm" in spelling or spelling.startswith(f"{candidate.name}.") or record.is_timms
        return not is_named(candidate), is_timms and candidate.library != "timm"

    others = [twins for twins in found.variants if twins is not named[0]]
    return Recognition([sorted(named[0], key=precedence), *others], is_decided=True, is_recorded=True)
