"""Importing torch and tracing make millions of objects that stay alive.

Python's garbage collector would search them again and again, for a fifth of an export's time.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_may_freeze = ContextVar("may_freeze", default=False)


@contextmanager
def long_lived() -> Iterator[None]:
    """No collection runs in the block. Under `freezing`, later ones skip its objects too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _may_freeze.get():
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def freezing() -> Iterator[None]:
    """Only for a command, which owns its process: what a library's caller froze would thaw as well."""
    token = _may_freeze.set(True)
    try:
        yield
    finally:
        _may_freeze.reset(token)
        gc.unfreeze()
