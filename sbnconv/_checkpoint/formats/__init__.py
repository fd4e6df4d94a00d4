"""Every format, recognised by its content. A new format is one module and one line of `_FORMATS`."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from sbnconv._checkpoint.arrays import adopt_arrays
from sbnconv._checkpoint.damage import interpreting
from sbnconv._checkpoint.data import File
from sbnconv._checkpoint.file_format import ONNX, SAFETENSORS, TORCH_ZIP, Format
from sbnconv._checkpoint.formats import (
    diagnose,
    distributed,
    distributed_safetensors,
    folder,
    gzipped,
    npz,
    plain_pickle,
    pt2,
    safetensors,
    sharded,
    torch_legacy,
    torch_package,
    torch_tar,
    torch_zip,
    torchscript,
)
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._checkpoint.traversal import check_sharing, outside_tensors, take_inventory, walk
from sbnconv._checkpoint.tree import Checkpoint
from sbnconv._errors import SbnconvError, naming

# The IR version, then the tag of another field of ModelProto.
_ONNX_START = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42\x72]")
_RANK_FILE = re.compile(rf".*\.(distcp|metadata)|{distributed_safetensors.SHARD.pattern}")


class _Reader(NamedTuple):
    format: Format
    matches: Callable[[OpenedFile], bool]
    read: Callable[[OpenedFile], Checkpoint]


def _not_a_checkpoint(_: OpenedFile) -> NoReturn:
    raise SbnconvError(
        "it is an ONNX file, not a PyTorch checkpoint. `audit` and `export` take it uncompressed."
    )


def _read_shard(source: OpenedFile) -> Checkpoint:
    found = _recognise(source)
    if found.format.name not in ("safetensors", "torch-zip", "torch-legacy"):
        raise SbnconvError(f"a {found.format.name} file cannot be a shard. Correct the index.")
    return found.read(source)


_FORMATS = (
    _Reader(
        Format("torch-distributed", records_devices=False, sorts_keys=True),
        distributed_safetensors.matches,
        distributed_safetensors.read,
    ),
    _Reader(SAFETENSORS, safetensors.matches, safetensors.read),
    _Reader(Format("pt2", "torch.export.load", program="exported"), pt2.matches, pt2.read),
    _Reader(
        Format("torchscript", "torch.jit.load", program="TorchScript"), torchscript.matches, torchscript.read
    ),
    _Reader(TORCH_ZIP, torch_zip.matches, torch_zip.read),
    _Reader(Format("torch-package"), torch_package.matches, torch_package.read),
    _Reader(Format("npz", records_devices=False), npz.matches, npz.read),
    _Reader(Format("torch-tar", "torch.load"), torch_tar.matches, torch_tar.read),
    _Reader(Format("torch-legacy", "torch.load"), torch_legacy.matches, torch_legacy.read),
    _Reader(Format("torch-distributed"), distributed.matches, distributed.read),
    _Reader(Format("pickle", "pickle.load"), plain_pickle.matches, plain_pickle.read),
    _Reader(ONNX, lambda source: bool(_ONNX_START.match(source.head)), _not_a_checkpoint),
    _Reader(
        Format("sharded", sorts_keys=True), sharded.matches, lambda source: sharded.read(source, _read_shard)
    ),
)


def is_onnx_file(path: Path) -> bool:
    """By its first bytes, whatever it is called. Raises SbnconvError if it is in no known format."""
    with naming(path), interpreting("its structure"):
        source = _open(path)
        return not _is_gzip(source) and _recognise(source).format.is_graph


def checkpoint_files(path: Path) -> list[Path]:
    """List the files that reading `path` would open, without reading them. Empty if it cannot be read."""
    with suppress(SbnconvError), interpreting("its structure"):
        source = _open(path)
        if sharded.matches(source):
            shards = {source.path.parent / name for name in sharded.weight_map(source).values()}
        elif distributed.matches(source) or distributed_safetensors.matches(source):
            shards = {file for file in source.path.parent.iterdir() if _RANK_FILE.fullmatch(file.name)}
        else:
            shards = set()
        return [source.path, *shards]
    return []


def output_format(checkpoint: Checkpoint) -> Format:
    """The format that `write_checkpoint` gives."""
    return SAFETENSORS if checkpoint.format.is_safetensors else TORCH_ZIP


def read_checkpoint(path: Path) -> Checkpoint:
    """Open a file or folder as an inert tree. Tensors stay on disk."""
    with naming(path), interpreting("its structure"):
        source = _open(path)
        is_gzipped = _is_gzip(source)
        if is_gzipped:
            source = gzipped.unwrap(source)
        found = _recognise(source)
        checkpoint = found.read(source)
        checkpoint.format, checkpoint.data = found.format, source.file
        if is_gzipped:
            checkpoint.format = replace(found.format, name=f"gzip+{found.format.name}", is_gzipped=True)
        _survey(checkpoint)
        return checkpoint


def write_checkpoint(
    checkpoint: Checkpoint, path: Path, substitutes: Mapping[Any, Any] | None = None
) -> None:
    """Write the tree as it now stands, with each stand-in in `substitutes` replaced by its value."""
    if checkpoint.data:
        checkpoint.data.require_unchanged()
    if checkpoint.format.is_safetensors:
        safetensors.write(checkpoint, path)
    else:
        torch_zip.write(checkpoint, path, {**checkpoint.arrays, **(substitutes or {})})


def _survey(checkpoint: Checkpoint) -> None:
    nodes = list(walk(checkpoint.root, outside_tensors))
    check_sharing(nodes)
    checkpoint.inventory = take_inventory(nodes)
    adopt_arrays(checkpoint)
    if checkpoint.arrays:  # Loading the file still imports what it did.
        adopted = take_inventory(list(walk(checkpoint.root, outside_tensors)))
        checkpoint.inventory = replace(adopted, imports=checkpoint.inventory.imports)


def _open(path: Path) -> OpenedFile:
    if not path.exists():
        raise SbnconvError("there is no such file or folder. Check the path.")
    if path.is_dir():
        path = folder.entry_point(path)
        if distributed_safetensors.SHARD.fullmatch(path.name):  # No other file stands for such a folder.
            return OpenedFile(File(path))
    if not path.is_file():
        raise SbnconvError("it is a pipe or a device. Save it to a file first.")
    source = OpenedFile(File(path))
    diagnose.refuse_lone_shard(source)
    return source


def _is_gzip(source: OpenedFile) -> bool:
    return gzipped.matches(source) and not safetensors.matches(source)


def _recognise(source: OpenedFile) -> _Reader:
    for candidate in _FORMATS:
        if candidate.matches(source):
            return candidate
    raise diagnose.unrecognised(source)
