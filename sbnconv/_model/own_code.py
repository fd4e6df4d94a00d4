"""Finds the model in a file that `--model` names. Its classes are built, and its functions only read."""

import ast
import functools
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch

from sbnconv._model.arguments import Fitter
from sbnconv._model.constructor import Constructor
from sbnconv._model.model import Model
from sbnconv._model.recognition.candidates import wrapper_reason
from sbnconv._model.recognition.record import spelling_of
from sbnconv._model.solver import ENVIRONMENT, MIN_OVERLAP, Solver, is_same
from sbnconv._question import Question, Unknown
from sbnconv._text import listing
from sbnconv._user_code import trains

# A function whose result comes from a call with one of these words may build a model.
_MODEL_WORDS = frozenset({"Sequential", "torchvision", "timm", "models", "create_model", "hub"})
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
        results: dict[Solver, Model | Question] = {}
        for solver in self._outermost(fitter):
            try:
                results[solver] = fitter.fit(solver)
            except Question as question:
                results[solver] = question
        if any(isinstance(each, Model) and not each.mismatch for each in results.values()):
            return self._one_of(results, fitter.record.own_names)
        if results:
            solver, result = next(iter(results.items()))
            name = solver.constructor.name
            lacking = result.mismatch.suspects if isinstance(result, Model) else result.unknowns
            # A function that needs no arguments itself passes whatever the class lacks.
            functions = {k: node for k, node in self._functions(name).items() if _needs_nothing(node)}
            if not (lacking and functions):
                if isinstance(result, Question):
                    raise result
                return result
            names = listing((each.option.partition(" ")[2] for each in lacking), 8)
            reason = f"{self._source}:{name} fits only with the right {names}."
        else:
            functions = self._functions()
            classes = listing((each.name for each in self._constructors if each.name not in self._helpers), 8)
            reason = f"No module class in {self._source} has these keys{f' ({classes})' if classes else ''}."
        named = [name for name in functions if spelling_of(name, [*fitter.record.names, file_name])]
        likely = named or [
            name for name, node in functions.items() if _BUILDER.match(name) or len(node.body) == 1
        ]
        reason += self._offer(functions) or f" Name what builds the model, as in {self._source}:NAME."
        raise Question(
            [Unknown("--model", f"{self._source}:{likely[0]}" if len(likely) == 1 else None, reason)]
        )

    def _outermost(self, fitter: Fitter) -> list[Solver]:
        """Build each class once, and keep those that may be the whole model, the nearest first.

        A class that the file holds under a prefix counts only if its wrapper is not among them.
        """
        children = {key.partition(".")[0] for key in fitter.weights.keys}
        constructors = [each for each in self._constructors if each.accepts(fitter.overrides)]
        ranked, unbuilt, is_explained = [], [], False
        for solver in map(fitter.start, constructors or self._constructors):
            first, cls = solver.first, solver.constructor.call
            if first is not None and first.overlap >= MIN_OVERLAP and _has_forward(solver.kind):
                prefix = fitter.weights.prefix_for(first.shapes)
                ranked.append((len(prefix), first.distance, solver))
                is_explained |= first.overlap > 0.9 and not prefix
            elif solver.module is None and _has_forward(cls) and _mentions(cls, children):
                unbuilt.append(solver)
        if unbuilt and not is_explained:
            return sorted(unbuilt, key=lambda solver: solver.constructor.name in self._helpers)
        ranked.sort(key=lambda each: each[:2])
        return [solver for depth, _, solver in ranked if depth == ranked[0][0]]

    def _one_of(self, results: dict[Solver, Model | Question], recorded: list[str]) -> Model:
        """Choose among classes that fit. Unless one alone does, and plainly so, the choice stays open."""
        fits = {
            solver: each for solver, each in results.items() if isinstance(each, Model) and not each.mismatch
        }
        named = {solver: each for solver, each in fits.items() if spelling_of(each.built_as.name, recorded)}
        solver, model = min((named or fits).items(), key=lambda each: len(each[1].built_as.arguments))
        # A class that has the keys but lacks an argument may be the model too.
        lacking = [
            k for k, v in results.items() if isinstance(v, Question) and k.first and not k.first.distance[0]
        ]
        model.alternatives = [
            each.constructor.spec for each in named or (*fits, *lacking) if each is not solver
        ]
        spec = model.built_as.spec
        doubts = [f"The weights fit {listing([spec, *model.alternatives], 8)}."] if model.alternatives else []
        if others := self._other_builds(solver, model):
            doubts.append(
                f"{self._source} also builds {spec} as {listing(others)}, which weights do not show."
            )
        proposal = None if doubts else spec
        if model.wrapper:
            doubts.append(wrapper_reason(model.wrapper))
        if doubts:
            reason = " ".join(doubts) + self._offer(self._functions(model.built_as.name))
            model.unknowns.insert(0, Unknown("--model", proposal, reason))
        return model

    def _other_builds(self, solver: Solver, model: Model) -> list[str]:
        """Quote what else `--model` could name that builds this class in a way that weights would not show.

        An argument that the rest of the file passes is added to the model's unknowns instead.
        """
        constructor, arguments = solver.constructor, model.built_as.arguments
        instances = {name: value for name, value in self._members.items() if type(value) is constructor.call}
        found = [
            name for name, each in instances.items() if not arguments and repr(each) != repr(model.module)
        ]
        builders = [node for node in self._functions(constructor.name).values() if _needs_nothing(node)]
        for scope in _tree_of(self._module).body:
            for call in () if isinstance(scope, ast.ClassDef) else ast.walk(scope):
                if not (isinstance(call, ast.Call) and ast.unparse(call.func) == constructor.name):
                    continue
                passed = dict(zip(constructor.defaults, call.args, strict=False))
                passed |= {each.arg: each.value for each in call.keywords if each.arg}
                settled = {*arguments, *(each.option.partition(" ")[2] for each in model.unknowns)}
                unseen = [
                    name
                    for name, node in passed.items()
                    if not (name in settled or ENVIRONMENT.search(name))
                    and not (_is_literally(node, constructor.defaults.get(name)) or solver.shows(name))
                ]
                quote = f"{ast.unparse(call)[:80]} in line {call.lineno}"
                if scope not in builders:
                    reason = f"{self._source} builds {quote}, which weights do not show."
                    model.unknowns += (Unknown(f"--model-arg {name}", None, reason) for name in unseen)
                elif unseen or _replaces_layers(scope):
                    found.append(quote)
        return found

    def _functions(self, *built: str) -> dict[str, ast.FunctionDef]:
        """Find the public functions that may return one of these classes, or else any model, untrained."""
        sources = {}
        for name, value in self._members.items():
            if inspect.isfunction(value) and self._is_own(value):
                tree = _tree_of(sys.modules.get(value.__module__, self._module))
                nodes = (node for node in tree.body if isinstance(node, ast.FunctionDef))
                node = next((each for each in nodes if each.name == value.__name__), None)
                if node and not trains(node.body, tree):
                    sources[name] = node
        builders = set(built) or {each.name for each in self._constructors} | _MODEL_WORDS
        while more := {name for name, node in sources.items() if _returned(node) & builders} - builders:
            builders |= more
        return {
            name: node
            for name, node in sources.items()
            if name in builders - self._helpers and name[0] != "_"
        }

    def _offer(self, functions: Iterable[str]) -> str:
        specs = [f"{self._source}:{name}" for name in functions]
        return f" A function is called only if you name it: {listing(specs, 12)}." if specs else ""

    def _is_own(self, value: object) -> bool:
        """Whether it is defined in the module, in its package, or in any file that is not installed."""
        home = str(value.__module__)
        if home.partition(".")[0] == self._module.__name__.partition(".")[0]:
            return True
        file = getattr(sys.modules.get(home), "__file__", None)
        installed = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
        if file is None or "site-packages" in Path(file).parts:
            return False
        return not any(Path(file).is_relative_to(folder) for folder in installed)


