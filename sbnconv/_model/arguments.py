"""Decides a constructor's arguments, builds the model and loads the weights.

An argument comes from the user, from the shapes of the weights, from the record of the model's own library,
or from its default. Where none of those settles it, it is asked for.
"""

import ast
import enum
import re
import reprlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from sbnconv._caller import option
from sbnconv._checkpoint import MISSING_RANK, Object, copy_tree, entries_of
from sbnconv._errors import SbnconvError
from sbnconv._load.recorded import Settings
from sbnconv._model.constructor import REQUIRED, Arguments, Constructor
from sbnconv._model.libraries import pretrained_settings, timm_arguments
from sbnconv._model.pickled import materialise, trust_option
from sbnconv._model.recognition import Candidate
from sbnconv._model.recognition.record import Record
from sbnconv._model.solver import CLASSES, ENVIRONMENT, MIN_OVERLAP, Solver, Trial, is_same
from sbnconv._model.trust import unreviewed_names
from sbnconv._model.weights import FileWeights, Loading
from sbnconv._question import Question, Unknown
from sbnconv._text import listing

_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_MAX_DEPTH = 6
_DOWNLOADS = re.compile(r"(^|_)pretrain(ed)?(_backbone)?$|^(encoder_)?weights(_backbone)?$")
# These change no key and no shape.
_WEIGHTLESS = re.compile(r"drop|inplace|init|stride|pad|dilat|dtype")


@dataclass
class Fit:
    """A model that was given the weights.

    Attributes:
        module: The model.
        candidate: How it was built.
        loading: What came of loading it.
        unknowns: What it was built without knowing.
        suspects: If the weights do not fit, the arguments that could be the cause.
        alternatives: Other models with the same keys and shapes.
    """

    module: torch.nn.Module
    candidate: Candidate
    loading: Loading
    unknowns: list[Unknown] = field(default_factory=list)
    suspects: list[Unknown] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)

    def explain(self, cause: str) -> None:
        self.loading = replace(self.loading, mismatch=replace(self.loading.mismatch, cause=cause))


class _NeedsCode(Exception):
    """Making a recorded value would import and run what the file names."""


