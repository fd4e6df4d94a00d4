"""Reads `--model`, and finds what builds a model in the user's file. No function of theirs is called here."""

import ast
import difflib
import functools
import importlib.util
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType

import torch

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._model.arguments import Fit
from sbnconv._model.constructor import Constructor
from sbnconv._model.libraries import LIBRARIES, find_name, library_model, model_names
from sbnconv._model.recognition.record import Record
from sbnconv._model.solver import ENVIRONMENT, Solver, is_same
from sbnconv._question import Question, Unknown
from sbnconv._user_code import import_user_code, is_installed, is_local, make_importable, training_call

# `torchvision:resnet18`, `torchvision.models.video.r3d_18`, `timm/resnet18.a1_in1k`, `hf-hub:timm/resnet18`.
_IN_LIBRARY = re.compile(r"(?:hf[-_]hub:)?((?:torchvision|timm)(?:\.models(?:\.\w+)*)?)(?::+|[./])([\w.-]+)")
# A drive's colon is followed by a path, never by a plain name.
_WITH_CALLABLE = re.compile(r"(.+?)::?([^\W\d][\w.]*)")
# A function that mentions one of these, or a module class, may build a model.
_MODEL_NAMES = frozenset({"Sequential", "torchvision", "timm", "models", "create_model", "hub"})


@dataclass(frozen=True)
class OwnCode:
    """A file or module that `--model` names without saying what to call.

    Attributes:
        source: What the user called it.
        module: It, imported.
    """

    source: str
    module: ModuleType

    @cached_property
    def constructors(self) -> list[Constructor]:
        """Its module classes, and the models of other classes that it has built already."""
        found: dict[int, Constructor] = {}
        for name, value in self._members:
            is_class = isinstance(value, type) and issubclass(value, torch.nn.Module) and self._is_own(value)
            if is_class or (isinstance(value, torch.nn.Module) and not self._is_own(type(value))):
                found.setdefault(id(value), Constructor.of(f"{self.source}:{name}", value))
        return list(found.values())

    def functions(self, *built: str) -> dict[str, ast.FunctionDef]:
        """Find its public functions that may return one of these classes, or else any model.

        Those that train, and those that make a part for one of its classes, are left out.
        """
        sources = {}
        for name, value in self._members:
            if inspect.isfunction(value) and self._is_own(value):
                tree = _tree_of(sys.modules.get(value.__module__, self.module))
                nodes = (node for node in tree.body if isinstance(node, ast.FunctionDef))
                node = next((each for each in nodes if each.name == value.__name__), None)
                if node and not training_call(node.body, tree):
                    sources[name] = node
        builders = set(built) or {each.name for each in self.constructors} | _MODEL_NAMES
        while more := {name for name, node in sources.items() if _returned(node) & builders} - builders:
            builders |= more
        wanted = (name for name in sources if name in builders and name[0] != "_")
        return {name: sources[name] for name in wanted if not self.is_helper(name)}

    def is_helper(self, name: str) -> bool:
        """Whether another of the classes calls this class or function, or inherits from it."""
        return any(name in _names_in(each.call) for each in self.constructors if each.name != name)

    def assigns(self, constructor: Constructor, children: Iterable[str]) -> bool:
        """Whether the source of a class mentions most of these children. This needs no arguments."""
        names = _names_in(constructor.call)
        is_sequence = isinstance(constructor.call, type) and issubclass(constructor.call, torch.nn.Sequential)
        found = [child in names or (is_sequence and child.isdigit()) for child in set(children)]
        return sum(found) > len(found) / 2

    def other_builds(self, solver: Solver, fit: Fit) -> list[str]:
        """Quote the places where the file builds this class in a way that its weights would not show."""
        constructor, arguments = solver.constructor, fit.candidate.arguments
        instances = {name: value for name, value in self._members if type(value) is constructor.call}
        found = [name for name, each in instances.items() if not arguments and repr(each) != repr(fit.module)]
        builders = self.functions(constructor.name).values()
        for scope in _tree_of(self.module).body:
            for call in () if isinstance(scope, ast.ClassDef) else ast.walk(scope):
                if isinstance(call, ast.Call) and ast.unparse(call.func) == constructor.name:
                    passed = dict(zip(constructor.defaults, call.args, strict=False))
                    passed |= {each.arg: each.value for each in call.keywords if each.arg}
                    differs = any(
                        self._differs(node, constructor.defaults.get(name), scope) and not solver.shows(name)
                        for name, node in passed.items()
                        if name not in arguments and not ENVIRONMENT.search(name)
                    )
                    if differs or (scope in builders and _replaces_layers(scope)):
                        found.append(f"{ast.unparse(call)[:80]} in line {call.lineno}")
        return found

    @property
    def _members(self) -> list[tuple[str, object]]:
        return list(vars(self.module).items())

    def _is_own(self, value: object) -> bool:
        """Whether it is defined in the module, in its package, or in any file that is not installed."""
        home = str(value.__module__)
        if home.partition(".")[0] == self.module.__name__.partition(".")[0]:
            return True
        file = getattr(sys.modules.get(home), "__file__", None)
        installed = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
        if file is None or "site-packages" in Path(file).parts:
            return False
        return not any(Path(file).is_relative_to(folder) for folder in installed)

    def _differs(self, node: ast.expr, value: object, scope: ast.stmt) -> bool:
        """Whether the source shows that an argument is not `value`."""
        with suppress(ValueError, TypeError):
            return not is_same(ast.literal_eval(node), value)
        if isinstance(node, ast.Call):
            return True
        first, *rest = ast.unparse(node).split(".")
        known = dict(vars(self.module))
        if isinstance(scope, ast.FunctionDef) and inspect.isfunction(function := known.get(scope.name)):
            known |= Constructor.of("", function).defaults
        found = known.get(first, inspect.Parameter.empty)
        for name in rest:  # Only modules are looked into, so no property runs.
            found = vars(found).get(name) if isinstance(found, ModuleType) else inspect.Parameter.empty
        return found is not inspect.Parameter.empty and not is_same(found, value)