def _has_forward(cls: object) -> bool:
    """A Lightning module may only train the network that it holds."""
    home = getattr(getattr(cls, "forward", torch.nn.Module.forward), "__module__", "")
    return not home.startswith(("torch.nn.modules.module", "lightning.", "pytorch_lightning."))


def _mentions(cls: object, children: set[str]) -> bool:
    """Whether the source of a class mentions most of these children. This needs no arguments."""
    names, is_sequence = _names_in(cls), isinstance(cls, type) and issubclass(cls, torch.nn.Sequential)
    return sum(child in names or (is_sequence and child.isdigit()) for child in children) > len(children) / 2


def _names_in(cls: object) -> set[str]:
    """Collect the names that a class's own methods use, and those of its bases."""
    bases = [
        base for base in getattr(cls, "__mro__", ()) if not base.__module__.startswith(("torch.", "builtins"))
    ]
    methods = (each for base in bases for each in vars(base).values() if inspect.isfunction(each))
    pending = [inspect.unwrap(each).__code__ for each in methods]
    names = {base.__name__ for base in bases[1:]}
    for code in pending:  # grows by the comprehensions and lambdas inside
        names.update(code.co_names)
        pending += filter(inspect.iscode, code.co_consts)
    return names


def _returned(function: ast.FunctionDef) -> set[str]:
    """Collect the names in the calls whose results a function may return."""
    nodes = list(ast.walk(function))
    values = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
    variables = {node.id for value in values for node in ast.walk(value) if isinstance(node, ast.Name)}
    values += [n.value for n in nodes if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) in variables]
    calls = (node for value in values for node in ast.walk(value) if isinstance(node, ast.Call))
    return {word for call in calls for word in re.findall(r"\w+", ast.unparse(call.func))}


def _needs_nothing(function: ast.FunctionDef) -> bool:
    return len(function.args.args) == len(function.args.defaults)


def _replaces_layers(function: ast.AST) -> bool:
    targets = (node for node in ast.walk(function) if isinstance(node, ast.Attribute | ast.Subscript))
    return any(isinstance(node.ctx, ast.Store) for node in targets)


def _is_literally(node: ast.expr, value: object) -> bool:
    with suppress(ValueError, TypeError):
        return is_same(ast.literal_eval(node), value)
    return False


@functools.cache
def _tree_of(module: ModuleType) -> ast.Module:
    try:
        return ast.parse(inspect.getsource(module))
    except (OSError, TypeError, SyntaxError):
        return ast.parse("")
