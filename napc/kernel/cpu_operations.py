"""The CPU's function for each operation. It covers the rows of tiles from `begin` to before `end`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from napc.ir.index import Int, ceil_div, minimum, variable
from napc.ir.program import Operation, Update, WeightGradient
from napc.kernel.access import Own
from napc.kernel.builder import Builder
from napc.kernel.contraction import Place
from napc.kernel.cpu_access import ColumnLanes, CpuAccess, ExampleLanes, OneLane
from napc.kernel.module import FIRST_STEP, LAST_STEP
from napc.kernel.packing import PackedWeights
from napc.kernel.tree import Apply, Store, Type
from napc.kernel.update import build_ordered, build_tile
from napc.kernel.weight_gradient import Position, build_weight_tile
from napc.schedule.cpu import CpuSchedule
from napc.schedule.schedule import phase_shape

BEGIN, END, EXAMPLE = variable("begin"), variable("end"), variable("example")


def tile_rows(schedule: CpuSchedule, operation: Operation) -> Int:
    """How many there are to share out."""
    if isinstance(operation, WeightGradient):
        return phase_shape(operation)[0]
    return Int(1) if operation.order else ceil_div(operation.grid.rows, schedule.updates[operation].tile.rows)


def build_operation(schedule: CpuSchedule, operation: Operation, b: Builder, packed: PackedWeights) -> None:
    lanes: type[CpuAccess] = ExampleLanes if schedule.kind == "examples" else ColumnLanes
    if isinstance(operation, Update) and operation.order:
        lanes = OneLane
    access = lanes(b, schedule, operation, packed, EXAMPLE)
    if isinstance(operation, WeightGradient):
        _weight_gradient(access, operation)
    elif operation.order:
        _ordered(access, operation)
    else:
        _update(access, operation)


def _share(access: CpuAccess) -> tuple[Int, Int]:
    return access.b.given("begin", BEGIN), access.b.given("end", END)


def _update(access: CpuAccess, update: Update) -> None:
    b, tile = access.b, access.schedule.updates[update].tile
    access.open_views()
    width = tile.columns * access.vector_columns
    across = b.given("tiles_across", ceil_div(update.grid.columns, width), 1)
    (rows, _), (begin, end) = access.extents(update.grid), _share(access)
    with (
        b.loop("tile_y", begin, end) as y,
        b.loop("tile_k", 0, ceil(update.channels / tile.channels)) as k,
        b.loop("tile_x", 0, across) as x,
    ):
        build_tile(access, update, Place(k, y * tile.rows, x * width))
    for tensor in update.tensors:
        access.fill_halo(tensor, begin * tile.rows, minimum(end * tile.rows, rows) if tile.rows > 1 else end)


def _ordered(access: CpuAccess, update: Update) -> None:
    access.open_views()
    begin, end = _share(access)
    with access.b.when(begin < end):
        build_ordered(access, update)
        access.fill_halo(update.tensors[0], Int(0), access.extents(update.grid)[0])


def _weight_gradient(access: CpuAccess, gradient: WeightGradient) -> None:
    b, own, lanes = access.b, access.schedule.gradients[gradient], access.vector_columns
    begin, end = _share(access)

    def cells(now: CpuAccess, first_row: Int, columns: Int) -> Iterator[Position]:
        with b.loop("row", first_row, minimum(first_row + own.rows_at_once, end)) as row:
            if (whole := columns // lanes).value != 0:
                with b.loop("column", 0, whole) as column:
                    examples = now.examples_left if isinstance(now, ExampleLanes) else None
                    yield Position(now, row, column * lanes, examples)
            if (rest := columns % lanes).value != 0:
                with b.when(rest >= 1):
                    yield Position(now, row, whole * lanes, rest, rest)

    with (
        b.loop("first_row", begin, end, own.rows_at_once) as first_row,
        b.loop("item", 0, own.tile.count(gradient.window)) as item,
    ):

        def positions(columns: Int) -> Iterator[Position]:
            if not own.deferred:
                yield from cells(access, first_row, columns)
                return
            with b.loop("t", b.given("first_step", FIRST_STEP), b.given("last_step", LAST_STEP) + 1) as t:
                now = replace(access, t=t)
                with b.when(b.given_parts(gradient.active, t=t)):
                    now.open_views()
                    yield from cells(now, first_row, columns)

        sums = build_weight_tile(access, gradient, item, positions)
        partials = b.pointer("partials", Own.PARTIALS, Type.PARTIAL).plus(item * own.tile.size)
        with b.loop("i", 0, own.tile.size, unroll=True) as i:
            b.add(Store(partials.plus(i), Apply("lane_sum", (sums(i),), Type.FLOAT), accumulate=True))
