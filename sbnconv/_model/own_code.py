"""Finds the model in the code that `--model` names. Its classes are built, and its functions only read."""

import ast
import inspect
import re
import sys
import sysconfig
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path

import torch

from sbnconv._caller import option
from sbnconv._model.arguments import Attempt, LoadContext, unknown_argument
from sbnconv._model.constructor import Constructor, syntax_of
from sbnconv._model.libraries import no_such_model
from sbnconv._model.model import Model
from sbnconv._model.recognition import wrapper_reason
from sbnconv._model.recognition.record import is_among
from sbnconv._model.solver import ENVIRONMENT, MIN_OVERLAP
from sbnconv._question import Question, Unknown
from sbnconv._text import listing
from sbnconv._user_code import import_user_code

# Enter accepts a proposal, so a function is proposed only under such a name.
_BUILDER = re.compile(r"(build|create|make|get)(_?(model|net|network))?")
_ASSIGNMENT = re.compile(r"[.\]]\w* = ")
_TRAINING = re.compile(r"\b(backward|fit|optim|DataLoader)\b")


class OwnCode:
    """The user's file or module, imported.

    Args:
        source: What they called it.
        name: The class or function in it that they named, if any.
        context: The weights to find a model for.

    Attributes:
        attempts: What was named. Otherwise the classes that may be the whole model, the nearest first.
    """

    def __init__(self, source: str, name: str, context: LoadContext) -> None:
        self._source, self._name, self._context = source, name, context
        self._module = import_user_code(source, option("--model", "model="))
        self._members = dict(vars(self._module))
        self.attempts = [Attempt(self._named(), context)] if name else self._outermost_classes()

    def choose(self) -> Model:
        """Take what was named, or the class whose keys are those of the whole file, or else ask."""
        if self._name:
            return self.attempts[0].finish()
        if not self.attempts:
            proposal = next((f"{self._source}:{k}" for k in self._builders if _BUILDER.fullmatch(k)), None)
            reason = f"No module class in {self._source} has these keys. Name what builds the model."
            raise Question([self._offering(Unknown("--model", proposal, reason))])
        results: dict[Attempt, Model | Question] = {}
        for attempt in self.attempts:
            try:
                results[attempt] = attempt.finish()
            except Question as question:
                results[attempt] = question
        if any(isinstance(each, Model) and not each.mismatch for each in results.values()):
            return self._one_of(results)
        nearest = results[self.attempts[0]]
        if isinstance(nearest, Question):
            raise Question(map(self._offering, nearest.unknowns))
        nearest.mismatch.suspects = [self._offering(each) for each in nearest.mismatch.suspects]
        return nearest

    def _named(self) -> Constructor:
        try:
            return Constructor.of(f"{self._source}:{self._name}", attrgetter(self._name)(self._module))
        except AttributeError as error:
            raise no_such_model(self._source, self._name, self._members) from error

    def _outermost_classes(self) -> list[Attempt]:
        """Build each class once. One under a prefix in the file counts only if its wrapper is absent."""
        found: dict[int, Constructor] = {}  # also the models of other classes that it has built already
        for name, value in self._members.items():
            is_class = isinstance(value, type) and issubclass(value, torch.nn.Module) and self._is_own(value)
            if is_class or (isinstance(value, torch.nn.Module) and not self._is_own(type(value))):
                found.setdefault(id(value), Constructor.of(f"{self._source}:{name}", value))
        usable = [each for each in found.values() if each.accepts(self._context.source.model_args)]
        weights = self._context.weights
        children = {key.partition(".")[0] for key in weights.keys}
        depths, unbuilt = {}, []
        for attempt in (Attempt(each, self._context) for each in usable or found.values()):
            cls, lacks_arguments = attempt.constructor.call, attempt.module is None or attempt.required
            if attempt.first.overlap >= MIN_OVERLAP and _has_forward(type(attempt.module)):
                depths[attempt] = len(weights.prefix_for(attempt.first.shapes))
            elif lacks_arguments and _has_forward(cls) and _mentions(cls, children):
                unbuilt.append(attempt)
        if unbuilt and not any(each.first.overlap > 0.9 and not depth for each, depth in depths.items()):
            helpers = {name for each in found.values() for name in _names_in(each.call) - {each.name}}
            return sorted(unbuilt, key=lambda attempt: attempt.constructor.name in helpers)
        outermost = [attempt for attempt, depth in depths.items() if depth == min(depths.values())]
        return sorted(outermost, key=lambda attempt: attempt.first.distance)

    def _one_of(self, results: dict[Attempt, Model | Question]) -> Model:
        """Choose among classes that fit. Unless one alone does, and plainly so, the choice stays open."""
        fits = {k: each for k, each in results.items() if isinstance(each, Model) and not each.mismatch}
        named = {k: each for k, each in fits.items() if is_among(each.spec, self._context.record.own_names)}
        attempt, model = min((named or fits).items(), key=lambda each: len(each[1].arguments))
        # A class that has the keys but lacks an argument may be the model too.
        lacking = [k for k, v in results.items() if isinstance(v, Question) and not k.first.distance[0]]
        model.alternatives = [k.constructor.spec for k in named or (*fits, *lacking) if k is not attempt]
        model.unknowns += self._passed_arguments(attempt, model)
        others = model.alternatives + self._changed_copies(attempt.constructor, model)
        doubts = [f"The weights may be those of {listing([model.spec, *others], 12)}."] if others else []
        doubts += [wrapper_reason(model.wrapper)] if model.wrapper else []
        if doubts:
            model.unknowns.insert(0, Unknown("--model", None if others else model.spec, " ".join(doubts)))
        return model

    def _passed_arguments(self, attempt: Attempt, model: Model) -> list[Unknown]:
        """Ask for each argument that the file itself passes to the class, and that weights do not show."""
        defaults, unknowns = attempt.constructor.defaults, dict[str, Unknown]()
        scopes = [scope for scope in syntax_of(self._module).body if not isinstance(scope, ast.ClassDef)]
        for scope, call in ((each, node) for each in scopes for node in ast.walk(each)):
            if not (isinstance(call, ast.Call) and ast.unparse(call.func) == attempt.constructor.name):
                continue
            reason = f"Line {call.lineno} of {self._source} has {ast.unparse(call)[:80]}."
            passed = dict(zip(defaults, map(ast.unparse, call.args), strict=False))
            for each in call.keywords:
                if each.arg:
                    passed[each.arg] = ast.unparse(each.value)
                elif isinstance(config := self._members.get(ast.unparse(each.value)), dict):  # **CONFIG
                    passed |= {name: repr(value) for name, value in config.items()}
                elif not _is_passed_on(each.value, scope):  # `**vars(args)` may hold any of them.
                    doubt = f"{reason} Training may have set it. This is only its default."
                    for name in (name for name in defaults if name not in self._context.record.settings):
                        unknowns.setdefault(name, unknown_argument(name, doubt, defaults[name]))
            differing = (name for name, text in passed.items() if text != repr(defaults.get(name)))
            unknowns |= {name: unknown_argument(name, reason) for name in differing}
        settled = {*model.arguments, *(each.option.partition(" ")[2] for each in model.unknowns)}
        unseen = attempt.solver.unseen([k for k in unknowns if not (k in settled or ENVIRONMENT.search(k))])
        return [self._offering(unknowns[name]) for name in unseen]

    def _changed_copies(self, cls: Constructor, model: Model) -> list[str]:
        """List the instances of a class that differ from `model`, and the functions that may change one."""
        instances = {name: value for name, value in self._members.items() if type(value) is cls.call}
        names = [k for k, v in instances.items() if not model.arguments and repr(v) != repr(model.module)]
        for name, code in self._builders.items():
            if re.search(rf"\b{cls.name}\(", code) and _ASSIGNMENT.search(code):
                names.append(name)
        return [f"{self._source}:{name}" for name in names]

    @cached_property
    def _builders(self) -> dict[str, str]:
        """The source of each function that may build a model: it returns something, and does not train."""
        own = {k: v for k, v in self._members.items() if inspect.isfunction(v) and self._is_own(v)}
        sources = {name: ast.unparse(syntax_of(function)) for name, function in own.items()}
        return {k: code for k, code in sources.items() if "return " in code and not _TRAINING.search(code)}

    def _offering(self, unknown: Unknown) -> Unknown:
        """Add the file's public functions to a question, since one of them may be the answer."""
        specs = listing((f"{self._source}:{name}" for name in self._builders if name[0] != "_"), 12)
        offer = f" A function is called only if you name it as the model: {specs}." if specs else ""
        return replace(unknown, reason=unknown.reason + offer)

    def _is_own(self, value: object) -> bool:
        """Whether it is defined in the module, in its package, or in any file that is not installed."""
        home = str(value.__module__)
        if home.partition(".")[0] == self._module.__name__.partition(".")[0]:
            return True
        file = Path(getattr(sys.modules.get(home), "__file__", None) or "site-packages")
        installed = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
        return not ("site-packages" in file.parts or any(map(file.is_relative_to, installed)))


