"""The loop builder: one register tile of an update, for every target and plan.

The windows of each sum are accumulated first; then each cell of the tile is finished and stored.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from napc.codegen.contraction import Contraction, Place
from napc.codegen.pointwise import Pointwise, unwrap
from napc.codegen.target import Cell, Target
from napc.codegen.tiles import Tile
from napc.ir.index import TRUE, Int
from napc.ir.program import Array, Update, When, shared_nodes, summands, total
from napc.ir.window import Window
from napc.spec.algebra import Expr, walk


@dataclass(frozen=True)
class Sum(Expr):
    """Windows that share one accumulator, each with the condition under which it counts."""

    parts: tuple[tuple[Int, Window], ...]


def gather_sums(update: Update) -> tuple[Update, list[Sum]]:
    """The update with its windows of several products grouped into sums, and those sums."""
    shared = shared_nodes(update.roots)

    def as_part(node: Expr) -> tuple[Int, Window] | None:
        condition, value = (node.condition, node.value) if isinstance(node, When) else (TRUE, node)
        return (condition, value) if isinstance(value, Window) and not value.is_single else None

    @cache
    def visit(node: Expr) -> Expr:
        terms = summands(node, shared)
        own = [term for term in terms if as_part(term) and (term is node or term not in shared)]
        if len(terms) == 1 and not own:
            return node.with_operands(*map(visit, node.operands))
        summed = [Sum(tuple(filter(None, map(as_part, own))))] if own else []
        return total([*summed, *(visit(term) for term in terms if term not in own)])

    grouped = update.map(visit)
    return grouped, [node for node in walk(*grouped.roots) if isinstance(node, Sum)]


def summed_windows(update: Update) -> list[Window]:
    return [window for node in gather_sums(update)[1] for _, window in node.parts]


def build_update(target: Target, update: Update, tile: Tile, place: Place) -> None:
    w, (rows, columns) = target.w, update.grid.extents
    grouped, sums = gather_sums(update)
    whole = _whole(target, tile, place)
    rolled = target.rolls_finish and tile.cells > 1
    accumulators: dict[Expr, str] = {}
    for node in sums:
        if tile.interleaved:
            accumulators[node] = _accumulate_interleaved(target, node, tile, tile.interleaved, place)
            continue
        contraction = _accumulate(target, node, tile, place)
        accumulators[node] = contraction.name
        if rolled:  # only an array whose every index is known lives in registers, so a loop needs a copy
            accumulators[node] = done = _declare(target, "done", tile)
            contraction.set_each(done, str)

    with (
        w.when(place.part.equals(0) & place.counts),
        w.loop("y", 0, tile.rows, unroll=not rolled, by=1) as y,
        w.loop("x", 0, tile.columns, unroll=not rolled, by=1) as x,
        w.loop("k", 0, tile.channels, unroll=True) as k,
    ):
        cell = Cell(place.tile, k, tile.channels, place.row + y, place.column + x * target.step)
        exists = (TRUE if whole[0] else cell.row < rows) & (TRUE if whole[1] else cell.column < columns)
        with w.when(exists & (cell.channel < update.channels if update.channels % tile.channels else TRUE)):
            names = {node: tile.element(name, k, y, x) for node, name in accumulators.items()}
            _finish(target, grouped, cell, Pointwise(target, cell, grouped.roots, names.get))


def _whole(target: Target, tile: Tile, place: Place) -> tuple[bool, bool]:
    sides = zip((tile.rows, tile.columns), target.grid.extents, (1, target.step), strict=True)
    rows, columns = (not place.loose and (n == 1 or (cells % (n * step)).value == 0) for n, cells, step in sides)
    return rows, columns


def _declare(target: Target, hint: str, tile: Tile) -> str:
    name = target.w.name(hint)
    target.w.line(f"real {tile.element(name, tile.channels, tile.rows, tile.columns)};")
    return name


def _accumulate(target: Target, node: Sum, tile: Tile, place: Place) -> Contraction:
    w = target.w
    name, *others = names = [_declare(target, "sum", tile) for _ in range(tile.chains)]
    contraction = Contraction(target, tile, place, name, _whole(target, tile, place), tuple(others))
    for chain in names:
        contraction.set_each(chain, lambda _: target.broadcast("0.0f"))
    for condition, window in node.parts:
        w.line(f"/* {window} */")
        with w.when(condition):
            contraction.add(window)
    if others:
        contraction.set_each(name, lambda part: " + ".join(chain + part.removeprefix(name) for chain in names))
    if tile.split > 1:
        contraction.set_each(name, lambda part: f"lane_sum({part}, {tile.split})")
    return contraction


def _accumulate_interleaved(target: Target, node: Sum, tile: Tile, registers: Tile, place: Place) -> str:
    """Returns the name of the sums, with one channel in each register again."""
    abreast = tile.channels // registers.channels
    sums = _accumulate(target.interleaved(abreast), node, registers, place).name
    done = _declare(target, "done", tile)
    with target.w.unrolled(k=tile.channels, y=tile.rows, x=tile.columns) as (k, y, x):
        first, left = registers.element(sums, k // abreast, y, x * abreast), registers.columns - x * abreast
        target.w.line(f"{tile.element(done, k, y, x)} = one_channel(&{first}, {left}, {abreast}, {k % abreast});")
    return done


def _finish(target: Target, update: Update, cell: Cell, pointwise: Pointwise) -> None:
    values = [unwrap(pointwise.value(root)) for root in update.roots]
    if len(values) > 1:  # a store may overwrite what another value is computed from
        values = [v if v.isidentifier() else target.w.constant("const real", "result", v) for v in values]
    for destination, value in zip(update.stores, values, strict=True):
        if isinstance(destination, Array):
            target.write_array(destination, cell, value)
        else:
            target.write(destination, cell, value)
