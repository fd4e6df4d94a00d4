"""`--verbose`: the library's log on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from sbnconv._text import printable


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


@contextmanager
def logged_to_stderr() -> Iterator[None]:
    """At this level the library also stops silencing torch and onnxruntime."""
    logger, handler = logging.getLogger("sbnconv"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter("[{asctime}] {message}", "%H:%M:%S", style="{"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
