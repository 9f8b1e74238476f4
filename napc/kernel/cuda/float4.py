"""A register tile of four columns, which are loaded and stored 16 bytes at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from napc.ir.index import TRUE, Int
from napc.ir.program import Update
from napc.ir.window import Tensor
from napc.kernel.access import Cell, name_of
from napc.kernel.builder import Registers
from napc.kernel.contraction import Place, whole_sides
from napc.kernel.cuda.access import CudaAccess
from napc.kernel.tree import ZERO, Literal, Local, Type, Value, apply, real
from napc.kernel.update import build_sum, finish
from napc.schedule.cuda.machine import CHUNK
from napc.schedule.cuda.pooling import pooled_tensors
from napc.spec.algebra import Expr


def build_float4_tile(access: CudaAccess, update: Update, place: Place) -> None:
    """Rows are padded to whole chunks. The padding gets what is computed for it, and nothing depends on that."""
    b, chosen, summed = access.b, access.schedule.updates[update], access.schedule.analysis.summed(update)
    access.chunk, place, tile, loops = place.column, replace(place, is_chunk=True), chosen.tile, iter(chosen.windows)
    accumulators = {node: build_sum(access, node, loops, tile, place) for node in summed.sums}

    pairs = {t: b.declare(f"{name_of(t)}_pairs", tile.channels, tile.rows, CHUNK // 2) for t in pooled_tensors(update)}
    for registers in pairs.values():
        b.set_each(registers, lambda *_: ZERO)

    for y, first in _chunks(access, update, place, 1):
        access.unstored = {tensor: b.declare(f"{name_of(tensor)}_chunk", CHUNK) for tensor in update.tensors}
        with b.loop("x", 0, CHUNK, unroll=True) as x:
            at = first.channel_in_tile, y, x
            sums: dict[Expr, Value] = {node: registers(*at) for node, registers in accumulators.items()}
            finish(access, summed.update, replace(first, column=first.column + x), sums)
        for tensor, values in access.unstored.items():
            if tensor in pairs:
                _add_pairs(access, tensor, first, y, values, pairs[tensor])
                continue
            for view in access.store_targets(tensor):
                b.call("store_4", view.at(first.channel, first.row, first.column), Local(values.name, Type.REAL))
    for tensor, registers in pairs.items():
        for y, first in _chunks(access, update, place, 2):
            _store_pooled(access, tensor, first, y, registers)


def _chunks(access: CudaAccess, update: Update, place: Place, step: int) -> Iterator[tuple[Int, Cell]]:
    """Opens the loops over the tile's channels and every so many of its rows. Yields the row in the tile and the first
    cell, where that exists."""
    b, tile = access.b, access.schedule.updates[update].tile
    (rows, columns), has_all_rows = access.extents(update.grid), whole_sides(access, tile, place)[0]
    exists = place.column < columns if place.may_be_out_of_bounds else TRUE
    with b.when(place.active & exists), b.unrolled(y=tile.rows // step, k=tile.channels) as (y, k):
        first = Cell(place.tile, k, tile.channels, place.row + step * y, place.column)
        exists = first.channel < update.channels if update.channels % tile.channels else TRUE
        with b.when(exists & (TRUE if has_all_rows else first.row < rows)):
            yield step * y, first


def _add_pairs(access: CudaAccess, tensor: Tensor, first: Cell, y: Int, values: Registers, pairs: Registers) -> None:
    """Of neighbours in row `y` of the tile."""
    with access.b.loop("x", 0, CHUNK // 2, unroll=True) as x:
        left: Value = values(2 * x)
        right: Value = values(2 * x + 1)
        if (access.grid.columns % 2).value != 0:
            is_inside = first.column + 2 * x + 1 < access.extents(access.grid)[1]
            right = apply("select", is_inside, right, _beyond(tensor, left, cells=1))
        access.b.assign(pairs(first.channel_in_tile, y, x), left + right)


def _store_pooled(access: CudaAccess, tensor: Tensor, first: Cell, y: Int, pairs: Registers) -> None:
    """The sums of the pairs in row `y` of the tile and in the next."""
    b, k = access.b, first.channel_in_tile
    sums = b.declare(f"{name_of(tensor)}_pooled", CHUNK // 2)
    with b.loop("x", 0, CHUNK // 2, unroll=True) as x:
        upper: Value = pairs(k, y, x)
        lower: Value = pairs(k, y + 1, x)
        if (access.grid.rows % 2).value != 0:
            is_inside = first.row + 1 < access.extents(access.grid)[0]
            lower = apply("select", is_inside, lower, _beyond(tensor, upper, cells=2))
        b.assign(sums(x), upper + lower)
    for view in access.store_targets(tensor):
        b.call("store_2", view.at(first.channel, first.row // 2, first.column // 2), Local(sums.name, Type.REAL))


def _beyond(tensor: Tensor, last: Value, cells: int) -> Value:
    """The sum of so many cells just outside the layer: of the border's constant, or of the `last` ones inside."""
    return last if isinstance(tensor.border, str) else real(Literal(cells * tensor.border))
