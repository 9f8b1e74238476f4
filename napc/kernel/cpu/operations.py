"""The CPU's function for each operation. It covers the rows of tiles from `begin` to before `end`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import TypeVar

from napc.ir.index import Int, ceil_div, minimum, variable
from napc.ir.program import Operation, Update, WeightGradient
from napc.kernel.access import Argument
from napc.kernel.builder import Builder
from napc.kernel.contraction import Place
from napc.kernel.cpu.access import ColumnLanes, CpuAccess, ExampleLanes, ListLanes, MaskedLanes, OneLane, ProductLanes
from napc.kernel.cpu.bfloat16 import HAS_BFLOAT16, build_rounded_gradient, build_rounded_tiles
from napc.kernel.cpu.prefetch import prefetch_tile
from napc.kernel.cpu.winograd import WinogradUpdate
from napc.kernel.cpu.winograd_gradient import WinogradGradient
from napc.kernel.cpu.winograd_rows import RowWinogradUpdate
from napc.kernel.module import FIRST_STEP, LAST_STEP
from napc.kernel.packing import PackedWeights
from napc.kernel.tree import AddressOf, Load, Return, Type, apply
from napc.kernel.update import build_ordered, build_tile
from napc.kernel.weight_gradient import Position, build_weight_tile
from napc.schedule.cpu.phases import is_shared_across
from napc.schedule.cpu.schedule import CpuSchedule
from napc.schedule.schedule import phase_shape

BEGIN, END, EXAMPLE = variable("begin"), variable("end"), variable("example")
Lanes = TypeVar("Lanes", bound=CpuAccess)


def tile_rows(schedule: CpuSchedule, operation: Operation) -> Int:
    """How many there are to share out."""
    if isinstance(operation, WeightGradient):
        fast = schedule.gradients[operation].winograd
        return ceil_div(operation.grid.rows, fast.cells) if fast else phase_shape(operation)[0]
    if is_shared_across(operation):
        return ceil_div(operation.grid.columns, schedule.updates[operation].tile.columns * schedule.vector_columns)
    return Int(1) if operation.order else ceil_div(operation.grid.rows, schedule.updates[operation].tile.rows)


def build_operation(schedule: CpuSchedule, operation: Operation, b: Builder, packed: PackedWeights) -> None:
    def access(lanes: type[Lanes]) -> Lanes:
        return lanes(b, schedule, operation, packed, EXAMPLE)

    plain = ExampleLanes if schedule.kind == "examples" else ColumnLanes
    if schedule.of(operation).rounded:
        with b.when(HAS_BFLOAT16):
            _rounded(access(ListLanes if operation.mask else ProductLanes), operation)
            b.add(Return())
    fast = schedule.of(operation).winograd
    if isinstance(operation, WeightGradient):
        if fast:
            WinogradGradient(access(ColumnLanes), operation, fast).build(*_share(b))
        else:
            _weight_gradient(access(plain), operation)
    elif operation.order:
        _ordered(access(OneLane), operation)
    elif operation.stage == "list":
        _on_list(access(ListLanes), operation)
    elif operation.stage:
        _through_mask(access(MaskedLanes), operation)
    elif fast:
        WinogradUpdate(access(ColumnLanes), operation, fast).build(*_share(b))
    elif in_rows := schedule.updates[operation].winograd_rows:
        RowWinogradUpdate(access(ColumnLanes), operation, in_rows).build(*_share(b))
    else:
        _update(access(plain), operation)


def _share(b: Builder) -> tuple[Int, Int]:
    return b.given("begin", BEGIN), b.given("end", END)


def _rounded(access: CpuAccess, operation: Operation) -> None:
    b = access.b
    if isinstance(operation, WeightGradient):
        build_rounded_gradient(access, operation)
    elif operation.mask:
        build_rounded_tiles(access, operation, Int(0), Int(0))
    else:
        access.open_views()
        (begin, end), columns = _share(b), access.extents(operation.grid)[1]
        with b.loop("row", begin, end) as row, b.loop("column", 0, columns, access.schedule.chunk) as column:
            build_rounded_tiles(access, operation, row, column)
        access.fill_halos(begin, end)


def _on_list(access: ListLanes, update: Update) -> None:
    """One chunk."""
    with access.b.loop("tile_k", 0, ceil(update.channels / access.schedule.updates[update].tile.channels)) as k:
        build_tile(access, update, Place(k, Int(0), Int(0)))


def _through_mask(access: MaskedLanes, update: Update) -> None:
    """The index has two integers for each vector: where its active cells start in the lists, and a bit for each."""
    b, lanes, (begin, end) = access.b, access.vector_columns, _share(access.b)
    access.open_views()
    index = b.pointer("index", Argument.SCRATCH, Type.INT, const=True)
    across = b.given("tiles_across", ceil_div(update.grid.columns, lanes), 1)

    def open_vector(row: Int, x: Int) -> Int:
        """Returns the bits of its active cells."""
        entries = (Load(index.plus(2 * (row * across + x) + n), Type.IDX) for n in (0, 1))
        access.place, active = map(b.let_index, ("place", "active"), entries)
        access.order = b.let_value("order", apply(f"{update.stage}ing_order", active))
        return active

    def build_vector(place: Place) -> None:
        prefetch_tile(access, update, place)
        build_tile(access, update, place)

    with b.loop("row", begin, end) as row:
        if update.stage == "compact":  # a vector at a time, as many have no active cell
            with (
                b.loop("tile_x", 0, across) as x,
                b.when(open_vector(row, x)),
                b.loop("tile_k", 0, update.channels) as k,
            ):
                build_vector(Place(k, row, x * lanes))
        else:  # a channel at a time, which goes through memory in order
            with b.loop("tile_k", 0, update.channels) as k, b.loop("tile_x", 0, across) as x:
                open_vector(row, x)
                build_vector(Place(k, row, x * lanes))
    access.fill_halos(begin, end)


def _update(access: CpuAccess, update: Update) -> None:
    b, tile = access.b, access.schedule.updates[update].tile
    access.open_views()
    width = tile.columns * access.vector_columns
    across = b.given("tiles_across", ceil_div(update.grid.columns, width), 1)
    access.extents(update.grid)  # so that they come first among the parameters
    begin, end = _share(b)
    if is_shared_across(update):
        with b.loop("tile_k", 0, ceil(update.channels / tile.channels)) as k, b.loop("tile_x", begin, end) as x:
            build_tile(access, update, Place(k, Int(0), x * width))
        return
    with (
        b.loop("tile_y", begin, end) as y,
        b.loop("tile_k", 0, ceil(update.channels / tile.channels)) as k,
        b.loop("tile_x", 0, across) as x,
    ):
        prefetch_tile(access, update, place := Place(k, y * tile.rows, x * width))
        build_tile(access, update, place)
    access.fill_halos(begin, end, tile.rows)


def _ordered(access: CpuAccess, update: Update) -> None:
    access.open_views()
    begin, end = _share(access.b)
    with access.b.when(begin < end):
        build_ordered(access, update)
        access.fill_halo(update.tensors[0], Int(0), access.extents(update.grid)[0])


def _weight_gradient(access: CpuAccess, gradient: WeightGradient) -> None:
    b, chosen, lanes = access.b, access.schedule.gradients[gradient], access.vector_columns
    begin, end = (Int(0), Int(1)) if gradient.mask else _share(b)

    def cells(now: CpuAccess, first_row: Int, columns: Int) -> Iterator[Position]:
        with b.loop("row", first_row, minimum(first_row + chosen.rows_at_once, end)) as row:
            if (whole := columns // lanes).value != 0:
                with b.loop("column", 0, whole) as column:
                    examples = now.examples_left if isinstance(now, ExampleLanes) else None
                    yield Position(now, row, column * lanes, examples)
            if (rest := columns % lanes).value != 0:
                with b.when(rest >= 1):
                    yield Position(now, row, whole * lanes, rest, rest)

    with (
        b.loop("first_row", begin, end, chosen.rows_at_once) as first_row,
        b.loop("item", 0, chosen.tile.count(gradient.window)) as item,
    ):

        def positions(columns: Int) -> Iterator[Position]:
            if not chosen.deferred:
                yield from cells(access, first_row, columns)
                return
            with b.loop("t", b.given("first_step", FIRST_STEP), b.given("last_step", LAST_STEP) + 1) as t:
                now = replace(access, t=t)
                with b.when(b.given_parts(gradient.active, t=t)):
                    now.open_views()
                    yield from cells(now, first_row, columns)

        sums = build_weight_tile(access, gradient, item, positions)
        partials = b.pointer("partials", Argument.PARTIALS, Type.PARTIAL).plus(item * chosen.tile.size)
        b.call("add_lane_sums", partials, AddressOf(sums(0)), Int(chosen.tile.size))
