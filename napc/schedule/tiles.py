"""Register tiles, and the loops that fill them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import TYPE_CHECKING, Literal

from napc.ir.window import Window
from napc.spec.network import Pair

if TYPE_CHECKING:
    from napc.schedule.cuda.staging import Stage

MOST_UNROLLED_TAPS = 9  # along one axis
MOST_LITERALS = 128  # fixed weights that are written into the code, where zeros vanish
_LONGEST_SUM = 4096  # products that one float32 takes before its rounding shows; more are summed in blocks
_BLOCK_TAPS = 256  # of such a block, along an axis that may have any length
_LOOP_PRODUCTS = 24  # in one pass of an inner loop: enough to hide its counting, and few enough to keep the code small


@dataclass(frozen=True)
class Tile:
    """The sums that one worker keeps in registers."""

    channels: int = 1
    rows: int = 1
    columns: int = 1
    unroll: bool = True  # taps are unrolled along the tile's axes, so that neighbours share their loads
    split: int = 1  # threads that share each sum
    chains: int = 1  # copies of each sum that take turns, so that a product need not wait for the one before
    interleaved: Tile | None = None  # the registers, if each holds several channels of so many times fewer columns

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    @property
    def channels_per_vector(self) -> int:
        return self.channels // self.interleaved.channels if self.interleaved else 1

    def unrolls(self, window: Window) -> tuple[bool, bool]:
        rows, columns = (
            self.unroll and side > 1 and 0 < axis.taps <= MOST_UNROLLED_TAPS
            for side, axis in zip((self.rows, self.columns), window.axes, strict=True)
        )
        return rows, columns

    def __str__(self) -> str:
        if self.interleaved:
            return f"{self.interleaved}, each of {self.channels_per_vector} channels"
        split = f", each split over {self.split} threads" if self.split > 1 else ""
        return f"{self.channels} x {self.rows} x {self.columns} sums{split}"


@dataclass(frozen=True)
class WeightTile:
    """The weights whose gradients one worker keeps in registers."""

    channels: int
    depth: int
    taps: Pair
    rows: int = 1  # of cells taken together, which share their loads

    @property
    def size(self) -> int:
        return self.channels * self.depth * prod(self.taps)

    def counts(self, window: Window) -> dict[str, int]:
        """How many tiles cover a window's weights, along each axis from the fastest to the slowest.
        Cells of one phase share their weights, so a tile covers one phase."""
        (rows, columns), (start, stop) = window.axes, window.span or (0, window.channels)
        return {
            "phase_x": columns.ratio,
            "phase_y": rows.ratio,
            "tile_u": columns.taps // self.taps[1],
            "tile_v": rows.taps // self.taps[0],
            "tile_c": window.depth // self.depth,
            "tile_k": ceil((stop - start) / self.channels),
        }

    def count(self, window: Window) -> int:
        return prod(self.counts(window).values())

    def __str__(self) -> str:
        return f"{self.channels} x {self.depth} x {self.taps[0]} x {self.taps[1]} weights"


@dataclass(frozen=True)
class WindowLoops:
    """How a tile goes over one window."""

    # loops: over taps and source channels. literal: written out, with the weights in the code.
    # split: neighbouring threads take neighbouring taps of one long sum.
    # mma: as loops, but a warp multiplies matrices of bfloat16 on a tensor core.
    # winograd: its sums are ready, but for their transform back.
    method: Literal["loops", "literal", "split", "mma", "winograd"]
    unrolled: Pair = (1, 1)  # taps that are written out, along rows and columns
    chains: int = 1
    unroll_by: int = 1  # source channels in one pass of the innermost loop
    block: Pair = (0, 0)  # passes of the loops over rows and columns that get a sum of their own; 0 is all
    stage: Stage | None = None  # what a block has in shared memory at once

    def __str__(self) -> str:
        parts: list[str] = [self.method]
        if self.method == "loops":
            parts.append("{}x{} taps and {} channels unrolled".format(*self.unrolled, self.chains * self.unroll_by))
        if self.stage:
            parts.append(str(self.stage))
        return ", ".join(parts)


def window_loops(window: Window, tile: Tile, columns: int | None, stage: Stage | None) -> WindowLoops:
    """For an update with so many columns, if that is known. Only the taps that share loads with their
    neighbours are unrolled: along a stride, every stride-th."""
    depth = staged_depth(window, stage)
    if tile.split > 1 and columns == 1:
        return WindowLoops("split")
    if tile.split == 1 and not tile.interleaved and depth == window.depth and _is_literal(window, tile):
        return WindowLoops("literal", stage=stage)
    tile = tile.interleaved or tile
    down, across = (
        axis.taps // (axis.stride if axis.stride and axis.taps % axis.stride == 0 else 1) if unrolled else 1
        for axis, unrolled in zip(window.axes, tile.unrolls(window), strict=True)
    )
    chains = largest_divisor(depth, tile.chains)
    body = tile.channels * tile.cells * down * across * chains
    unroll_by = largest_divisor(depth // chains, ceil(_LOOP_PRODUCTS / body))
    block = (0 if window.axes[0].taps else _BLOCK_TAPS), (0 if window.axes[1].taps else _BLOCK_TAPS)
    if block == (0, 0) and window.products > _LONGEST_SUM:
        block = 1, 0  # a sum for each row of taps
    return WindowLoops("loops", (down, across), chains, unroll_by, block, stage)


def _is_literal(window: Window, tile: Tile) -> bool:
    array = window.weights.array
    if window.weights.learned or array.shape[:2] != (1, 1) or not all(axis.taps for axis in window.axes):
        return False
    if window.axes[0].ratio > 1 or not window.axes[0].stride:
        return False
    if (array == array[:, :, :1]).all():
        return array[:, :, 0].size <= MOST_LITERALS
    return tile.channels >= window.channels and array.size <= MOST_LITERALS


def divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(most, number) + 1) if number % n == 0]


def largest_divisor(number: int, most: int) -> int:
    return divisors(number, most)[-1]


def floor_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1) if number else 0


def staged_depth(window: Window, stage: Stage | None) -> int:
    """How many of the source channels that one channel reads are at hand at once."""
    return stage.channels if stage and not window.span else window.depth


def weight_tile(window: Window, registers: Sequence[int], rows: int = 1) -> WeightTile:
    """The one that a layout asks for, cut so that whole tiles cover the source channels and the taps."""
    channels, depth, *taps = registers
    down, across = (largest_divisor(axis.taps, most) for axis, most in zip(window.axes, taps, strict=True))
    channels = 1 if window.span else min(channels, window.channels)
    return WeightTile(channels, largest_divisor(window.depth, depth), (down, across), rows)


def fit(tile: Tile, sums: int, registers: int) -> Tile | None:
    """The tile, unrolled if there are registers for that, or None if there are too few anyway."""
    spare = registers - sums * tile.channels * tile.cells - 1
    return replace(tile, unroll=spare >= tile.cells) if spare >= min(tile.channels, tile.cells) else None
