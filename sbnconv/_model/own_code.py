"""Finds the model in a file that `--model` names. Its classes are built, and its functions only read."""

import ast
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import torch

from sbnconv._model.arguments import Fitter
from sbnconv._model.constructor import Constructor, syntax_of
from sbnconv._model.model import Model
from sbnconv._model.recognition.candidates import wrapper_reason
from sbnconv._model.recognition.record import spelling_of
from sbnconv._model.solver import ENVIRONMENT, MIN_OVERLAP, Solver
from sbnconv._question import Question, Unknown
from sbnconv._text import listing

# A function that uses one of these names may build a model, unless it also uses one of the second set.
_MODEL_WORDS = frozenset({"Sequential", "torchvision", "timm", "models", "create_model", "hub"})
_TRAINING_WORDS = frozenset({"backward", "fit", "optim", "DataLoader"})
# Enter accepts a proposal, so a function that does more than return is proposed only under such a name.
_BUILDER = re.compile(r"(build|create|make|get)(_|$)")


class OwnCode:
    """The user's `module`, which they called `source`."""

    def __init__(self, source: str, module: ModuleType) -> None:
        self._source, self._module = source, module
        self._members = dict(vars(module))
        # Its module classes, and the models of other classes that it has built already.
        found: dict[int, Constructor] = {}
        for name, value in self._members.items():
            is_class = isinstance(value, type) and issubclass(value, torch.nn.Module) and self._is_own(value)
            if is_class or (isinstance(value, torch.nn.Module) and not self._is_own(type(value))):
                found.setdefault(id(value), Constructor.of(f"{source}:{name}", value))
        self._constructors = list(found.values())
        # The classes and functions that another class calls, or inherits from.
        self._helpers = {name for each in found.values() for name in _names_in(each.call) - {each.name}}

    def choose(self, fitter: Fitter, file_name: str) -> Model:
        """Take the class whose keys are those of the whole file, or else ask."""
        solvers = self._outermost(fitter)
        if not solvers:
            names = listing((each.name for each in self._constructors if each.name not in self._helpers), 8)
            reason = f"No module class in {self._source} has these keys{f' ({names})' if names else ''}."
            raise self._ask_for_function(reason, self._functions(), [*fitter.record.names, file_name])
        results: dict[Solver, Model | Question] = {}
        for solver in solvers:
            try:
                results[solver] = fitter.fit(solver)
            except Question as question:
                results[solver] = question
        if any(isinstance(each, Model) and not each.mismatch for each in results.values()):
            return self._one_of(results, fitter.record.own_names)
        result, constructor = results[solvers[0]], solvers[0].constructor
        lacking = result.mismatch.suspects if isinstance(result, Model) else result.unknowns
        # A function that needs no arguments itself passes whatever the class lacks.
        if lacking and (functions := self._builders(constructor.name)):
            names = listing((each.option.partition(" ")[2] for each in lacking), 8)
            reason = f"{constructor.spec} fits only with the right {names}."
            raise self._ask_for_function(reason, functions, [*fitter.record.names, file_name])
        if isinstance(result, Question):
            raise result
        return result

    def _ask_for_function(self, reason: str, functions: list[str], recorded: list[str]) -> Question:
        bodies = {name: getattr(syntax_of(self._members[name]), "body", []) for name in functions}
        plain = [k for k, body in bodies.items() if _BUILDER.match(k) or (body and len(body[0].body) == 1)]
        likely = [name for name in functions if spelling_of(name, recorded)] or plain
        reason += self._offer(functions) or f" Name what builds the model, as in {self._source}:NAME."
        proposal = f"{self._source}:{likely[0]}" if len(likely) == 1 else None
        return Question([Unknown("--model", proposal, reason)])

    def _outermost(self, fitter: Fitter) -> list[Solver]:
        """Build each class once, and keep those that may be the whole model, the nearest first.

        A class that the file holds under a prefix counts only if its wrapper is not among them.
        """
        children = {key.partition(".")[0] for key in fitter.weights.keys}
        constructors = [each for each in self._constructors if each.accepts(fitter.overrides)]
        ranked, unbuilt, is_explained = [], [], False
        for solver in map(fitter.start, constructors or self._constructors):
            first, cls = solver.first, solver.constructor.call
            if first is not None and first.overlap >= MIN_OVERLAP and _has_forward(type(solver.module)):
                prefix = fitter.weights.prefix_for(first.shapes)
                ranked.append((len(prefix), first.distance, solver))
                is_explained |= first.overlap > 0.9 and not prefix
            elif (first is None or solver.required) and _has_forward(cls) and _mentions(cls, children):
                unbuilt.append(solver)
        if unbuilt and not is_explained:
            return sorted(unbuilt, key=lambda solver: solver.constructor.name in self._helpers)
        ranked.sort(key=lambda each: each[:2])
        return [solver for depth, _, solver in ranked if depth == ranked[0][0]]

    def _one_of(self, results: dict[Solver, Model | Question], recorded: list[str]) -> Model:
        """Choose among classes that fit. Unless one alone does, and plainly so, the choice stays open."""
        fits = {k: each for k, each in results.items() if isinstance(each, Model) and not each.mismatch}
        named = {k: each for k, each in fits.items() if spelling_of(each.built_as.name, recorded)}
        solver, model = min((named or fits).items(), key=lambda each: len(each[1].built_as.arguments))
        # A class that has the keys but lacks an argument may be the model too.
        lacking = [
            k for k, v in results.items() if isinstance(v, Question) and k.first and not k.first.distance[0]
        ]
        model.alternatives = [k.constructor.spec for k in named or (*fits, *lacking) if k is not solver]
        spec = model.built_as.spec
        doubts = [f"The weights fit {listing([spec, *model.alternatives], 8)}."] if model.alternatives else []
        if others := self._other_builds(solver, model):
            doubts.append(f"{self._source} also builds it as {listing(others)}, which weights do not show.")
        proposal = None if doubts else spec
        if model.wrapper:
            doubts.append(wrapper_reason(model.wrapper))
        if doubts:
            reason = " ".join(doubts) + self._offer(self._functions(model.built_as.name))
            model.unknowns.insert(0, Unknown("--model", proposal, reason))
        return model

    def _other_builds(self, solver: Solver, model: Model) -> list[str]:
        """Name what else `--model` could name that builds this class in a way that weights would not show.

        An argument that the rest of the file passes is added to the model's unknowns instead.
        """
        constructor, arguments = solver.constructor, model.built_as.arguments
        instances = {name: value for name, value in self._members.items() if type(value) is constructor.call}
        found = [
            name for name, each in instances.items() if not arguments and repr(each) != repr(model.module)
        ]
        builders = self._builders(constructor.name)
        for scope in syntax_of(self._module).body:
            for call in () if isinstance(scope, ast.ClassDef) else ast.walk(scope):
                if not (isinstance(call, ast.Call) and ast.unparse(call.func) == constructor.name):
                    continue
                passed = dict(zip(constructor.defaults, call.args, strict=False))
                passed |= {each.arg: each.value for each in call.keywords if each.arg}
                settled = {*arguments, *(each.option.partition(" ")[2] for each in model.unknowns)}
                changed = [
                    k for k, node in passed.items() if ast.unparse(node) != repr(solver.defaults.get(k))
                ]
                unseen = solver.unseen([k for k in changed if not (k in settled or ENVIRONMENT.search(k))])
                if getattr(scope, "name", None) not in builders:
                    reason = f"Line {call.lineno} of {self._source} has {ast.unparse(call)[:80]}."
                    model.unknowns += (Unknown(f"--model-arg {name}", None, reason) for name in unseen)
                elif unseen or re.search(r"[.\]]\w* = ", ast.unparse(scope)):  # It may replace a layer.
                    found.append(getattr(scope, "name", ""))
        return found

    def _functions(self, *built: str) -> list[str]:
        """List the public functions that may return one of these classes, or else any model, untrained."""
        uses = {
            k: _names_in(v) for k, v in self._members.items() if inspect.isfunction(v) and self._is_own(v)
        }
        for names in uses.values():
            names.update(*(uses[other] for other in names & uses.keys()))
        wanted = set(built) or {each.name for each in self._constructors} | _MODEL_WORDS
        return [
            name
            for name, names in uses.items()
            if names & wanted
            and not (names & _TRAINING_WORDS or name in self._helpers or name[0] == "_")
            and "return " in ast.unparse(syntax_of(self._members[name]))
        ]

    def _builders(self, built: str) -> list[str]:
        """List those that return this class and need no arguments."""
        return [k for k in self._functions(built) if not Constructor.of(k, self._members[k]).required]

    def _offer(self, functions: Iterable[str]) -> str:
        specs = [f"{self._source}:{name}" for name in functions]
        return f" A function is called only if you name it: {listing(specs, 12)}." if specs else ""

    def _is_own(self, value: object) -> bool:
        """Whether it is defined in the module, in its package, or in any file that is not installed."""
        home = str(value.__module__)
        if home.partition(".")[0] == self._module.__name__.partition(".")[0]:
            return True
        file = Path(getattr(sys.modules.get(home), "__file__", None) or "site-packages")
        installed = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
        return not ("site-packages" in file.parts or any(map(file.is_relative_to, installed)))


def _has_forward(cls: object) -> bool:
    """A Lightning module may only train the network that it holds."""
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
