"""Software prefetch on the CPU. The hardware follows too few rows at once, and not far enough ahead."""

from __future__ import annotations

from napc.ir.index import FALSE, Int, select
from napc.ir.program import Array, Update
from napc.ir.window import Grid, Tensor, Window
from napc.kernel.access import View
from napc.kernel.contraction import Place
from napc.kernel.cpu.access import CpuAccess
from napc.schedule.cpu import machine
from napc.schedule.cpu.sweep import BAND
from napc.schedule.cpu.teams import MEMBERS
from napc.schedule.storage import FLOAT_BYTES


def is_far(access: CpuAccess, grid: Grid, channels: int) -> Int:
    """Whether a member's share of such a tensor has left its core's caches by the time that it is used again."""
    if access.schedule.kind == "examples" or not grid.scale:
        return FALSE
    size = FLOAT_BYTES * channels * grid.rows * grid.columns
    if size.value is not None and size.value < machine.PREFETCH_FROM:
        return FALSE
    found = size >= machine.PREFETCH_FROM * MEMBERS
    if access.schedule.kind == "sweep":  # a thread alone has a narrow band
        band = FLOAT_BYTES * channels * (BAND // grid.scale) * grid.columns
        found = select(MEMBERS >= 2, found, band >= machine.PREFETCH_BAND_FROM)
    return access.b.given("is_far", found)


def prefetch_tile(access: CpuAccess, update: Update, place: Place) -> None:
    """For a tile further along the rows: what it stores, and the new rows of what it reads channel by channel."""
    b, tile, grid = access.b, access.schedule.updates[update].tile, update.mask.grid if update.mask else update.grid
    is_copy = update.is_start or update.returns_state or not update.reads  # which goes through memory in order
    if is_copy or (wanted := is_far(access, grid, update.channels)) == FALSE:
        return
    starts: dict[tuple[Tensor, int, int], int] = {}  # for each tensor, lag and first channel, the first new row
    for tensor, read in update.reads:
        if isinstance(read, Window) and read.span and tensor.grid == grid and read.axes[0].stride == 1:
            key = tensor, read.lag, read.first
            starts[key] = max(starts.get(key, 0), read.axes[0].offset + read.axes[0].span - 1)
    starts |= {(t, 0, 0): 0 for t in update.tensors if t.grid == grid and (t, 1, 0) not in starts}
    views: list[tuple[View, int, int]] = [(access.view(t, lag), first, row) for (t, lag, first), row in starts.items()]
    views += [(access.array_view(array), 0, 0) for array in update.stores if isinstance(array, Array)]
    ahead = max(machine.PREFETCH_VECTORS // (tile.channels * tile.rows), machine.LEAST_PREFETCH) * access.vector_columns
    with b.when(wanted), b.unrolled(k=tile.channels, y=tile.rows) as (k, y):
        for view, first, row in views:
            first_cell = view.at(place.tile * tile.channels + k + first, place.row + y + row, place.column + ahead)
            b.call("prefetch", first_cell, Int(tile.columns))
