"""Adds a window to the sums of a register tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from operator import add

import numpy as np

from napc.ir.index import TRUE, Index, Int, index, minimum
from napc.ir.window import Axis, Window
from napc.kernel.access import Access, Cell, Tap, View
from napc.kernel.builder import Registers
from napc.kernel.cuda.mma import multiply_matrices
from napc.kernel.tree import ZERO, ZERO_INDEX, Literal, Value, apply
from napc.schedule.tiles import Tile, WindowLoops, largest_divisor
from napc.spec.network import Pair

_SPLIT_CHANNELS = 8  # in one pass of a split sum's inner loop
_SHIFTED_FROM = 4  # columns of a stencil, from which shuffles are quicker than loads that straddle cache lines


@dataclass(frozen=True)
class Place:
    """Where a register tile lies."""

    tile: Int  # which tile of channels
    row: Int
    column: Int
    part: Int = ZERO_INDEX  # which of the threads that share its sums
    active: Int = TRUE  # an inactive thread only takes part in barriers and shuffles
    may_be_out_of_bounds: bool = False  # wholly
    is_chunk: bool = False  # its four columns share 16-byte loads
    lane: Int = ZERO_INDEX  # in its warp, where that multiplies matrices


@dataclass(frozen=True)
class Contraction:
    """Cells and unrolled taps are written out, each load named once, which fixes what stays in registers."""

    access: Access
    tile: Tile
    place: Place
    sums: tuple[Registers, ...]  # one for each chain
    window: Window
    loops: WindowLoops

    @cached_property
    def whole(self) -> tuple[bool, bool]:
        return whole_sides(self.access, self.tile, self.place)

    @property
    def cells(self) -> list[Pair]:
        return list(product(range(self.tile.rows), range(self.tile.columns)))

    def cell(self, k: Index, y: Index, x: Index) -> Cell:
        place = self.place
        column = place.column + index(x) * self.access.vector_columns
        return Cell(place.tile, index(k), self.tile.channels, place.row + y, column)

    def read(self, view: View, cell: Cell, c: Index, v: Index, u: Index, down: Axis | None = None) -> Value:
        window, (rows, columns) = self.window, self.access.grid.extents
        whole = self.whole
        row = Tap(down or window.axes[0], cell.row, v, rows, whole[0])
        column = Tap(window.axes[1], cell.column, u, columns, whole[1], unrolled=index(u).value is not None)
        return self.access.read(view, (cell.channel if window.span else Int(0)) + window.first + c, row, column)

    def channels(self) -> Iterator[Int]:
        """A loop over the tile's channels. In a dense window those that take no part have zeros for weights."""
        b, window = self.access.b, self.window
        with b.loop("k", 0, self.tile.channels, unroll=True) as k:
            covered, channel = TRUE, self.cell(k, 0, 0).channel
            if window.span is not None:
                start, stop = window.span
                ends_early = stop < window.channels or window.channels % self.tile.channels
                covered = (channel >= start if start else TRUE) & (channel < stop if ends_early else TRUE)
            with b.when(covered):
                yield k

    def build(self) -> None:
        with self.access.staged(self.window, self.loops) as (view, first, depth):
            if self.loops.method == "split":
                self.split(view)
            elif self.loops.method == "literal":
                self.literal(view)
            elif self.loops.method == "mma":
                multiply_matrices(self, view, first, depth)
            else:
                self.looped(view, first, depth)

    def taps(self) -> list[Int]:
        assert self.window.source is not None
        sides = zip(self.window.axes, self.access.extents(self.window.source.grid), strict=True)
        return [Int(axis.taps) if axis.taps else cells for axis, cells in sides]

    def looped(self, view: View, first: Int, depth: int) -> None:
        b, loops = self.access.b, self.loops
        rows, columns = (taps // unrolled for taps, unrolled in zip(self.taps(), loops.unrolled, strict=True))

        def sum_up(sums: Sequence[Registers], down: tuple[Int, Int], across: tuple[Int, Int]) -> None:
            step = self.tile.split * len(sums)
            written_out = loops.unroll_by if loops.stage or self.place.is_chunk else 1  # so that they share pointers
            with (
                b.loop("v", *down, unroll_by=1) as v,
                b.loop("u", *across, unroll_by=1) as u,
                b.loop(
                    "c",
                    first + self.place.part,
                    first + depth,
                    step * written_out,
                    unroll_by=loops.unroll_by // written_out,
                ) as c,
                b.loop("next_c", 0, written_out, unroll=True) as next_c,
            ):
                taps = [(v + rows * i, u + columns * j) for i, j in product(*map(range, loops.unrolled))]
                for chain, registers in enumerate(sums):
                    self.multiply(registers, view, c + next_c + chain, taps)

        if loops.block == (0, 0):
            sum_up(self.sums[: loops.chains], (Int(0), rows), (Int(0), columns))
            return
        for down in self.blocks("first_v", rows, loops.block[0]):
            for across in self.blocks("first_u", columns, loops.block[1]):
                parts = [b.declare("block_sum", *self.sums[0].shape) for _ in range(loops.chains)]
                for part in parts:
                    b.set_each(part, lambda *_: ZERO)
                sum_up(parts, down, across)
                for total, part in zip(self.sums, parts, strict=False):
                    b.set_each(total, part, accumulate=True)

    def blocks(self, hint: str, taps: Int, length: int) -> Iterator[tuple[Int, Int]]:
        if not length:
            yield Int(0), taps
            return
        with self.access.b.loop(hint, 0, taps, length) as start:
            yield start, minimum(start + length, taps) if length > 1 else start + 1

    def split(self, view: View) -> None:
        b, depth, (rows, columns) = self.access.b, self.window.depth, self.taps()
        if ((rows * columns).value or 0) >= self.tile.split:  # a tap's place then serves all its channels
            at_once = largest_divisor(depth, _SPLIT_CHANNELS)
            with b.loop("tap", self.place.part, rows * columns, self.tile.split, unroll_by=1) as tap:
                u, v = b.unflatten(tap, u=columns, v=rows)
                with b.loop("c", 0, depth, at_once, unroll_by=1) as c, b.unrolled(next_c=at_once) as (next_c,):
                    self.multiply(self.sums[0], view, c + next_c, [(v, u)])
            return
        with b.loop("tap", self.place.part, depth * rows * columns, self.tile.split) as tap:
            u, v, c = b.unflatten(tap, u=columns, v=rows, c=depth)
            self.multiply(self.sums[0], view, c, [(v, u)])

    def multiply(self, sums: Registers, view: View, c: Int, taps: list[tuple[Int, Int]]) -> None:
        access, tile, window, b = self.access, self.tile, self.window, self.access.b
        assert window.source is not None
        hint = f"{access.name(window.source)}_in"

        def source(k: Index, cell: Pair, tap: tuple[Int, Int]) -> Value:
            return b.let_value(hint, apply("keep_in_register", self.read(view, self.cell(k, *cell), c, *tap)))

        def add(k: Index, cell: Pair, tap: tuple[Int, Int], value: Value) -> None:
            weight = access.weight(window, self.cell(k, *cell), c, *tap)
            if tile.cells > 1:
                weight = b.let_value("weight", apply("keep_in_register", weight))
            b.accumulate(sums(k, *cell), weight * value)

        linked = {tap: [cell for cell in self.cells if self.is_linked(cell, tap)] for tap in taps}
        links = [(tap, cell) for tap, cells in linked.items() for cell in cells]
        if window.span is not None:
            for k in self.channels():
                for tap, cell in links:
                    add(k, cell, tap, source(k, cell, tap))
        elif not tile.unroll and tile.channels < tile.cells:  # the weights stay, and the sources pass by
            for tap, cell in links:
                value = source(0, cell, tap)
                for channel in range(tile.channels):
                    add(channel, cell, tap, value)
        else:
            for tap, cells in linked.items():
                values = [source(0, cell, tap) for cell in cells]
                for k in self.channels() if cells else ():
                    for cell, value in zip(cells, values, strict=True):
                        add(k, cell, tap, value)

    def is_linked(self, cell: Pair, tap: tuple[Int, Int]) -> bool:
        """False where the tap is known to be padding: in the adjoint of a stride, some phases have fewer taps."""
        window, array = self.window, self.window.weights.array
        if not window.weights.learned or array.shape[:2] == (1, 1):
            return True
        at = self.cell(0, *cell)
        across = window.axes[1].phase(at.column).value if self.access.vector_columns == 1 else None
        known = [window.axes[0].phase(at.row).value, across, None, None, *(t.value for t in tap)]
        part = tuple(slice(None) if i is None or side == 1 else i for i, side in zip(known, array.shape, strict=True))
        return bool((array[part] >= 0).any())

    def literal(self, view: View) -> None:
        stencils = self.window.weights.array[0, 0]
        if (stencils == stencils[:1]).all():
            for k in self.channels():
                self.stencil(view, k, stencils[0])
        else:
            for channel in range(*(self.window.span or (0, len(stencils)))):
                self.stencil(view, Int(channel), stencils[channel])

    def stencil(self, view: View, k: Int, stencil: np.ndarray) -> None:
        """Goes down the source's rows, and adds each to all the cells that it reaches while it is in registers."""
        b, (down, across), tile = self.access.b, self.window.axes, self.tile
        assert self.window.source is not None
        every_row, hint = replace(down, taps=down.span, dilation=1), f"{self.access.name(self.window.source)}_line"
        for c, plane in enumerate(stencil):
            factors = _separate(plane) if tile.rows > 1 else None
            is_wide = across.stride == across.ratio == 1 and _SHIFTED_FROM <= across.span <= self.access.vector_columns
            if factors and is_wide and self.access.grid.columns.value != 1:
                self.down_first(view, k, c, *factors)
                continue
            sides = {"x": tile.columns, "row": (tile.rows - 1) * down.stride + down.span}
            order = ("row", "x") if self.place.is_chunk else ("x", "row")
            with b.unrolled(**{name: sides[name] for name in order}) as at:
                x, row = at[order.index("x")], at[order.index("row")]
                for v in np.flatnonzero(plane.any(axis=1)).tolist():
                    weights = factors[1] if factors else plane[v]
                    taps = (self.read(view, self.cell(k, 0, x), c, row, u, every_row) for u in range(across.taps))
                    if not (terms := [(weight, tap) for weight, tap in zip(weights, taps, strict=True) if weight]):
                        continue
                    line = b.let_value(hint, weighted(terms))
                    y = row - v * down.dilation
                    with b.when((y >= 0) & (y < tile.rows * down.stride) & (y % down.stride).equals(0)):
                        scaled = weighted([(factors[0][v], line)]) if factors else line
                        b.accumulate(self.sums[0](k, y // down.stride, x), scaled)

    def down_first(self, view: View, k: Int, c: int, column: np.ndarray, row: np.ndarray) -> None:
        """A separable stencil: sums down two vectors of columns, and takes the taps across from those by shuffles."""
        b, (down, across) = self.access.b, self.window.axes
        every_row = replace(down, taps=down.span, dilation=1)

        def summed_down(y: int, x: int) -> Value:
            rows = (y * down.stride + v * down.dilation for v in range(down.taps))
            cells = (b.let_value("cells", self.read(view, self.cell(k, 0, x), c, v, 0, every_row)) for v in rows)
            return b.let_value("column", weighted([term for term in zip(column, cells, strict=True) if term[0]]))

        for y, x in self.cells:
            pair = summed_down(y, x), summed_down(y, x + 1)
            taps = (apply("shifted", *pair, Int(u * across.dilation)) for u in range(across.taps))
            b.accumulate(self.sums[0](k, y, x), weighted([term for term in zip(row, taps, strict=True) if term[0]]))


def whole_sides(access: Access, tile: Tile, place: Place) -> tuple[bool, bool]:
    """Along rows and columns: whether every cell of the tile exists."""
    sides = zip((tile.rows, tile.columns), access.grid.extents, (1, access.vector_columns), strict=True)
    rows, columns = (n == 1 or (cells % (n * lanes)).value == 0 for n, cells, lanes in sides)
    return (False, False) if place.may_be_out_of_bounds else (rows, columns)


def _separate(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """A column and a row whose product is the stencil, if there are such."""
    v, u = np.unravel_index(np.abs(plane).argmax(), plane.shape)
    if min(plane.shape) < 2 or not plane[v, u]:
        return None
    down, across = plane[:, u], plane[v] / plane[v, u]
    return (down, across) if np.allclose(np.outer(down, across), plane, rtol=1e-12, atol=0) else None


def weighted(terms: list[tuple[float, Value]]) -> Value:
    """A sum of products, with one multiplication for each distinct weight."""
    groups: dict[float, list[Value]] = {}
    for weight, value in terms:
        groups.setdefault(float(weight), []).append(value)
    sums = {weight: reduce(add, values) for weight, values in groups.items()}
    return reduce(add, [value if weight == 1 else Literal(weight) * value for weight, value in sums.items()])
