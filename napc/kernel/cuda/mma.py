"""Adds a window to a warp's sums with `mma.sync`, as a matrix product for each tap.

The 16 rows of A and C are the warp's 8 columns of cells in two rows, half a tile apart. Which channels the other
axes stand for is free, as long as A, B and C agree, and is chosen so that loads are wide and free of bank conflicts.
"""

from __future__ import annotations

from itertools import repeat
from typing import TYPE_CHECKING

from napc.ir.index import Int
from napc.kernel.access import Cell, View
from napc.kernel.tree import Apply, Load, Type, Value
from napc.schedule.cuda.machine import MMA_COLUMNS, MMA_DEPTH, MMA_TILES
from napc.schedule.cuda.updates import mma_depth

if TYPE_CHECKING:
    from napc.kernel.contraction import Contraction


def multiply_matrices(contraction: Contraction, view: View, first: Int, depth: int) -> None:
    b, (down, across), unrolled = contraction.access.b, contraction.taps(), contraction.loops.unrolled[0]
    with (
        b.loop("v", 0, down // unrolled, unroll_by=1) as v,
        b.loop("u", 0, across, unroll_by=1) as u,
        b.loop("step", 0, depth // mma_depth(depth), unroll_by=1) as step,
    ):
        # A thread holds four of the source channels of A and B: every fourth, from its place in its group on.
        start = first + step * mma_depth(depth) + b.let("lane_k", contraction.place.lane % MMA_TILES)
        channels = [start + c for c in range(0, mma_depth(depth), MMA_TILES)]
        for i in range(unrolled):
            _multiply(contraction, view, channels, v + down // unrolled * i, u)


def _multiply(contraction: Contraction, view: View, channels: list[Int], v: Int, u: Int) -> None:
    access, b, (sums,), place = contraction.access, contraction.access.b, contraction.sums, contraction.place
    half, count = contraction.tile.rows // 2, contraction.tile.channels // 2

    def pairs(hint: str, values: list[Value]) -> list[Value | Int]:
        """Filled up with zeros."""
        filled: list[Value | Int] = [*values, *repeat(Int(0), MMA_DEPTH // MMA_TILES - len(values))]
        packed = (Apply("pack_bfloat16", (filled[i], filled[i + 1]), Type.UNSIGNED) for i in (0, 2))
        return [b.let_value(hint, pair) if i < len(values) else Int(0) for i, pair in zip((0, 2), packed, strict=True)]

    sources = [
        pairs("sources", [contraction.read(view, contraction.cell(0, y, 0), c, v, u) for c in channels])
        for y in range(2 * half)
    ]
    # Column n of the j-th product is the warp's channel n * count + j, so a thread's weights lie side by side.
    warp, column = b.let("warp_tile", place.tile // MMA_TILES), b.let("lane_x", place.lane // MMA_TILES)
    cell = Cell(warp, column * count, MMA_COLUMNS * count, place.row, place.column)
    with b.loop("j", 0, count, unroll=True) as j:
        how, details = (f"one_of_{count}", (j,)) if count > 1 else ("__ldg", ())
        loads: list[Value] = [
            Load(access.weight_at(contraction.window, cell, c, v, u), Type.REAL, how, details) for c in channels
        ]
        weights = pairs("weights", loads)
        for y in range(half):
            upper, lower = sources[y], sources[y + half]
            totals = sums(j, y, 0), sums(j + count, y, 0), sums(j, y + half, 0), sums(j + count, y + half, 0)
            b.call("mma_bfloat16", *totals, upper[0], lower[0], upper[1], lower[1], *weights)
