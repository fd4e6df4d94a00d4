"""Optional packages."""

import importlib.util
from types import ModuleType

from sbnconv._errors import SbnconvError, describe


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
