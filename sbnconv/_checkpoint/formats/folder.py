"""Finds the file that stands for a folder."""

from pathlib import Path

from sbnconv._checkpoint.formats.distributed_safetensors import SHARD
from sbnconv._errors import SbnconvError
from sbnconv._text import listing

# In the order that Hugging Face's own loaders prefer.
_ENTRY_POINTS = (
    ".metadata",
    "__0.metadata",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
# timm's, beside a config.
_TIMM_FILES = ("pytorch_model.pth", "model.pth")
# The preferred kinds first. A variant's index is called like `model.safetensors.index.fp16.json`.
_PATTERNS = (
    "*.index.json",
    "*.index.*.json",
    "*.safetensors",
    "*.pth",
    "*.pth.tar",
    "*.bin",
    "*.pt",
    "*.ckpt",
)
_FORMAT_WORDS = ("index", "json", "safetensors", "pth", "tar", "bin", "pt", "ckpt")
# What trainers save beside the weights.
_TRAINING_STATE = (
    "optim",
    "scheduler",
    "scaler",
    "rng_state",
    "random_states",
    "training_args",
    "trainer_state",
)


def entry_point(folder: Path) -> Path:
    for name in _ENTRY_POINTS:
        if (folder / name).is_file():
            return folder / name
    if shards := [path for path in sorted(folder.glob("shard-*")) if SHARD.fullmatch(path.name)]:
        return shards[0]
    if any(folder.glob("*.distcp")):
        raise SbnconvError(
            "the distributed checkpoint has no .metadata file. The save did not finish, or the copy "
            "skipped hidden files: copy .metadata beside the shards."
        )
    found = [path for pattern in _PATTERNS for path in sorted(folder.glob(pattern))]
    weights = [path for path in found if not path.name.startswith(_TRAINING_STATE)]
    indexes = [path for path in weights if path.suffix == ".json"]
    if len(indexes) == 1:
        return indexes[0]
    if weights and (folder / "config.json").is_file():
        if named := [folder / name for name in _TIMM_FILES if folder / name in weights]:
            return named[0]
        if len({_variant(path) for path in indexes or weights}) == 1:
            return weights[0]
        names = listing(path.name for path in indexes or weights)
        raise SbnconvError(f"the folder holds several files of weights ({names}). Pass one of them.")
    holds = f" (it holds {listing(path.name for path in found)})" if found else ""
    raise SbnconvError(
        f"the folder is not a Hugging Face, timm or distributed checkpoint{holds}. Pass a file instead."
    )


def _variant(path: Path) -> tuple[str, ...]:
    """What `model.fp16.safetensors` and `pytorch_model.fp16.bin`, the same weights, have in common."""
    parts = path.name.removeprefix("pytorch_").split(".")
    return tuple(part for part in parts if part not in _FORMAT_WORDS)
