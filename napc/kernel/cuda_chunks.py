"""A register tile of four columns, which are loaded and stored 16 bytes at a time."""

from __future__ import annotations

from dataclasses import replace

from napc.ir.index import TRUE
from napc.ir.program import Update
from napc.kernel.access import Cell, name_of
from napc.kernel.contraction import Place, whole_sides
from napc.kernel.cuda_access import Threads
from napc.kernel.tree import Local, Type, Value
from napc.kernel.update import build_sum, finish
from napc.schedule.gpu_machine import CHUNK
from napc.spec.algebra import Expr


def build_chunk_tile(access: Threads, update: Update, place: Place) -> None:
    """Rows are padded to whole chunks. The padding gets what is computed for it, and nothing depends on that."""
    b, own, summed = access.b, access.schedule.updates[update], access.schedule.analysis.summed(update)
    access.chunk, place, tile, loops = place.column, replace(place, is_chunk=True), own.tile, iter(own.windows)
    accumulators = {node: build_sum(access, node, loops, tile, place) for node in summed.sums}

    (rows, columns), has_all_rows = access.extents(update.grid), whole_sides(access, tile, place)[0]
    exists = place.column < columns if place.may_be_out_of_bounds else TRUE
    with b.when(place.active & exists), b.unrolled(y=tile.rows, k=tile.channels) as (y, k):
        first = Cell(place.tile, k, tile.channels, place.row + y, place.column)
        exists = first.channel < update.channels if update.channels % tile.channels else TRUE
        with b.when(exists & (TRUE if has_all_rows else first.row < rows)):
            access.unstored = {tensor: b.declare(f"{name_of(tensor)}_chunk", CHUNK) for tensor in update.tensors}
            with b.loop("x", 0, CHUNK, unroll=True) as x:
                sums: dict[Expr, Value] = {node: registers(k, y, x) for node, registers in accumulators.items()}
                finish(access, summed.update, replace(first, column=first.column + x), sums)
            for tensor, values in access.unstored.items():
                for view in access.store_targets(tensor):
                    b.call("store_4", view.at(first.channel, first.row, first.column), Local(values.name, Type.REAL))