def only_builds(function: ast.FunctionDef) -> bool:
    """Whether a function calls nothing for its effect, except on what it has made itself."""
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)} | {"print", "nn"}
    statements = (node.value for node in ast.walk(function) if isinstance(node, ast.Expr))
    calls = (ast.unparse(node.func) for node in statements if isinstance(node, ast.Call))
    return all(name.partition(".")[0] in own for name in calls)


def _returned(function: ast.FunctionDef) -> set[str]:
    """Collect the names in the calls whose results a function may return."""
    nodes = list(ast.walk(function))
    values = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
    variables = {node.id for value in values for node in ast.walk(value) if isinstance(node, ast.Name)}
    values += [n.value for n in nodes if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) in variables]
    calls = (node for value in values for node in ast.walk(value) if isinstance(node, ast.Call))
    return {word for call in calls for word in re.findall(r"\w+", ast.unparse(call.func))}


def _replaces_layers(function: ast.AST) -> bool:
    targets = (node for node in ast.walk(function) if isinstance(node, ast.Attribute | ast.Subscript))
    return any(isinstance(node.ctx, ast.Store) and "kwargs" not in ast.unparse(node) for node in targets)


@functools.cache
def _tree_of(module: ModuleType) -> ast.Module:
    try:
        return ast.parse(inspect.getsource(module))
    except (OSError, TypeError, SyntaxError):
        return ast.parse("")


