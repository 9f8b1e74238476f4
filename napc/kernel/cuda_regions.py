"""The updates of a masked region. Each ends at a barrier, and a block calls them one after another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil

from napc.ir.index import FALSE, TRUE, Int, ceil_div, maximum, minimum
from napc.ir.program import Update
from napc.ir.window import Grid, Tensor
from napc.kernel.access import Cell, Tap, View
from napc.kernel.contraction import Place
from napc.kernel.cuda_access import EXAMPLES, SHARED, Threads
from napc.kernel.cuda_chunks import build_chunk_tile
from napc.kernel.pointwise import Pointwise
from napc.kernel.tree import ZERO, Apply, Barrier, Type, Value, apply
from napc.kernel.update import build_tile
from napc.schedule.cuda_regions import RegionUpdate
from napc.schedule.gpu_machine import CHUNK, MMA_COLUMNS, MMA_TILES, WARP


def region_blocks(update: Update, own: RegionUpdate) -> Int:
    """For one example."""
    assert update.mask is not None
    return ceil_div(update.mask.grid.rows * update.mask.grid.columns, own.cells)


@dataclass
class RegionThreads(Threads):
    slot: Int | None = None  # of the thread's cell, or -1; None where tiles go over the lists themselves

    @property
    def own(self) -> RegionUpdate:
        own = self.schedule.of(self.operation)
        assert isinstance(own, RegionUpdate)
        return own

    @property
    def grid(self) -> Grid:
        """Tensor cores see a list as rows of eight."""
        if self.operation.stage != "list":
            return self.operation.grid
        columns = MMA_COLUMNS if self.own.has_mma else self.own.cells
        return replace(self.operation.grid, rows=Int(self.own.cells // columns), columns=Int(columns))

    def extents(self, grid: Grid) -> tuple[Int, Int]:
        return self.grid.extents if self.operation.stage == "list" else super().extents(grid)

    def view(self, tensor: Tensor, lag: int) -> View:
        if not tensor.grid.mask:
            return super().view(tensor, lag)
        place = self.own.places[self.schedule.analysis.forms[self.operation].tensors.index(tensor)]
        assert place is not None
        if self.slot is None:
            return View(SHARED.plus(place), (Int(self.own.plane), self.grid.columns, Int(1)))
        return View(SHARED.plus(maximum(self.slot, 0) + place), (Int(self.own.plane), FALSE, FALSE))

    def store_targets(self, tensor: Tensor) -> Iterator[View]:
        return iter([self.view(tensor, 0)]) if tensor.grid.mask else super().store_targets(tensor)

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> Value:
        value = super().read(view, channel, row, column)
        if self.slot is not None and view.pointer.name == SHARED.name:
            return apply("select", self.slot >= 0, value, ZERO)
        return value


def build_region_update(access: RegionThreads, update: Update, block: Int, thread: Int) -> None:
    b, own, threads = access.b, access.own, access.schedule.threads
    assert update.mask is not None
    run, access.example = b.unflatten(block, run=b.given("runs", region_blocks(update, own), 1), example=EXAMPLES)
    access.open_views()
    deep = ceil(update.channels / own.tile.channels)
    if update.stage == "list":
        _multiply(access, update, thread, deep)
        b.add(Barrier())
        return

    rows, columns = access.extents(update.grid)

    def locate(cell: Int) -> list[Int]:
        return b.unflatten(cell, column=columns, row=rows)

    if own.is_first:
        column, row = locate(b.let("own_cell", minimum(run * own.cells + thread, rows * columns - 1)))
        mask = Pointwise(access, Cell(FALSE, FALSE, 1, row, column), "mask", [], lambda _: None).value(update.mask.read)
        exists = run * own.cells + thread < rows * columns
        b.call("list_active_cells", Int(own.cells), thread, apply("select", exists, mask, ZERO))
    if update.stage == "compact":
        count = b.let_index("count", Apply("active_cells", (), Type.IDX))
        with b.loop("item", thread, count * deep, threads, unroll_by=1) as item:
            access.slot, k = b.unflatten(item, slot=count, tile_k=deep)
            column, row = locate(run * own.cells + b.let_index("listed", Apply("cell_of", (access.slot,), Type.IDX)))
            build_tile(access, update, Place(k, row, column))
        b.add(Barrier())
        return
    with b.loop("item", thread, own.cells * deep, threads, unroll_by=1) as item:
        listed, k = b.unflatten(item, listed=own.cells, tile_k=deep)
        with b.when(run * own.cells + listed < rows * columns):
            access.slot = b.let_index("slot", Apply("slot_of", (Int(own.cells), listed), Type.IDX))
            column, row = locate(run * own.cells + listed)
            build_tile(access, update, Place(k, row, column))


def _multiply(access: RegionThreads, update: Update, thread: Int, deep: int) -> None:
    """The last tile of a list also computes the slots behind its end, which nothing reads."""
    b, tile, threads = access.b, access.own.tile, access.schedule.threads
    count = b.let_index("count", Apply("active_cells", (), Type.IDX))
    if not access.own.has_mma:
        chunks = b.let("chunks", ceil_div(count, CHUNK))
        with b.loop("item", thread, chunks * deep, threads, unroll_by=1) as item:
            x, k = b.unflatten(item, tile_x=chunks, tile_k=deep)
            build_chunk_tile(access, update, Place(k, FALSE, CHUNK * x))
        return
    down, warps_deep = b.let("tiles_down", ceil_div(count, MMA_COLUMNS * tile.rows)), ceil(deep / MMA_TILES)
    lane_k, x, warp = b.unflatten(thread, lane_k=MMA_TILES, lane_x=MMA_COLUMNS, warp=threads // WARP)
    with b.loop("item", warp, down * warps_deep, threads // WARP, unroll_by=1) as item:
        y, k = b.unflatten(item, tile_y=down, warp_k=warps_deep)
        k, active = k * MMA_TILES + lane_k, TRUE
        if deep % MMA_TILES:
            k, active = b.let("tile_k", minimum(k, deep - 1)), k < deep
        build_tile(access, update, Place(k, y * tile.rows, x, active=active, lane=thread % WARP))
