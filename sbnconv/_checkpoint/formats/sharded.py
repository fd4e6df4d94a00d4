"""A `*.index.json` that maps each weight to one of several files beside it."""

from collections.abc import Callable
from typing import Any

from sbnconv._checkpoint.formats.source import OpenedFile, read_json
from sbnconv._checkpoint.tree import Checkpoint, entries_of
from sbnconv._errors import SbnconvError, naming


def matches(source: OpenedFile) -> bool:
    # By name too, so that a broken index is reported as broken JSON.
    return source.text.startswith("{") or source.path.name.endswith(".index.json")


def weight_map(source: OpenedFile) -> dict[str, Any]:
    found = read_json(source.file, source.path.name).get("weight_map")
    if not isinstance(found, dict):
        raise SbnconvError(
            'it is JSON without a "weight_map", so not the index of a sharded checkpoint. '
            "Pass the weights file, or its folder."
        )
    return found


def read(source: OpenedFile, read_shard: Callable[[OpenedFile], Checkpoint]) -> Checkpoint:
    shards = {}
    weights = {}
    for key, name in weight_map(source).items():
        if not isinstance(name, str) or name not in shards:
            shard = OpenedFile(source.sibling(name))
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
