"""How a file that cannot be read becomes an error.

It is called damaged only on evidence: bytes that no writer could have produced, or that contradict a size or
a checksum. Anything else that we cannot follow may be healthy, and is called unsupported.
"""

import pickle
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from sbnconv._errors import SbnconvError, describe

# What the standard parsers, and unpacking a structure of the wrong shape, can raise.
MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, EOFError, RuntimeError),
    *(struct.error, zlib.error, pickle.UnpicklingError),
)
_SAVE_AGAIN = "If the program that wrote it can load it, save the state_dict from there with torch.save."


def damaged(cause: str) -> SbnconvError:
    return SbnconvError(f"the file is damaged: {cause}. Download, copy or save it again.")


def truncated(cause: str) -> SbnconvError:
    return SbnconvError(f"the file is truncated: {cause}. Download, copy or save it again.")


def unsupported(cause: str, remedy: str = _SAVE_AGAIN) -> SbnconvError:
    return SbnconvError(f"this form of file is unsupported: {cause}. {remedy}")


def unfamiliar(what: str, error: Exception) -> SbnconvError:
    return unsupported(f"{what} is not laid out as sbnconv expects ({describe(error)})")


def unreadable(error: OSError) -> SbnconvError:
    remedy = ""
    if isinstance(error, PermissionError):
        remedy = " Check its permissions."
    elif isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        remedy = " Check the path."
    return SbnconvError(f"cannot be read: {error.strerror or error}.{remedy}")


@contextmanager
def parsing(what: str, *, is_strict: bool = True) -> Iterator[None]:
    """Call an error in the block damage, or without `is_strict` a layout that we do not know."""
    try:
        yield
    except MALFORMED as error:
        cause = f"{what} is malformed ({describe(error)})"
        raise (damaged(cause) if is_strict else unfamiliar(what, error)) from error
    except OSError as error:
        raise unreadable(error) from error