def _is_passed_on(keywords: ast.expr, scope: ast.stmt) -> bool:
    """Whether these are a function's own `**kwargs`, which say nothing of how the model was built."""
    own = scope.args.kwarg if isinstance(scope, ast.FunctionDef) else None
    return own is not None and ast.unparse(keywords) == own.arg


def _has_forward(cls: object) -> bool:
    """Whether a class can be run. A Lightning module may only train the network that it holds."""
    home = getattr(getattr(cls, "forward", torch.nn.Module.forward), "__module__", "")
    return not home.startswith(("torch.nn.modules.module", "lightning.", "pytorch_lightning."))


def _mentions(cls: object, children: set[str]) -> bool:
    """Whether the source of a class mentions most of these children. This needs no arguments."""
    names, is_sequence = _names_in(cls), isinstance(cls, type) and issubclass(cls, torch.nn.Sequential)
    return sum(child in names or (is_sequence and child.isdigit()) for child in children) > len(children) / 2


def _names_in(target: object) -> set[str]:
    """Collect the names that a function uses, or a class's own methods and those of its bases."""
    bases = [each for each in getattr(target, "__mro__", ()) if not each.__module__.startswith("torch.")]
    members = (target, *(each for base in bases for each in vars(base).values()))
    pending = [inspect.unwrap(each).__code__ for each in members if inspect.isfunction(each)]
    names = {base.__name__ for base in bases[1:]}
    for code in pending:  # grows by the comprehensions and lambdas inside
        names.update(code.co_names)
        pending += filter(inspect.iscode, code.co_consts)
    return names
