"""Lets long work announce itself without printing. The command line listens; the library does not."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Listener = Callable[[str, int | None], AbstractContextManager[Advance]]

_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


def task(description: str, total_bytes: int | None = None) -> AbstractContextManager[Advance]:
    """A stretch of work. The context gives a function to call with each number of bytes done."""
    listener = _listener.get()
    return listener(description, total_bytes) if listener else nullcontext(lambda _: None)


@contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
