"""Output files appear whole or not at all."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sbnconv._caller import option
from sbnconv._errors import SbnconvError

_DOUBLE_SUFFIXES = (".pth.tar", ".pt.tar", ".safetensors.index.json", ".bin.index.json")
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)


def check_destination(path: Path, *, force: bool) -> None:
    """Refuse a destination now, before any long work is spent on it."""
    try:
        if path.is_dir():
            raise SbnconvError(f"the output {path} is a folder. Name a file instead.")
        if not path.parent.is_dir():
            raise SbnconvError(f"the folder of the output {path} does not exist. Create it first.")
        if path.exists() and not path.is_file():
            raise SbnconvError(f"the output {path} is not a regular file. Name a file instead.")
        if path.exists() and not force:
            raise _taken(path, "already exists")
    except OSError as error:
        raise _cannot_write(path, error) from error


@contextmanager
def atomic_output(path: Path, *, force: bool = True) -> Iterator[Path]:
    """Give a scratch path with the same file name, which becomes `path` if the block succeeds.

    Files written beside the scratch path, such as ONNX external data, move with it. Without `force`
    nothing is replaced, not even a file that another run wrote in the meantime.
    """
    # Write through a symbolic link, as `open` would, instead of replacing the link.
    target = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(prefix=scratch_prefix(os.getpid()), dir=target.parent) as folder:
            scratch = Path(folder) / target.name
            yield scratch
            files = [*(file for file in Path(folder).iterdir() if file != scratch), scratch]
            (_replace if force else _add)({file: target.with_name(file.name) for file in files})
    except OSError as error:
        raise _cannot_write(path, error) from error


def scratch_prefix(pid: int) -> str:
    """How the folders of that process's unfinished outputs are named."""
    return f".sbnconv-{pid}-"


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A folder for working files. Running out of room in the block is blamed on it."""
    with using_temporary_space(), tempfile.TemporaryDirectory(prefix="sbnconv-") as folder:
        yield Path(folder)


@contextmanager
def using_temporary_space() -> Iterator[None]:
    """For a block that writes nowhere but in the temporary folder."""
    remedy = "Make room there, or set TMPDIR to another folder."
    try:
        folder = tempfile.gettempdir()
    except FileNotFoundError as error:
        raise SbnconvError(f"the temporary folder is full or read-only. {remedy}") from error
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise SbnconvError(f"the temporary folder {folder} is full ({error.strerror}). {remedy}") from error


def _replace(places: dict[Path, Path]) -> None:
    for new, old in places.items():
        _prepare_to_replace(new, old)
    for new, old in places.items():
        new.replace(old)


def _add(places: dict[Path, Path]) -> None:
    """Put all the files in their places, or none if a place is taken."""
    with ExitStack() as undo:
        for new, place in places.items():
            try:
                _move_unless_taken(new, place)
            except FileExistsError as error:
                raise _taken(place, "was written by another run in the meantime") from error
            undo.callback(place.unlink)
        undo.pop_all()


def _move_unless_taken(new: Path, place: Path) -> None:
    try:
        place.hardlink_to(new)
    except FileExistsError:
        raise
    except OSError:  # FAT and many network drives have no hard links. Claim the name, then fill it.
        place.touch(exist_ok=False)
        new.replace(place)


def _prepare_to_replace(new: Path, old: Path) -> None:
    if not old.exists():
        return
    # Without this, a power cut just after the rename could lose both the old and the new file.
    with new.open("rb+") as file:
        os.fsync(file.fileno())
    shutil.copymode(old, new)


def _taken(path: Path, how: str) -> SbnconvError:
    remedy = option("Pass --force to replace it, or name another output.", "Name another output.")
    return SbnconvError(f"{path} {how}. {remedy}")


def _cannot_write(path: Path, error: OSError) -> SbnconvError:
    remedy = ""
    if error.errno in NO_ROOM:
        remedy = " Make room, or name an output on another disk."
    elif error.errno in _NOT_ALLOWED:
        remedy = " Name an output in a folder that you may write to."
    return SbnconvError(f"cannot write {path}: {error.strerror or error}. Nothing was changed.{remedy}")


def default_output(source: Path, tag: str = "", suffix: str | None = None) -> Path:
    """Beside `source`: `model.pt` gives `model<tag>.pt`, or `model<tag><suffix>`."""
    source = source if source.name not in ("", "..") else source.resolve()
    name = source.name.removesuffix(".gz")
    own = (
        "" if source.is_dir() else next((s for s in _DOUBLE_SUFFIXES if name.endswith(s)), Path(name).suffix)
    )
    return source.with_name(name.removesuffix(own) + tag + (own if suffix is None else suffix))
