"""Builds a constructor's model with the arguments that suit the weights, and loads them."""

import json
import logging
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from sbnconv._architectures import Candidate, Record
from sbnconv._errors import SbnconvError
from sbnconv._load.constructor import Arguments, Constructor, shapes_in
from sbnconv._load.input_config import InputConfig, input_config
from sbnconv._load.mismatch import Mismatch
from sbnconv._load.recorded import DOWNLOADS, recorded_arguments
from sbnconv._load.solving import Solver
from sbnconv._load.state_dict import FileWeights
from sbnconv._load.strict import UnloadableWeights
from sbnconv._load_options import CONFIG
from sbnconv._report import Architecture
from sbnconv._text import listing

logger = logging.getLogger(__name__)

# A constructor whose model has fewer of the file's keys is one of its parts, or has nothing to do with it.
_LEAST_OVERLAP = 0.3


@dataclass
class Fit:
    """A model that was given the weights. Unless `mismatch` is empty, it is of no further use.

    Attributes:
        module: The model.
        candidate: How it was built.
        mismatch: What did not fit.
        file_keys: The key in the file of each tensor, by the model's key.
        notes: Sentences for the report.
        alternatives: Other models with the same keys and shapes.
    """

    module: torch.nn.Module
    candidate: Candidate
    mismatch: Mismatch
    file_keys: dict[str, str]
    notes: list[str] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)

    @property
    def architecture(self) -> Architecture:
        arguments = {name: _as_json(value) for name, value in self.candidate.arguments.items()}
        return Architecture(self.candidate.spec, arguments, self.alternatives)

    @property
    def input(self) -> InputConfig:
        return input_config(self.module, self.candidate)


