"""Makes the process end cleanly, with the right status: on a signal, a full stream or a native crash."""

import atexit
import gc
import io
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, TextIO

from sbnconv._cli.running import UNUSABLE, print_error
from sbnconv._scratch import Scratch, clear_abandoned

_STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_STOP = 3

# A program that calls a command in its own process must not be forked.
_may_fork = False


class Crashed(Exception):
    """The child process ended without a result. The message says how."""


class _Stopped(BaseException):
    """A signal asked to stop. Guards around the user's code would take a SystemExit for that code's own."""


@contextmanager
def command_process() -> Iterator[None]:
    """Run a command in this block, and nothing after it."""
    global _may_fork
    _may_fork = hasattr(os, "fork")
    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as `nohup` asks
            signal.signal(number, _stop)
    # Most of a short command is start-up. Collections during imports and at exit find nothing to free.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    with _watched_streams():
        yield


def _stop(number: int, _: FrameType | None) -> NoReturn:
    """Exit by an exception, so that a job ended by a scheduler or a closed terminal removes its output."""
    # The terminal, the shell and a parent may each send one, and the second must not interrupt that.
    for each in _STOPS:
        signal.signal(each, signal.SIG_IGN)
    raise _Stopped(128 + number)


def supervised(command: Callable[[], int], beside: Path) -> int:
    """Run a command in a child process, so that a crash in native code still ends with a message.

    No handler inside a process can be trusted after a segmentation fault, and none runs when the system ends
    it for want of memory.

    Args:
        command: Does the work, prints its result, and returns the exit status.
        beside: Its output, or a file beside that. What a crash leaves there is removed.

    Raises:
        Crashed: A signal that this process did not send ended the child.
    """
    if not _may_fork:
        return command()
    import multiprocessing

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, the child's status would be lost.
    with ExitStack() as stack:
        try:
            scratch = stack.enter_context(closing(Scratch(Path(tempfile.gettempdir()))))
            child = multiprocessing.get_context("fork").Process(target=_run_as_child, args=[command, scratch])
            child.start()
        except OSError:  # The command will name the shortage, if it meets it too.
            return command()
        try:
            child.join()
        finally:
            # This process may have been told to stop. Inside native code the child cannot answer.
            for number in (signal.SIGINT, *_STOPS):
                signal.signal(number, signal.SIG_IGN)
            child.terminate()
            child.join(_SECONDS_TO_STOP)
            child.kill()
            child.join()
            clear_abandoned(Path(os.path.realpath(beside)).parent)
    if (status := child.exitcode or 0) >= 0:
        return status
    if -status == signal.SIGKILL:
        raise Crashed(
            "the export was killed, most likely for want of memory. Nothing was written. "
            "Try a smaller --input, or a machine with more memory."
        )
    raise Crashed(
        f"onnxruntime or another native library crashed ({signal.Signals(-status).name}). Nothing was "
        "written. Run it again with --verbose to see the step."
    )


def _run_as_child(command: Callable[[], int], scratch: Scratch) -> None:
    import multiprocessing

    def stop_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and passes it on as SIGTERM.
    threading.Thread(target=stop_with_parent, daemon=True).start()
    tempfile.tempdir = str(scratch.path)  # The parent removes it, as this process runs no exit handlers.
    multiprocessing.set_start_method(None, force=True)  # The user's code may choose its own.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115 (multiprocessing closed it, and questions need it)
    with _watched_streams():
        sys.exit(command())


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
    """Exit with 2 if standard output or error is closed or full, and with a signal's status after one."""
    _fill_closed_descriptors()
    result, log = (_WatchedFile(number, "w", closefd=False) for number in (1, 2))
    result.stops_the_command = True
    sys.stdout, sys.stderr = _text_stream(result, sys.stdout), _text_stream(log, sys.stderr)
    try:
        yield
    except _Stopped as stop:
        sys.exit(*stop.args)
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
    """Keep the next file that is opened from becoming standard output. Writing to these still fails."""
    while (number := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)


def _text_stream(file: _WatchedFile, original: TextIO | None) -> TextIO:
    if original is None:
        return io.TextIOWrapper(io.BufferedWriter(file), "utf-8", "backslashreplace", line_buffering=True)
    if os.name == "nt" and original.isatty():  # The console has a class of its own, and cannot be full.
        return original
    return io.TextIOWrapper(io.BufferedWriter(file), original.encoding, original.errors, line_buffering=True)
