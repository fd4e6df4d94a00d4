"""Every format, recognised by its content. A new format is one module and one line of `_FORMATS`."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from sbnconv._checkpoint.damage import parsing
from sbnconv._checkpoint.data import File
from sbnconv._checkpoint.formats import (
    distributed,
    folder,
    gzipped,
    impostors,
    plain_pickle,
    pt2,
    safetensors,
    sharded,
    torch_legacy,
    torch_zip,
    torchscript,
)
from sbnconv._checkpoint.formats.source import Source
from sbnconv._checkpoint.tree import Checkpoint
from sbnconv._checkpoint.walk import check_limits
from sbnconv._errors import SbnconvError, naming

_GZIP = "gzip+"
# The IR version, then the tag of another field of ModelProto.
_ONNX_START = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42\x72]")


class _Format(NamedTuple):
    name: str
    matches: Callable[[Source], bool]
    read: Callable[[Source], Checkpoint]


def _not_a_checkpoint(_: Source) -> NoReturn:
    raise SbnconvError(
        "it is an ONNX file, not a PyTorch checkpoint. `audit` and `export` take it uncompressed."
    )


def _read_shard(source: Source) -> Checkpoint:
    found = _recognise(source)
    if found.name not in ("safetensors", "torch-zip", "torch-legacy"):
        raise SbnconvError(f"a {found.name} file cannot be a shard. Correct the index.")
    return found.read(source)


_FORMATS = (
    _Format("safetensors", safetensors.matches, safetensors.read),
    _Format("pt2", pt2.matches, pt2.read),
    _Format("torchscript", torchscript.matches, torchscript.read),
    _Format("torch-zip", torch_zip.matches, torch_zip.read),
    _Format("torch-legacy", torch_legacy.matches, torch_legacy.read),
    _Format("torch-distributed", distributed.matches, distributed.read),
    _Format("pickle", plain_pickle.matches, plain_pickle.read),
    _Format("onnx", lambda source: bool(_ONNX_START.match(source.head)), _not_a_checkpoint),
    _Format("sharded", sharded.matches, lambda source: sharded.read(source, _read_shard)),
)


def detect_format(path: Path) -> str:
    """The format's name, without reading the rest. What is inside gzip is not looked at."""
    with naming(path), parsing("its structure"):
        source = _open(path)
        return "gzip" if _is_gzip(source) else _recognise(source).name


def read_checkpoint(path: Path) -> Checkpoint:
    """Open a file or folder as an inert tree. Tensors stay on disk."""
    with naming(path), parsing("its structure"):
        source = _open(path)
        wrapper = _GZIP if _is_gzip(source) else ""
        source = gzipped.unwrap(source) if wrapper else source
        found = _recognise(source)
        checkpoint = found.read(source)
        checkpoint.format = wrapper + found.name
        check_limits(checkpoint.root)
        return checkpoint


def output_format(checkpoint: Checkpoint) -> str:
    """The format that `write_checkpoint` gives."""
    return "safetensors" if checkpoint.format.removeprefix(_GZIP) == "safetensors" else "torch-zip"


def write_checkpoint(
    checkpoint: Checkpoint, path: Path, substitutes: Mapping[Any, Any] | None = None
) -> None:
    """Write the tree as it now stands, with each stand-in in `substitutes` replaced by its value."""
    if output_format(checkpoint) == "safetensors":
        safetensors.write(checkpoint, path)
    else:
        torch_zip.write(checkpoint, path, substitutes or {})


def _open(path: Path) -> Source:
    if not path.exists():
        raise SbnconvError("there is no such file or folder. Check the path.")
    path = folder.entry_point(path) if path.is_dir() else path
    if not path.is_file():
        raise SbnconvError("it is a pipe or a device. Save it to a file first.")
    source = Source(File(path))
    impostors.refuse_lone_shard(source)
    return source


def _is_gzip(source: Source) -> bool:
    return gzipped.matches(source) and not safetensors.matches(source)


def _recognise(source: Source) -> _Format:
    for candidate in _FORMATS:
        if candidate.matches(source):
            return candidate
    raise impostors.unrecognised(source)