@dataclass(frozen=True)
class Fitter:
    """One set of weights, and all that is known about the arguments of its model.

    Attributes:
        weights: They decide any argument that shows in a shape.
        record: What the file says. It decides the others.
        overrides: `--model-arg`, which counts for more than either.
        trust: Whether a recorded argument may import and run code.
    """

    weights: FileWeights
    record: Record
    overrides: Arguments
    trust: bool

    def fit_as_given(self, constructor: Constructor, arguments: Arguments) -> Fit:
        # A library's model loads every parameter or fails, so they need no first values.
        module = constructor.build(arguments, blank=constructor.is_library)
        mismatch, notes, file_keys = self.weights.load_into(module)
        return Fit(module, Candidate(constructor.spec, arguments), mismatch, file_keys, notes)

    def fit(self, constructor: Constructor, known: Arguments | None = None) -> Fit:
        """The model that fits, or else the one that was asked for.

        Args:
            constructor: What to build.
            known: Arguments that need no working out, such as those from the index.
        """
        fixed = {**(known or {}), **self.overrides}
        recorded, unread = recorded_arguments(constructor, self.record, trust=self.trust)
        recorded = {name: value for name, value in recorded.items() if name not in fixed}
        unread = [name for name in unread if name not in fixed]
        try:
            fit = self._fit_with_record(constructor, recorded, fixed)
        except SbnconvError as error:
            if unread:
                error.args = (f"{error} {_unread_note(unread)}",)
            raise
        if unread:
            fit.notes.append(_unread_note(unread))
        return fit

    def _fit_with_record(self, constructor: Constructor, recorded: Arguments, fixed: Arguments) -> Fit:
        """A script's setting may share its name with a parameter, and mean something else."""
        if not recorded:
            return self._noted(constructor, recorded, fixed)
        fit = None
        try:
            fit = self._noted(constructor, recorded, fixed)
        except SbnconvError as error:
            failure = error
        if fit is not None and not fit.mismatch:
            return fit
        with suppress(SbnconvError):
            plain = self._noted(constructor, {}, fixed)
            if not plain.mismatch:
                plain.notes.append(
                    f"Left out the recorded {_spelt(recorded)}: the weights load only without."
                )
                return plain
        if fit is None:
            failure.args = (f"{failure} It was given the recorded {_spelt(recorded)}.",)
            raise failure
        return fit

    def _noted(self, constructor: Constructor, recorded: Arguments, fixed: Arguments) -> Fit:
        """With notes on where its arguments came from."""
        start = {**recorded, **fixed}
        fit = self._fit_from(constructor, start)
        taken, solved = {}, []
        for name, value in fit.candidate.arguments.items():
            if name not in start or start[name] is not value:
                solved.append(name)
            elif name in recorded:
                taken[name] = value
        if taken:
            fit.notes.append(
                f"Took {_spelt(taken)} from what the checkpoint, or the {CONFIG} beside it, records. "
                "--model-arg overrides that."
            )
        if solved:
            fit.notes.append(f"Worked out {listing(solved, 8)} from the shapes of the weights.")
        return fit

    def _fit_from(self, constructor: Constructor, start: Arguments) -> Fit:
        asked = None if constructor.required(start) else self.fit_as_given(constructor, start)
        if asked is not None and not asked.mismatch:
            return asked
        solver = Solver(constructor, self.weights, start, self.overrides.keys())
        solved = solver.solve() if solver.first and solver.first.overlap >= _LEAST_OVERLAP else None
        if solved is not None and solved.items() != start.items():
            fit = self.fit_as_given(constructor, solved)
            if not fit.mismatch or asked is None:
                return fit
        return asked or self.fit_as_given(constructor, start)

    def fit_any(self, constructors: Sequence[Constructor]) -> list[Fit]:
        """All that fit, the plainest first. If none does, the one that comes nearest."""
        near = []
        for constructor in constructors:
            # Nobody asked for this one by name, so it must not fetch anything.
            offline = {name: False for name in DOWNLOADS if constructor.defaults.get(name) is True}
            recorded, _ = recorded_arguments(constructor, self.record, trust=self.trust)
            start = {**recorded, **offline, **self.overrides}
            if trial := Solver(constructor, self.weights, start, ()).first:
                near.append((trial, constructor, offline))
        near.sort(key=lambda each: each[0].distance)
        fits: list[Fit] = []
        failures: list[Fit | SbnconvError] = []
        for trial, constructor, offline in near:
            is_unrelated = trial.overlap < _LEAST_OVERLAP and not constructor.is_library
            if is_unrelated or (fits and trial.wrong_keys and not constructor.defaults):
                continue
            try:
                fit = self.fit(constructor, offline)
            except UnloadableWeights:
                raise
            except SbnconvError as error:
                failures.append(error)
            else:
                if not fit.mismatch:
                    fits.append(fit)
                elif not failures:
                    failures.append(fit)
        if fits:
            return self._plainest(fits)
        if not failures:
            return []
        if isinstance(failures[0], SbnconvError):
            raise failures[0]
        return [failures[0]]

    def _plainest(self, fits: list[Fit]) -> list[Fit]:
        """Those that can run and that take the keys as they are, if any do."""
        fits = [fit for fit in fits if _has_forward(fit.module)] or fits
        lengths = [len(self.weights.prefix_for(shapes_in(fit.module))) for fit in fits]
        fits = [fit for fit, length in zip(fits, lengths, strict=True) if length == min(lengths)]
        return sorted(fits, key=lambda fit: len(fit.candidate.arguments))


def _has_forward(module: torch.nn.Module) -> bool:
    """A Lightning module may only train the network that it holds."""
    home = getattr(type(module).forward, "__module__", "")
    return not home.startswith(("torch.nn.modules.module", "lightning.", "pytorch_lightning."))


def _spelt(arguments: Arguments) -> str:
    return listing((f"{name}={reprlib.repr(value)}" for name, value in arguments.items()), 8)


def _unread_note(names: list[str]) -> str:
    return (
        f"The checkpoint records {listing(names)}, which cannot be read without running its code. "
        "Pass --trust, or --model-arg."
    )


def _as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return repr(value)
