"""How an activation is cut into tiles and shared out among programs, and so which kernels run.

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
_SECTOR_BYTES = 32  # the least that a GPU reads at once
_TILE_BYTES = 4096  # for four warps; larger tiles make some versions of Triton spill registers
_TILES_PER_PROGRAM = 4  # spreads the cost of per-channel loads and of partial results
_REDUCTION_PROGRAMS = 1024  # about eight on each multiprocessor of the largest GPUs
_SMALL_LAYER_TILES = 16  # one program walks these in about the time that two more launches take
_HOST_BOUND_BYTES = 2**24  # a fast GPU gets through a step on this much before the host has launched it
_FEW_RANKS = 8  # as many as `channel_kernels._sum_rows` adds in a fixed order


class Tiling(NamedTuple):
    """The tile of a kernel that walks the activation."""

    planar: bool
    vector: int  # divides the length of every contiguous run, which lets the compiler widen loads
    rows: int
    cols: int
    warps: int

    @classmethod
    def of(cls, x: Tensor) -> "Tiling":
        planar = not is_interleaved(x)
        run = plane_size(x) if planar else x.shape[1]
        # Few choices, because each is a compilation. The 4 is for 14x14 planes of half values.
        widest = _LOAD_BYTES // x.element_size()
        widths = (widest, min(widest, 4), 1) if planar else (widest, 1)
        vector = next(width for width in widths if run % width == 0)
        # Each load needs registers for its address, so narrow loads get smaller tiles.
        tile = 512 if vector == 1 else _TILE_BYTES // x.element_size()
        if not planar:
            cols = _FEW_COLUMNS if run <= 2 * _FEW_COLUMNS else _MANY_COLUMNS
            return cls(False, vector, tile // cols, cols, 4)
        if values_per_channel(x) <= tile:  # most of four warps would have nothing to do
            return cls(True, vector, tile // 4 // vector, vector, 1)
        return cls(True, vector, tile // vector, vector, 4)

    def tall(self, element_size: int) -> "Tiling":
        """For interleaved memory: the fewest columns and the most rows, so that one program gets far."""
        cols = _SECTOR_BYTES // element_size
        return self._replace(rows=4 * self.rows * self.cols // cols, cols=cols, warps=4 * self.warps)

    def tiles(self, x: Tensor) -> int:
        """How many hold one channel."""
        return ceil_div(values_per_channel(x), self.rows * self.cols if self.planar else self.rows)

    def blocks(self, x: Tensor) -> int:
        """How many tiles lie side by side, across the channels."""
        return x.shape[1] if self.planar else ceil_div(x.shape[1], self.cols)


class Schedule(NamedTuple):
    """With a `KernelSignature`, this names one compiled form of each kernel that a call launches."""

    reduction: Tiling
    elementwise: Tiling
    splits: int  # programs that share each channel's sums. More than one need a launch to pool them.
    merges_inline: bool  # whether the normalizing kernel pools the ranks itself

    @classmethod
    def of(cls, x: Tensor, world_size: int) -> "Schedule":
        tiling = reduction = Tiling.of(x)
        if not tiling.planar and tiling.tiles(x) > _TILES_PER_PROGRAM:
            reduction = tiling.tall(x.element_size())
        # Pooling the ranks in every program saves the host a launch, and costs the device a little.
        merges_inline = world_size <= _FEW_RANKS and x.numel() * x.element_size() <= _HOST_BOUND_BYTES
        if reduction.tiles(x) <= _SMALL_LAYER_TILES:
            return cls(reduction, tiling, 1, merges_inline)
        # A power of two, so that the partial results fill the tile that pools them.
        by_work = power_of_two(tiling.tiles(x) // (2 * _TILES_PER_PROGRAM) + 1)
        by_room = power_of_two(ceil_div(_REDUCTION_PROGRAMS, tiling.blocks(x)))
        return cls(tiling, tiling, min(by_work, by_room), merges_inline)

    @classmethod
    def simplest(cls, x: Tensor) -> "Schedule":
        """Says no more than the layout, for a backend that has no tiles."""
        tiling = Tiling(not is_interleaved(x), 1, 32, 1 if not is_interleaved(x) else _FEW_COLUMNS, 1)
        return cls(tiling, tiling, 1, True)


class Walk(NamedTuple):
    """The run-time sizes. Program `p` takes channel block `p % blocks`, and every `splits`-th tile of it."""

    rows: int
    vectors: int  # in a contiguous run
    blocks: int
    splits: int
    channels: int

    @classmethod
    def of(cls, x: Tensor, tiling: Tiling, splits: int | None = None) -> "Walk":
        """Without `splits`, each program gets a few tiles."""
        rows, run = values_per_channel(x), x.shape[1]
        if tiling.planar:
            rows, run = rows // tiling.vector, plane_size(x)
        if splits is None:
            splits = max(ceil_div(tiling.tiles(x), _TILES_PER_PROGRAM), 1)
        return cls(rows, run // tiling.vector, tiling.blocks(x), splits, x.shape[1])

    @property
    def programs(self) -> int:
        return self.blocks * self.splits


class PoolTile(NamedTuple):
    """The tile of a kernel that pools packets. It takes them all at once, and is more than half full."""

    rows: int
    cols: int
    warps: int

    @classmethod
    def of(cls, packets: int) -> "PoolTile":
        rows = power_of_two(packets)
        cols = min(max(512 // rows, 2), 32)
        return cls(rows, cols, min(max(rows * cols // 128, 1), 16))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
