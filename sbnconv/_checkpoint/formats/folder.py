"""Checkpoints that are folders: the file that stands for one, and an index of shards."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sbnconv._checkpoint.formats.distributed import HUB_SHARD
from sbnconv._checkpoint.formats.opened import OpenedFile, read_json
from sbnconv._checkpoint.tree import Checkpoint, entries_of
from sbnconv._errors import SbnconvError, naming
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
_ENDINGS = ("index.json", "index.*.json", "safetensors", "pth", "pth.tar", "bin", "pt", "ckpt")
# What trainers save beside the weights.
_TRAINING_STATE = re.compile(r"optim|scheduler|scaler|rng_state|random_states|training_args|trainer_state")


def entry_point(folder: Path) -> Path:
    """Find the file that stands for a folder."""
    for name in _ENTRY_POINTS:
        if (folder / name).is_file():
            return folder / name
    if shards := [path for path in sorted(folder.glob("shard-*")) if HUB_SHARD.fullmatch(path.name)]:
        return shards[0]
    if any(folder.glob("*.distcp")):
        raise SbnconvError(
            "the distributed checkpoint has no .metadata file. The save did not finish, or the copy "
            "skipped hidden files: copy .metadata beside the shards."
        )
    found = [path for ending in _ENDINGS for path in sorted(folder.glob(f"*.{ending}"))]
    weights = [path for path in found if not _TRAINING_STATE.match(path.name)]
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
    """Return what `model.fp16.safetensors` and `pytorch_model.fp16.bin`, the same weights, have in common."""
    parts = path.name.removeprefix("pytorch_").split(".")
    return tuple(part for part in parts if part not in ".".join(_ENDINGS).split("."))


def is_index(opened: OpenedFile) -> bool:
    # By name too, so that a broken index is reported as broken JSON.
    return opened.text.startswith("{") or opened.path.name.endswith(".index.json")


def weight_map(opened: OpenedFile) -> dict[str, Any]:
    found = read_json(opened.file, opened.path.name).get("weight_map")
    if not isinstance(found, dict):
        raise SbnconvError(
            'it is JSON without a "weight_map", so not the index of a sharded checkpoint. '
            "Pass the weights file, or its folder."
        )
    return found


def read_index(read_shard: Callable[[OpenedFile], Checkpoint], opened: OpenedFile) -> Checkpoint:
    """Read a `*.index.json`, which maps each weight to one of several files beside it."""
    shards = {}
    weights = {}
    for key, name in weight_map(opened).items():
        if not isinstance(name, str) or name not in shards:
            shard = OpenedFile(opened.sibling(name))
            with naming(name):
                shards[name] = entries_of(read_shard(shard).root) or {}
        if key not in shards[name]:
            raise SbnconvError(
                f"the index puts {key} in {name}, which lacks it. Take the index and shards from one save."
            )
        weights[key] = shards[name][key]
    # Loaders take every tensor of a shard, listed or not.
    unlisted = {key: value for shard in shards.values() for key, value in shard.items() if key not in weights}
    return Checkpoint(weights | unlisted, unwritable="it is sharded")