@dataclass(frozen=True)
class Fitter:
    """One set of weights, and all that is known about the arguments of its model.

    Attributes:
        weights: They decide any number that shows in a shape.
        record: What the file says.
        overrides: `--model-arg`, which counts for more than either.
        trust: Whether a recorded argument may import and run code.
        may_be_incomplete: The weights may lack a rank's share, so their shapes decide nothing.
    """

    weights: FileWeights
    record: Record
    overrides: Arguments
    trust: bool
    may_be_incomplete: bool

    def start(self, constructor: Constructor, known: Arguments | None = None) -> Solver:
        """Build the model once, from what is known before any shape is looked at."""
        given: dict[str, object] = {}
        for name, node in self._library_record(constructor).items():
            with suppress(_NeedsCode):  # `_unsettled` asks for it.
                value = self._value(node)
                if constructor.is_library or not is_same(value, constructor.defaults.get(name, REQUIRED)):
                    given[name] = value
        given |= known or {}
        values = {**constructor.defaults, **given}
        if values.get("device") is REQUIRED or "cuda" in str(values.get("device")):
            given["device"] = "cpu"
        given |= _without_downloads(values)
        return Solver(constructor, self.weights, {**given, **self.overrides}, self.overrides)

    def fit(self, solver: Solver) -> Fit:
        """Finish a start: give the model that fits, or else the nearest. Raises if none can be built."""
        constructor, first = solver.constructor, solver.first
        if first is None:
            raise self._unbuildable(solver)
        fit = None if solver.module is None else self._load(constructor, solver.given, solver.module)
        if self.may_be_incomplete:
            if fit is None:
                raise Question(self._lacking(solver, constructor.required(solver.given), MISSING_RANK))
            fit.explain(MISSING_RANK)
        elif fit is None or (fit.loading.mismatch and first.overlap >= MIN_OVERLAP):
            fit = self._solved(solver, fit)
        if not fit.loading.mismatch:
            fit.unknowns = self._unsettled(solver, fit)
        return fit

    def _solved(self, solver: Solver, asked: Fit | None) -> Fit:
        """Vary the numbers until the shapes fit, and ask for what that leaves open."""
        constructor, best = solver.constructor, solver.solve()
        unsolved = solver.unsolved(best)
        if solver.hidden:
            required = constructor.required(solver.given)
            names = [name for name in required if name in solver.hidden or name in unsolved]
            raise Question(self._lacking(solver, names, kernel=_kernel_of(best)))
        is_as_asked = asked is not None and is_same(dict(best.arguments), dict(solver.given))
        fit = asked if asked is not None and is_as_asked else self._load(constructor, best.arguments)
        mismatch = fit.loading.mismatch
        if not mismatch or mismatch.cause:
            return fit
        rows = {has[:1] if has[1:] == wants[1:] else () for has, wants in mismatch.misshapen.values()}
        if (name := next(filter(CLASSES.search, self.overrides), None)) and len(rows) == 1 and all(rows):
            fit.explain(f"If that is the classifier, the weights have {name}={rows.pop()[0]}.")
        elif not constructor.is_library:
            return self._with_suspects(solver, fit, best, unsolved)
        return fit

    def _with_suspects(self, solver: Solver, fit: Fit, best: Trial, unsolved: list[str]) -> Fit:
        """Name the arguments that could explain a mismatch. A kernel's size, being numbers, is tried."""
        mismatch = fit.loading.mismatch
        values = {
            name: value
            for name, value in {**solver.defaults, **best.arguments}.items()
            if name not in self.overrides and not (ENVIRONMENT.search(name) or _WEIGHTLESS.search(name))
        }
        reason = f"The weights do not fit {fit.candidate}: {mismatch.summary}."
        if kernel := _kernel_of(best):
            saved, built = kernel
            names = [name for name, value in values.items() if is_same(value, built)] or unsolved
            if len(names) == 1:
                with suppress(SbnconvError):
                    other = self._load(solver.constructor, {**best.arguments, names[0]: saved})
                    if not other.loading.mismatch:
                        other.unknowns = [Unknown(f"--model-arg {names[0]}", repr(saved), reason)]
                        return other
        flags = [name for name, value in values.items() if isinstance(value, bool)]
        others = [name for name, value in values.items() if not isinstance(value, int | float)]
        if mismatch.missing or mismatch.unexpected:
            # `use_se` explains keys with `se` in them.
            words = set(re.findall(r"[a-z]{2,}", " ".join([*mismatch.missing, *mismatch.unexpected]).lower()))
            names = [name for name in flags if words & set(name.lower().split("_"))] or flags + others
        else:
            names = unsolved + others or flags
        reason += (
            f" It was built with {listing((f'{name}={_shown(values.get(name))}' for name in names), 12)}."
        )
        proposal = str(not values[names[0]]) if len(names) == 1 and names[0] in flags else None
        fit.suspects = [Unknown(f"--model-arg {name}", proposal, reason) for name in names]
        if names:
            flag = option("--model-arg", "model_args=")
            fit.explain(f"Of its arguments, {listing(names, 8)} could matter. Set them with {flag}.")
        return fit

    def _load(
        self, constructor: Constructor, arguments: Arguments, module: torch.nn.Module | None = None
    ) -> Fit:
        module = constructor.build(arguments) if module is None else module
        return Fit(module, Candidate(constructor.spec, arguments), self.weights.load_into(module))

    def _unbuildable(self, solver: Solver) -> SbnconvError:
        """Ask for the arguments whose lack may be why the constructor failed."""
        if solver.hidden:
            return Question(self._lacking(solver, solver.hidden))
        values = {**solver.defaults, **solver.given}
        unset = [name for name, value in values.items() if value is None and not ENVIRONMENT.search(name)]
        if unset and "NoneType" in str(solver.failure) and not solver.constructor.is_library:
            return Question(self._lacking(solver, unset, "It fails without it."))
        flag = option("--model-arg NAME=VALUE", "model_args=")
        return SbnconvError(f"{solver.failure} Arguments go in as {flag}.")

    def _lacking(
        self, solver: Solver, names: Iterable[str], why: str = "", kernel: tuple[object, object] | None = None
    ) -> list[Unknown]:
        """Ask for arguments that have no usable default. A script's setting may propose one."""
        unknowns = []
        for name in names:
            reason = f"{solver.constructor.spec} needs it. {why or 'The weights do not show it.'}"
            proposal = repr(kernel[0]) if kernel and "kernel" in name else None
            if name in self.record.settings:
                try:
                    proposal = _as_literal(self._value(self.record.settings[name]))
                    reason += " The checkpoint has a setting of this name."
                except _NeedsCode:
                    reason += f" The checkpoint's can be read only with {trust_option()}."
            unknowns.append(Unknown(f"--model-arg {name}", proposal, reason))
        return unknowns

    def _unsettled(self, solver: Solver, fit: Fit) -> list[Unknown]:
        """Ask about each default that the file, or the library's pretrained weights, contradict."""
        constructor = solver.constructor
        unknowns = [*fit.unknowns, *pretrained_settings(fit.candidate)]
        recorded = self._library_record(constructor)
        for name, off in _without_downloads({**constructor.defaults, **recorded}).items():
            reason = (
                f"{constructor.spec} would fetch weights that the file's then replace. Leaving that out is "
                "right unless the argument also changes what the model computes."
            )
            if name not in self.overrides:
                unknowns.append(Unknown(f"--model-arg {name}", repr(off), reason))
        settings = {name: node for name, node in self.record.settings.items() if name in solver.defaults}
        for name, node in {**settings, **recorded}.items():
            if name in fit.candidate.arguments or ENVIRONMENT.search(name):
                continue
            default = solver.defaults.get(name)
            try:
                if is_same(value := self._value(node), default) or name in recorded or solver.shows(name):
                    continue
                reason = (
                    f"The checkpoint has the setting {name}={_shown(value)}, which may or may not be the "
                    f"model's. The default of {constructor.spec} is {_shown(default)}."
                )
            except _NeedsCode:
                reason = f"The checkpoint records a value that can be read only with {trust_option()}."
            unknowns.append(Unknown(f"--model-arg {name}", None, reason))
        return unknowns

    def _library_record(self, constructor: Constructor) -> Arguments:
        """Take the arguments that the constructor's own library has recorded, as nodes of the tree."""
        record = self.record
        if constructor.is_library:
            return timm_arguments(constructor, record)
        if hasattr(constructor.call, "save_hyperparameters"):  # a Lightning module
            if record.hyper_parameters_name in constructor.defaults:
                return {str(record.hyper_parameters_name): record.hyper_parameters}
            nodes = record.hyper_parameters
        else:  # Hugging Face's PyTorchModelHubMixin writes a class's arguments as its config.
            nodes = record.config if hasattr(constructor.call, "_hub_mixin_init_parameters") else {}
        return {name: node for name, node in nodes.items() if name[0] != "_" and constructor.accepts([name])}

    def _value(self, node: object, depth: int = _MAX_DEPTH) -> object:
        """Make the real value of a node of the tree."""
        if node is None or isinstance(node, str | int | float):
            return node
        is_namespace = isinstance(node, Object) and node.class_name in _NAMESPACES
        entries = node.attributes if isinstance(node, Object) and is_namespace else entries_of(node)
        if entries is not None and depth:
            values = {}
            for key, value in entries.items():
                # A Path among a script's settings is harmless to leave out.
                if not (isinstance(value, Object) and value.class_name.startswith("pathlib.")):
                    values[key] = self._value(value, depth - 1)
            return Settings(values) if is_namespace else values
        if unreviewed_names(node, {}) and not self.trust:
            raise _NeedsCode
        try:
            return materialise(copy_tree(node))
        except Exception as error:  # The file's own code can raise anything.
            raise _NeedsCode from error


def _without_downloads(arguments: Arguments) -> dict[str, object]:
    """Turn off each argument that is set to fetch pretrained weights."""
    return {
        name: False if value is True else None
        for name, value in arguments.items()
        if _DOWNLOADS.search(name) and (value is True or isinstance(value, str | enum.Enum))
    }


def _kernel_of(trial: Trial) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Give the file's kernel size and the model's, if they differ in just one way."""
    sizes = {(has[2:], wants[2:]) for has, wants in trial.mismatch.misshapen.values() if has[2:] != wants[2:]}
    return sizes.pop() if len(sizes) == 1 else None


def _as_literal(value: object) -> str | None:
    """Spell a value as `--model-arg` takes it, if that can be done."""
    with suppress(ValueError, SyntaxError):
        ast.literal_eval(repr(value))
        return repr(value)
    return None


def _shown(value: object) -> str:
    return value.__name__ if isinstance(value, type) else reprlib.repr(value)
