"""The one place that silences other libraries, and the user's own `print` calls.

Nothing is silenced while the `sbnconv` logger is enabled for DEBUG, which is what `--verbose` does.
"""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

_LIBRARIES = ("torch", "onnx", "onnx_ir", "onnxscript", "timm", "transformers", "huggingface_hub")
_STDOUT, _STDERR = 1, 2
_SILENT = logging.CRITICAL + 1


def is_verbose() -> bool:
    return logging.getLogger("sbnconv").isEnabledFor(logging.DEBUG)


@contextmanager
def quiet() -> Iterator[None]:
    """Drop prints, warnings, and the logs of the libraries that sbnconv calls. Other loggers go on."""
    if is_verbose():
        yield
        return
    levels = {logger: logger.level for logger in _library_loggers()}
    try:
        _set_levels(dict.fromkeys(levels, _SILENT))
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        # A library that was imported meanwhile has chosen its own.
        _set_levels({logger: level for logger, level in levels.items() if logger.level == _SILENT})


def _set_levels(levels: dict[logging.Logger, int]) -> None:
    """Each `setLevel` clears the cache of every logger there is, so it is called once for all."""
    for logger, level in levels.items():
        logger.level = level
    logging.root.setLevel(logging.root.level)


def _library_loggers() -> list[logging.Logger]:
    """Each library's top logger, and those below it that do not inherit their level."""
    loggers = [logging.getLogger(name) for name in _LIBRARIES]
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if getattr(logger, "level", 0) and name.partition(".")[0] in _LIBRARIES:
            loggers.append(logging.getLogger(name))
    return loggers


@contextmanager
def without_native_stdout() -> Iterator[None]:
    """Drop what C++ code and child processes write past `sys.stdout`. If verbose, send it to stderr."""
    with ExitStack() as stack:
        with suppress(OSError):  # The process may have no standard output.
            saved = os.dup(_STDOUT)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, _STDOUT)
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(_STDERR if is_verbose() else nowhere.fileno(), _STDOUT)
        yield
