"""Folders for unfinished files. A later run clears those that a killed one left."""

import errno
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from sbnconv._errors import SbnconvError

if sys.platform != "win32":
    import fcntl

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_NAME = re.compile(r"\.sbnconv-(\d{1,9})-\w{8}")
# The file is renamed once it is locked. Where it cannot be, a day without writing counts as the end.
_LOCK, _UNLOCKED = "lock", "unlocked"
_DAY = 24 * 60 * 60


class Scratch:
    """A private, empty folder below `parent`, whose lock is held until `close` or the end of the process.

    A lock shows that a run is alive from other containers and hosts too, which a process id does not.
    """

    def __init__(self, parent: Path) -> None:
        clear_abandoned(parent)
        with ExitStack() as stack:
            folder = Path(tempfile.mkdtemp(prefix=f".sbnconv-{os.getpid()}-", dir=parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            self.path = folder / "files"
            self.path.mkdir()
            if sys.platform != "win32":
                lock = stack.enter_context((folder / _UNLOCKED).open("wb"))
                with suppress(OSError):  # Some network drives have no locks.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    (folder / _UNLOCKED).rename(folder / _LOCK)
            self.close = stack.pop_all().close


def clear_abandoned(parent: Path) -> None:
    """Remove the scratch folders in `parent` whose runs have ended."""
    with suppress(OSError):
        for folder in parent.glob(".sbnconv-*"):
            if (name := _NAME.fullmatch(folder.name)) and _is_abandoned(folder, int(name[1])):
                shutil.rmtree(folder, ignore_errors=True)


def _is_abandoned(folder: Path, pid: int) -> bool:
    try:
        if sys.platform == "win32" or (folder / _UNLOCKED).exists():
            return all(time.time() - path.lstat().st_mtime > _DAY for path in (folder, *folder.rglob("*")))
        if not (folder / _LOCK).is_file():
            os.kill(pid, 0)  # This sends nothing, and raises if there is no such process.
            return False
        with (folder / _LOCK).open("rb+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    except OSError as error:
        return isinstance(error, ProcessLookupError)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Give a folder for working files. Running out of room in the block is blamed on it."""
    with using_temporary_space() as parent, closing(Scratch(parent)) as scratch:
        yield scratch.path


@contextmanager
def using_temporary_space() -> Iterator[Path]:
    """Give the system's temporary folder, for a block that writes nowhere else."""
    remedy = "Make room there, or set TMPDIR to another folder."
    try:
        folder = Path(tempfile.gettempdir())
    except FileNotFoundError as error:
        raise SbnconvError(f"the temporary folder is full or read-only. {remedy}") from error
    try:
        yield folder
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise SbnconvError(f"the temporary folder {folder} is full ({error.strerror}). {remedy}") from error
