"""Lets a message name a flag to someone at the command line, and a parameter to a Python caller."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_command = ContextVar("is_command", default=False)


def option(flag: str, parameter: str) -> str:
    """What this caller would write: `option("--no-fold", "fold=False")`."""
    return flag if _is_command.get() else parameter


@contextmanager
def from_command_line() -> Iterator[None]:
    token = _is_command.set(True)
    try:
        yield
    finally:
        _is_command.reset(token)
