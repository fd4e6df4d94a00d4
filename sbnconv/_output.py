"""Output files appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sbnconv._errors import SbnconvError

_DOUBLE_SUFFIXES = (".pth.tar", ".pt.tar", ".safetensors.index.json", ".bin.index.json")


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
            raise SbnconvError(f"{path} already exists. Pass --force to replace it, or name another output.")
    except OSError as error:
        raise _cannot_write(path, error) from error


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Give a scratch path with the same file name, which becomes `path` if the block succeeds.

    Files written beside the scratch path, such as ONNX external data, move with it.
    """
    # Write through a symbolic link, as `open` would, instead of replacing the link.
    target = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(prefix=".sbnconv-", dir=target.parent) as folder:
            scratch = Path(folder) / target.name
            yield scratch
            files = [*(file for file in Path(folder).iterdir() if file != scratch), scratch]
            for file in files:
                _prepare_to_replace(file, target.with_name(file.name))
            for file in files:
                file.replace(target.with_name(file.name))
    except OSError as error:
        raise _cannot_write(path, error) from error


def _prepare_to_replace(new: Path, old: Path) -> None:
    if not old.exists():
        return
    # Without this, a power cut just after the rename could lose both the old and the new file.
    with new.open("rb+") as file:
        os.fsync(file.fileno())
    shutil.copymode(old, new)


def _cannot_write(path: Path, error: OSError) -> SbnconvError:
    return SbnconvError(
        f"cannot write {path}: {error.strerror or error}. Nothing was changed; "
        "name an output in a writable folder with enough space."
    )


def default_output(source: Path, tag: str = "", suffix: str | None = None) -> Path:
    """Beside `source`: `model.pt` gives `model<tag>.pt`, or `model<tag><suffix>`."""
    source = source if source.name not in ("", "..") else source.resolve()
    name = source.name.removesuffix(".gz")
    own = (
        "" if source.is_dir() else next((s for s in _DOUBLE_SUFFIXES if name.endswith(s)), Path(name).suffix)
    )
    return source.with_name(name.removesuffix(own) + tag + (own if suffix is None else suffix))
