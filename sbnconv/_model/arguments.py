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
# In place of a recorded value whose making would import and run what the file names.
_NEEDS_TRUST = object()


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
        recorded = {name: self._value(node) for name, node in self._library_record(constructor).items()}
        given = {
            name: value
            for name, value in recorded.items()
            if value is not _NEEDS_TRUST
            and (constructor.is_library or not is_same(value, constructor.defaults.get(name, REQUIRED)))
        } | dict(known or {})
        values = {**constructor.defaults, **given}
        if values.get("device") is REQUIRED or "cuda" in str(values.get("device")):
            given["device"] = "cpu"
        given |= _without_downloads(values)
        return Solver(constructor, self.weights, {**given, **self.overrides}, self.overrides)

    def fit(self, solver: Solver) -> Model:
        """Finish a start: give the model that fits, or else the nearest. Raises if none can be built."""
        if solver.first is None:
            raise self._unbuildable(solver)
        if self.may_be_incomplete and solver.required:
            raise Question(self._lacking(solver, solver.required, MISSING_RANK))
        model = None if solver.required else self._load(solver, solver.given)
        may_vary = solver.first.overlap >= MIN_OVERLAP and not self.may_be_incomplete
        if model is None or (model.mismatch and may_vary):
            model = self._solved(solver)
        elif self.may_be_incomplete:
            model.mismatch.cause = f"{MISSING_RANK} If they are all there, give the sizes with {_flag()}."
        model.unknowns += self._unsettled(solver, model.built_as)
        return model

    def _solved(self, solver: Solver) -> Model:
        """Vary the numbers until the shapes fit, and ask for what that leaves open."""
        hidden = solver.unseen(solver.required)
        best = solver.solve(hidden)
        unsolved = solver.unsolved(best)
        if hidden or solver.rivals:
            choices = " or ".join(f"{name}={value}" for name, value in solver.rivals.items())
            names = [
                name for name in solver.required if name in hidden + unsolved and name not in solver.rivals
            ]
            rivals = self._lacking(solver, solver.rivals, f"The shapes fit both {choices}.")
            raise Question([*self._lacking(solver, names), *rivals])
        model = self._load(solver, best.arguments)
        mismatch = model.mismatch
        if not mismatch or mismatch.cause not in ("", FOLDED):  # A flag may leave BatchNorm out.
            return model
        rows = {has[:1] if has[1:] == wants[1:] else () for has, wants in mismatch.misshapen.values()}
        if (name := next(filter(CLASSES.search, self.overrides), None)) and len(rows) == 1 and all(rows):
            mismatch.cause = f"If that is the classifier, the weights have {name}={rows.pop()[0]}."
        elif not solver.constructor.is_library:
            self._add_suspects(model, {**solver.defaults, **best.arguments}, unsolved)
        return model

    def _add_suspects(self, model: Model, values: Arguments, unsolved: list[str]) -> None:
        """Name the arguments, of those that a model was built with, that could explain its mismatch."""
        mismatch = model.mismatch
        free = [
            k for k in values if not (k in self.overrides or ENVIRONMENT.search(k) or _WEIGHTLESS.search(k))
        ]
        flags = [name for name in free if isinstance(values[name], bool)]
        others = [name for name in free if not isinstance(values[name], int | float)]
        # `use_se` explains keys with `se` in them, and `kernel=(7, 7)` a kernel that was built so.
        words = set(re.findall(r"[a-z]{2,}", " ".join([*mismatch.missing, *mismatch.unexpected]).lower()))
        kernels = {wants[2:]: has[2:] for has, wants in mismatch.misshapen.values() if has[2:] != wants[2:]}
        proposals: dict[str, object] = {k: not values[k] for k in flags if words & set(k.lower().split("_"))}
        proposals |= {k: has for k in others for wants, has in kernels.items() if is_same(values[k], wants)}
        names = list(proposals) or (flags + others if words else unsolved + others or flags)
        if len(names) == 1 and names[0] in flags:
            proposals = {names[0]: not values[names[0]]}
        if names:
            used = f"It was built with {listing((f'{k}={_shown(values[k])}' for k in names), 12)}"
            reason = f"The weights do not fit {model.built_as}: {mismatch.summary}. {used}. {mismatch.cause}"
            mismatch.cause = f"{used}, which {_flag()} can change."
            mismatch.suspects = [_unknown(k, reason.strip(), proposals.get(k, REQUIRED)) for k in names]

    def _load(self, solver: Solver, arguments: Arguments) -> Model:
        module = solver.module if not solver.required and is_same(arguments, solver.given) else None
        model = self.weights.load_into(solver.constructor.build(arguments) if module is None else module)
        model.built_as = Candidate(solver.constructor.spec, arguments)
        return model

    def _unbuildable(self, solver: Solver) -> SbnconvError:
        """Ask for the arguments whose lack may be why the constructor failed."""
        if solver.required and solver.constructor.accepts(self.overrides):
            return Question(self._lacking(solver, solver.blamed()))
        values = {**solver.defaults, **solver.given}
        unset = [name for name, value in values.items() if value is None and not ENVIRONMENT.search(name)]
        if unset and "NoneType" in solver.failure and not solver.constructor.is_library:
            return Question(self._lacking(solver, unset, "Its default, None, fails."))
        return SbnconvError(f"{solver.failure} Arguments go in with {_flag()}.")

    def _lacking(self, solver: Solver, names: Iterable[str], why: str = "") -> list[Unknown]:
        """Ask for arguments that have no usable default. A script's setting may propose one."""
        reason = (
            f"{solver.constructor.spec} needs it. {why or 'The weights do not show it.'} For a value that "
            "cannot be typed, name a function that builds the model."
        )
        saved = self.record.settings
        return [_unknown(k, reason, self._value(saved[k]) if k in saved else REQUIRED) for k in names]

    def _unsettled(self, solver: Solver, built_as: Candidate) -> list[Unknown]:
        """Ask about each default that the file, or the library's pretrained weights, contradict."""
        constructor, unknowns = solver.constructor, pretrained_settings(built_as)
        recorded = self._library_record(constructor)
        for name, off in _without_downloads({**constructor.defaults, **recorded}).items():
            if name not in self.overrides:
                reason = "It fetches weights that the file's replace. Off is right unless it changes more."
                unknowns.append(_unknown(name, reason, off))
        nodes = {name: node for name, node in self.record.settings.items() if name in solver.defaults}
        differing = {
            name: value
            for name, node in {**nodes, **recorded}.items()
            if not (name in built_as.arguments or ENVIRONMENT.search(name))
            and not is_same(value := self._value(node), solver.defaults.get(name))
            and not (value is None and constructor.is_library)  # The script left it to the library.
        }
        for name in solver.unseen(differing):
            reason = (
                f"The checkpoint has the setting {name}={_shown(differing[name])}, which may or may not be "
                f"the model's. The default of {constructor.spec} is {_shown(solver.defaults.get(name))}."
            )
            unknowns.append(_unknown(name, reason))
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
            # A Path among a script's settings is harmless to leave out.
            kept = {
                k: v for k, v in entries.items() if not getattr(v, "class_name", "").startswith("pathlib.")
            }
            values = {key: self._value(value, depth - 1) for key, value in kept.items()}
            if any(value is _NEEDS_TRUST for value in values.values()):
                return _NEEDS_TRUST
            return Settings(values) if is_namespace else values
        if self.trust or not unreviewed_names(node, {}):
            with suppress(Exception):  # The file's own code can raise anything.
                return materialise(copy_tree(node))
        return _NEEDS_TRUST


def _without_downloads(arguments: Arguments) -> dict[str, object]:
    """Turn off each argument that is set to fetch pretrained weights."""
    return {
        name: False if value is True else None
        for name, value in arguments.items()
        if _DOWNLOADS.search(name) and (value is True or isinstance(value, str | enum.Enum))
    }


def _unknown(name: str, reason: str, proposal: object = REQUIRED) -> Unknown:
    """Ask for an argument, with the proposal if that can be typed."""
    with suppress(ValueError, SyntaxError):
        ast.literal_eval(repr(proposal))
        return Unknown(f"--model-arg {name}", repr(proposal), reason)
    if proposal is _NEEDS_TRUST:
        reason += f" The checkpoint's can be read only with {trust_option()}."
    return Unknown(f"--model-arg {name}", None, reason)


def _shown(value: object) -> str:
    if value is _NEEDS_TRUST:
        return f"(code, which needs {trust_option()})"
    return value.__name__ if isinstance(value, type) else reprlib.repr(value)


def _flag() -> str:
    return option("--model-arg NAME=VALUE", "model_args=")
