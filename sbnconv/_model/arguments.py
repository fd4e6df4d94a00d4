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
from dataclasses import dataclass

import torch

from sbnconv._caller import option
from sbnconv._checkpoint import MISSING_RANK, Object, copy_tree, entries_of
from sbnconv._errors import SbnconvError
from sbnconv._load.recorded import Settings
from sbnconv._model.constructor import REQUIRED, Arguments, Constructor
from sbnconv._model.libraries import pretrained_settings, timm_arguments
from sbnconv._model.mismatch import FOLDED
from sbnconv._model.model import Model
from sbnconv._model.pickled import materialise, trust_option
from sbnconv._model.recognition import Candidate
from sbnconv._model.recognition.record import Record
from sbnconv._model.solver import CLASSES, ENVIRONMENT, MIN_OVERLAP, Solver, is_same
from sbnconv._model.trust import unreviewed_names
from sbnconv._model.weights import FileWeights
from sbnconv._question import Question, Unknown
from sbnconv._text import listing

_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_MAX_DEPTH = 6
_DOWNLOADS = re.compile(r"(^|_)pretrain(ed)?(_backbone)?$|^(encoder_)?weights(_backbone)?$")
# These change no key and no shape.
_WEIGHTLESS = re.compile(r"drop|inplace|init|stride|pad|dilat|dtype")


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

    def fit(self, solver: Solver) -> Model:
        """Finish a start: give the model that fits, or else the nearest. Raises if none can be built."""
        if solver.first is None:
            raise self._unbuildable(solver)
        model = None if solver.module is None else self._load(solver, solver.given, solver.module)
        if self.may_be_incomplete:
            if model is None:
                raise Question(self._lacking(solver, solver.required, MISSING_RANK))
            flag = option("--model-arg", "model_args=")
            model.mismatch.cause = (
                f"{MISSING_RANK} If they are all there, give the model's sizes with {flag}."
            )
        elif model is None or (model.mismatch and solver.first.overlap >= MIN_OVERLAP):
            model = self._solved(solver, model)
        if not model.mismatch:
            model.unknowns += self._unsettled(solver, model.built_as)
        return model

    def _solved(self, solver: Solver, first: Model | None) -> Model:
        """Vary the numbers until the shapes fit, and ask for what that leaves open."""
        best = solver.solve()
        unsolved = solver.unsolved(best)
        if solver.hidden or solver.rivals:
            choices = " or ".join(f"{name}={value}" for name, value in solver.rivals.items())
            reason = f"The shapes fit {solver.constructor.spec} with {choices}, which may differ."
            unknowns = [Unknown(f"--model-arg {name}", None, reason) for name in solver.rivals]
            names = (
                solver.hidden
                if solver.rivals
                else [n for n in solver.required if n in solver.hidden + unsolved]
            )
            raise Question([*self._lacking(solver, names), *unknowns])
        model = (
            first if first and is_same(best.arguments, solver.given) else self._load(solver, best.arguments)
        )
        mismatch = model.mismatch
        if not mismatch or mismatch.cause not in ("", FOLDED):  # A flag may leave BatchNorm out.
            return model
        rows = {has[:1] if has[1:] == wants[1:] else () for has, wants in mismatch.misshapen.values()}
        if (name := next(filter(CLASSES.search, self.overrides), None)) and len(rows) == 1 and all(rows):
            mismatch.cause = f"If that is the classifier, the weights have {name}={rows.pop()[0]}."
        elif not solver.constructor.is_library:
            return self._with_suspects(solver, model, unsolved)
        return model

    def _with_suspects(self, solver: Solver, model: Model, unsolved: list[str]) -> Model:
        """Name the arguments that could explain a mismatch. A kernel's size, being numbers, is tried."""
        mismatch, arguments = model.mismatch, model.built_as.arguments
        values = {
            name: value
            for name, value in {**solver.defaults, **arguments}.items()
            if name not in self.overrides and not (ENVIRONMENT.search(name) or _WEIGHTLESS.search(name))
        }
        reason = f"The weights do not fit {model.built_as}: {mismatch.summary}. {mismatch.cause}".strip()
        kernels = {(has[2:], wants[2:]) for has, wants in mismatch.misshapen.values() if has[2:] != wants[2:]}
        for saved, built in kernels if len(kernels) == 1 else ():
            for name in [name for name, value in values.items() if is_same(value, built)] or unsolved:
                with suppress(SbnconvError):
                    if not (other := self._load(solver, {**arguments, name: saved})).mismatch:
                        other.unknowns = [Unknown(f"--model-arg {name}", repr(saved), reason)]
                        return other
        flags = [name for name, value in values.items() if isinstance(value, bool)]
        others = [name for name, value in values.items() if not isinstance(value, int | float)]
        if mismatch.missing or mismatch.unexpected:
            # `use_se` explains keys with `se` in them.
            words = set(re.findall(r"[a-z]{2,}", " ".join([*mismatch.missing, *mismatch.unexpected]).lower()))
            names = [name for name in flags if words & set(name.lower().split("_"))] or flags + others
        else:
            names = unsolved + others or flags
        if names:
            used = listing((f"{name}={_shown(values.get(name))}" for name in names), 12)
            mismatch.cause = (
                f"It was built with {used}, which {option('--model-arg', 'model_args=')} can change."
            )
            proposal = str(not values[names[0]]) if len(names) == 1 and names[0] in flags else None
            reason += f" It was built with {used}."
            mismatch.suspects = [Unknown(f"--model-arg {name}", proposal, reason) for name in names]
        return model

    def _load(self, solver: Solver, arguments: Arguments, module: torch.nn.Module | None = None) -> Model:
        model = self.weights.load_into(solver.constructor.build(arguments) if module is None else module)
        model.built_as = Candidate(solver.constructor.spec, arguments)
        return model

    def _unbuildable(self, solver: Solver) -> SbnconvError:
        """Ask for the arguments whose lack may be why the constructor failed."""
        if solver.hidden:
            return Question(self._lacking(solver, solver.hidden))
        values = {**solver.defaults, **solver.given}
        unset = [name for name, value in values.items() if value is None and not ENVIRONMENT.search(name)]
        if unset and "NoneType" in str(solver.failure) and not solver.constructor.is_library:
            return Question(self._lacking(solver, unset, "Its default, None, fails."))
        flag = option("--model-arg NAME=VALUE", "model_args=")
        return SbnconvError(f"{solver.failure} Arguments go in as {flag}.")

    def _lacking(self, solver: Solver, names: Iterable[str], why: str = "") -> list[Unknown]:
        """Ask for arguments that have no usable default. A script's setting may propose one."""
        unknowns = []
        for name in names:
            reason = (
                f"{solver.constructor.spec} needs it. {why or 'The weights do not show it.'} For a value "
                "that cannot be typed, name a function that builds the model."
            )
            proposal = None
            if name in self.record.settings:
                try:
                    proposal = _as_literal(self._value(self.record.settings[name]))
                    reason += " The checkpoint has a setting of this name."
                except _NeedsCode:
                    reason += f" The checkpoint's can be read only with {trust_option()}."
            unknowns.append(Unknown(f"--model-arg {name}", proposal, reason))
        return unknowns

    def _unsettled(self, solver: Solver, built_as: Candidate) -> list[Unknown]:
        """Ask about each default that the file, or the library's pretrained weights, contradict."""
        constructor = solver.constructor
        unknowns = pretrained_settings(built_as)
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
            if name in built_as.arguments or ENVIRONMENT.search(name):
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


def _as_literal(value: object) -> str | None:
    """Spell a value as `--model-arg` takes it, if that can be done."""
    with suppress(ValueError, SyntaxError):
        ast.literal_eval(repr(value))
        return repr(value)
    return None


def _shown(value: object) -> str:
    return value.__name__ if isinstance(value, type) else reprlib.repr(value)
