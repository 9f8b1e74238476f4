"""The operations of a masked region, which a block calls one after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil

from napc.ir.index import TRUE, Int, ceil_div, maximum, minimum
from napc.ir.program import Update, WeightGradient
from napc.ir.window import Grid, Tensor, Window
from napc.kernel.access import Argument, Cell, Tap, View
from napc.kernel.contraction import Place
from napc.kernel.cuda.access import EXAMPLES, SHARED, CudaAccess
from napc.kernel.cuda.float4 import build_float4_tile
from napc.kernel.cuda.staging import from_chunk
from napc.kernel.pointwise import Pointwise
from napc.kernel.tree import ZERO, Load, Pointer, Store, Type, Value, apply, apply_index
from napc.kernel.update import build_tile
from napc.schedule.cuda.machine import CHUNK, MMA_COLUMNS, MMA_TILES, WARP
from napc.schedule.cuda.regions import Lists, RegionGradient, RegionUpdate


def region_blocks(update: Update, lists: Lists) -> Int:
    """For one example."""
    grid = update.mask.grid if update.mask else update.grid
    return ceil_div(grid.rows * grid.columns, lists.cells)


@dataclass
class RegionAccess(CudaAccess):
    slot: Int | None = None  # of the thread's cell, or -1; None where tiles go over the lists themselves

    @property
    def chosen(self) -> RegionUpdate | RegionGradient:
        chosen = self.schedule.of(self.operation)
        assert isinstance(chosen, RegionUpdate | RegionGradient)
        return chosen

    @property
    def grid(self) -> Grid:
        """Tensor cores see a list as rows of eight."""
        if self.operation.stage != "list":
            return self.operation.grid
        chosen, cells = self.chosen, self.chosen.lists.cells
        columns = MMA_COLUMNS if isinstance(chosen, RegionUpdate) and chosen.has_mma else cells
        return replace(self.operation.grid, rows=Int(cells // columns), columns=Int(columns))

    def extents(self, grid: Grid) -> tuple[Int, Int]:
        return self.grid.extents if self.operation.stage == "list" else super().extents(grid)

    def view(self, tensor: Tensor, lag: int) -> View:
        if not tensor.grid.mask:
            return super().view(tensor, lag)
        lists = self.chosen.lists
        place = lists.places[self.schedule.analysis.forms[self.operation].tensors.index(tensor)]
        assert place is not None
        if self.slot is None:
            return View(SHARED.plus(place), (Int(lists.plane), self.grid.columns, Int(1)))
        return View(SHARED.plus(maximum(self.slot, 0) + place), (Int(lists.plane), Int(0), Int(0)))

    def store_targets(self, tensor: Tensor) -> Iterator[View]:
        return iter([self.view(tensor, 0)]) if tensor.grid.mask else super().store_targets(tensor)

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> Value:
        value = super().read(view, channel, row, column)
        if self.slot is not None and view.pointer.name == SHARED.name:
            return apply("select", self.slot >= 0, value, ZERO)
        return value


def build_in_region(access: RegionAccess, block: Int, thread: Int) -> None:
    b, chosen, operation, threads = access.b, access.chosen, access.operation, access.schedule.threads
    shift = -chosen.lists.first_warp * WARP % threads
    worker = b.let("worker", (thread + shift) % threads) if shift else thread
    if isinstance(chosen, RegionGradient):
        assert isinstance(operation, WeightGradient)
        _sum_gradient(access, operation, chosen, block % chosen.slices, worker)
        return
    assert isinstance(operation, Update)
    runs = b.given("runs", region_blocks(operation, chosen.lists), 1)
    run, access.example = b.unflatten(block, run=runs, example=EXAMPLES)
    access.open_views()
    if operation.stage == "list":
        _multiply(access, operation, chosen, worker)
        return
    first = run * chosen.lists.cells
    if chosen.is_first:
        _list_active_cells(access, operation, first, thread)
    if operation.stage:
        _compact_or_expand(access, operation, chosen, first, worker)


def _active_cells(access: RegionAccess) -> Int:
    return access.b.let_index("count", apply_index("active_cells", Int(access.chosen.lists.cells)))


def _list_active_cells(access: RegionAccess, update: Update, first: Int, thread: Int) -> None:
    """An update outside the region's stages is that of its mask, which is computed and stored here."""
    b, cells, (rows, columns) = access.b, access.chosen.lists.cells, access.extents(update.grid)
    mask = b.declare("mask")()
    b.assign(mask, ZERO)
    with b.when((thread < cells) & (first + thread < rows * columns)):
        column, row = b.unflatten(b.let("own_cell", first + thread), column=columns, row=rows)
        cell, root = Cell(Int(0), Int(0), 1, row, column), update.mask.read if update.mask else update.roots[0]
        b.assign(mask, Pointwise(access, cell, "mask", [root], lambda _: None).value(root))
        if not update.mask:
            access.write(update.tensors[0], cell, mask)
    b.call("list_active_cells", Int(cells), thread, mask)


