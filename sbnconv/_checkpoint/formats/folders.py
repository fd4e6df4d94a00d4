"""Reads checkpoints that are folders: shards with an index, and `torch.distributed.checkpoint`."""

import json
import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from sbnconv._checkpoint import dtypes
from sbnconv._checkpoint.damage import damaged, unsupported
from sbnconv._checkpoint.data import Data, File, Memory
from sbnconv._checkpoint.formats import safetensors, torch_zip
from sbnconv._checkpoint.formats.archive import MAGIC, Archive
from sbnconv._checkpoint.formats.opened import OpenedFile, read_json
from sbnconv._checkpoint.tensors import dense_tensor, shape_of
from sbnconv._checkpoint.tree import Checkpoint, Tensor, View, entries_of, key_text
from sbnconv._checkpoint.unpickle import unpickle
from sbnconv._checkpoint.values import read_view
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
_NUMBERED_SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.(safetensors|bin)$")

_UNWRITABLE = "it is a distributed checkpoint"
MISSING_RANK = (
    "The files do not record how many ranks saved them, so the last rank's may be missing. "
    "Copy the files of every rank into the one folder."
)
# Saved without collectives, each rank has metadata of its own.
_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_METADATA_CLASS = re.compile(rb"torch\.distributed\.(_shard\.)?checkpoint\.metadata")

_HUB_SHARD = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")
_RANK_FILE = re.compile(rf".*\.(distcp|metadata)|{_HUB_SHARD.pattern}")

# The index of its first element in the whole, and the piece itself.
Piece = tuple[tuple[int, ...], Any]


def entry_point(folder: Path) -> Path:
    """Find the file that stands for a folder."""
    for name in _ENTRY_POINTS:
        if (folder / name).is_file():
            return folder / name
    if shards := [path for path in sorted(folder.glob("shard-*")) if _HUB_SHARD.fullmatch(path.name)]:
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


def refuse_lone_shard(opened: OpenedFile) -> None:
    """Refuse a shard, which reads like a whole checkpoint, so that every answer would be incomplete."""
    name = opened.path.name
    if name.endswith(".distcp") or (opened.head.startswith(MAGIC) and opened.archive.is_concatenated):
        raise SbnconvError(
            "it is one shard of a distributed checkpoint, or several files joined together. "
            "Pass the folder that holds .metadata and all the shards."
        )
    if _NUMBERED_SHARD.search(name) or is_hub_shard(opened):
        raise SbnconvError("it is one shard of several. Pass its folder.")


def shard_files(opened: OpenedFile) -> list[Path]:
    """List the other files that belong to the checkpoint that `opened` stands for."""
    folder = opened.path.parent
    if is_dcp(opened) or is_hub_shard(opened):
        return [file for file in folder.iterdir() if _RANK_FILE.fullmatch(file.name)]
    return [folder / name for name in set(_weight_map(opened).values())] if is_index(opened) else []


def is_index(opened: OpenedFile) -> bool:
    # By name too, so that a broken index is reported as broken JSON.
    return opened.text.startswith("{") or opened.path.name.endswith(".index.json")


def _weight_map(opened: OpenedFile) -> dict[str, Any]:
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
    for key, name in _weight_map(opened).items():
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


def is_dcp(opened: OpenedFile) -> bool:
    return _METADATA_CLASS.search(opened.head[:80]) is not None


def read_dcp(opened: OpenedFile) -> Checkpoint:
    """Read the `.metadata` pickles, which locate each value inside the `.distcp` files."""
    read_value = _shard_reader(opened)
    described: dict[str, Any] = {}
    nesting: dict[str, Any] = {}
    pieces: dict[str, list[Piece]] = {}
    for file in _metadata_files(opened):
        with file.stream() as stream:
            metadata = unpickle(stream).root.attributes
        described |= metadata["state_dict_metadata"]
        nesting |= entries_of(metadata.get("planner_data")) or {}
        for index, location in metadata["storage_data"].items():
            name, corner = index.attributes["fqn"], shape_of(index.attributes.get("offset") or ())
            pieces.setdefault(name, []).append((corner, read_value(name, location.attributes)))
    root: dict[Any, Any] = {}
    for name, description in described.items():
        if name not in pieces:
            raise damaged(f"no shard holds {name}")
        *parents, last = nesting.get(name, (name,))
        holder = root
        for parent in parents:
            holder = holder.setdefault(parent, {})
        shape = description.attributes.get("size")
        holder[last] = (
            pieces[name][0][1] if shape is None else _whole_tensor(name, shape_of(shape), pieces[name])
        )
    return Checkpoint(
        root, unwritable=_UNWRITABLE, may_be_incomplete=bool(_RANK_METADATA.fullmatch(opened.path.name))
    )


