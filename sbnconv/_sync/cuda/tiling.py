"""How an activation is cut into tiles and shared out among programs.

The kernels see both layouts as a table, walked in tiles of `rows` by `cols`:

    interleaved   a row is one position; the columns are a block of channels
    planar        a row is `vector` neighbouring positions of one channel; they are the columns

The choices are fixed rules of the shape, so results do not depend on the GPU or on a tuning run.
"""

from typing import NamedTuple

from torch import Tensor

from sbnconv._sync.layout import is_interleaved, plane_size, values_per_channel

_FEW_COLUMNS = 16
_MANY_COLUMNS = 64  # a full 128-byte cache line of half values
_LOAD_BYTES = 16
_TILE_BYTES = 4096  # larger tiles make some versions of Triton spill registers
_TILES_PER_PROGRAM = 4  # spreads the cost of per-channel loads and of partial results
_REDUCTION_PROGRAMS = 1024  # about eight on each multiprocessor of the largest GPUs


class Tiling(NamedTuple):
    """The compile-time part: with the tensors' types, it names one compiled variant of each kernel."""

    planar: bool
    vector: int  # divides the length of every contiguous run, which lets the compiler widen loads
    rows: int
    cols: int

    @classmethod
    def of(cls, x: Tensor) -> "Tiling":
        planar = not is_interleaved(x)
        run = plane_size(x) if planar else x.shape[1]
        # Few choices, because each is a compilation. The 4 is for 14x14 planes of half values.
        widest = _LOAD_BYTES // x.element_size()
        widths = (widest, min(widest, 4), 1) if planar else (widest, 1)
        vector = next(width for width in widths if run % width == 0)
        cols = vector if planar else _FEW_COLUMNS if run <= 2 * _FEW_COLUMNS else _MANY_COLUMNS
        # Each load needs registers for its address, so narrow loads get smaller tiles.
        tile = 512 if vector == 1 else _TILE_BYTES // x.element_size()
        return cls(planar, vector, tile // cols, cols)


class Walk(NamedTuple):
    """The run-time part. Program `p` takes channel block `p % blocks`, and every `splits`-th tile of it."""

    rows: int
    vectors: int  # in a contiguous run
    blocks: int
    splits: int

    @classmethod
    def of(cls, x: Tensor, tiling: Tiling, *, reduction: bool) -> "Walk":
        rows, channels = values_per_channel(x), x.shape[1]
        if tiling.planar:
            rows, run, blocks = rows // tiling.vector, plane_size(x), channels
        else:
            run, blocks = channels, ceil_div(channels, tiling.cols)
        splits = max(ceil_div(rows, tiling.rows * _TILES_PER_PROGRAM), 1)
        if reduction:
            splits = min(splits, ceil_div(_REDUCTION_PROGRAMS, blocks))
        return cls(rows, run // tiling.vector, blocks, splits)

    @property
    def programs(self) -> int:
        return self.blocks * self.splits


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
