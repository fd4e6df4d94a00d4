"""Writes results. A file appears whole or not at all, replaces no input, and is as private as its input."""

import errno
import os
import pickle
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from sbnconv._caller import option
from sbnconv._checkpoint import Checkpoint, Format, checkpoint_files, output_format, write_checkpoint
from sbnconv._errors import SbnconvError, describe
from sbnconv._progress import task
from sbnconv._report import FileReport, Note, Report
from sbnconv._scratch import NO_ROOM, Scratch
from sbnconv._source import Source

_DOUBLE_SUFFIXES = (".pth.tar", ".pt.tar", ".safetensors.index.json", ".bin.index.json")
# Configs, indexes and code are found beside the inputs without being named, and are never results.
_INPUT_SUFFIXES = (".json", ".py")
# In a folder that was named, these may be earlier results. Anything else there may be read, as images are.
_OUTPUT_SUFFIXES = (".pt", ".pth", ".safetensors", ".onnx", ".data", ".html", ".htm")
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)


class Destination:
    """Where a result goes. A path that cannot be used is refused at once, before any long work.

    Args:
        path: The file to write.
        sources: What the result is made from.
        force: Whether an existing file may be replaced. One that is read never is.
        in_place: The result is a whole new version of a source's own file, and so may take its place.
    """

    def __init__(self, path: Path, *sources: Source, force: bool = False, in_place: bool = False) -> None:
        self.path = path
        self._force = force
        models = [source.path for source in sources if source.path]
        self._private = [*models, *(file for model in models for file in checkpoint_files(model))]
        with self._explained():
            self._is_in_place = in_place and any(_is_same(path, model) for model in models)
        self._read = [file for source in sources for file in source.files if file != source.path]
        self._read += [] if self._is_in_place else self._private
        self.check(path)

    def protect(self, files: Iterable[Path]) -> None:
        """Add files that belong to the model, and that only opening it shows, such as ONNX external data."""
        files = list(files)
        self._private += files
        self._read += [] if self._is_in_place else files
        self.check(self.path)

    def check(self, path: Path) -> None:
        """Refuse `path`, which is the result or a file to be written beside it, if it cannot be used."""
        with self._explained():
            if path.is_dir():
                raise SbnconvError(f"the output {path} is a folder. Name a file instead.")
            if not path.parent.is_dir():
                raise SbnconvError(f"the folder of the output {path} does not exist. Create it first.")
            if not path.exists():
                return
            if not path.is_file():
                raise SbnconvError(f"the output {path} is not a regular file. Name a file instead.")
            if self._may_be_read(path.resolve()):
                raise SbnconvError(f"the output {path} would replace an input. Name another output.")
            if not self._force:
                raise _taken(path, "already exists")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Give a scratch path with the result's name, which becomes the result if the block succeeds.

        Files written beside the scratch path move with it. Without `force` nothing is replaced, not even a
        file that another run wrote in the meantime.
        """
        # Write through a symbolic link, as `open` would, instead of replacing the link.
        target = Path(os.path.realpath(self.path))
        with self._explained(), closing(Scratch(target.parent)) as scratch:
            main = scratch.path / target.name
            yield main
            files = [*(file for file in scratch.path.iterdir() if file != main), main]
            places = {file: target.with_name(file.name) for file in files}
            for new, place in places.items():
                self._prepare(new, place)
            (_replace if self._force else _add)(places)

    def _may_be_read(self, file: Path) -> bool:
        if file.suffix in _INPUT_SUFFIXES or any(_is_same(file, each) for each in self._read):
            return True
        folders = [] if file.suffix in _OUTPUT_SUFFIXES else filter(Path.is_dir, self._read)
        return any(_is_same(file, each) for folder in folders for each in _files_below(folder))

    def _prepare(self, new: Path, place: Path) -> None:
        """Set the permissions of `new`: those of the file that it replaces, less what an input withholds."""
        status = new.stat()
        mode = status.st_mode
        if self._force and place.exists():
            self.check(place)
            mode = place.stat().st_mode
            # Without this, a power cut just after the rename could lose both the old and the new file.
            with new.open("rb+") as file:
                os.fsync(file.fileno())
        for each in (file.stat() for file in self._private if file.exists()):
            if not each.st_mode & stat.S_IROTH:
                mode &= ~stat.S_IRWXO
            if not each.st_mode & (stat.S_IRGRP if each.st_gid == status.st_gid else stat.S_IROTH):
                mode &= ~stat.S_IRWXG
        with suppress(PermissionError):  # FAT and some network drives have no permissions of each file's own.
            new.chmod(stat.S_IMODE(mode))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = ""
            if error.errno in NO_ROOM:
                remedy = " Make room, or name an output on another disk."
            elif error.errno in _NOT_ALLOWED:
                remedy = " Name an output in a folder that you may write to."
            raise SbnconvError(
                f"cannot write {self.path}: {error.strerror or error}. Nothing was changed.{remedy}"
            ) from error


class CheckpointDestination(Destination):
    """Where an open checkpoint is written again: at `output`, or beside it with `tag` in its name."""

    def __init__(
        self, checkpoint: Checkpoint, source: Source, output: Path | None, tag: str, *, force: bool
    ) -> None:
        assert source.path is not None
        if checkpoint.unwritable:
            raise SbnconvError(
                f"the file cannot be rewritten, because {checkpoint.unwritable}. "
                "Pass --model to `sbnconv convert` to build a whole model from its weights."
            )
        self._checkpoint = checkpoint
        self._format = output_format(checkpoint)
        suffix = ".safetensors" if self._format.is_safetensors else ".pt"
        path = output or default_output(source.path, tag, suffix if source.path.is_dir() else None)
        check_suffix(path, self._format)
        super().__init__(path, source, force=force, in_place=True)

    def write(self, report: Report, substitutes: Mapping[Any, Any] | None = None) -> None:
        """Write the tree as it now stands, and record that in `report`.

        Args:
            substitutes: Nodes to be written as other nodes: a wrapper as its child, or a class as another.
        """
        with self.writing() as scratch:
            write_checkpoint(self._checkpoint, scratch, substitutes)
        report.output = FileReport(str(self.path), self._format.name)
        if self._checkpoint.format.loader == "pickle.load":
            text = "The result is a torch file: open it with torch.load, not pickle.load."
            report.notes.append(Note("output-format", text))
        if self._format.is_safetensors and self.path.suffix != ".safetensors":
            text = "The result is a safetensors file, whatever its name: torch.load may not open it."
            report.notes.append(Note("output-format", text))


def save_whole(model: object, path: Path, remedy: str) -> None:
    """Pickle a live model with `torch.save`. `remedy` ends the message if it cannot be pickled."""
    import torch

    try:
        # Through a file object, so that a full disk is an OSError.
        with task("Saving"), path.open("wb") as file:
            torch.save(model, file)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        if isinstance(error.__context__, OSError) or "PytorchStreamWriter" in str(error):
            raise OSError(errno.EIO, getattr(error.__context__, "strerror", "the write failed")) from error
        raise SbnconvError(f"the model cannot be pickled whole ({describe(error)}). {remedy}") from error


def check_suffix(path: Path, written: Format) -> None:
    """Refuse a name that promises another format than the checkpoint will have."""
    if path.suffix in (".gz", ".onnx") or (path.suffix == ".safetensors" and not written.is_safetensors):
        raise SbnconvError(
            f"the result is an uncompressed {written.name} file, which the name {path.name} would "
            "misdescribe. Name it otherwise with -o."
        )


def default_output(source: Path, tag: str = "", suffix: str | None = None) -> Path:
    """Name a file beside `source`: `model.pt` gives `model<tag>.pt`, or `model<tag><suffix>`."""
    source = source if source.name not in ("", "..") else source.resolve()
    name = source.name.removesuffix(".gz")
    double = (each for each in _DOUBLE_SUFFIXES if name.endswith(each))
    own = "" if source.is_dir() else next(double, Path(name).suffix)
    return source.with_name(name.removesuffix(own) + tag + (own if suffix is None else suffix))


def _is_same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return False


def _files_below(top: Path) -> Iterator[Path]:
    """List the files at any depth, through links too."""
    seen = set()
    for folder, subfolders, files in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
        else:
            seen.add(real)
            yield from (Path(folder, name) for name in files)


def _replace(places: dict[Path, Path]) -> None:
    for new, place in places.items():
        new.replace(place)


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


def _taken(path: Path, how: str) -> SbnconvError:
    remedy = option("Pass --force to replace it, or name another output.", "Name another output.")
    return SbnconvError(f"{path} {how}. {remedy}")