def _metadata_files(opened: OpenedFile) -> list[File]:
    if not _RANK_METADATA.fullmatch(opened.path.name):
        return [opened.file]
    names = (_RANK_METADATA.fullmatch(path.name) for path in opened.path.parent.iterdir())
    last = max(int(found[1]) for found in names if found)
    return [opened.sibling(f"__{rank}.metadata") for rank in range(last + 1)]


def _shard_reader(opened: OpenedFile) -> Callable[[str, dict[str, Any]], Any]:
    """Make what reads a tensor, or any other value, given its key and the record of where it was written."""
    open_shard = cache(opened.sibling)
    # With the safetensors option, all the tensors of a file come together at its end.
    tensors: dict[str, dict[str, Tensor]] = {}

    def read(key: str, place: dict[str, Any]) -> Any:
        if place.get("transform_descriptors"):
            raise unsupported("its shards are compressed or encoded", "Save it without extensions.")
        file = open_shard(name := key_text(place["relative_path"]))
        with naming(name):
            rest = file.part(place["offset"], max(0, file.size - place["offset"]))
            start = rest.read(0, min(rest.size, 9))
            if start.startswith(MAGIC) or not safetensors.is_start(start):
                return torch_zip.read_archive(Archive(rest.part(0, place["length"]))).root
            tensors[name] = tensors.get(name) or safetensors.read_data(rest).root
            return tensors[name][key]

    return read


def is_hub_shard(opened: OpenedFile) -> bool:
    return _HUB_SHARD.fullmatch(opened.path.name) is not None


def read_hub_shards(opened: OpenedFile) -> Checkpoint:
    """Read what `HuggingFaceStorageWriter` wrote. Each shape reaches as far as its pieces do."""
    shards = [
        found for path in sorted(opened.path.parent.iterdir()) if (found := _HUB_SHARD.fullmatch(path.name))
    ]
    ranks = {int(found[1]) for found in shards}
    if len(ranks) < max(ranks):
        raise SbnconvError("the shards of some ranks are missing. Copy all of them into the one folder.")
    pieces: dict[str, list[Piece]] = {}
    for found in shards:
        with naming(found[0]):
            shard = safetensors.read(OpenedFile(opened.sibling(found[0])))
        places = json.loads((shard.metadata or {})["DCP_SHARDING_INFO"])
        for key, tensor in shard.root.items():
            pieces.setdefault(key, []).append((shape_of(places[key]["saved_offsets"]), tensor))
    weights = {key: _whole_tensor(key, _extent(parts), parts) for key, parts in pieces.items()}
    return Checkpoint(weights, unwritable=_UNWRITABLE, may_be_incomplete=True)


def _extent(pieces: list[Piece]) -> tuple[int, ...]:
    ends = ([at + size for at, size in zip(corner, piece.shape, strict=True)] for corner, piece in pieces)
    return tuple(max(axis) for axis in zip(*ends, strict=True))


def _whole_tensor(name: str, shape: tuple[int, ...], pieces: list[Piece]) -> Tensor:
    """Put a tensor together from its pieces. Where several ranks saved the same piece, take the first."""
    distinct: dict[object, Piece] = {}
    for corner, piece in pieces:
        distinct.setdefault((corner, piece.shape), (corner, piece))
    pieces = list(distinct.values())
    first: Tensor = pieces[0][1]
    if len(pieces) == 1 and first.shape == shape:
        return first
    for corner, piece in pieces:
        ends = zip(corner, piece.shape, shape, strict=True)
        fits = not all(piece.shape) or all(start + size <= limit for start, size, limit in ends)
        if piece.form != "dense" or piece.dtype != first.dtype or not fits:
            raise damaged(f"a shard of {name} does not fit its shape or dtype")
    if sum(math.prod(piece.shape) for _, piece in pieces) != math.prod(shape):
        raise SbnconvError(
            f"the shards of {name} do not cover it. Copy the files of every rank into the one folder."
        )
    views = [(corner, piece.view) for corner, piece in pieces]
    data = _Assembled(shape, dtypes.BY_NAME[first.dtype].itemsize, views)
    return dense_tensor(data, first.dtype, shape, device=first.device)


class _Assembled(Data):
    """A tensor that ranks saved in pieces. It is put together in memory each time that it is read."""

    def __init__(
        self, shape: tuple[int, ...], itemsize: int, views: list[tuple[tuple[int, ...], View]]
    ) -> None:
        self._shape = shape
        self._itemsize = itemsize
        self._views = views
        self.size = math.prod(shape) * itemsize

    def intact(self) -> bool:
        return all(view.storage.data.intact() for _, view in self._views)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        import numpy as np

        element = np.dtype((np.void, self._itemsize))
        pieces = [(corner, read_view(view, element)) for corner, view in self._views]
        whole = np.zeros(self._shape, element)
        for corner, piece in pieces:
            whole[tuple(slice(at, at + size) for at, size in zip(corner, piece.shape, strict=True))] = piece
        return Memory(whole.tobytes()).chunks(start, stop)
