"""Imports what is not sbnconv's: the user's own file or module, and optional packages."""

import ast
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from sbnconv._errors import SbnconvError, describe

# A call that ends like this trains a model.
_TRAINING = re.compile(
    r"\.backward$|(?i:trainer|learn(er)?)(\(.*\))?\.(fit|train)\w*$|^train_?(model|(one_)?epoch)?$"
)


def import_user_code(source: str, flag: str) -> ModuleType:
    """Import `file.py` or `package.module` as its owner would. Errors say that it came from `flag`."""
    path = Path(source).expanduser()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise SbnconvError(f"{flag} names the file {source}, which does not exist. Check the path.")
    if is_file or _is_local(source):
        make_importable(Path.cwd())
    file = path if is_file else Path(*source.split(".")).with_name(f"{source.rpartition('.')[2]}.py")

    def refuse(*_: object) -> NoReturn:
        raise SbnconvError(
            f"{source} trains when it is imported, so it was stopped. Put that part under "
            f'`if __name__ == "__main__":`, or copy what {flag} needs into a file of its own.'
        )

    # A script may parse its command line as it is imported, or train through code that its source hides.
    arguments, sys.argv = sys.argv, [source]
    optimizers = sys.modules.get("torch.optim.optimizer")
    hook = optimizers and optimizers.register_optimizer_step_pre_hook(refuse)
    try:
        tree = ast.parse(file.read_bytes() if file.is_file() else "", source)
        if _trains(tree.body, tree):
            refuse()
        return _import_file(path.absolute(), tree) if is_file else importlib.import_module(source)
    except SbnconvError:
        raise
    except (Exception, SystemExit) as error:
        remedy = 'If it is a script, put its work under `if __name__ == "__main__":`.'
        if isinstance(error, ImportError):
            remedy = "Run from the folder where you run it, with its requirements installed."
        raise SbnconvError(f"{flag} cannot import {source} ({describe(error)}). {remedy}") from error
    finally:
        sys.argv = arguments
        if hook:
            hook.remove()


def _is_local(module: str) -> bool:
    """Whether the working folder has this module, or its top package."""
    return PathFinder.find_spec(module.partition(".")[0], [str(Path.cwd())]) is not None


def make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _trains(statements: Iterable[ast.stmt], tree: ast.Module) -> bool:
    """Whether running `statements` would train a model, directly or through the functions of `tree`."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    calls = list(_calls(statements))
    for call in calls:  # grows by those of each function that is called
        if function := functions.pop(ast.unparse(call.func), None):
            calls += _calls(function.body)
    return any(_TRAINING.search(ast.unparse(call.func)) for call in calls)


def _calls(nodes: Iterable[ast.AST]) -> Iterator[ast.Call]:
    """Yield the calls that running `nodes` makes, outside definitions and a main guard."""
    for node in nodes:
        is_guard = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
        if not (is_guard or isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda)):
            if isinstance(node, ast.Call):
                yield node
            yield from _calls(ast.iter_child_nodes(node))


def _import_file(path: Path, tree: ast.Module) -> ModuleType:
    """Import a file under the name that its owner would, since a saved model records that name."""
    path = path.parent.resolve() / path.name
    root = _import_root(path, tree)
    make_importable(root)
    if str(path.parent) not in sys.path and not (path.parent / "__init__.py").is_file():
        sys.path.append(str(path.parent))  # Such a file may import its neighbours by their bare names.
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    # In a package, this also imports the parents. Another file may have taken the name.
    known = sys.modules.get(name) if root == path.parent else importlib.import_module(name)
    if known and known.__dict__.get("__file__") == str(path):
        return known
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    # A file called like an imported module, such as select.py, must not displace it.
    is_new = sys.modules.setdefault(name, module) is module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        if is_new:
            del sys.modules[name]
        raise
    return module


def _import_root(path: Path, tree: ast.Module) -> Path:
    """Choose the folder from which a file's dotted name starts: the working folder, where that can be."""
    # `from ..ops import x` needs two packages above the file, and `from models.ops import x` in models/ one.
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    depths = [node.level or (node.module or "").startswith(f"{path.parent.name}.") for node in imports]
    root = path.parents[min(max(depths, default=0), len(path.parents) - 1)]
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    here = Path.cwd().resolve()
    is_installed_there = root != path.parent and (root.name == "src" or str(root) in sys.path)
    if root == here or is_installed_there or not root.is_relative_to(here):
        return root
    parts = path.relative_to(here).with_suffix("").parts
    # A folder without __init__.py gives way to any installed package of its name.
    top = importlib.util.find_spec(parts[0]) if all(part.isidentifier() for part in parts) else None
    return here if top and str(here / parts[0]) in (top.submodule_search_locations or ()) else root


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require(package: str, purpose: str) -> ModuleType:
    """Import `package`, or say that `purpose` needs it and how to install it."""
    try:
        return importlib.import_module(package)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise SbnconvError(f"{purpose} needs {package}. Run `pip install {package}`.") from error
        raise SbnconvError(
            f"{purpose} needs {package}, which fails to import ({describe(error)}). "
            f"Install a {package} that matches your torch."
        ) from error
