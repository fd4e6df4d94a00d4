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
from functools import cached_property

import torch

from sbnconv._caller import option
from sbnconv._checkpoint import MISSING_RANK, Object, copy_tree, entries_of
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents
from sbnconv._load.recorded import Settings
from sbnconv._model.constructor import REQUIRED, Arguments, BuildFailed, Constructor
from sbnconv._model.libraries import pretrained_settings, timm_arguments
from sbnconv._model.model import Model
from sbnconv._model.pickled import materialise, trust_option
from sbnconv._model.recognition import Part, Recognition, recognise
from sbnconv._model.recognition.keys import inner_copy
from sbnconv._model.recognition.record import Record, read_record
from sbnconv._model.solver import (
    CLASSES,
    ENVIRONMENT,
    MIN_OVERLAP,
    Solver,
    is_same,
    non_numbers,
    stand_in_for,
)
from sbnconv._model.trust import unreviewed_names
from sbnconv._model.weights import FOLDED, FileWeights
from sbnconv._question import Question, Unknown
from sbnconv._source import Source
from sbnconv._text import listing

_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_MAX_DEPTH = 6
_DOWNLOADS = re.compile(r"(^|_)pretrain(ed)?(_backbone)?$|^(encoder_)?weights(_backbone)?$")
# These change no key and no shape.
_WEIGHTLESS = re.compile(rf"drop|inplace|init|stride|pad|dilat|dtype|{ENVIRONMENT.pattern}")
# In place of a recorded value whose making would import and run what the file names.
_NEEDS_TRUST = object()


class LoadContext:
    """What the user said, and what the one set of weights in `contents` shows and records."""

    def __init__(self, source: Source, contents: Contents) -> None:
        self.source, self.contents = source, contents
        self.record = read_record(contents)
        self.may_be_incomplete = contents.checkpoint.may_be_incomplete

    @cached_property
    def weights(self) -> FileWeights:
        """The tensors. A key that names a model with an average among its keys means the model alone."""
        weights = self.contents.weights
        spare = inner_copy(weights) if self.contents.key == weights.name else ()
        return FileWeights(weights, trust=self.source.trust, spare=spare)

    @cached_property
    def recognition(self) -> Recognition | Part | None:
        return recognise(self.contents, self.contents.weights)


