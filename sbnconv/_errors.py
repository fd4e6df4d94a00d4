"""The exceptions that expected failures raise."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


class SbnconvError(Exception):
    """The input or the call cannot be used. The message gives the cause and what to do next."""


class CannotRun(SbnconvError):
    """A model raised an error, or the runtime refused it."""


def describe(error: BaseException) -> str:
    """Another library's exception in one line, to quote in a message of ours."""
    line = next(iter(str(error).strip().splitlines()), "")
    line = line if len(line) <= 300 else f"{line[:300].rsplit(' ', 1)[0]} ..."
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's name, once, in front of any SbnconvError from the block."""
    try:
        yield
    except SbnconvError as error:
        if not str(error).startswith(f"{path}: "):
            error.args = (f"{path}: {error}",)
        raise
