"""One register tile of an update, for every target and plan.

The windows of each sum are accumulated first; then each cell of the tile is finished and stored.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import add

from napc.ir.index import TRUE, Int
from napc.ir.program import Array, Update
from napc.ir.window import Window
from napc.kernel.access import Access, Argument, Cell, name_of
from napc.kernel.builder import Registers
from napc.kernel.contraction import Contraction, Place, whole_sides
from napc.kernel.pointwise import Pointwise
from napc.kernel.tree import ZERO, AddressOf, Comment, Load, Type, Value, apply, real
from napc.schedule.sums import Sum
from napc.schedule.tiles import Tile, WindowLoops
from napc.spec.algebra import Expr


def build_tile(access: Access, update: Update, place: Place) -> None:
    b, chosen = access.b, access.schedule.updates[update]
    tile, loops, summed = chosen.tile, iter(chosen.windows), access.schedule.analysis.summed(update)
    rolled = access.has_rolled_epilogue and tile.cells > 1
    accumulators: dict[Expr, Registers] = {}
    for node in summed.sums:
        if tile.interleaved:
            accumulators[node] = _sum_interleaved(access, node, loops, tile, tile.interleaved, place)
            continue
        accumulators[node] = sums = build_sum(access, node, loops, tile, place)
        if rolled:  # only an array whose every index is known lives in registers, so a loop needs a copy
            accumulators[node] = done = _declare(access, "done", tile)
            b.set_each(done, sums)
    build_epilogue(access, update, place, accumulators)


def build_epilogue(access: Access, update: Update, place: Place, accumulators: Mapping[Expr, Registers]) -> None:
    b, tile, summed = access.b, access.schedule.updates[update].tile, access.schedule.analysis.summed(update)
    rolled = access.has_rolled_epilogue and tile.cells > 1
    (rows, columns), whole = access.extents(access.grid), whole_sides(access, tile, place)
    with (
        b.when(place.part.equals(0) & place.active),
        b.loop("y", 0, tile.rows, unroll=not rolled, unroll_by=1) as y,
        b.loop("x", 0, tile.columns, unroll=not rolled, unroll_by=1) as x,
    ):
        row, column = place.row + y, place.column + x * access.vector_columns
        exists = (TRUE if whole[0] else row < rows) & (TRUE if whole[1] else column < columns)
        with b.when(exists), b.loop("k", 0, tile.channels, unroll=True) as k:
            cell = Cell(place.tile, k, tile.channels, row, column)
            with b.when(cell.channel < update.channels if update.channels % tile.channels else TRUE):
                finish(access, summed.update, cell, {node: sums(k, y, x) for node, sums in accumulators.items()})


def build_ordered(access: Access, update: Update) -> None:
    """Cells are computed one at a time, each seeing those before it (section 4.3.3). Until the update ends, its
    halo is the last step's."""
    b, (tensor,), (rows, columns) = access.b, update.tensors, access.extents(update.grid)
    before = access.view(tensor, 1)
    with b.loop("y", 0, rows) as y, b.loop("x", 0, columns) as x:
        access.write(tensor, Cell(Int(0), Int(0), 1, y, x), real(Load(before.at(0, y, x), Type.FLOAT)))
    access.fill_halo(tensor, Int(0), rows)
    ranking = b.pointer("ranking", Argument.RANKING, Type.INT).plus(access.example * rows * columns)
    if update.order == "activity":
        b.call("rank_cells", ranking, rows * columns, before.pointer, columns, *before.strides[1:])
    with b.loop("place", 0, rows * columns) as place:
        if update.order == "activity":
            place = b.let_index("ranked", Load(ranking.plus(place), Type.IDX))
        x, y = b.unflatten(place, column=columns, row=rows)
        build_tile(access, update, Place(Int(0), y, x))


def finish(access: Access, update: Update, cell: Cell, sums: Mapping[Expr, Value]) -> None:
    """Computes and stores one channel of one cell, given its sums."""
    pointwise = Pointwise(access, cell, name_of(next(iter(update.stores))), update.roots, sums.get)
    values = {place: pointwise.value(root) for place, root in update.stores.items()}
    if len(values) > 1:  # a store may overwrite what another value is computed from
        values = {place: access.b.let_value(f"{name_of(place)}_new", value) for place, value in values.items()}
    for place, value in values.items():
        if isinstance(place, Array):
            access.write_array(place, cell, value)
        else:
            access.write(place, cell, value)


def _declare(access: Access, what: str, tile: Tile) -> Registers:
    assert isinstance(access.operation, Update)
    hint = f"{name_of(next(iter(access.operation.stores)))}_{what}"
    return access.b.declare(hint, tile.channels, tile.rows, tile.columns)


def _describe(access: Access, window: Window) -> str:
    assert window.source is not None
    rows, columns = (axis.taps or "all" for axis in window.axes)
    return f"{rows} x {columns} taps of {access.name(window.source)}"


def build_sum(access: Access, node: Sum, loops: Iterator[WindowLoops], tile: Tile, place: Place) -> Registers:
    b, chains = access.b, tuple(_declare(access, "sum", tile) for _ in range(tile.chains))
    for chain in chains:
        b.set_each(chain, lambda *_: ZERO)
    for condition, window in node.parts:
        b.add(Comment(_describe(access, window)))
        with b.when(access.at_step("is_read", condition)):
            Contraction(access, tile, place, chains, window, next(loops)).build()
    if len(chains) > 1:
        b.set_each(chains[0], lambda *at: reduce(add, [chain(*at) for chain in chains]))
    if tile.split > 1:
        b.set_each(chains[0], lambda *at: apply("lane_sum", chains[0](*at), Int(tile.split)))
    return chains[0]


def _sum_interleaved(
    access: Access, node: Sum, loops: Iterator[WindowLoops], tile: Tile, registers: Tile, place: Place
) -> Registers:
    """Returns the sums with one channel in each register again."""
    per_vector = tile.channels_per_vector
    sums = build_sum(access.interleaved(per_vector), node, loops, registers, place)
    done = _declare(access, "done", tile)

    def one_channel(k: Int, y: Int, x: Int) -> Value:
        first, left = AddressOf(sums(k // per_vector, y, x * per_vector)), registers.columns - x * per_vector
        return apply("one_channel", first, left, Int(per_vector), k % per_vector)

    access.b.set_each(done, one_channel)
    return done