def _names_in(target: object) -> set[str]:
    """Collect the names that a class's own methods use, and those of its bases."""
    if not isinstance(target, type):
        return set()
    bases = [base for base in target.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    methods = (each for base in bases for each in vars(base).values() if inspect.isfunction(each))
    pending = [inspect.unwrap(each).__code__ for each in methods]
    names = {base.__name__ for base in bases[1:]}
    for code in pending:  # grows by the comprehensions and lambdas inside
        names.update(code.co_names)
        pending += filter(inspect.iscode, code.co_consts)
    return names


def resolve(spec: str, record: Record) -> list[Constructor] | OwnCode:
    """Find what `--model` names, in the forms that people type. A bare name may be in both libraries."""
    spec = spec.strip().removesuffix("()")
    if found := _IN_LIBRARY.fullmatch(spec):
        source, name = found.groups()
        library = source.partition(".")[0]
        # `torchvision.models:ResNet` is a callable like any other.
        is_model = source == library or find_name(library, name)
        return [in_library(library, name, record) if is_model else _named(source, name)]
    is_file = Path(spec).expanduser().is_file()
    if not is_file and (found := _WITH_CALLABLE.fullmatch(spec)):
        return [_named(_with_suffix(found[1]), found[2])]
    if not spec or spec.endswith(":") or spec.startswith(":"):
        raise SbnconvError(
            f"{_flag()} {spec} does not say where the model is. Write auto, torchvision:NAME, timm:NAME, "
            "path/to/file.py or package.module, the last two with :callable if you like."
        )
    if (source := _with_suffix(spec)).endswith(".py"):
        return OwnCode(source, import_user_code(source, _flag()))
    if is_file:
        raise SbnconvError(f"{_flag()} {spec} is a file but not Python code. Name a .py file, or a model.")
    return _by_name(spec, record)


def in_library(library: str, name: str, record: Record) -> Constructor:
    found = find_name(library, name)
    if found is None:
        raise _no_such_model(library, name, model_names(library))
    return library_model(library, found, record)


def with_name(name: str, record: Record) -> Iterator[Constructor]:
    """Yield the model of this name in each installed library."""
    for library in filter(is_installed, LIBRARIES):
        if found := find_name(library, name):
            yield library_model(library, found, record)


def _flag() -> str:
    return option("--model", "model=")


def _with_suffix(source: str) -> str:
    """Read `models/net` as `models/net.py`, or as the package in that folder."""
    if source.endswith(".py") or Path(source).name == source:
        return source
    return str(Path(source) / "__init__.py") if Path(source).expanduser().is_dir() else f"{source}.py"


def _named(source: str, name: str) -> Constructor:
    module = import_user_code(source, _flag())
    try:
        target = functools.reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise _no_such_model(source, name, vars(module)) from error
    return Constructor.of(f"{source}:{name}", target)


def _by_name(spec: str, record: Record) -> list[Constructor] | OwnCode:
    """Find a library's model, a module, or `package.module.callable`."""
    if named := list(with_name(spec, record)):
        if Path(f"{spec}.py").is_file():
            reason = f"{spec} is both a file here and a library's model, {named[0].spec}."
            raise Question([Unknown("--model", f"{spec}.py", reason)])
        return named
    if is_local(spec):
        make_importable(Path.cwd())
    if spec not in LIBRARIES and _is_module(spec):
        return OwnCode(spec, import_user_code(spec, _flag()))
    source, _, name = spec.rpartition(".")
    if source.endswith(".py") or (source and _is_module(source)):
        return [_named(source, name)]
    if absent := [library for library in LIBRARIES if not is_installed(library)]:
        raise SbnconvError(
            f"{_flag()} {spec} is no module here, and no installed library has a model of that name. If it "
            f"is {' or '.join(absent)}'s, run `pip install {' '.join(absent)}`."
        )
    names = (name for library in LIBRARIES for name in model_names(library))
    raise _no_such_model(f"{_flag()} {spec} is no module here, and torchvision or timm", spec, names)


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        # Looking for a module imports its package. If that lacks a requirement, importing will say so.
        return not f"{name}.".startswith(f"{error.name}.") and "__path__" not in str(error)
    except (Exception, SystemExit):
        return all(part.isidentifier() for part in name.split("."))


def _no_such_model(owner: str, name: str, names: Iterable[str]) -> SbnconvError:
    similar = difflib.get_close_matches(name, list(dict.fromkeys(names)))
    advice = f"Did you mean {' or '.join(similar)}?" if similar else "Check its name."
    return SbnconvError(f"{owner} has no model called {name}. {advice}")
