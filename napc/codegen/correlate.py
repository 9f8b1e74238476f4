"""The loop builder's other half: one register tile of weight gradients, summed over many cells."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.codegen.pointwise import Pointwise, unwrap
from napc.codegen.target import Cell, Tap, Target
from napc.codegen.tiles import WeightTile
from napc.ir.index import TRUE, Int, ceil_div
from napc.ir.program import WeightGradient
from napc.ir.window import Axis, Weights, Window
from napc.spec.algebra import Expr


@dataclass(frozen=True)
class Position:
    """Where a worker is in its share of the cells."""

    target: Target
    row: Int
    column: Int
    # Zero the lanes that hold no cell or no example. A source beside the last column may hold anything.
    mask_error: Callable[[str], str] = str
    mask_source: Callable[[str], str] = str


# Opens the loops over a worker's cells, given how many columns there are.
Positions = Callable[[Int], Iterator[Position]]


@dataclass(frozen=True)
class Work:
    """A correlation, cut into items of one tile of weights each.

    Cells of one phase share their weights, so an item covers one phase, and rows and columns count its cells.
    """

    correlation: WeightGradient
    tile: WeightTile

    @property
    def rows(self) -> Int:
        return ceil_div(self.correlation.grid.rows, self.correlation.window.axes[0].ratio)

    @property
    def columns(self) -> Int:
        return ceil_div(self.correlation.grid.columns, self.correlation.window.axes[1].ratio)

    @cached_property
    def digits(self) -> dict[str, int]:
        """The extents of an item's number, from the fastest to the slowest."""
        window, tile = self.correlation.window, self.tile
        (rows, columns), (start, stop) = window.axes, window.span or (0, window.channels)
        return {
            "phase_x": columns.ratio,
            "phase_y": rows.ratio,
            "tile_u": columns.taps // tile.taps[1],
            "tile_v": rows.taps // tile.taps[0],
            "tile_c": window.depth // tile.depth,
            "tile_k": ceil((stop - start) / tile.channels),
        }

    @property
    def items(self) -> int:
        return prod(self.digits.values())

    @cached_property
    def parameters(self) -> list[NDArray[Any]]:
        """For the weights and each twin, [items, sums in a tile]: the parameter that each sum belongs to, or -1."""
        return [self._arrange(weights) for weights in (self.correlation.window.weights, *self.correlation.aliases)]

    def _arrange(self, weights: Weights) -> NDArray[Any]:
        window, tile = self.correlation.window, self.tile
        phase_x, phase_y, tile_u, tile_v, tile_c, tile_k = self.digits.values()
        array = weights.array[:, :, slice(*(window.span or (None,)))]
        padding = [(0, 0), (0, 0), (0, -array.shape[2] % tile.channels), (0, 0), (0, 0), (0, 0)]
        array = np.pad(array, padding, constant_values=-1)
        array = np.broadcast_to(array, (phase_y, phase_x, *array.shape[2:]))
        split = tile_k, tile.channels, tile_c, tile.depth, tile_v, tile.taps[0], tile_u, tile.taps[1]
        return array.reshape(phase_y, phase_x, *split).transpose(2, 4, 6, 8, 0, 1, 5, 7, 9, 3).reshape(self.items, -1)


def build_correlation(target: Target, work: Work, item: Int, positions: Positions) -> str:
    """Sums one item over the cells that `positions` visits, and returns the name of the array of sums."""
    w, tile, window, grid = target.w, work.tile, work.correlation.window, work.correlation.grid
    phase_x, phase_y, tile_u, tile_v, tile_c, tile_k = w.unflatten(item, **work.digits)
    tile_k += window.span[0] if window.span else 0
    down, across = window.axes
    sums = w.name("sum")
    w.line(f"real {sums}[{tile.size}];")
    with w.loop("i", 0, tile.size, unroll=True) as i:
        w.line(f"{sums}[{i}] = {target.broadcast('0.0f')};")

    whole = (grid.rows % (tile.rows * down.ratio)).value == 0 or tile.rows * down.ratio == 1
    even = (grid.columns % across.ratio).value == 0
    for at in positions(work.columns if even else ceil_div(grid.columns - phase_x, across.ratio)):
        errors = w.name("error")
        w.line(f"real {errors}[{tile.rows}][{tile.channels}];")
        with w.unrolled(y=tile.rows, k=tile.channels) as (y, k):
            cell = Cell(tile_k, k, tile.channels, (at.row + y) * down.ratio + phase_y, at.column)
            exists = TRUE if whole else cell.row < grid.rows
            exists &= cell.channel < window.channels if window.channels % tile.channels else TRUE
            if exists != TRUE:
                w.line(f"{errors}[{y}][{k}] = {target.broadcast('0.0f')};")
            with w.when(exists):
                value = _error(at.target, work, cell, Tap(Axis(stride=across.ratio), at.column, phase_x, work.columns))
                w.line(f"{errors}[{y}][{k}] = {target.held(at.mask_error(value))};")

        with w.unrolled(c=tile.depth, v=tile.taps[0], u=tile.taps[1], y=tile.rows) as (c, v, u, y):
            factor = ""
            if window.source is not None:
                row = Tap(replace(down, ratio=1), at.row + y, tile_v * tile.taps[0] + v, work.rows, whole)
                column = Tap(replace(across, ratio=1), at.column, tile_u * tile.taps[1] + u, work.columns)
                column = replace(column, unrolled=tile_u.value is not None)
                channel = (tile_k if window.span else tile_c * tile.depth + c) + window.first
                source = at.target.read(at.target.view(window.source, window.lag), channel, row, column)
                factor = f" * {w.constant('const real', 'source', target.held(at.mask_source(source)))}"
            with w.loop("k", 0, tile.channels, unroll=True) as k:
                slot = ((c * tile.taps[0] + v) * tile.taps[1] + u) * tile.channels + k
                w.line(f"{sums}[{slot}] += {errors}[{y}][{k}]{factor};")
    return sums


def _error(target: Target, work: Work, cell: Cell, column: Tap) -> str:
    def read(node: Expr) -> str | None:
        if not isinstance(node, Window):
            return None
        assert node.source is not None and node.is_aligned
        row = Tap(Axis(), cell.row, 0, work.correlation.grid.rows)
        return target.read(replace(target.view(node.source, 0), unframed=None), cell.channel, row, column)

    error = work.correlation.error
    return unwrap(Pointwise(target, cell, [error], read).value(error))
