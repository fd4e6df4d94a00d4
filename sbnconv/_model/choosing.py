"""Chooses the model for a set of weights: the one that is named, or else one to propose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents
from sbnconv._model import nearest
from sbnconv._model.arguments import Fit, Fitter
from sbnconv._model.constructor import Constructor
from sbnconv._model.libraries import library_model
from sbnconv._model.own_code import OwnCode, only_builds, resolve, with_name
from sbnconv._model.recognition import Part, Recognition
from sbnconv._model.recognition.candidates import wrapper_reason
from sbnconv._model.recognition.record import spelling_of
from sbnconv._model.solver import MIN_OVERLAP, Solver
from sbnconv._question import Question, Unknown
from sbnconv._text import listing
from sbnconv._user_code import is_installed

_MAX_RECORDED_NAMES = 4


@dataclass(frozen=True)
class Chooser:
    """Finds the constructor for the weights in `contents`, of which the index says `found`."""

    contents: Contents
    found: Recognition | Part | None
    fitter: Fitter

    def named(self, spec: str) -> Fit:
        """Build the model that `--model` names, which may not fit."""
        meant = resolve(spec, self.fitter.record)
        return self._in_own_code(meant) if isinstance(meant, OwnCode) else self._first_to_fit(meant)

    def recognised(self, *, is_accepted: bool) -> Fit:
        """Build the library model that the file names, or that its keys propose.

        Args:
            is_accepted: The user has said `--model auto`, so only common look-alikes are asked about.
        """
        found, record = self.found, self.fitter.record
        if not isinstance(found, Recognition):
            # The index lacks models without BatchNorm, and those that are newer than it.
            for name in record.own_names[:_MAX_RECORDED_NAMES]:
                for constructor in with_name(name.rpartition("/")[2].partition(".")[0], record):
                    fit = self._fit(constructor)
                    if not (fit.loading.mismatch or fit.loading.wrapper):
                        return fit
            raise nearest.question(self.contents, found)
        twins = [each for each in found.variants[0] if is_installed(each.library)]
        if not twins:
            first = found.variants[0][0]
            raise SbnconvError(f"it holds the weights of {first}. Run `pip install {first.library}`.")
        fit = self._fit(library_model(twins[0].library, twins[0].name, record))
        if not (is_accepted and found.is_decided):
            fit.unknowns[:0] = replace(found, variants=[twins, *found.variants[1:]]).unknowns
        return fit

    def _fit(self, constructor: Constructor) -> Fit:
        found = self.found
        spec = constructor.spec.partition(".")[0]  # without a tag of timm's
        variants = found.variants if isinstance(found, Recognition) else []
        known = next((each for twins in variants for each in twins if each.spec == spec), None)
        fit = self.fitter.fit(self.fitter.start(constructor, known.arguments if known else None))
        if isinstance(found, Recognition) and known:
            fit.alternatives = found.alternatives_to(spec)
        elif isinstance(found, Recognition) and constructor.is_library and not fit.loading.mismatch.cause:
            fit.explain(f"Their keys and shapes are those of {found.choices[0].flags}.")
        return fit

    def _first_to_fit(self, constructors: Sequence[Constructor]) -> Fit:
        """Take one of the libraries that have a name: the recognised one, or else the first that fits."""
        order = self.found.alternatives_to("") if isinstance(self.found, Recognition) else []
        recognised = [each for spec in order for each in constructors if each.spec == spec]
        fits = []
        for constructor in recognised or constructors:
            fits.append(self._fit(constructor))
            if not fits[-1].loading.mismatch:
                return fits[-1]
        return min(fits, key=lambda fit: len(fit.loading.mismatch.keys))

    def _in_own_code(self, code: OwnCode) -> Fit:
        """Take the class whose keys are those of the whole file. Functions are only ever offered."""
        fits: list[tuple[Constructor, Fit]] = []
        failures: list[tuple[Constructor, Fit | Question]] = []
        for solver in self._outermost(code):
            try:
                fit = self.fitter.fit(solver)
            except Question as question:
                failures.append((solver.constructor, question))
                continue
            (failures if fit.loading.mismatch else fits).append((solver.constructor, fit))
        if fits:
            return self._one_of(code, fits)
        if not failures:
            raise self._choice(code, "has no module class whose keys are those of the weights.")
        constructor, failure = failures[0]
        lacking = failure.suspects if isinstance(failure, Fit) else failure.unknowns
        if lacking and code.functions:  # One of them probably passes what is lacking.
            names = listing((each.option.partition(" ")[2] for each in lacking), 8)
            raise self._choice(
                code, f"has the class {constructor.name}, which fits only with the right {names}."
            )
        if isinstance(failure, Question):
            raise failure
        return failure

    def _outermost(self, code: OwnCode) -> list[Solver]:
        """Build each class once, and keep those that may be the whole model, the nearest first.

        A class that the file holds under a prefix counts only if its wrapper is not among them.
        """
        weights = self.fitter.weights
        children = [key.partition(".")[0] for key in weights.keys]
        ranked, unbuilt, is_explained = [], [], False
        for constructor in code.constructors:
            solver = self.fitter.start(constructor)
            first = solver.first
            if first is not None and first.overlap >= MIN_OVERLAP and _has_forward(solver.kind):
                ranked.append((len(weights.prefix_for(first.shapes)), first.distance, solver))
                is_explained |= first.overlap > 0.9 and not ranked[-1][0]
            elif (
                solver.module is None
                and _has_forward(constructor.call)
                and code.assigns(constructor, children)
            ):
                unbuilt.append(solver)
        ranked.sort(key=lambda each: each[:2])
        if unbuilt and not is_explained:
            return sorted(unbuilt, key=lambda solver: code.is_helper(solver.constructor))
        return [solver for depth, _, solver in ranked if depth == ranked[0][0]]

    def _one_of(self, code: OwnCode, fits: list[tuple[Constructor, Fit]]) -> Fit:
        """Choose among classes that fit. Unless one alone does, and plainly so, that is a proposal."""
        record = self.fitter.record
        fits = [each for each in fits if spelling_of(each[0].name, record.own_names)] or fits
        constructor, fit = min(fits, key=lambda each: len(each[1].candidate.arguments))
        fit.alternatives = [each.spec for each, _ in fits if each is not constructor]
        doubts = []
        if fit.alternatives:
            doubts.append(f"The weights also fit {listing(fit.alternatives, 8)}.")
        if others := code.other_builds(constructor, fit.candidate.arguments, fit.module):
            doubts.append(f"{code.source} also builds it as {listing(others)}, which weights do not show.")
        if fit.loading.wrapper:
            doubts.append(wrapper_reason(fit.loading.wrapper))
        if doubts:
            fit.unknowns.insert(0, Unknown("--model", constructor.spec, " ".join(doubts) + _offered(code)))
        return fit

    def _choice(self, code: OwnCode, problem: str) -> Question:
        """Ask what builds the model. Propose the only function, or the one named like the file."""
        names = [*self.fitter.record.names, self.contents.path.name]
        named = [name for name in code.functions if spelling_of(name, names)] or list(code.functions)
        classes = [each for each in code.constructors if not code.is_helper(each)]
        proposal = None
        if len(named) == 1 and only_builds(code.functions[named[0]]):
            proposal = f"{code.source}:{named[0]}"
        offer = _offered(code) or f" Name what builds the model, as in {code.source}:NAME."
        if classes and not code.functions:
            offer += f" Its classes are {listing((each.name for each in classes), 8)}."
        return Question([Unknown("--model", proposal, f"{code.source} {problem}{offer}")])


def _offered(code: OwnCode) -> str:
    specs = [f"{code.source}:{name}" for name in code.functions]
    return f" A function is called only if you name it: {listing(specs, 12)}." if specs else ""


def _has_forward(cls: object) -> bool:
    """A Lightning module may only train the network that it holds."""
    home = getattr(getattr(cls, "forward", torch.nn.Module.forward), "__module__", "")
    return not home.startswith(("torch.nn.modules.module", "lightning.", "pytorch_lightning."))