def _compact_or_expand(access: RegionAccess, update: Update, chosen: RegionUpdate, first: Int, thread: Int) -> None:
    """From ordinary tensors to lists, or back."""
    b, cells, threads = access.b, chosen.lists.cells, access.schedule.threads
    (rows, columns), deep = access.extents(update.grid), ceil(update.channels / chosen.tile.channels)

    def build(k: Int, listed: Int) -> None:
        column, row = b.unflatten(first + listed, column=columns, row=rows)
        build_tile(access, update, Place(k, row, column))

    if update.stage == "compact":
        count = _active_cells(access)
        with b.loop("item", thread, count * deep, threads, unroll_by=1) as item:
            access.slot, k = b.unflatten(item, slot=count, tile_k=deep)
            build(k, b.let_index("listed", apply_index("cell_of", access.slot)))
        return
    with b.loop("item", thread, cells * deep, threads, unroll_by=1) as item:
        listed, k = b.unflatten(item, listed=cells, tile_k=deep)
        with b.when(first + listed < rows * columns):
            access.slot = b.let_index("slot", apply_index("slot_of", Int(cells), listed))
            build(k, listed)


def _sum_gradient(
    access: RegionAccess, gradient: WeightGradient, chosen: RegionGradient, piece: Int, thread: Int
) -> None:
    """Neighbouring threads take neighbouring source channels, so a thread's own lie `across` apart."""
    b, window, (channels, depth), width = access.b, gradient.window, chosen.registers, chosen.tile.channels
    assert isinstance(gradient.error, Window)
    (start, stop), across = window.span or (0, window.channels), window.depth // depth
    errors, sources = access.source(gradient.error), access.source(window) if window.source else None
    count, down = _active_cells(access), (stop - start) // channels
    with b.when(count >= 1), b.loop("item", thread, across * down, access.schedule.threads, unroll_by=1) as item:
        tile_c, tile_k = b.unflatten(item, tile_c=across, tile_k=down)
        first = tile_k * channels + start
        partials = b.pointer("partials", Argument.PARTIALS, Type.PARTIAL).plus(piece * (stop - start) * window.depth)

        def partial(k: Int, c: Int) -> Pointer:
            return partials.plus(((tile_k * (channels // width) + k) * window.depth + c * across + tile_c) * width)

        sums = b.declare("weight_sum", depth, channels)
        with b.unrolled(c=depth, k=channels) as (c, k):
            b.assign(sums(c, k), ZERO)

        def add(slot: Int, load: Callable[[Pointer], Value]) -> None:
            with b.loop("c", 0, depth, unroll=True) as c:
                channel = (first if window.span else c * across + tile_c) + window.first
                source = b.let_value("source", load(sources.at(channel, 0, slot))) if sources else None
                with b.loop("k", 0, channels, unroll=True) as k:
                    error = load(errors.at(first + k, 0, slot))
                    b.accumulate(sums(c, k), error * source if source else error)

        with b.loop("chunk", 0, count // CHUNK, unroll_by=1) as chunk, b.loop("x", 0, CHUNK, unroll=True) as x:
            add(CHUNK * chunk + x, from_chunk)
        with b.loop("slot", count // CHUNK * CHUNK, count, unroll_by=1) as slot:
            add(slot, lambda pointer: Load(pointer, Type.REAL))
        with b.unrolled(c=depth, k=channels // width) as (c, k):
            if width == CHUNK:
                b.call("add_4", partial(k, c), *(sums(c, k * CHUNK + i) for i in range(CHUNK)))
            else:
                b.add(Store(partial(k, c), sums(c, k), accumulate=True))


def _multiply(access: RegionAccess, update: Update, chosen: RegionUpdate, thread: Int) -> None:
    """The last tile of a list also computes the slots behind its end, which nothing reads."""
    b, tile, threads = access.b, chosen.tile, access.schedule.threads
    count, deep = _active_cells(access), ceil(update.channels / tile.channels)
    if not chosen.has_mma:
        chunks = b.let("chunks", ceil_div(count, CHUNK))
        with b.loop("item", thread, chunks * deep, threads, unroll_by=1) as item:
            x, k = b.unflatten(item, tile_x=chunks, tile_k=deep)
            build_float4_tile(access, update, Place(k, Int(0), CHUNK * x))
        return
    down, warps_deep = b.let("tiles_down", ceil_div(count, MMA_COLUMNS * tile.rows)), ceil(deep / MMA_TILES)
    lane_k, x, warp = b.unflatten(thread, lane_k=MMA_TILES, lane_x=MMA_COLUMNS, warp=threads // WARP)
    with b.loop("item", warp, down * warps_deep, threads // WARP, unroll_by=1) as item:
        y, k = b.unflatten(item, tile_y=down, warp_k=warps_deep)
        k, active = k * MMA_TILES + lane_k, TRUE
        if deep % MMA_TILES:
            k, active = b.let("tile_k", minimum(k, deep - 1)), k < deep
        build_tile(access, update, Place(k, y * tile.rows, x, active=active, lane=thread % WARP))
