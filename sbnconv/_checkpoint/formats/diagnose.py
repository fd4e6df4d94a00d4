"""Files that are mistaken for checkpoints, and what to tell their owner."""

import re
from pathlib import Path

from sbnconv._checkpoint.formats.archive import MAGIC
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._errors import SbnconvError
from sbnconv._text import listing

_WEIGHTS_FILE = re.compile(r"\.(pth?|th|ckpt|bin|pkl|pt2|safetensors|onnx|pth\.tar)$")
_NUMBERED_SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.(safetensors|bin)$")
_COMPRESSED = {
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"7z\xbc\xaf": "7z",
    b"Rar!": "RAR",
    b"\x1f\x8b": "gzip inside gzip",
}
_OTHER_FRAMEWORKS = {b"\x89HDF": "HDF5 (Keras)", b"\x93NUMPY": "numpy", b"GGUF": "GGUF"}


def refuse_lone_shard(source: OpenedFile) -> None:
    """A shard reads like a whole checkpoint, and every answer about it would be quietly incomplete."""
    name = source.path.name
    if name.endswith(".distcp") or (source.head.startswith(MAGIC) and source.archive.is_concatenated):
        raise SbnconvError(
            "it is one shard of a distributed checkpoint, or several files joined together. "
            "Pass the folder that holds .metadata and all the shards."
        )
    if _NUMBERED_SHARD.search(name):
        raise SbnconvError("it is one shard of several. Pass its folder, or the *.index.json in it.")


def unrecognised(source: OpenedFile) -> SbnconvError:
    return SbnconvError(_diagnose(source))


def _diagnose(source: OpenedFile) -> str:
    head, text = source.head, source.text.lower()
    if not head:
        return "the file is empty. The save or download did not finish: do it again."
    if text.startswith("version https://git-lfs"):
        return "it is a Git LFS pointer, not the file itself. Run `git lfs pull`."
    if re.match(r"<(!doctype|html|head|\?xml|!--|meta|script)", text):
        return "it is an HTML page, saved in place of the download. Fetch the raw file's address instead."
    if head.startswith(MAGIC):
        return _archive("zip", source.archive.paths)
    if head[257:262] == b"ustar":
        return _tar(source.path)
    for magic, name in _COMPRESSED.items():
        if head.startswith(magic):
            return f"it is compressed with {name}. Unpack it, and pass the checkpoint inside."
    for magic, name in _OTHER_FRAMEWORKS.items():
        if head.startswith(magic):
            return f"it is a {name} file, not a PyTorch checkpoint. Pass a file that torch saved."
    if not any(head):
        return "it starts with nothing but zeros. The save or download did not finish: do it again."
    return (
        f"it is not a checkpoint in any format that sbnconv reads (it starts {head[:16]!r}). "
        "Pass a file from torch.save, a safetensors file or an ONNX file."
    )


def _tar(path: Path) -> str:
    import tarfile

    try:
        with tarfile.open(path, "r:") as archive:
            names = [member.name for member, _ in zip(archive, range(1000), strict=False)]
    except tarfile.TarError:
        names = []
    if {"pickle", "storages", "tensors"} <= set(names):
        return "it is in the tar format of torch 0.1. Load it with torch, and save it again."
    return _archive("tar", names)


def _archive(kind: str, names: list[str]) -> str:
    if inside := [name for name in names if _WEIGHTS_FILE.search(name)]:
        return f"it is a {kind} archive that holds {listing(inside)}. Unpack it, and pass the file inside."
    return (
        f"it is a {kind} archive, not a checkpoint (it holds {listing(names) or 'nothing'}). "
        "Unpack it, and pass the checkpoint inside."
    )
