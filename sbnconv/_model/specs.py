"""Reads `--model`, in the forms that the help gives and in those that people type."""

import difflib
import functools
import importlib.util
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._model.constructor import Constructor
from sbnconv._model.libraries import LIBRARIES, find_name, library_model, model_names
from sbnconv._model.own_code import OwnCode
from sbnconv._model.recognition.record import Record
from sbnconv._question import Question, Unknown
from sbnconv._user_code import import_user_code, is_installed, is_local, make_importable

# `torchvision:resnet18`, `torchvision.models.video.r3d_18`, `timm/resnet18.a1_in1k`, `hf-hub:timm/resnet18`.
_IN_LIBRARY = re.compile(r"(?:hf[-_]hub:)?((?:torchvision|timm)(?:\.models(?:\.\w+)*)?)(?::+|[./])([\w.-]+)")
# A drive's colon is followed by a path, never by a plain name.
_WITH_CALLABLE = re.compile(r"(.+?)::?([^\W\d][\w.]*)")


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
