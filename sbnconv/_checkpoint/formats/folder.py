"""Finds the file that stands for a folder."""

from pathlib import Path

from sbnconv._errors import SbnconvError
from sbnconv._text import listing

# In the order that Hugging Face's own loaders prefer.
_ENTRY_POINTS = (
    ".metadata",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PATTERNS = ("*.index.json", "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt")


def entry_point(folder: Path) -> Path:
    for name in _ENTRY_POINTS:
        if (folder / name).is_file():
            return folder / name
    if any(folder.glob("*.distcp")):
        raise SbnconvError(
            "the distributed checkpoint has no .metadata file. The save did not finish, or the copy "
            "skipped hidden files: copy .metadata beside the shards."
        )
    found = [path for pattern in _PATTERNS for path in sorted(folder.glob(pattern))]
    indexes = [path for path in found if path.suffix == ".json"]
    if len(indexes) == 1 or (len(found) == 1 and (folder / "config.json").is_file()):
        return found[0]
    holds = f" (it holds {listing(path.name for path in found)})" if found else ""
    raise SbnconvError(
        f"the folder is not a Hugging Face, timm or distributed checkpoint{holds}. Pass a file instead."
    )
