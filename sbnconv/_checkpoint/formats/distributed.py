"""`torch.distributed.checkpoint`: `.metadata` pickles that locate each value inside `.distcp` files."""

import re
from typing import Any

from sbnconv._checkpoint.damage import damaged, unsupported
from sbnconv._checkpoint.data import Data, File
from sbnconv._checkpoint.formats import safetensors, torch_zip
from sbnconv._checkpoint.formats.archive import MAGIC, Archive
from sbnconv._checkpoint.formats.pieces import Piece, whole_tensor
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._checkpoint.tensors import shape_of
from sbnconv._checkpoint.tree import Checkpoint, Tensor, entries_of
from sbnconv._checkpoint.unpickle import Unpickler
from sbnconv._errors import naming

UNWRITABLE = "it is a distributed checkpoint"
MISSING_RANK = (
    "The files do not record how many ranks saved them, so the last rank's may be missing. "
    "Copy the files of every rank into the one folder."
)
# Saved without collectives, each rank has metadata of its own.
RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_METADATA_CLASS = re.compile(rb"torch\.distributed\.(_shard\.)?checkpoint\.metadata")


def matches(source: OpenedFile) -> bool:
    return _METADATA_CLASS.search(source.head[:80]) is not None


def read(source: OpenedFile) -> Checkpoint:
    shards = _Shards(source)
    described: dict[str, Any] = {}
    nesting: dict[str, Any] = {}
    pieces: dict[str, list[Piece]] = {}
    for file in _metadata_files(source):
        with file.stream() as stream:
            metadata = Unpickler().load(stream).attributes
        described |= metadata["state_dict_metadata"]
        nesting |= entries_of(metadata.get("planner_data")) or {}
        for index, location in metadata["storage_data"].items():
            name, corner = index.attributes["fqn"], shape_of(index.attributes.get("offset") or ())
            pieces.setdefault(name, []).append((corner, shards.value(name, location.attributes)))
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
            pieces[name][0][1] if shape is None else whole_tensor(name, shape_of(shape), pieces[name])
        )
    return Checkpoint(
        root, unwritable=UNWRITABLE, may_be_incomplete=bool(RANK_METADATA.fullmatch(source.path.name))
    )


def _metadata_files(source: OpenedFile) -> list[File]:
    if not RANK_METADATA.fullmatch(source.path.name):
        return [source.file]
    names = (RANK_METADATA.fullmatch(path.name) for path in source.path.parent.iterdir())
    last = max(int(found[1]) for found in names if found)
    return [source.sibling(f"__{rank}.metadata") for rank in range(last + 1)]


class _Shards:
    def __init__(self, source: OpenedFile) -> None:
        self._source = source
        self._files: dict[str, File] = {}
        self._safetensors: dict[str, dict[str, Tensor]] = {}

    def value(self, key: str, place: dict[str, Any]) -> Any:
        """A tensor, or any other value, from the record of where it was written."""
        name = place["relative_path"]
        if place.get("transform_descriptors"):
            raise unsupported("its shards are compressed or encoded", "Save it without extensions.")
        if not isinstance(name, str) or name not in self._files:
            self._files[name] = self._source.sibling(name)
        with naming(name):
            file = self._files[name]
            rest = file.part(place["offset"], max(0, file.size - place["offset"]))
            start = rest.read(0, min(rest.size, 9))
            if not start.startswith(MAGIC) and safetensors.is_start(start):
                return self._tensors(name, rest)[key]
            return torch_zip.read_archive(Archive(rest.part(0, place["length"]))).root

    def _tensors(self, name: str, data: Data) -> dict[str, Tensor]:
        """With the safetensors option, all the tensors of a file come together at its end."""
        if name not in self._safetensors:
            self._safetensors[name] = safetensors.read_data(data).root
        return self._safetensors[name]
