"""Sums and maxima over a whole layer or over channels, and their way back, as chains of ordinary updates.

A layer is reached one axis at a time, with the rows next to the layer itself: lanes then hold columns in the only
passes that touch every cell, forward and backward.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from napc.ir.builder import Builder, maximum_of
from napc.ir.index import Int, ceil_div
from napc.ir.program import Count, total, when
from napc.ir.window import SAME, SPREAD, TOTAL, Axis, Grid, Tensor, Window, along, load, matrix, select_channels
from napc.spec.algebra import ACROSS_CHANNELS, ONE, Call, Const, Expr, call, rewrite
from napc.spec.network import Normalize

# A maximum takes so many cells in each stage. The first stages do most of the work, and short strides load quickly.
_STAGES = (4, 4, 4, 4, 8, 8, 8, 8)


def one_row(grid: Grid) -> Grid:
    return replace(grid, rows=Int(1))


def one_cell(grid: Grid) -> Grid:
    return Grid(grid.layer, None, Int(1), Int(1))


def inverse_area(grid: Grid) -> Expr:
    return ONE / Count(grid.rows * grid.columns)


def sum_columns(builder: Builder, name: str, grid: Grid, sums: Expr, channels: int) -> Window:
    """The sum over a layer, from the `sums` down each of its columns."""
    return along(builder.temporary(f"{name}.columns", one_row(grid), sums, channels), SAME, TOTAL)


def spread(builder: Builder, name: str, value: Expr, grid: Grid, channels: int) -> Window:
    """`value`, computed for one cell, at every cell of `grid`."""
    cell = builder.temporary(f"{name}.cell", one_cell(grid), value, channels)
    row = builder.temporary(f"{name}.row", one_row(grid), along(cell, SAME, SPREAD), channels)
    return along(row, SPREAD, SAME)


def layer_maximum(builder: Builder, name: str, parts: Sequence[Window]) -> Expr:
    """The maximum over all cells of the sum of these channelwise windows, whose sources have a border of -inf.

    Each row's comes first, which keeps a tie's gradient on the first cell in scan order.
    """
    assert parts[0].source is not None
    whole = grid = parts[0].source.grid
    channels = parts[0].channels
    for dimension in (1, 0):
        for number, taps in enumerate(_STAGES):
            cells = grid.extents[dimension]
            if cells.value == 1:
                break
            single_taps = [Axis(stride=taps, offset=tap) for tap in range(taps)]
            axes = [(SAME, tap) if dimension else (tap, SAME) for tap in single_taps]
            value = total(maximum_of([replace(part, axes=pair) for pair in axes]) for part in parts)
            fewer = ceil_div(cells, taps)
            grid = replace(grid, columns=fewer) if dimension else replace(grid, rows=fewer)
            stage = f"{name}.{'columns' if dimension else 'rows'}{number}"
            parts = [load(builder.temporary(stage, grid, value, channels, -math.inf))]
    first_cell = total(replace(part, axes=(SAME, SAME)) for part in parts)
    too_long = (whole.rows > math.prod(_STAGES)) | (whole.columns > math.prod(_STAGES))
    return first_cell + when(too_long, Const(math.nan))


def normalize(builder: Builder, name: str, value: Expr, grid: Grid, channels: int, how: Normalize) -> Expr:
    """The variance is summed from the differences to the mean, so a large mean cancels no digits of it."""
    size = channels // how.groups

    def statistic(title: str, tensor: Tensor, finish: Callable[[Expr], Expr]) -> Expr:
        """A function of each group's mean of `tensor`, at each of the group's channels and cells."""
        whole_layer = how.over == "cells" and grid.scale is not None
        mean: Expr = load(tensor)
        if whole_layer:
            mean = inverse_area(grid) * sum_columns(builder, title, grid, along(tensor, TOTAL, SAME), channels)
        if size == 1:
            result = finish(mean)
        else:
            if whole_layer:
                tensor = builder.temporary(f"{title}.channels", one_cell(grid), mean, channels)
            members = np.repeat(np.eye(how.groups), size, axis=1)
            groups = builder.temporary(title, tensor.grid, finish(matrix(tensor, members / size)), how.groups)
            result = matrix(groups, members.T)
        return spread(builder, title, result, grid, channels) if whole_layer else result

    sums = builder.temporary(f"{name} sum", grid, value, channels)
    # The mean is stored negated, so that both terms below have one error.
    centred = load(sums) + statistic(f"{name} mean", sums, lambda mean: -mean)
    centred = load(builder.temporary(f"{name} centred", grid, centred, channels))
    squares = builder.temporary(f"{name} squares", grid, centred * centred, channels)
    return centred * statistic(f"{name} variance", squares, lambda v: ONE / call("root", v + how.epsilon))


def compete(builder: Builder, name: str, transfer: Expr, grid: Grid, channels: int) -> Expr:
    """`transfer` without `channel_max` and `channel_sum`."""

    def lower(node: Expr) -> Expr:
        if not isinstance(node, Call) or node.op not in ACROSS_CHANNELS:
            return node
        if channels == 1:
            return node.args[0]
        title = f"{name} {node.op} {len(builder.updates)}"
        operand = builder.temporary(f"{title} rivals", grid, node.args[0], channels)
        if node.op == "channel_max":
            value = maximum_of([select_channels(operand, k, k + 1) for k in range(channels)])
        else:
            value = matrix(operand, np.ones((1, channels)))
        return matrix(builder.temporary(title, grid, value, 1), np.ones((channels, 1)))

    return rewrite(transfer, lower)
