"""Chooses the model for a set of weights: the one that is named, or else one to propose."""

import ast
from collections.abc import Iterable, Mapping, Sequence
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
        results: dict[Solver, Fit | Question] = {}
        for solver in self._outermost(code):
            try:
                results[solver] = self.fitter.fit(solver)
            except Question as question:
                results[solver] = question
        if fits := {
            k: fit for k, fit in results.items() if isinstance(fit, Fit) and not fit.loading.mismatch
        }:
            # A class that lacks an argument may be the model too.
            rivals = [k for k, each in results.items() if isinstance(each, Question) and k.has_the_keys]
            return self._one_of(code, fits, rivals)
        if not results:
            classes = listing((each.name for each in code.constructors if not code.is_helper(each.name)), 8)
            problem = f"The keys are not those of {classes}." if classes else "It has no module class."
            raise self._choice(code, code.functions(), problem)
        solver, failure = next(iter(results.items()))
        lacking = failure.suspects if isinstance(failure, Fit) else failure.unknowns
        name = solver.constructor.name
        # A function that needs no arguments itself passes whatever the class lacks.
        functions = {
            k: v for k, v in code.functions(name).items() if len(v.args.args) == len(v.args.defaults)
        }
        if lacking and functions:
            names = listing((each.option.partition(" ")[2] for each in lacking), 8)
            raise self._choice(code, functions, f"Its class {name} fits only with the right {names}.")
        if isinstance(failure, Question):
            raise failure
        return failure

    def _outermost(self, code: OwnCode) -> list[Solver]:
        """Build each class once, and keep those that may be the whole model, the nearest first.

        A class that the file holds under a prefix counts only if its wrapper is not among them.
        """
        weights, given = self.fitter.weights, self.fitter.overrides
        children = [key.partition(".")[0] for key in weights.keys]
        ranked, unbuilt, is_explained = [], [], False
        for constructor in [each for each in code.constructors if each.accepts(given)] or code.constructors:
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
            return sorted(unbuilt, key=lambda solver: code.is_helper(solver.constructor.name))
        return [solver for depth, _, solver in ranked if depth == ranked[0][0]]

    def _one_of(self, code: OwnCode, fits: dict[Solver, Fit], rivals: list[Solver]) -> Fit:
        """Choose among classes that fit. Unless one alone does, and plainly so, that is a proposal."""
        names = self.fitter.record.own_names
        fits = {solver: fit for solver, fit in fits.items() if spelling_of(fit.candidate.name, names)} or fits
        solver, fit = min(fits.items(), key=lambda each: len(each[1].candidate.arguments))
        fit.alternatives = [other.constructor.spec for other in (*fits, *rivals) if other is not solver]
        doubts = []
        if fit.alternatives:
            doubts.append(f"The weights also fit {listing(fit.alternatives, 8)}.")
        if others := code.other_builds(solver, fit):
            doubts.append(f"{code.source} also builds it as {listing(others)}, which weights do not show.")
        if fit.loading.wrapper:
            doubts.append(wrapper_reason(fit.loading.wrapper))
        if doubts:
            reason = " ".join(doubts) + _offer(code, code.functions(fit.candidate.name))
            fit.unknowns.insert(0, Unknown("--model", fit.candidate.spec, reason))
        return fit

    def _choice(self, code: OwnCode, functions: Mapping[str, ast.FunctionDef], problem: str) -> Question:
        """Ask what builds the model. Propose the only function, or the one named like the file."""
        names = [*self.fitter.record.names, self.contents.path.name]
        named = [name for name in functions if spelling_of(name, names)] or list(functions)
        is_plain = len(named) == 1 and only_builds(functions[named[0]])
        offer = _offer(code, functions) or f" Name what builds the model, as in {code.source}:NAME."
        reason = f"{code.source} does not show which model it is. {problem}{offer}"
        return Question([Unknown("--model", f"{code.source}:{named[0]}" if is_plain else None, reason)])


def _offer(code: OwnCode, functions: Iterable[str]) -> str:
    specs = [f"{code.source}:{name}" for name in functions]
    return f" A function is called only if you name it: {listing(specs, 12)}." if specs else ""


def _has_forward(cls: object) -> bool:
    """A Lightning module may only train the network that it holds."""
    home = getattr(getattr(cls, "forward", torch.nn.Module.forward), "__module__", "")
    return not home.startswith(("torch.nn.modules.module", "lightning.", "pytorch_lightning."))
