"""The caller's own terms: flags at the command line, parameters in Python, and paths as they are typed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_is_command = ContextVar("is_command", default=False)


def option(flag: str, parameter: str) -> str:
    """What this caller would write: `option("--no-fold", "fold=False")`."""
    return flag if _is_command.get() else parameter


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` for the home folder, unless there is a file by that very name."""
    # `Path.expanduser` raises an error for `~draft.pt`.
    return Path(path if os.path.lexists(path) else os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def from_command_line() -> Iterator[None]:
    token = _is_command.set(True)
    try:
        yield
    finally:
        _is_command.reset(token)
