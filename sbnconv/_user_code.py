"""Imports the user's own file or module, for `--model` and `--data`."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from sbnconv._errors import SbnconvError, describe


def import_user_code(source: str, flag: str) -> ModuleType:
    """`source` is `file.py` or `package.module`. Errors say that it came from `flag`."""
    path = Path(source).expanduser()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise SbnconvError(f"{flag} names the file {source}, which does not exist. Check the path.")
    make_importable(Path.cwd())
    try:
        return _import_file(path.resolve()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise SbnconvError(
            f"{flag} cannot import {source} ({describe(error)}). Run from the folder that holds it, "
            "with its requirements installed."
        ) from error


def make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import_file(path: Path) -> ModuleType:
    """Import it under the name that its owner would, since a saved model records that name."""
    parts = [] if path.stem == "__init__" else [path.stem]
    folder = path.parent
    while (folder / "__init__.py").is_file():
        parts.insert(0, folder.name)
        folder = folder.parent
    make_importable(folder)
    name = ".".join(parts)
    if folder != path.parent:
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    # A file called like an imported module, such as select.py, must not displace it.
    sys.modules.setdefault(name, module)
    spec.loader.exec_module(module)
    return module
