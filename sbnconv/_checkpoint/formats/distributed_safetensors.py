"""What ranks write with `HuggingFaceStorageWriter`: safetensors files that say where each piece goes."""

import json
import re

from sbnconv._checkpoint.formats import distributed, safetensors
from sbnconv._checkpoint.formats.pieces import Piece, whole_tensor
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._checkpoint.tensors import shape_of
from sbnconv._checkpoint.tree import Checkpoint
from sbnconv._errors import SbnconvError, naming

SHARD = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")


def matches(source: OpenedFile) -> bool:
    return SHARD.fullmatch(source.path.name) is not None


def read(source: OpenedFile) -> Checkpoint:
    """Nothing records the whole shapes, so they reach as far as the pieces do."""
    shards = [found for path in sorted(source.path.parent.iterdir()) if (found := SHARD.fullmatch(path.name))]
    ranks = {int(found[1]) for found in shards}
    if len(ranks) < max(ranks):
        raise SbnconvError("the shards of some ranks are missing. Copy all of them into the one folder.")
    pieces: dict[str, list[Piece]] = {}
    for found in shards:
        with naming(found[0]):
            shard = safetensors.read(OpenedFile(source.sibling(found[0])))
        places = json.loads((shard.metadata or {})["DCP_SHARDING_INFO"])
        for key, tensor in shard.root.items():
            pieces.setdefault(key, []).append((shape_of(places[key]["saved_offsets"]), tensor))
    weights = {key: whole_tensor(key, _extent(parts), parts) for key, parts in pieces.items()}
    return Checkpoint(weights, unwritable=distributed.UNWRITABLE, may_be_incomplete=True)


def _extent(pieces: list[Piece]) -> tuple[int, ...]:
    ends = ([at + size for at, size in zip(corner, piece.shape, strict=True)] for corner, piece in pieces)
    return tuple(max(axis) for axis in zip(*ends, strict=True))
