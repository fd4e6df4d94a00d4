"""Runs a command in a child process, so that a crash in native code still ends with a message.

No handler inside a process can be trusted after a segmentation fault, and none runs when the system ends it
for want of memory. The parent only waits: it has imported nothing large, and passes signals on.
"""

import mmap
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType

from sbnconv._scratch import Scratch, clear_abandoned

_SECONDS_TO_STOP = 3
_UNFINISHED = 255

_may_fork = False


class Crashed(Exception):
    """The child ended without a result. The message says how."""


def allow_forking() -> None:
    """For the process's own entry point. A program that calls the command in its process must not fork."""
    global _may_fork
    _may_fork = hasattr(os, "fork")


def supervised(command: Callable[[], int], output: Path) -> int:
    """The exit status that `command` returns. Raises `Crashed`.

    Args:
        command: Does the work and prints its result.
        output: The file that it writes, or one beside it. What a crash leaves there is removed.
    """
    if not _may_fork:
        return command()
    finished = mmap.mmap(-1, 1)  # shared with the child
    finished[0] = _UNFINISHED
    stops = [
        each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if callable(signal.getsignal(each))
    ]
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)  # until each process has its handlers
    scratch = None
    try:
        scratch = Scratch(Path(tempfile.gettempdir()))
        lifeline, held = os.pipe()
        child = os.fork()
    except OSError:  # The command will name the shortage, if it meets it too.
        if scratch is not None:
            scratch.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)
        return command()
    if child == 0:
        os.close(held)
        tempfile.tempdir = str(scratch.path)
        _prepare_child(lifeline, stops)
        finished[0] = command()
        return finished[0]
    try:
        status = _wait(child, stops)
    finally:
        scratch.close()
        clear_abandoned(Path(os.path.realpath(output)).parent)
    if status >= 0:
        return status
    if finished[0] != _UNFINISHED:  # It crashed on its way out, with the work done.
        return finished[0]
    raise Crashed(_explain(signal.Signals(-status)))


def _prepare_child(lifeline: int, stops: list[signal.Signals]) -> None:
    handlers = {number: signal.getsignal(number) for number in stops}

    def stop(number: int, frame: FrameType | None) -> None:
        # A terminal signals both processes, and the parent's copy must not interrupt the cleaning up.
        for each in stops:
            signal.signal(each, signal.SIG_IGN)
        handler = handlers[signal.Signals(number)]
        assert callable(handler)
        handler(number, frame)

    def stop_with_parent() -> None:
        os.read(lifeline, 1)  # Nothing is ever written. It returns when the parent is gone.
        os.kill(os.getpid(), signal.SIGTERM)

    for number in stops:
        signal.signal(number, stop)
    threading.Thread(target=stop_with_parent, name="lifeline", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)


def _wait(child: int, stops: list[signal.Signals]) -> int:
    """The child's exit status, or minus the signal that ended it unasked."""
    received: list[int] = []

    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(child, number)

    def relay(number: int, _: FrameType | None) -> None:
        if not received:
            received.append(number)
            send(number)
            signal.alarm(_SECONDS_TO_STOP)  # Inside native code it cannot answer.

    signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGKILL))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, the child's status would be lost.
    for number in stops:
        signal.signal(number, relay)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.alarm(0)
    received.append(0)  # Its number may now be another process's, so nothing more is relayed.
    return 128 + received[0] if status < 0 and received[0] else status


def _explain(ending: signal.Signals) -> str:
    if ending == signal.SIGKILL:
        return (
            "the export was killed, most likely for want of memory. Nothing was written. "
            "Try a smaller --input, or a machine with more memory."
        )
    return (
        f"onnxruntime or another native library crashed ({ending.name}). Nothing was written. "
        "Run it again with --verbose to see the step."
    )
