"""Lets long work announce itself without printing: in the log, and to the command line's display."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Listener = Callable[[str, int | None], AbstractContextManager[Advance]]

_logger = logging.getLogger("sbnconv")
_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


@contextmanager
def task(description: str, total: int | None = None) -> Iterator[Advance]:
    """A step of a job. Gives a function to call with each amount done, out of `total` bytes or samples."""
    listener = _listener.get()
    start = time.perf_counter()
    _logger.info("%s", description)
    try:
        with listener(description, total) if listener else nullcontext(lambda _: None) as advance:
            yield advance
    finally:
        _logger.info("%s took %.2f s", description, time.perf_counter() - start)


@contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
