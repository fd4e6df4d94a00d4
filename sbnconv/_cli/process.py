"""Prepares the process: its standard streams, its signals and its garbage collector."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn, TextIO

from sbnconv._cli.running import UNUSABLE, print_error


@contextmanager
def command_process() -> Iterator[None]:
    """Run a command in this block, and nothing after it."""
    _exit_on_signals()
    # Most of a short command is start-up. Collections during imports and at exit find nothing to free.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    with _watched_streams():
        yield


def _exit_on_signals() -> None:
    """As exceptions, so that a job ended by a scheduler or a closed terminal removes its partial output."""
    signal.signal(signal.SIGTERM, _exit)
    # `nohup` has asked for it to be ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _hang_up)


def _exit(number: int, _: FrameType | None) -> NoReturn:
    sys.exit(128 + number)


def _hang_up(number: int, frame: FrameType | None) -> NoReturn:
    # The terminal and the shell each send one, and the second must not interrupt the cleaning up.
    signal.signal(number, signal.SIG_IGN)
    _exit(number, frame)


class _WatchedFile(io.FileIO):
    """Keeps its first failure to itself, since rich and typer would turn that into exit status 1."""

    failure: OSError | None = None
    stops_the_command = False

    def write(self, content: Any) -> int:
        if self.failure is None:
            try:
                return super().write(content)
            except OSError as error:
                self.failure = error
                if self.stops_the_command:
                    sys.exit(UNUSABLE)
        return len(content)


@contextmanager
def _watched_streams() -> Iterator[None]:
    """A stream that is closed or full gives exit status 2."""
    _fill_closed_descriptors()
    result, log = (_WatchedFile(number, "w", closefd=False) for number in (1, 2))
    result.stops_the_command = True
    sys.stdout, sys.stderr = _text_stream(result, sys.stdout), _text_stream(log, sys.stderr)
    try:
        yield
    except SystemExit as end:
        with suppress(SystemExit):
            sys.stdout.flush()
        if result.failure and not isinstance(result.failure, BrokenPipeError):  # as after `| head`
            print_error(f"cannot write to standard output: {result.failure.strerror}.")
        is_signal = isinstance(end.code, int) and end.code > 128
        if (result.failure or log.failure) and not is_signal:
            sys.exit(UNUSABLE)
        raise


def _fill_closed_descriptors() -> None:
    """Otherwise the next file to be opened would become standard output. Writing to these still fails."""
    while (number := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)


def _text_stream(file: _WatchedFile, original: TextIO | None) -> TextIO:
    if original is None:
        return io.TextIOWrapper(io.BufferedWriter(file), "utf-8", "backslashreplace", line_buffering=True)
    if os.name == "nt" and original.isatty():  # The console has a class of its own, and cannot be full.
        return original
    return io.TextIOWrapper(io.BufferedWriter(file), original.encoding, original.errors, line_buffering=True)
