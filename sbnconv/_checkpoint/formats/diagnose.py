"""Files that are mistaken for checkpoints, and what to tell their owner."""

import re

from sbnconv._checkpoint.damage import truncated, unsupported
from sbnconv._checkpoint.formats import distributed
from sbnconv._checkpoint.formats.archive import MAGIC
from sbnconv._checkpoint.formats.opened import OpenedFile
from sbnconv._errors import SbnconvError
from sbnconv._text import listing

_WEIGHTS_FILE = re.compile(r"\.(pth?|th|ckpt|bin|pkl|pt2|ptl|npz|pdparams|distcp|safetensors|onnx|pth\.tar)$")
_NUMBERED_SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.(safetensors|bin)$")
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


def refuse_lone_shard(opened: OpenedFile) -> None:
    """Refuse a shard, which reads like a whole checkpoint, so that every answer would be incomplete."""
    name = opened.path.name
    if name.endswith(".distcp") or (opened.head.startswith(MAGIC) and opened.archive.is_concatenated):
        raise SbnconvError(
            "it is one shard of a distributed checkpoint, or several files joined together. "
            "Pass the folder that holds .metadata and all the shards."
        )
    if _NUMBERED_SHARD.search(name) or distributed.is_hub_shard(opened):
        raise SbnconvError("it is one shard of several. Pass its folder.")


def unrecognised(opened: OpenedFile) -> SbnconvError:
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
