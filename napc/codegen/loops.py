"""The loop builder: one register tile of an update, for every target and plan.

The windows of each sum are accumulated first; then each cell of the tile is finished and stored.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, prod

import numpy as np

from napc.codegen.pointwise import Pointwise, unwrap
from napc.codegen.target import Cell, Tap, Target, View
from napc.codegen.tiles import Tile
from napc.codegen.writer import literal
from napc.ir.index import FALSE, TRUE, Index, Int
from napc.ir.program import Array, Update, When, shared_nodes, summands, total
from napc.ir.window import SAME, Tensor, Window
from napc.spec.algebra import Expr, walk

_MOST_LITERALS = 128  # fixed weights that are written into the code, where zeros vanish
_LOOP_PRODUCTS = 24  # in one pass of an inner loop: enough to hide its counting, and few enough to keep the code small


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


@dataclass(frozen=True)
class Place:
    """Where a register tile lies."""

    tile: Int  # which tile of channels
    row: Int
    column: Int
    part: Int = FALSE  # which of the threads that share its sums
    counts: Int = TRUE  # false for threads that only keep the others company at a barrier or a shuffle
    loose: bool = False  # it may lie wholly outside the grid


def build_update(target: Target, update: Update, tile: Tile, place: Place) -> None:
    w, (rows, columns) = target.w, update.grid.extents
    grouped, sums = gather_sums(update)
    whole = [
        not place.loose and (side == 1 or (cells % (side * step)).value == 0)
        for side, cells, step in ((tile.rows, rows, 1), (tile.columns, columns, target.step))
    ]
    accumulators: dict[Expr, str] = {}
    for node in sums:
        accumulators[node] = name = w.name("sum")
        w.line(f"real {_element(name, tile, tile.channels, tile.rows, tile.columns)};")
        contraction = _Contraction(target, tile, place, name, (whole[0], whole[1]))
        with contraction.cells() as (accumulator, _):
            w.line(f"{accumulator} = {target.broadcast('0.0f')};")
        for condition, window in node.parts:
            w.line(f"/* {window} */")
            with w.when(condition):
                contraction.add(window)
        if tile.split > 1:
            with contraction.cells() as (accumulator, _):
                w.line(f"{accumulator} = lane_sum({accumulator}, {tile.split});")

    with (
        w.when(place.part.equals(0) & place.counts),
        w.unrolled(y=tile.rows, x=tile.columns, k=tile.channels) as (y, x, k),
    ):
        cell = Cell(place.tile, k, tile.channels, place.row + y, place.column + x * target.step)
        exists = (TRUE if whole[0] else cell.row < rows) & (TRUE if whole[1] else cell.column < columns)
        with w.when(exists & (cell.channel < update.channels if update.channels % tile.channels else TRUE)):
            names = {node: _element(name, tile, k, y, x) for node, name in accumulators.items()}
            _finish(target, grouped, cell, Pointwise(target, cell, grouped.roots, names.get))


def _element(name: str, tile: Tile, *indices: Index) -> str:
    sides = tile.channels, tile.rows, tile.columns
    return name + "".join(f"[{i}]" for i, side in zip(indices, sides, strict=True) if side > 1)


def _finish(target: Target, update: Update, cell: Cell, pointwise: Pointwise) -> None:
    values = [unwrap(pointwise.value(root)) for root in update.roots]
    if len(values) > 1:  # a store may overwrite what another value is computed from
        values = [v if v.isidentifier() else target.w.constant("const real", "result", v) for v in values]
    for destination, value in zip(update.stores, values, strict=True):
        if isinstance(destination, Array):
            target.write_array(destination, cell, value)
        else:
            target.write(destination, cell, value)


@dataclass(frozen=True)
class _Contraction:
    target: Target
    tile: Tile
    place: Place
    name: str
    whole: tuple[bool, bool]  # along rows and columns: every cell of the tile exists

    def cell(self, k: Index, y: Index, x: Index) -> tuple[str, Cell]:
        place, lane = self.place, Int(0) + k
        cell = Cell(place.tile, lane, self.tile.channels, place.row + y, place.column + x * self.target.step)
        return _element(self.name, self.tile, k, y, x), cell

    @contextmanager
    def cells(self) -> Iterator[tuple[str, Cell]]:
        """Whichever of weights and sources the inner loop varies over is what stays in registers."""
        tile = self.tile
        extents = {"k": tile.channels, "y": tile.rows, "x": tile.columns}
        if not tile.unroll and tile.channels < tile.cells:
            extents["k"] = extents.pop("k")
        with self.target.w.unrolled(**extents) as indices:
            yield self.cell(**dict(zip(extents, indices, strict=True)))

    def read(self, window: Window, view: View, cell: Cell, c: Index, v: Index, u: Index, unrolled: bool) -> str:
        rows, columns = self.target.grid.extents
        row = Tap(window.axes[0], cell.row, v, rows, self.whole[0])
        column = Tap(window.axes[1], cell.column, u, columns, self.whole[1], unrolled)
        return self.target.read(view, cell.channel * bool(window.span) + window.first + c, row, column)

    def covers(self, window: Window, cell: Cell) -> Int:
        """Whether a channel takes part. In a dense window those that do not have zeros for weights."""
        if window.span is None:
            return TRUE
        start, stop = window.span
        ends_early = stop < window.channels or window.channels % self.tile.channels
        return (cell.channel >= start if start else TRUE) & (cell.channel < stop if ends_early else TRUE)

    def add(self, window: Window) -> None:
        assert window.source is not None
        target, tile = self.target, self.tile
        with target.staged(window) as (view, first, depth):
            if tile.split > 1 and target.grid.columns.value == 1:
                self.add_split(window, view, window.source)
            elif tile.split == 1 and depth == window.depth and self.is_literal(window):
                self.add_literal(window, view)
            else:
                with ExitStack() as stack:
                    taps, unrolls = _taps(window, window.source), tile.unrolls(window)
                    loops = list(zip("vu", taps, unrolls, strict=True))
                    at = {
                        n: stack.enter_context(target.w.loop(n, 0, end, by=1)) for n, end, inner in loops if not inner
                    }
                    body = tile.channels * tile.cells * prod(end.constant for _, end, inner in loops if inner)
                    passes = max(n for n in range(1, ceil(_LOOP_PRODUCTS / body) + 1) if depth % n == 0)
                    channels = target.w.loop("c", first + self.place.part, first + depth, tile.split, by=passes)
                    c = stack.enter_context(channels)
                    at |= {n: stack.enter_context(target.w.loop(n, 0, e, unroll=True)) for n, e, i in loops if i}
                    self.multiply_add(window, view, c, at["v"], at["u"], unrolls[1])

    def multiply_add(self, window: Window, view: View, c: Int, v: Int, u: Int, unrolled: bool) -> None:
        target = self.target
        with self.cells() as (accumulator, cell), target.w.when(self.covers(window, cell)):
            source = self.read(window, view, cell, c, v, u, unrolled)
            weight = target.weight(window, cell, c, v, u)
            weight = target.held(weight) if self.tile.cells > 1 else weight
            target.w.line(f"{accumulator} += {weight} * {target.held(source)};")

    def add_split(self, window: Window, view: View, source: Tensor) -> None:
        """Neighbouring threads take neighbouring taps of a long sum."""
        w, (rows, columns) = self.target.w, _taps(window, source)
        with w.loop("tap", self.place.part, window.depth * rows * columns, self.tile.split) as tap:
            u, v, c = w.unflatten(tap, u=columns, v=rows, c=window.depth)
            self.multiply_add(window, view, c, v, u, unrolled=False)

    def is_literal(self, window: Window) -> bool:
        array = window.weights.array
        if window.weights.learned or array.shape[:2] != (1, 1) or not all(axis.taps for axis in window.axes):
            return False
        if (array == array[:, :, :1]).all():
            return array[:, :, 0].size <= _MOST_LITERALS
        return self.place.tile.value is not None and array.size <= _MOST_LITERALS

    def add_literal(self, window: Window, view: View) -> None:
        w, stencils = self.target.w, window.weights.array[0, 0]
        if (stencils == stencils[:1]).all():
            with w.loop("k", 0, self.tile.channels, unroll=True) as k:
                self.add_stencil(window, view, k, stencils[0])
        else:
            for channel in range(*(window.span or (0, len(stencils)))):
                self.add_stencil(window, view, Int(channel), stencils[channel])

    def add_stencil(self, window: Window, view: View, k: Int, stencil: np.ndarray) -> None:
        w, tile = self.target.w, self.tile
        with w.when(self.covers(window, self.cell(k, 0, 0)[1])):
            for c, plane in enumerate(stencil):
                if factors := _separate(plane, window, tile):
                    self.add_separable(window, view, k, c, *factors)
                elif plane.any():
                    with w.unrolled(y=tile.rows, x=tile.columns) as (y, x):
                        accumulator, cell = self.cell(k, y, x)
                        for v, weights in enumerate(plane):
                            self.add_row(f"{accumulator} +=", weights, window, view, cell, c, v)

    def add_row(self, head: str, weights: np.ndarray, window: Window, view: View, cell: Cell, c: int, v: Index) -> None:
        taps = [(weights[u], self.read(window, view, cell, c, v, int(u), True)) for u in np.flatnonzero(weights)]
        if taps:
            self.target.w.line(f"{head} {_weighted(taps)};")

    def add_separable(self, window: Window, view: View, k: Int, c: int, down: np.ndarray, across: np.ndarray) -> None:
        """Each source row is summed across once, for all the rows of the tile that it reaches."""
        w, tile, stride = self.target.w, self.tile, window.axes[0].stride
        lines, count = w.name("line"), (tile.rows - 1) * stride + len(down)
        w.line(f"real {lines}[{count}];")
        with w.loop("x", 0, tile.columns, unroll=True) as x:
            with w.loop("v", 0, count, unroll=True) as v:
                self.add_row(f"{lines}[{v}] =", across, window, view, self.cell(k, 0, x)[1], c, v)
            with w.loop("y", 0, tile.rows, unroll=True) as y:
                taps = [(down[v], f"{lines}[{y * stride + int(v)}]") for v in np.flatnonzero(down)]
                w.line(f"{self.cell(k, y, x)[0]} += {_weighted(taps)};")


def _taps(window: Window, source: Tensor) -> tuple[Int, Int]:
    rows, columns = (
        Int(a.taps) if a.taps else cells for a, cells in zip(window.axes, source.grid.extents, strict=True)
    )
    return rows, columns


def _separate(plane: np.ndarray, window: Window, tile: Tile) -> tuple[np.ndarray, np.ndarray] | None:
    """A column and a row whose product is the stencil, if there are such and the tile gains by them."""
    if tile.rows == 1 or replace(window.axes[0], offset=0, taps=1, stride=1) != SAME or min(plane.shape) < 2:
        return None
    v, u = np.unravel_index(np.abs(plane).argmax(), plane.shape)
    if not plane[v, u]:
        return None
    down, across = plane[:, u], plane[v] / plane[v, u]
    return (down, across) if np.allclose(np.outer(down, across), plane, rtol=1e-12, atol=0) else None


def _weighted(taps: list[tuple[float, str]]) -> str:
    """A sum of products, with one multiplication for each distinct weight."""
    groups: dict[float, list[str]] = {}
    for weight, text in taps:
        groups.setdefault(float(weight), []).append(text)
    terms = []
    for weight, texts in groups.items():
        text = texts[0] if len(texts) == 1 else f"({' + '.join(texts)})"
        terms.append(text if weight == 1 else f"{literal(weight)} * {text}")
    return " + ".join(terms)
