"""Opens a file for the readers to recognise, and says what it is if none of them does."""

import itertools
import json
import re
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from sbnconv import _progress
from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import damaged, truncated, unsupported
from sbnconv._checkpoint.data import CHUNK, Data, File, inflated
from sbnconv._checkpoint.formats.archive import MAGIC, Archive
from sbnconv._errors import SbnconvError
from sbnconv._text import byte_size, listing

_WEIGHTS_FILE = re.compile(r"\.(pth?|th|ckpt|bin|pkl|pt2|ptl|npz|pdparams|distcp|safetensors|onnx|pth\.tar)$")
_COMPRESSED = {
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"7z\xbc\xaf": "7z",
    b"Rar!": "RAR",
    b"\x1f\x8b": "gzip inside gzip",
}
_OTHER_FRAMEWORKS = {
    b"\x89HDF": "an HDF5 (Keras)",
    b"\x93NUMPY": "a numpy",
    b"GGUF": "a GGUF",
    b"\x04\0\0\0\x01\0\0\0\x03\0\0\0V 1": "a Lua Torch",
    b"\x12\x01\0\0\0\0\0\0": "an MXNet",
}
_FLATBUFFERS = {
    b"PTMF": "TorchScript in the flatbuffer format for mobile",
    b"ET12": "an ExecuTorch program",
    b"TFL3": "a TensorFlow Lite model",
}


class OpenedFile:
    """A file, with its first bytes and its table of contents if it is an archive."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.path = file.path
        self.head = file.read(0, min(file.size, 1024))

    @cached_property
    def archive(self) -> Archive:
        return Archive(self.file)

    @cached_property
    def tar_members(self) -> dict[str, tuple[int, int]]:
        """The offset and size of each of the first members, if it is a tar archive."""
        if self.head[257:262] != b"ustar":
            return {}
        import tarfile

        members = {}
        with suppress(tarfile.TarError), tarfile.open(self.path, "r:") as archive:
            for member in itertools.islice(archive, 1000):
                members[member.name] = member.offset_data, member.size
        return members

    def has_record(self, name: str) -> bool:
        return self.head.startswith(MAGIC) and name in self.archive

    @property
    def text(self) -> str:
        """The start of the file, as text in whichever Unicode encoding an editor saved it."""
        return self.head.decode(json.detect_encoding(self.head), errors="ignore").lstrip()

    def gunzipped(self) -> "OpenedFile":
        import gzip

        try:
            with _progress.task("Decompressing"), gzip.open(self.path) as stream:
                chunks = iter(lambda: stream.read(CHUNK), b"")
                return OpenedFile(inflated(chunks, self.file.size, "If it is genuine, gunzip it first."))
        except EOFError as error:
            raise truncated("its gzip stream stops in the middle") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise damaged(f"its gzip stream is corrupt ({error})") from error

    def sibling(self, name: Any) -> File:
        """Open a shard that this file names. It must lie in this file's folder."""
        if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
            raise SbnconvError(
                f"it names the shard {name!r:.200}, outside its own folder. Correct the index."
            )
        path = self.path.parent / name
        if not path.is_file():
            raise SbnconvError(f"the shard {name} is missing. Copy every shard into {self.path.parent}.")
        return File(path)


def read_json(data: Data, name: str) -> dict[str, Any]:
    """Read a JSON object. `name` is what to call the file in an error."""
    if data.size > limits.MAX_JSON_BYTES:
        raise limits.exceeded(f"{name} is larger than {byte_size(limits.MAX_JSON_BYTES)}")
    try:
        value = json.loads(data.read())
    except (ValueError, RecursionError) as error:
        raise SbnconvError(
            f"{name} is not valid JSON ({error}). Correct it, or download it again."
        ) from error
    if not isinstance(value, dict):
        raise SbnconvError(f"{name} does not hold a JSON object. Correct it, or download it again.")
    return value


def unrecognised(opened: OpenedFile) -> SbnconvError:
    """Make the error for a file that is in no known format."""
    if opened.has_record("model.json") and opened.has_record("version"):
        return unsupported("it is TorchScript from torch 1.2 or earlier")
    if "sys_info" in opened.tar_members:  # the first member of torch 0.1's format
        return truncated("its tar archive stops in the middle")
    if program := _FLATBUFFERS.get(opened.head[4:8]):
        return unsupported(f"it is {program}", "Pass the model that it was made from.")
    return SbnconvError(_diagnose(opened))


def _diagnose(opened: OpenedFile) -> str:
    head, text = opened.head, opened.text.lower()
    if not head:
        return "the file is empty. The save or download did not finish: do it again."
    if text.startswith("version https://git-lfs"):
        return "it is a Git LFS pointer, not the file itself. Run `git lfs pull`."
    if re.match(r"<(!doctype|html|head|\?xml|!--|meta|script)", text):
        return "it is an HTML page, saved in place of the download. Fetch the raw file's address instead."
    if head.startswith(MAGIC):
        return _archive("zip", opened.archive.paths)
    if head[257:262] == b"ustar":
        return _archive("tar", list(opened.tar_members))
    for magic, name in _COMPRESSED.items():
        if head.startswith(magic):
            return f"it is compressed with {name}. Unpack it, and pass the checkpoint inside."
    for magic, name in _OTHER_FRAMEWORKS.items():
        if head.startswith(magic):
            return f"it is {name} file, not a PyTorch checkpoint. Pass a file that torch saved."
    if not any(head):
        return "it starts with nothing but zeros. The save or download did not finish: do it again."
    return (
        f"its format is unsupported, or it is not a checkpoint (it starts {head[:16]!r}). "
        "Pass a file from torch.save, a safetensors file or an ONNX file."
    )


def _archive(kind: str, names: list[str]) -> str:
    if inside := [name for name in names if _WEIGHTS_FILE.search(name)]:
        return f"it is a {kind} archive that holds {listing(inside)}. Unpack it, and pass the file inside."
    return f"it is a {kind} archive of an unsupported kind: it holds {listing(names) or 'nothing'}."
