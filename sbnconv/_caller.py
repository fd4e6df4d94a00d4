"""The caller's own terms: flags at the command line, parameters in Python, and paths as they are typed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_is_command = ContextVar("is_command", default=False)
_is_interactive = ContextVar("is_interactive", default=False)


def option(flag: str, parameter: str) -> str:
    """What this caller would write: `option("--no-fold", "fold=False")`."""
    return flag if _is_command.get() else parameter


def is_interactive() -> bool:
    """Whether someone at a terminal can answer a question."""
    return _is_interactive.get()


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` for the home folder, unless there is a file by that very name."""
    # `Path.expanduser` raises an error for `~draft.pt`.
    return Path(path if os.path.lexists(path) else os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def from_command_line(*, interactive: bool = False) -> Iterator[None]:
    tokens = _is_command.set(True), _is_interactive.set(interactive)
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)
