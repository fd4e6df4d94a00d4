"""Every format, recognised by its content. A new one is a test, a reader and a line of `_FORMATS`."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from sbnconv._checkpoint.damage import parsing
from sbnconv._checkpoint.data import File
from sbnconv._checkpoint.formats import arrays, folders, programs, safetensors, torch_legacy, torch_zip
from sbnconv._checkpoint.formats.opened import OpenedFile, unrecognised
from sbnconv._checkpoint.tree import (
    ONNX,
    SAFETENSORS,
    TORCH_ZIP,
    Checkpoint,
    Format,
    check_sharing,
    outside_tensors,
    take_inventory,
    walk,
)
from sbnconv._errors import SbnconvError, naming

# The IR version, then the tag of another field of ModelProto.
_ONNX_START = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42\x72]")


class _Reader(NamedTuple):
    format: Format
    matches: Callable[[OpenedFile], bool]
    read: Callable[[OpenedFile], Checkpoint]


def _not_a_checkpoint(_: OpenedFile) -> NoReturn:
    raise SbnconvError(
        "it is an ONNX file, not a PyTorch checkpoint. `audit` and `export` take it uncompressed."
    )


def _read_shard(opened: OpenedFile) -> Checkpoint:
    found = _recognise(opened)
    if found.format.name not in ("safetensors", "torch-zip", "torch-legacy"):
        raise SbnconvError(f"a {found.format.name} file cannot be a shard. Correct the index.")
    return found.read(opened)


_TORCHSCRIPT = Format("torchscript", "torch.jit.load", program="TorchScript")
_HUB_SHARDS = Format("torch-distributed", records_devices=False, sorts_keys=True)
_FORMATS = (
    _Reader(_HUB_SHARDS, folders.is_hub_shard, folders.read_hub_shards),
    _Reader(SAFETENSORS, safetensors.matches, safetensors.read),
    _Reader(Format("pt2", "torch.export.load", program="exported"), programs.is_pt2, programs.read_pt2),
    _Reader(_TORCHSCRIPT, programs.is_torchscript, programs.read_torchscript),
    _Reader(TORCH_ZIP, torch_zip.matches, torch_zip.read),
    _Reader(Format("torch-package"), programs.is_package, programs.read_package),
    _Reader(Format("npz", records_devices=False), arrays.is_npz, arrays.read_npz),
    _Reader(Format("torch-tar", "torch.load"), torch_legacy.is_tar, torch_legacy.read_tar),
    _Reader(Format("torch-legacy", "torch.load"), torch_legacy.is_legacy, torch_legacy.read_legacy),
    _Reader(Format("torch-distributed"), folders.is_dcp, folders.read_dcp),
    _Reader(Format("pickle", "pickle.load"), torch_legacy.is_pickle, torch_legacy.read_pickle),
    _Reader(ONNX, lambda opened: bool(_ONNX_START.match(opened.head)), _not_a_checkpoint),
    _Reader(Format("sharded", sorts_keys=True), folders.is_index, partial(folders.read_index, _read_shard)),
)


def is_onnx_file(path: Path) -> bool:
    """Tell an ONNX file by its first bytes. Raises SbnconvError if it is in no known format."""
    with naming(path), parsing("its structure", is_strict=False):
        opened = _open(path)
        return not _is_gzip(opened) and _recognise(opened).format.is_graph


def checkpoint_files(path: Path) -> list[Path]:
    """List the files that reading `path` would open, without reading them. Empty if it cannot be read."""
    with suppress(SbnconvError), parsing("its structure", is_strict=False):
        opened = _open(path)
        return [opened.path, *folders.shard_files(opened)]
    return []


def output_format(checkpoint: Checkpoint) -> Format:
    """Return the format that `write_checkpoint` gives."""
    return SAFETENSORS if checkpoint.format.is_safetensors else TORCH_ZIP


def read_checkpoint(path: Path) -> Checkpoint:
    """Open a file or folder as an inert tree. Tensors stay on disk."""
    with naming(path), parsing("its structure", is_strict=False):
        opened = _open(path)
        is_gzipped = _is_gzip(opened)
        opened = opened.gunzipped() if is_gzipped else opened
        found = _recognise(opened)
        checkpoint = found.read(opened)
        checkpoint.format, checkpoint.data = found.format, opened.file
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
    arrays.adopt_arrays(checkpoint)
    if checkpoint.arrays:  # Loading the file still imports what it did.
        adopted = take_inventory(list(walk(checkpoint.root, outside_tensors)))
        checkpoint.inventory = replace(adopted, imports=checkpoint.inventory.imports)


def _open(path: Path) -> OpenedFile:
    try:
        path.stat()  # From Python 3.14 on, `exists` takes a refusal for an absence.
    except FileNotFoundError:
        raise SbnconvError("there is no such file or folder. Check the path.") from None
    file = folders.entry_point(path) if path.is_dir() else path
    if not file.is_file():
        raise SbnconvError("it is a pipe or a device. Save it to a file first.")
    opened = OpenedFile(File(file))
    # No other file stands for a folder of such shards.
    if not (path.is_dir() and folders.is_hub_shard(opened)):
        folders.refuse_lone_shard(opened)
    return opened


def _is_gzip(opened: OpenedFile) -> bool:
    return opened.head.startswith(b"\x1f\x8b\x08") and not safetensors.matches(opened)


def _recognise(opened: OpenedFile) -> _Reader:
    for candidate in _FORMATS:
        if candidate.matches(opened):
            return candidate
    raise unrecognised(opened)
