"""Puts together a tensor that several ranks saved in pieces."""

import math
from collections.abc import Iterator
from typing import Any

from sbnconv._checkpoint import dtypes
from sbnconv._checkpoint.damage import damaged
from sbnconv._checkpoint.data import Data, Memory
from sbnconv._checkpoint.tensors import dense_tensor
from sbnconv._checkpoint.tree import Tensor, View
from sbnconv._errors import SbnconvError

# The index of its first element in the whole, and the piece itself.
Piece = tuple[tuple[int, ...], Any]


def whole_tensor(name: str, shape: tuple[int, ...], pieces: list[Piece]) -> Tensor:
    """Where several ranks saved the same piece, the first is taken."""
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

        from sbnconv._checkpoint.values import read_view

        element = np.dtype((np.void, self._itemsize))
        pieces = [(corner, read_view(view, element)) for corner, view in self._views]
        whole = np.zeros(self._shape, element)
        for corner, piece in pieces:
            whole[tuple(slice(at, at + size) for at, size in zip(corner, piece.shape, strict=True))] = piece
        return Memory(whole.tobytes()).chunks(start, stop)
