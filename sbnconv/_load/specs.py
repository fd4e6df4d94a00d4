"""Reads `--model`, in the forms that the help gives and in those that people type."""

import functools
import importlib.util
import re
from pathlib import Path

from sbnconv._architectures import Record
from sbnconv._errors import SbnconvError
from sbnconv._load.constructor import Constructor
from sbnconv._load.discovery import constructors_in
from sbnconv._load.libraries import LIBRARIES, find_name, library_model, model_names, no_such_model
from sbnconv._load.packages import is_installed
from sbnconv._user_code import import_user_code, make_importable

# `torchvision:resnet18`, `torchvision.models.video.r3d_18`, `timm/resnet18.a1_in1k`, `hf-hub:timm/resnet18`.
_IN_LIBRARY = re.compile(
    r"(?:hf[-_]hub:)?(torchvision(?:\.models(?:\.\w+)*)?(?::+|[./])|timm(?:\.models(?:\.\w+)*)?(?::+|[./]))"
    r"([\w.-]+)"
)
# A drive's colon is followed by a path, never by a plain name.
_WITH_CALLABLE = re.compile(r"(.+?)::?([^\W\d][\w.]*)")


def constructors_for(spec: str, record: Record) -> list[Constructor]:
    """What `spec` may mean. Only a file, a module or a bare name can give more than one."""
    spec = _tidy(spec)
    if library := _IN_LIBRARY.fullmatch(spec):
        return [_in_library(library[1].rstrip(":./"), library[2], record)]
    if _names_callable(spec):
        source, name = _split(spec)
        return [_users(source, name)]
    if not spec or spec.endswith(":") or spec.startswith(":"):
        raise SbnconvError(
            f"--model {spec} does not say where the model is. Write auto, torchvision:NAME, timm:NAME, "
            "path/to/file.py or package.module, the last two with :callable if you like."
        )
    source = _with_suffix(spec)
    if source.endswith(".py"):
        return constructors_in(import_user_code(source, "--model"), source)
    if Path(spec).expanduser().is_file():
        raise SbnconvError(f"--model {spec} is a file but not Python code. Name a .py file, or a model.")
    return _by_name(spec, record)


def names_one_constructor(spec: str) -> bool:
    """Whether `spec` says both where the model is and what it is called."""
    spec = _tidy(spec)
    return _IN_LIBRARY.fullmatch(spec) is not None or _names_callable(spec)


def _tidy(spec: str) -> str:
    return spec.strip().removesuffix("()")


def _names_callable(spec: str) -> bool:
    return _WITH_CALLABLE.fullmatch(spec) is not None and not Path(spec).expanduser().is_file()


def _split(spec: str) -> tuple[str, str]:
    source, _, name = spec.rpartition(":")
    return _with_suffix(source.removesuffix(":")), name


def _with_suffix(source: str) -> str:
    """`models/net` is `models/net.py`, or the package in that folder."""
    if source.endswith(".py") or Path(source).name == source:
        return source
    return str(Path(source) / "__init__.py") if Path(source).expanduser().is_dir() else f"{source}.py"


def _in_library(source: str, name: str, record: Record) -> Constructor:
    library = source.partition(".")[0]
    # `torchvision.models:ResNet` and `timm:create_model` are callables like any other.
    if find_name(library, name) is None and source != library:
        return _users(source, name)
    return library_model(library, name, record)


def _users(source: str, name: str) -> Constructor:
    module = import_user_code(source, "--model")
    try:
        target = functools.reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise no_such_model(source, name, vars(module)) from error
    return Constructor.of(f"{source}:{name}", target)


def _by_name(spec: str, record: Record) -> list[Constructor]:
    """A module, a library's model, or `package.module.callable`."""
    make_importable(Path.cwd())
    installed = [library for library in LIBRARIES if is_installed(library)]
    # A file in the working folder is the user's own, whatever the libraries call their models.
    is_local = Path(f"{spec}.py").is_file() or Path(spec, "__init__.py").is_file()
    named = [] if is_local else [library for library in installed if find_name(library, spec)]
    if named:
        return [library_model(library, spec, record) for library in named]
    if spec not in LIBRARIES and _is_module(spec):
        return constructors_in(import_user_code(spec, "--model"), spec)
    source, _, name = spec.rpartition(".")
    if source.endswith(".py") or (source and _is_module(source)):
        return [_users(source, name)]
    if absent := [library for library in LIBRARIES if library not in installed]:
        raise SbnconvError(
            f"--model {spec} is no module here, and no installed library has a model of that name. If it is "
            f"{' or '.join(absent)}'s, run `pip install {' '.join(absent)}`."
        )
    names = (name for library in LIBRARIES for name in model_names(library))
    raise no_such_model(f"--model {spec} is no module here, and torchvision or timm", spec, names)


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        # Looking for a module imports its package. If that lacks a requirement, importing will say so.
        return not f"{name}.".startswith(f"{error.name}.") and "__path__" not in str(error)
    except (Exception, SystemExit):
        return all(part.isidentifier() for part in name.split("."))