class Attempt:
    """One constructor, tried on a file's weights. Making it builds the model once, and loads nothing.

    Args:
        constructor: What to call.
        context: The weights, and what is known about their arguments.
        known: Arguments that recognition has worked out.

    Attributes:
        required: The arguments that have no value yet.
        module: The model, with placeholders for those. None if it could not be built.
        first: Its shapes, beside the file's.
    """

    def __init__(
        self, constructor: Constructor, context: LoadContext, known: Arguments | None = None
    ) -> None:
        self._context, self._overrides = context, context.source.model_args
        nodes = _recorded_arguments(constructor, context.record)
        self._recorded = {name: self._value(node) for name, node in nodes.items()}
        given = {
            name: value
            for name, value in self._recorded.items()
            if value is not _NEEDS_TRUST
            and (constructor.is_library or not is_same(value, constructor.defaults.get(name, REQUIRED)))
        } | dict(known or {})
        values = {**constructor.defaults, **given}
        if values.get("device") is REQUIRED or "cuda" in str(values.get("device")):
            given["device"] = "cpu"
        self._downloads_off = _without_downloads(values)
        self._given = {**given, **self._downloads_off, **self._overrides}
        self.required = [name for name in constructor.required if name not in self._given]
        arguments = self._given | {name: stand_in_for(name) for name in self.required}
        self.module: torch.nn.Module | None = None
        try:
            self.module = constructor.build(arguments, blank=bool(self.required))
            constructor = constructor.with_inner_defaults(self.module)
        except BuildFailed as error:
            self._failure = str(error)
        self.constructor = constructor
        self.solver = Solver(constructor, context.weights, arguments, self.module)
        self.first = self.solver.first

    def finish(self) -> Model:
        """Give the model that fits the weights, or else the nearest. Raises if none can be built."""
        if self.module is None:
            raise self._unbuildable()
        may_be_incomplete = self._context.may_be_incomplete  # Its shapes then decide nothing.
        if may_be_incomplete and self.required:
            raise Question(self._lacking(self.required, MISSING_RANK))
        model = self._solved() if self.required else self._load(self._given)
        if may_be_incomplete:
            model.mismatch.cause = f"{MISSING_RANK} If they are all there, give the sizes with {_flag()}."
        elif model.mismatch and not self.required and self.first.overlap >= MIN_OVERLAP:
            model = self._solved()
        model.unknowns += self._contradicted_defaults(model)
        return model

    def _load(self, arguments: Arguments) -> Model:
        module = self.module
        if module is None or self.required or not is_same(arguments, self._given):
            module = self.constructor.build(arguments)
        model = self._context.weights.load_into(module)
        model.spec, model.arguments = self.constructor.spec, arguments
        return model

    def _solved(self) -> Model:
        """Vary the numbers until the shapes fit, and ask for what that leaves open."""
        hidden = self.solver.unseen(self.required)
        best = self.solver.solve([*self._overrides, *hidden])
        unsolved, rivals = self.solver.unsolved(best), self.solver.rivals
        if hidden or rivals:
            names = [name for name in self.required if name in hidden + unsolved and name not in rivals]
            choices = " or ".join(f"{name}={value}" for name, value in rivals.items())
            raise Question(self._lacking(names) + self._lacking(rivals, f"The shapes fit both {choices}."))
        model = self._load(best.arguments)
        if model.mismatch and model.mismatch.cause in ("", FOLDED):  # A flag may leave BatchNorm out.
            self._add_suspects(model, unsolved)
        return model

    def _add_suspects(self, model: Model, unsolved: list[str]) -> None:
        """Name the arguments that could explain a model's mismatch."""
        mismatch, values = model.mismatch, {**self.constructor.defaults, **model.arguments}
        rows = {has[:1] if has[1:] == wants[1:] else () for has, wants in mismatch.misshapen.values()}
        if (name := next(filter(CLASSES.search, self._overrides), None)) and len(rows) == 1 and all(rows):
            mismatch.cause = f"If that is the classifier, the weights have {name}={rows.pop()[0]}."
            return
        free = [name for name in values if not (name in self._overrides or _WEIGHTLESS.search(name))]
        flags = [name for name in free if isinstance(values[name], bool)]
        others = [name for name in free if not isinstance(values[name], int | float)]
        # `use_se` explains keys with `se` in them.
        words = set(re.findall(r"[a-z]{2,}", " ".join(mismatch.missing + mismatch.unexpected).lower()))
        named = [name for name in flags if words & set(name.lower().split("_"))]
        names = named or (flags + others if words else unsolved + others or flags)
        if names and not self.constructor.is_library:
            used = f"It was built with {listing((f'{k}={_shown(values[k])}' for k in names), 12)}"
            reason = f"The weights do not fit {model.spec}: {mismatch.summary}. {used}. {mismatch.cause}"
            flipped = {name: not values[name] for name in flags if named or names == [name]}
            mismatch.cause = f"{used}, which {_flag()} can change."
            mismatch.suspects = [
                unknown_argument(name, reason.strip(), flipped.get(name, REQUIRED)) for name in names
            ]

    def _unbuildable(self) -> SbnconvError:
        """Ask for the arguments whose lack may be why the constructor failed."""
        if self.required and self.constructor.accepts(self._overrides):
            return Question(self._lacking(non_numbers(self.constructor, self.required, self._failure)))
        values = {**self.constructor.defaults, **self._given}
        unset = [name for name, value in values.items() if value is None and not ENVIRONMENT.search(name)]
        if unset and "NoneType" in self._failure and not self.constructor.is_library:
            return Question(self._lacking(unset, "Its default, None, fails."))
        return SbnconvError(f"{self._failure} Arguments go in with {_flag()}.")

    def _lacking(self, names: Iterable[str], why: str = "The weights do not show it.") -> list[Unknown]:
        """Ask for arguments that have no usable default. A script's setting may propose one."""
        reason = (
            f"{self.constructor.spec} needs it. {why} For a value that cannot be typed, name a function that "
            "builds the model."
        )
        saved = self._context.record.settings
        return [unknown_argument(k, reason, self._value(saved[k]) if k in saved else REQUIRED) for k in names]

    def _contradicted_defaults(self, model: Model) -> list[Unknown]:
        """Ask about each default that the file, or the library's pretrained weights, contradict."""
        defaults, unknowns = self.constructor.defaults, pretrained_settings(model.spec, model.arguments)
        reason = "It fetches weights that the file's replace. Off is right unless it changes more."
        for name, off in self._downloads_off.items():
            if name not in self._overrides:
                unknowns.append(unknown_argument(name, reason, off))
        settings = {k: self._value(v) for k, v in self._context.record.settings.items() if k in defaults}
        differing = {
            name: value
            for name, value in (settings | self._recorded).items()
            if not (name in model.arguments or ENVIRONMENT.search(name) or is_same(value, defaults.get(name)))
            and not (value is None and self.constructor.is_library)  # The script left it to the library.
        }
        for name in self.solver.unseen(differing):
            reason = (
                f"The checkpoint has the setting {name}={_shown(differing[name])}, which may or may not be "
                f"the model's. The default of {model.spec} is {_shown(defaults.get(name))}."
            )
            unknowns.append(unknown_argument(name, reason))
        return unknowns

    def _value(self, node: object, depth: int = _MAX_DEPTH) -> object:
        """Make the real value of a node of the tree."""
        if node is None or isinstance(node, str | int | float):
            return node
        is_namespace = isinstance(node, Object) and node.class_name in _NAMESPACES
        entries = node.attributes if isinstance(node, Object) and is_namespace else entries_of(node)
        if entries is not None and depth:
            values = {
                key: self._value(value, depth - 1)
                for key, value in entries.items()
                if not getattr(value, "class_name", "").startswith("pathlib.")  # It is harmless to leave out.
            }
            if any(value is _NEEDS_TRUST for value in values.values()):
                return _NEEDS_TRUST
            return Settings(values) if is_namespace else values
        if self._context.source.trust or not unreviewed_names(node, {}):
            with suppress(Exception):  # The file's own code can raise anything.
                return materialise(copy_tree(node))
        return _NEEDS_TRUST


def _recorded_arguments(constructor: Constructor, record: Record) -> Arguments:
    """Take the arguments that the constructor's own library has recorded, as nodes of the tree."""
    if constructor.is_library:
        return timm_arguments(constructor, record)
    if hasattr(constructor.call, "save_hyperparameters"):  # a Lightning module
        if record.hyper_parameters_name in constructor.defaults:
            return {str(record.hyper_parameters_name): record.hyper_parameters}
        nodes = record.hyper_parameters
    else:  # Hugging Face's PyTorchModelHubMixin writes a class's arguments as its config.
        nodes = record.config if hasattr(constructor.call, "_hub_mixin_init_parameters") else {}
    return {name: node for name, node in nodes.items() if name[0] != "_" and constructor.accepts([name])}


def _without_downloads(arguments: Arguments) -> dict[str, object]:
    """Turn off each argument that is set to fetch pretrained weights."""
    return {
        name: False if value is True else None
        for name, value in arguments.items()
        if _DOWNLOADS.search(name) and (value is True or isinstance(value, str | enum.Enum))
    }


def unknown_argument(name: str, reason: str, proposal: object = REQUIRED) -> Unknown:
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
