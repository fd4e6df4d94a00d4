"""How a malformed file becomes an error."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from sbnconv._errors import SbnconvError, describe

# What the standard parsers, and unpacking a structure of the wrong shape, can raise.
_MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, EOFError, RuntimeError),
    *(struct.error, zipfile.BadZipFile, zlib.error),
)


def damaged(cause: str) -> SbnconvError:
    return SbnconvError(f"the file is damaged: {cause}. Download, copy or save it again.")


def truncated(cause: str) -> SbnconvError:
    return SbnconvError(f"the file is truncated: {cause}. Download, copy or save it again.")


def unreadable(error: OSError) -> SbnconvError:
    return SbnconvError(f"cannot be read: {error.strerror or error}. Check the path and its permissions.")


@contextmanager
def parsing(what: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise damaged(f"{what} is malformed ({describe(error)})") from error
    except OSError as error:
        raise unreadable(error) from error
