"""Finds what builds a model in the user's file or module, by reading it. Nothing is called here."""

import ast
import importlib
import inspect
import logging
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType

import torch

from sbnconv._errors import SbnconvError
from sbnconv._load.constructor import Constructor

logger = logging.getLogger(__name__)

# A function that calls one of these does more than build, even if it returns the model in the end.
_WORK = frozenset(
    {"backward", "step", "fit", "save", "save_file", "dump", "export", "parse_args", "init_process_group"}
    | {"write", "write_text", "write_bytes", "touch", "mkdir", "makedirs", "unlink", "rmtree", "system"}
)
# So does one that is named like a job.
_JOBS = re.compile(r"_*(main|run|train|fit|finetune|fine_tune|evaluate|export)(_|$)")
# Methods that return the module they are called on.
_CHAINED = frozenset(
    {"to", "eval", "train", "cpu", "cuda", "float", "half", "double", "apply", "requires_grad_"}
)
_FACTORIES = ("torchvision.models.", "timm.models.")
_NOT_FACTORIES = ("list_", "is_", "get_weight", "get_model_", "get_pretrained", "get_graph")


def constructors_in(module: ModuleType, source: str) -> list[Constructor]:
    """Its module classes, its functions whose source returns a module, and the models that it holds.

    Args:
        module: The user's code, imported.
        source: What they called it.
    """
    found: dict[int, Constructor] = {}
    for name, value in list(vars(module).items()):
        if isinstance(value, torch.nn.Module) or (_is_own(value, module) and _builds_module(value, set())):
            found.setdefault(id(value), Constructor.of(f"{source}:{name}", value))
    logger.debug("%s has these constructors: %s", source, [each.name for each in found.values()])
    if not found:
        raise SbnconvError(
            f"{source} has no torch.nn.Module class, and no function that plainly returns one. "
            f"Name what builds the model, as in --model {source}:build."
        )
    return list(found.values())


def _is_own(value: object, module: ModuleType) -> bool:
    """Defined in the module, in its package, or in any other file that is not an installed library's."""
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return False
    home = str(value.__module__)
    if home.partition(".")[0] == module.__name__.partition(".")[0]:
        return True
    return _is_users_file(getattr(sys.modules.get(home), "__file__", None))


def _is_users_file(file: str | None) -> bool:
    installed = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    if file is None or "site-packages" in Path(file).parts:
        return False
    return not any(Path(file).is_relative_to(folder) for folder in installed)


def _builds_module(target: object, visiting: set[FunctionType]) -> bool:
    if inspect.isclass(target):
        return issubclass(target, torch.nn.Module)
    if not inspect.isfunction(target) or target in visiting:
        return False
    function = inspect.unwrap(target)
    if f"{function.__module__}.".startswith(_FACTORIES):
        return not function.__name__.startswith(_NOT_FACTORIES)
    source = None if _JOBS.match(function.__name__) else _Source.of(function)
    return source is not None and source.returns_module(visiting | {target}) and not source.does_work(set())


class _Source:
    """A function's syntax tree, and the globals in which its names are looked up."""

    def __init__(self, function: FunctionType, tree: ast.FunctionDef) -> None:
        self._function = function
        self._nodes = list(_own_nodes(tree))

    @classmethod
    def of(cls, function: FunctionType) -> "_Source | None":
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        except (OSError, TypeError, SyntaxError):
            return None
        return cls(function, tree) if isinstance(tree, ast.FunctionDef) else None

    def returns_module(self, visiting: set[FunctionType]) -> bool:
        results = [node.value for node in self._nodes if isinstance(node, ast.Return)]
        return any(self._is_module(result, visiting, set()) for result in results)

    def does_work(self, seen: set[FunctionType]) -> bool:
        """Whether it trains or writes, by itself or through the user's other functions."""
        seen.add(self._function)
        for node in self._nodes:
            if not isinstance(node, ast.Call):
                continue
            if getattr(node.func, "attr", getattr(node.func, "id", None)) in _WORK:
                return True
            called = self._resolve(node.func)
            if not inspect.isfunction(called):
                continue
            called = inspect.unwrap(called)
            if called.__module__ == self._function.__module__ or _is_users_file(called.__code__.co_filename):
                source = None if called in seen else _Source.of(called)
                if source is not None and source.does_work(seen):
                    return True
        return False

    def _is_module(self, node: ast.expr | None, visiting: set[FunctionType], followed: set[str]) -> bool:
        if isinstance(node, ast.IfExp):
            return any(self._is_module(each, visiting, followed) for each in (node.body, node.orelse))
        if isinstance(node, ast.Name) and node.id not in followed:
            values = self._assigned_to(node.id)
            return any(self._is_module(value, visiting, followed | {node.id}) for value in values)
        if not isinstance(node, ast.Call):
            return False
        if isinstance(node.func, ast.Attribute) and node.func.attr in _CHAINED:
            return self._is_module(node.func.value, visiting, followed)
        return _builds_module(self._resolve(node.func), visiting)

    def _assigned_to(self, name: str) -> Iterator[ast.expr | None]:
        for node in self._nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                if any(isinstance(target, ast.Name) and target.id == name for target in targets):
                    yield node.value

    def _resolve(self, node: ast.expr) -> object:
        """What a dotted name stands for, or None. Only modules are looked into, so no property runs."""
        if isinstance(node, ast.Name):
            return self._imported(node.id) or self._function.__globals__.get(node.id)
        owner = self._resolve(node.value) if isinstance(node, ast.Attribute) else None
        if isinstance(node, ast.Attribute) and isinstance(owner, ModuleType):
            return vars(owner).get(node.attr)
        return None

    def _imported(self, name: str) -> object:
        """What an import inside the function binds to `name`, if it comes from torch or a model library."""
        for node in self._nodes:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            for alias in node.names:
                if (alias.asname or alias.name.partition(".")[0]) != name:
                    continue
                if isinstance(node, ast.ImportFrom):
                    return getattr(_library_module(node.module or ""), alias.name, None)
                return _library_module(alias.name if alias.asname else name)
        return None


def _library_module(name: str) -> ModuleType | None:
    if name.partition(".")[0] in ("torch", "torchvision", "timm"):
        with suppress(ImportError):
            return importlib.import_module(name)
    return None


def _own_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    """Those of a function's body, but not of the functions and classes that it defines."""
    for node in ast.iter_child_nodes(tree):
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            yield node
            yield from _own_nodes(node)
