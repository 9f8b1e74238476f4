"""One register tile of weight gradients, summed over many cells."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.ir.index import TRUE, Int, ceil_div
from napc.ir.program import WeightGradient
from napc.ir.window import Axis, Window
from napc.kernel.access import Access, Cell, Tap
from napc.kernel.builder import Registers
from napc.kernel.pointwise import Pointwise
from napc.kernel.tree import ZERO, Value, apply
from napc.schedule.schedule import phase_shape
from napc.schedule.tiles import WeightTile
from napc.spec.algebra import Expr
from napc.spec.network import Pair


@dataclass(frozen=True)
class Position:
    """Where a worker is in its share of the cells of one phase."""

    access: Access
    row: Int
    column: Int
    # How many lanes hold a cell or an example, if not all. A source beside the last column may hold anything.
    error_lanes: Int | None = None
    source_lanes: Int | None = None


# Opens the loops over a worker's cells, given how many columns there are.
Positions = Callable[[Int], Iterator[Position]]


def owners(window: Window, tile: WeightTile) -> NDArray[Any]:
    """For each sum of each tile in turn, its weight's position among the window's, or -1."""
    return _owners(window.weights.array.shape, window.span, tuple(tile.counts(window).values()), tile)


@lru_cache(256)
def _owners(shape: tuple[int, ...], span: Pair | None, counts: tuple[int, ...], tile: WeightTile) -> NDArray[Any]:
    phase_x, phase_y, tile_u, tile_v, tile_c, tile_k = counts
    array = np.arange(prod(shape)).reshape(shape)[:, :, slice(*(span or (None,)))]
    padding = [(0, 0), (0, 0), (0, -array.shape[2] % tile.channels), (0, 0), (0, 0), (0, 0)]
    array = np.pad(array, padding, constant_values=-1)
    array = np.broadcast_to(array, (phase_y, phase_x, *array.shape[2:]))
    split = tile_k, tile.channels, tile_c, tile.depth, tile_v, tile.taps[0], tile_u, tile.taps[1]
    return array.reshape(phase_y, phase_x, *split).transpose(2, 4, 6, 8, 0, 1, 5, 7, 9, 3).ravel()


def build_weight_tile(access: Access, gradient: WeightGradient, item: Int, positions: Positions) -> Registers:
    """Sums the tile with this number over the cells that `positions` visits."""
    b, tile, window, grid = access.b, access.schedule.gradients[gradient].tile, gradient.window, gradient.grid
    phase_x, phase_y, tile_u, tile_v, tile_c, tile_k = b.unflatten(item, **tile.counts(window))
    tile_k += window.span[0] if window.span else 0
    (down, across), (rows, columns) = window.axes, phase_shape(gradient)
    sums = b.declare_sums("weight_sum", tile.size)

    whole = (grid.rows % (tile.rows * down.ratio)).value == 0
    if (grid.columns % across.ratio).value == 0:
        phase_columns = b.given("columns", columns, 1)
    else:
        phase_columns = b.let("phase_columns", ceil_div(access.extents(grid)[1] - phase_x, across.ratio))
    for at in positions(phase_columns):
        errors = b.declare("error", tile.rows, tile.channels)
        with b.unrolled(y=tile.rows, k=tile.channels) as (y, k):
            cell = Cell(tile_k, k, tile.channels, (at.row + y) * down.ratio + phase_y, at.column)
            exists = TRUE if whole else cell.row < access.extents(grid)[0]
            exists &= cell.channel < window.channels if window.channels % tile.channels else TRUE
            if exists != TRUE:
                b.assign(errors(y, k), ZERO)
            with b.when(exists):
                value = _error(at.access, gradient, cell, Tap(Axis(stride=across.ratio), at.column, phase_x, columns))
                b.assign(errors(y, k), _in_register(value, at.error_lanes))

        with b.unrolled(c=tile.depth, v=tile.taps[0], u=tile.taps[1], y=tile.rows) as (c, v, u, y):
            source = None
            if window.source is not None:
                row = Tap(replace(down, ratio=1), at.row + y, tile_v * tile.taps[0] + v, rows, whole)
                column = Tap(replace(across, ratio=1), at.column, tile_u * tile.taps[1] + u, columns)
                column = replace(column, unrolled=tile_u.value is not None)
                channel = (tile_k if window.span else tile_c * tile.depth + c) + window.first
                value = at.access.read(at.access.view(window.source, window.lag), channel, row, column)
                source = b.let_value(f"{access.name(window.source)}_in", _in_register(value, at.source_lanes))
            with b.loop("k", 0, tile.channels, unroll=True) as k:
                slot = ((c * tile.taps[0] + v) * tile.taps[1] + u) * tile.channels + k
                b.accumulate(sums(slot), errors(y, k) * source if source else errors(y, k))
    return sums


def _in_register(value: Value, lanes: Int | None) -> Value:
    return apply("keep_in_register", value if lanes is None else apply("first_lanes", value, lanes))


def _error(access: Access, gradient: WeightGradient, cell: Cell, column: Tap) -> Value:
    def read(node: Expr) -> Value | None:
        if not isinstance(node, Window):
            return None
        assert node.source is not None and node.is_aligned
        row = Tap(Axis(), cell.row, 0, gradient.grid.rows)
        return access.read(replace(access.view(node.source, 0), bordered=None), cell.channel, row, column)

    return Pointwise(access, cell, "error", [gradient.error], read).value(gradient.error)
