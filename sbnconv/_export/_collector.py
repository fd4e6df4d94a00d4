"""Importing torch and tracing make millions of objects that stay alive.

Python's garbage collector would search them again and again, for a fifth of an export's time.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived() -> Iterator[None]:
    """No collection runs in the block, and its objects are not searched until `thawing` ends."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def thawing() -> Iterator[None]:
    try:
        yield
    finally:
        gc.unfreeze()
