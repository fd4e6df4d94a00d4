"""Reads `--model`, in the forms that the help gives and in those that people type."""

import difflib
import importlib.util
import re
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from operator import attrgetter
from pathlib import Path

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._model.constructor import Constructor
from sbnconv._model.libraries import LIBRARIES, find_name, library_model, model_names
from sbnconv._model.own_code import OwnCode
from sbnconv._model.recognition.record import Record
from sbnconv._question import Question, Unknown
from sbnconv._user_code import import_user_code, is_installed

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
        if source == library or find_name(library, name):  # `torchvision.models:ResNet` is a plain callable.
            return [in_library(library, name, record)]
    if named := list(with_name(spec, record)) if not re.search(r"[:/]|\.py\b", spec) else []:
        if Path(f"{spec}.py").is_file():
            reason = f"{spec} is both a file here and a library's model, {named[0].spec}."
            raise Question([Unknown("--model", f"{spec}.py", reason)])
        return named
    found = _WITH_CALLABLE.fullmatch(spec)
    source, name = found.groups() if found else (spec, "")
    if Path(source).name != source and not source.endswith(".py"):  # `models/net`, or a package's folder
        source = f"{source}/__init__.py" if Path(source).expanduser().is_dir() else f"{source}.py"
    if not (name or source.endswith(".py") or _is_module(source)):
        source, _, name = source.rpartition(".")  # `package.module.callable`
        if not (source.endswith(".py") or _is_module(source)):
            raise _not_found(spec)
    module = import_user_code(source, option("--model", "model="))
    try:
        return (
            [Constructor.of(f"{source}:{name}", attrgetter(name)(module))]
            if name
            else OwnCode(source, module)
        )
    except AttributeError as error:
        raise _no_such_model(source, name, vars(module)) from error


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


def _is_module(name: str) -> bool:
    """Whether there is such a module, here or installed. Looking imports nothing."""
    top, *rest = name.split(".")
    if not top.isidentifier() or name in LIBRARIES:
        return False
    found = PathFinder.find_spec(top, [str(Path.cwd())]) or importlib.util.find_spec(top)
    for part in rest:
        found = found and PathFinder.find_spec(part, list(found.submodule_search_locations or ()))
    return found is not None


def _no_such_model(what: str, name: str, names: Iterable[str]) -> SbnconvError:
    similar = difflib.get_close_matches(name, list(dict.fromkeys(names)))
    advice = f"Did you mean {' or '.join(similar)}?" if similar else "Check its name."
    return SbnconvError(f"{what} has no model called {name}. {advice}")


def _not_found(spec: str) -> SbnconvError:
    if absent := [library for library in LIBRARIES if not is_installed(library)]:
        return SbnconvError(
            f"{spec} is no module. For a library's model, run `pip install {' '.join(absent)}`."
        )
    forms = f"{option('--model', 'model=')} takes auto, torchvision:NAME, timm:NAME, FILE.py or a module."
    names = (name for library in LIBRARIES for name in model_names(library))
    return _no_such_model(f"{forms} torchvision or timm", spec, names)
