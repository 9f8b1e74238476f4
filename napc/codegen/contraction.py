"""Adds a window to the sums of a register tile."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import ceil, prod

import numpy as np

from napc.codegen.target import Cell, Tap, Target, View
from napc.codegen.tiles import MOST_LITERALS, Tile
from napc.codegen.writer import literal
from napc.ir.index import FALSE, TRUE, Index, Int, index
from napc.ir.window import SAME, Tensor, Window
from napc.spec.network import Pair

_LOOP_PRODUCTS = 24  # in one pass of an inner loop: enough to hide its counting, and few enough to keep the code small


@dataclass(frozen=True)
class Place:
    """Where a register tile lies."""

    tile: Int  # which tile of channels
    row: Int
    column: Int
    part: Int = FALSE  # which of the threads that share its sums
    counts: Int = TRUE  # false for threads that only keep the others company at a barrier or a shuffle
    loose: bool = False  # it may lie wholly outside the grid


@dataclass(frozen=True)
class Contraction:
    """Cells and unrolled taps are written out, each load named once, which fixes what stays in registers."""

    target: Target
    tile: Tile
    place: Place
    name: str
    whole: tuple[bool, bool]  # along rows and columns: every cell of the tile exists
    others: tuple[str, ...] = ()  # the names of the tile's further chains of sums

    @property
    def cells(self) -> list[Pair]:
        return list(product(range(self.tile.rows), range(self.tile.columns)))

    def cell(self, k: Index, y: int, x: int) -> Cell:
        place = self.place
        return Cell(place.tile, index(k), self.tile.channels, place.row + y, place.column + x * self.target.step)

    def sum(self, k: Index, y: int, x: int) -> str:
        return self.tile.element(self.name, k, y, x)

    def set_each(self, array: str, value: Callable[[str], str]) -> None:
        """Sets each element of `array` from the sum in its place."""
        tile = self.tile
        with self.target.w.unrolled(k=tile.channels, y=tile.rows, x=tile.columns) as at:
            self.target.w.line(f"{tile.element(array, *at)} = {value(tile.element(self.name, *at))};")

    def read(self, window: Window, view: View, cell: Cell, c: Index, v: Index, u: Index) -> str:
        rows, columns = self.target.grid.extents
        row = Tap(window.axes[0], cell.row, v, rows, self.whole[0])
        column = Tap(window.axes[1], cell.column, u, columns, self.whole[1], unrolled=index(u).value is not None)
        return self.target.read(view, cell.channel * bool(window.span) + window.first + c, row, column)

    def channels(self, window: Window) -> Iterator[Int]:
        """A loop over the tile's channels. In a dense window those that take no part have zeros for weights."""
        w = self.target.w
        with w.loop("k", 0, self.tile.channels, unroll=True) as k:
            covered, channel = TRUE, self.cell(k, 0, 0).channel
            if window.span is not None:
                start, stop = window.span
                ends_early = stop < window.channels or window.channels % self.tile.channels
                covered = (channel >= start if start else TRUE) & (channel < stop if ends_early else TRUE)
            with w.when(covered):
                yield k

    def add(self, window: Window) -> None:
        assert window.source is not None
        target, tile = self.target, self.tile
        with target.staged(window) as (view, first, depth):
            if tile.split > 1 and target.grid.columns.value == 1:
                self.add_split(window, view, window.source)
            elif tile.split == 1 and depth == window.depth and self.is_literal(window):
                self.add_literal(window, view)
            else:
                self.add_taps(window, view, first, depth)

    def add_taps(self, window: Window, view: View, first: Int, depth: int) -> None:
        """Only the taps that share loads with their neighbours are unrolled: along a stride, every stride-th."""
        assert window.source is not None
        w, tile, unrolls = self.target.w, self.tile, self.tile.unrolls(window)
        outer, inner = list(_taps(window, window.source)), [1, 1]
        for dimension, axis in enumerate(window.axes):
            if unrolls[dimension]:
                apart = axis.stride if axis.stride and axis.taps % axis.stride == 0 else 1
                outer[dimension], inner[dimension] = Int(apart), axis.taps // apart
        chains = (self.name, *self.others)[: _largest_divisor(depth, tile.chains)]
        body = tile.channels * tile.cells * prod(inner) * len(chains)
        passes = _largest_divisor(depth // len(chains), ceil(_LOOP_PRODUCTS / body))
        with (
            w.loop("v", 0, outer[0], by=1) as v,
            w.loop("u", 0, outer[1], by=1) as u,
            w.loop("c", first + self.place.part, first + depth, tile.split * len(chains), by=passes) as c,
        ):
            taps = [(v + outer[0] * i, u + outer[1] * j) for i, j in product(*map(range, inner))]
            for turn, name in enumerate(chains):
                replace(self, name=name).multiply(window, view, c + turn, taps)

    def add_split(self, window: Window, view: View, source: Tensor) -> None:
        """Neighbouring threads take neighbouring taps of a long sum."""
        w, (rows, columns) = self.target.w, _taps(window, source)
        with w.loop("tap", self.place.part, window.depth * rows * columns, self.tile.split) as tap:
            u, v, c = w.unflatten(tap, u=columns, v=rows, c=window.depth)
            self.multiply(window, view, c, [(v, u)])

    def multiply(self, window: Window, view: View, c: Int, taps: list[tuple[Int, Int]]) -> None:
        target, tile, w = self.target, self.tile, self.target.w

        def source(k: Index, cell: Pair, tap: tuple[Int, Int]) -> str:
            return w.constant("const real", "s", target.held(self.read(window, view, self.cell(k, *cell), c, *tap)))

        def add(k: Index, cell: Pair, tap: tuple[Int, Int], value: str) -> None:
            weight = target.weight(window, self.cell(k, *cell), c, *tap)
            weight = w.constant("const real", "w", target.held(weight)) if tile.cells > 1 else weight
            w.line(f"{self.sum(k, *cell)} += {weight} * {value};")

        linked = {tap: [cell for cell in self.cells if self.is_linked(window, cell, tap)] for tap in taps}
        links = [(tap, cell) for tap, cells in linked.items() for cell in cells]
        if window.span is not None:
            for k in self.channels(window):
                for tap, cell in links:
                    add(k, cell, tap, source(k, cell, tap))
        elif not tile.unroll and tile.channels < tile.cells:  # the weights stay, and the sources pass by
            for (tap, cell), lane in product(links, range(tile.channels)):
                add(lane, cell, tap, source(0, cell, tap))
        else:
            for tap, cells in linked.items():
                values = [source(0, cell, tap) for cell in cells]
                for k in self.channels(window) if cells else ():
                    for cell, value in zip(cells, values, strict=True):
                        add(k, cell, tap, value)

    def is_linked(self, window: Window, cell: Pair, tap: tuple[Int, Int]) -> bool:
        """False where the tap is known to be padding: in the adjoint of a stride, some phases have fewer taps."""
        array = window.weights.array
        if not window.weights.learned or array.shape[:2] == (1, 1):
            return True
        at = self.cell(0, *cell)
        phases = window.axes[0].phase(at.row), window.axes[1].phase(at.column)
        known = [
            phases[0].value,
            phases[1].value if self.target.step == 1 else None,
            None,
            None,
            *(t.value for t in tap),
        ]
        part = tuple(slice(None) if i is None or side == 1 else i for i, side in zip(known, array.shape, strict=True))
        return bool((array[part] >= 0).any())

    def is_literal(self, window: Window) -> bool:
        array = window.weights.array
        if self.target.abreast > 1:
            return False
        if window.weights.learned or array.shape[:2] != (1, 1) or not all(axis.taps for axis in window.axes):
            return False
        if (array == array[:, :, :1]).all():
            return array[:, :, 0].size <= MOST_LITERALS
        return self.place.tile.value is not None and array.size <= MOST_LITERALS

    def add_literal(self, window: Window, view: View) -> None:
        stencils = window.weights.array[0, 0]
        if (stencils == stencils[:1]).all():
            for k in self.channels(window):
                self.add_stencil(window, view, k, stencils[0])
        else:
            for channel in range(*(window.span or (0, len(stencils)))):
                self.add_stencil(window, view, Int(channel), stencils[channel])

    def add_stencil(self, window: Window, view: View, k: Int, stencil: np.ndarray) -> None:
        """Goes down the source's rows, and adds each to all the cells that it reaches while it is in registers."""
        w, down = self.target.w, window.axes[0]
        for (c, plane), x in product(enumerate(stencil), range(self.tile.columns)):
            factors = _separate(plane, window, self.tile)
            users: dict[Int, list[Pair]] = {}  # of each source row: the tile's rows, with their taps
            for y, v in product(range(self.tile.rows), np.flatnonzero(plane.any(axis=1)).tolist()):
                users.setdefault(down.source(self.place.row + y, v), []).append((y, v))
            for row in sorted(users, key=lambda row: row.constant):
                y, v = users[row][0]
                cell, used = self.cell(k, y, x), np.flatnonzero(plane[[v for _, v in users[row]]].any(axis=0))
                taps = {u: self.read(window, view, cell, c, v, u) for u in used.tolist()}
                for y, v in users[row]:
                    weights = factors[1] if factors else plane[v]
                    line = _weighted([(weights[u], text) for u, text in taps.items() if weights[u]])
                    if factors:
                        line = _weighted([(factors[0][v], w.constant("const real", "line", line))])
                    w.line(f"{self.sum(k, y, x)} += {line};")


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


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
