"""Chooses the model for a set of weights, and never by a silent guess."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sbnconv._architectures import Candidate, Part, Recognition
from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents
from sbnconv._load import refusals, torchvision_models
from sbnconv._load.constructor import Constructor
from sbnconv._load.evidence import Evidence
from sbnconv._load.fitting import Fit, Fitter
from sbnconv._load.libraries import LIBRARIES, find_name, library_model
from sbnconv._load.packages import is_installed
from sbnconv._load.specs import constructors_for
from sbnconv._load.strict import UnloadableWeights
from sbnconv._text import listing

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chooser:
    """What there is to go by.

    Attributes:
        contents: The file.
        found: What the index says of its weights.
        fitter: Builds models for them.
        evidence: Runs those models.
    """

    contents: Contents
    found: Recognition | Part | None
    fitter: Fitter
    evidence: Evidence

    def named(self, spec: str) -> Fit:
        """The model that `--model` names, which may not fit."""
        constructors = constructors_for(spec, self.fitter.record)
        if len(constructors) == 1:
            return self.built_by(constructors[0])
        # A bare name, which both libraries have.
        for candidate in self._candidates():
            for constructor in constructors:
                if constructor.spec == candidate.spec and not self.fitter.overrides:
                    return self.built_by(constructor)
        fits = self.fitter.fit_any(constructors)
        if not fits:
            names = listing((each.spec if each.is_library else each.name for each in constructors), 8)
            raise SbnconvError(
                f"the weights fit nothing that --model {spec} offers ({names}). Name the constructor, as in "
                f"--model {constructors[0].spec}, and pass what it needs with --model-arg NAME=VALUE."
            )
        return self._one_of(fits)

    def built_by(self, constructor: Constructor) -> Fit:
        """The model of one constructor, which may not fit."""
        spec = constructor.spec.partition(".")[0]  # without a tag of timm's
        known = next((each for each in self._candidates() if each.spec == spec), None)
        fit = self.fitter.fit(constructor, known.arguments if known else None)
        if isinstance(self.found, Recognition) and known:
            fit.alternatives = self.found.alternatives_to(spec)
        elif isinstance(self.found, Recognition) and constructor.is_library:
            fit.mismatch = replace(fit.mismatch, fitting_flags=self.found.choices[0].flags)
        return fit

    def recognised(self) -> Fit:
        """The library model that the weights belong to, built and loaded. Raises if that is not clear."""
        if not isinstance(self.found, Recognition):
            if fit := self._recorded():
                return fit
            weights = self.contents.weights
            raise refusals.only_a_part(self.found, weights) if self.found else refusals.unknown(weights)
        fit = self._variant(self.found)
        fit.alternatives = self.found.alternatives_to(fit.candidate.spec)
        if fit.candidate.library == "torchvision" and (
            caveat := torchvision_models.caveat(fit.candidate.name, fit.candidate.arguments)
        ):
            fit.notes.append(caveat)
        if fit.candidate.is_headless:
            fit.notes.append("The weights have no classifier, so the model's output is its pooled features.")
        return fit

    def check_statistics(self, fit: Fit, *, is_assumed: bool) -> None:
        """Let the running statistics testify. They stop an assumed model, and give any other a note."""
        testimony = self.evidence.testimony(fit)
        if testimony.contradiction and is_assumed:
            raise refusals.contradicted(fit.candidate, testimony.contradiction)
        if testimony.contradiction:
            fit.notes.append(
                f"The running statistics contradict {fit.candidate.spec}: {testimony.contradiction}. Check "
                "that this is the model that was trained."
            )
        elif testimony.is_unexplained and is_assumed:
            fit.notes.append(
                f"The running statistics do not confirm {fit.candidate.spec}. They may be stale, or from "
                "very different data, or the trained model may have differed in a way that keys cannot show."
            )

    def _candidates(self) -> list[Candidate]:
        variants = self.found.variants if isinstance(self.found, Recognition) else []
        return [candidate for twins in variants for candidate in twins]

    def _variant(self, found: Recognition) -> Fit:
        usual = self._confirmed(found.variants[0])
        others = [twins[0] for twins in found.variants[1:]]
        if found.is_recorded or not others:
            return usual
        fits = [usual]
        if not found.is_decided:
            fits += map(self._confirmed, found.variants[1:])
        elif self.evidence.has_data:  # These differ in their pooling, which only real data shows.
            with suppress(SbnconvError):
                fits += [self._confirmed(twins) for twins in found.variants[1:]]
        if len(fits) > 1 and (winner := self.evidence.clear_winner(fits)):
            winner.notes.append(_chosen_note(winner, fits))
            return winner
        if not found.is_decided:
            raise refusals.undecided(found.choices, had_data=self.evidence.data is not None)
        names = " or ".join(each.spec for each in others)
        remedy = option("say so with --model", "pass that model in place of the path")
        usual.notes.append(
            f"Took {usual.candidate.spec}, the usual model with these keys. If it is {names}, {remedy}."
        )
        return usual

    def _confirmed(self, twins: Sequence[Candidate]) -> Fit:
        """The first of these that can be built, and that loads the weights strictly."""
        errors = []
        for candidate in sorted(twins, key=lambda each: not is_installed(each.library)):
            if not is_installed(candidate.library):
                message = f"it holds the weights of {candidate}. Run `pip install {candidate.library}`."
                errors.append(SbnconvError(message))
                continue
            try:
                constructor = library_model(candidate.library, candidate.name, self.fitter.record)
                fit = self.fitter.fit(constructor, candidate.arguments)
                fit.mismatch.raise_if_any(f"the installed {candidate.spec}")
            except UnloadableWeights:
                raise
            except SbnconvError as error:
                errors.append(error)
            else:
                return fit
        raise errors[0]

    def _recorded(self) -> Fit | None:
        """A library's model that the file names but the index lacks: a new one, or one without BatchNorm."""
        record = self.fitter.record
        for spelling in record.names[:4]:
            name = spelling.rpartition("/")[2].partition(".")[0]
            for library in filter(is_installed, LIBRARIES):
                try:
                    fit = (
                        self.fitter.fit(library_model(library, name, record))
                        if find_name(library, name)
                        else None
                    )
                except SbnconvError as error:
                    logger.debug("It is not %s's %s: %s", library, name, error)
                    continue
                if fit is not None and not fit.mismatch:
                    return fit
        return None

    def _one_of(self, fits: list[Fit]) -> Fit:
        """Among constructors that all fit. Those that compute the same are one answer."""
        everyone = [fit.candidate.spec for fit in fits]
        recorded = [fit for fit in fits if self.fitter.record.name_for(fit.candidate.name)]
        distinct: list[Fit] = []
        for fit in recorded or fits:
            if not any(self.evidence.compute_the_same(other, fit) for other in distinct):
                distinct.append(fit)
        chosen = distinct[0]
        if len(distinct) > 1:
            winner = self.evidence.clear_winner(distinct)
            if winner is None:
                choices = [fit.candidate for fit in distinct]
                raise refusals.undecided(choices, had_data=self.evidence.data is not None)
            chosen = winner
            chosen.notes.append(_chosen_note(chosen, distinct))
        chosen.alternatives = [spec for spec in everyone if spec != chosen.candidate.spec]
        return chosen


def _chosen_note(winner: Fit, fits: Sequence[Fit]) -> str:
    others = listing(fit.candidate.spec for fit in fits if fit is not winner)
    return f"The running statistics fit {winner.candidate.spec} clearly better than {others}."
