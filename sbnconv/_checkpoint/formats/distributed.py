"""`torch.distributed.checkpoint`: a `.metadata` pickle that locates small zips inside `.distcp` files."""

import math
from collections.abc import Iterator
from typing import Any

from sbnconv._checkpoint import dtypes
from sbnconv._checkpoint.damage import damaged
from sbnconv._checkpoint.data import Data, File, Memory
from sbnconv._checkpoint.formats import torch_zip
from sbnconv._checkpoint.formats.archive import Archive
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._checkpoint.tensors import dense_tensor, shape_of
from sbnconv._checkpoint.tree import Checkpoint, Tensor, View
from sbnconv._checkpoint.unpickle import Unpickler
from sbnconv._errors import SbnconvError, naming

Piece = tuple[tuple[int, ...], Any]


def matches(source: OpenedFile) -> bool:
    return b"torch.distributed.checkpoint.metadata" in source.head[:64]


def read(source: OpenedFile) -> Checkpoint:
    with source.file.stream() as file:
        metadata = Unpickler().load(file).attributes
    pieces = _read_pieces(source, metadata["storage_data"])
    nesting = metadata.get("planner_data") or {}
    root: dict[Any, Any] = {}
    for name, described in metadata["state_dict_metadata"].items():
        if name not in pieces:
            raise damaged(f"no shard holds {name}")
        shape = described.attributes.get("size")
        *parents, last = nesting.get(name, (name,))
        holder = root
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = pieces[name][0][1] if shape is None else _whole(name, shape_of(shape), pieces[name])
    return Checkpoint(root, unwritable="it is a distributed checkpoint")


def _read_pieces(source: OpenedFile, locations: dict[Any, Any]) -> dict[str, list[Piece]]:
    files: dict[str, File] = {}
    pieces: dict[str, list[Piece]] = {}
    for index, location in locations.items():
        place = location.attributes
        name = place["relative_path"]
        if place.get("transform_descriptors"):
            raise SbnconvError("its shards are compressed or encoded. Save it without extensions.")
        if name not in files:
            files[name] = source.sibling(name)
        with naming(name):
            value = torch_zip.read_archive(Archive(files[name].part(place["offset"], place["length"]))).root
        corner = shape_of(index.attributes.get("offset") or ())
        pieces.setdefault(index.attributes["fqn"], []).append((corner, value))
    return pieces


def _whole(name: str, shape: tuple[int, ...], pieces: list[Piece]) -> Tensor:
    first: Tensor = pieces[0][1]
    if len(pieces) == 1 and first.shape == shape:
        return first
    for corner, piece in pieces:
        ends = zip(corner, piece.shape, shape, strict=True)
        fits = not all(piece.shape) or all(start + size <= limit for start, size, limit in ends)
        if piece.form != "dense" or piece.dtype != first.dtype or not fits:
            raise damaged(f"a shard of {name} does not fit its shape or dtype")
    if sum(math.prod(piece.shape) for _, piece in pieces) != math.prod(shape):
        raise damaged(f"the shards of {name} do not cover it")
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

        from sbnconv._checkpoint.values import read_view

        element = np.dtype((np.void, self._itemsize))
        pieces = [(corner, read_view(view, element)) for corner, view in self._views]
        whole = np.zeros(self._shape, element)
        for corner, piece in pieces:
            whole[tuple(slice(at, at + size) for at, size in zip(corner, piece.shape, strict=True))] = piece
        return Memory(whole.tobytes()).chunks(start, stop)
