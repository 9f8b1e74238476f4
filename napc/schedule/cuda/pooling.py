"""Lets an update add up its 2x2 cells in registers, for the layer above that reads only their mean.

It stores the sums in a tensor on that layer's grid: a quarter of the cells to write, and to read. That tensor's border
says what the sums take for a cell beyond the last row or column.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from napc.ir.index import ceil_div
from napc.ir.program import Array, Operation, Program, Read, Update
from napc.ir.window import SAME, Axis, Grid, Tensor, Weights, Window
from napc.schedule.layout import Settings
from napc.spec.algebra import Const, Expr, substitute

_PAIRS = Axis(stride=2, taps=2)
_REPEATING_BORDERS = ("edge", "symmetric")  # the first cell outside is the last one inside


def pooled_tensors(update: Update) -> list[Tensor]:
    """Those in which it stores sums of 2x2 cells."""
    return [tensor for tensor in update.tensors if tensor.grid.scale != update.grid.scale]


def poolable(
    program: Program, asked: Mapping[Operation, Settings], allowed: Callable[[Grid], bool]
) -> dict[Tensor, list[tuple[Update, Window]]]:
    """The results of fixed stencils that are read as means of 2x2 cells, with those reads."""
    found = {}
    for writer in program.forward if not program.backward else ():
        if not (_is_plain(writer) and allowed(writer.grid) and asked[writer].allows(asked[writer].pooled)):
            continue
        if writer.arrays or not any(_is_fixed_stencil(read) for _, read in writer.reads):
            continue
        for tensor in writer.tensors:
            means = [
                (reader, read)
                for reader, read in program.readers[tensor]
                if isinstance(reader, Update) and isinstance(read, Window)
                if _is_plain(reader) and allowed(reader.grid) and _is_mean(read) and _halves(tensor, reader.grid)
            ]
            if means:
                found[tensor] = means
    return found


def _is_plain(update: Update) -> bool:
    return not (update.is_start or update.order or update.mask) and update.grid.scale is not None


def _is_fixed_stencil(read: Read) -> bool:
    return isinstance(read, Window) and not read.weights.learned and any(a.taps > a.stride > 0 for a in read.axes)


def _is_mean(read: Window) -> bool:
    """Or a multiple of it."""
    weights = read.weights.array
    is_uniform = not read.weights.learned and bool((weights == weights.flat[0]).all())
    return is_uniform and read.axes == (_PAIRS, _PAIRS) and not read.lag and read.span in (None, (0, read.channels))


def _halves(tensor: Tensor, above: Grid) -> bool:
    """Whether each cell above covers 2x2 cells, of which a thread knows even those beyond the border."""
    grid = tensor.grid
    if above.scale == grid.scale or above.extents != tuple(ceil_div(side, 2) for side in grid.extents):
        return False
    is_even = all((side % 2).value == 0 for side in grid.extents)
    return is_even or not isinstance(tensor.border, str) or tensor.border in _REPEATING_BORDERS


def pool(program: Program, means: Mapping[Tensor, Collection[tuple[Update, Window]]]) -> Program:
    """Afterwards these reads are of stored sums, and a tensor that has no other reader is not stored."""
    sums: dict[Tensor, Tensor] = {}
    instead: dict[Update, dict[Expr, Expr]] = {}
    unread = {tensor for tensor, reads in means.items() if len(reads) == len(program.readers[tensor])}
    for tensor, reads in means.items():
        name = tensor.name if tensor in unread else f"{tensor.name} pooled"  # a layout finds an update by its name
        for reader, read in reads:
            source = sums.setdefault(tensor, replace(tensor, name=name, grid=reader.grid))
            ones = Weights(np.ones_like(read.weights.array[..., :1, :1]), learned=False)
            summed = replace(read, source=source, weights=ones, axes=(SAME, SAME))
            instead.setdefault(reader, {})[read] = Const(float(read.weights.array.flat[0])) * summed

    def changed(update: Update) -> Update:
        if update in instead:
            update = update.map(partial(substitute, replacements=instead[update]))
        if update.is_start or sums.keys().isdisjoint(update.tensors):
            return update
        stores: dict[Tensor | Array, Expr] = {}
        for place, value in update.stores.items():
            if place not in unread:
                stores[place] = value
            if isinstance(place, Tensor) and place in sums:
                stores[sums[place]] = value
        return replace(update, stores=stores)

    varies = {**program.varies, **{sums[t]: condition for t, condition in program.varies.items() if t in sums}}
    return replace(program, forward=tuple(map(changed, program.forward)), varies=varies)
