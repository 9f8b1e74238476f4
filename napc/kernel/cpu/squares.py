"""What fast convolution and its weight gradient have in common on the CPU: the lanes hold neighbouring squares of a
row, and a thread transforms the sources of a few vectors of squares at a time into its scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
from numpy.typing import NDArray

from napc.ir.index import TRUE, Int, ceil_div, minimum
from napc.ir.window import Tensor, Window
from napc.kernel.access import Argument, View
from napc.kernel.builder import Builder, Registers
from napc.kernel.cpu.access import ColumnLanes, broadcast, in_register, load, store
from napc.kernel.cpu.prefetch import is_far
from napc.kernel.tree import Comment, Literal, Pointer, Type, Value, apply
from napc.schedule.cpu.winograd import POINTS, POSITIONS, SIDE, Winograd, matrices

Line = Sequence[Value]


def add_outer_product(b: Builder, sums: Registers, row: int, weights: Pointer, values: Line) -> None:
    """To a row of a tile: each channel's weight times each vector."""
    with b.loop("k", 0, sums.shape[0], unroll=True) as k:
        weight = broadcast(weights.plus(k))
        if len(values) > 1:
            weight = in_register(b, "weight", weight)
        for x, value in enumerate(values):
            b.accumulate(sums(k, row, x), weight * value)


def combine(factors: Sequence[float], values: Line) -> Value:
    """Terms with a factor of 1 come first, so that each of the others is one multiply-add."""
    terms = sorted(((float(f), value) for f, value in zip(factors, values, strict=True) if f), key=lambda t: t[0] != 1)
    return reduce(add, [value if factor == 1 else Literal(factor) * value for factor, value in terms])


def to_positions(b: Builder, matrix: NDArray[np.float64], cells: Line, points: Sequence[float] = POINTS) -> Line:
    """A matrix [position, cell] times the cells. A point and its negative share their even and their odd part."""
    positions = [combine(matrix[0], cells)]
    for row, point in zip(matrix[1:-1:2], points, strict=True):
        even = b.let_value("even", combine(row[::2], cells[::2]))
        odd = b.let_value("odd", combine((row[1::2] / point).round(9), cells[1::2]))
        positions += even + Literal(point) * odd, even - Literal(point) * odd
    return [b.let_value("line", value) for value in (*positions, combine(matrix[-1], cells))]


def to_cells(b: Builder, matrix: NDArray[np.float64], positions: Line) -> Line:
    """Its transpose times the positions. A point's and its negative's are added for even cells, else subtracted."""
    pairs = list(zip(positions[1:-1:2], positions[2:-1:2], strict=True))
    parts = [b.let_value("even", p + q) for p, q in pairs], [b.let_value("odd", p - q) for p, q in pairs]
    return [
        b.let_value("line", combine([row[0], *row[1:-1:2], row[-1]], [positions[0], *parts[cell % 2], positions[-1]]))
        for cell, row in enumerate(matrix.T)
    ]


@dataclass(frozen=True)
class SquareVector:
    """The squares in one vector."""

    row: Int  # of their first cells
    column: Int
    lane: Int  # where they start among the squares that are transformed together
    squares: Int  # how many of the layer's it has


class Squares:
    """Transformed sources lie as [position, channel, square]. `rest` is the scratch memory after them."""

    def __init__(self, access: ColumnLanes, fast: Winograd, depth: int) -> None:
        self.access, self.b, self.fast = access, access.b, fast
        self.lanes, self.dilation = access.vector_columns, fast.axis.dilation
        self.length, self.stride = fast.vectors * self.lanes, fast.position_stride(depth, self.lanes)
        self.sources = self.b.pointer("scratch", Argument.SCRATCH, Type.FLOAT)
        self.rest = self.sources.plus(POSITIONS * self.stride)

    def batches(self, begin: Int, end: Int) -> Iterator[Int]:
        """Opens the loop over the squares of these rows of them, and yields how many vectors a batch fills.
        A narrow layer's rows share vectors, each taking only the lanes that it needs."""
        b, lanes = self.b, self.lanes
        squares = ceil_div(self.access.grid.columns, self.fast.cells) * self.dilation
        self._across, pitch = b.given("segments_across", ceil_div(squares, lanes), 1), minimum(squares, lanes)
        together, self._pitch = b.given("together", Int(self.length) // pitch, 1), b.given("pitch", pitch, 1)
        self._squares = b.given("squares_across", squares, 1)
        self._last = last = b.let("last", end * self.dilation * self._across)
        with b.loop("first", begin * self.dilation * self._across, last, together) as self._first:
            self._count = b.let("count", minimum(together, last - self._first))
            yield b.let("vectors", ceil_div(self._count * self._pitch, lanes))

    def segments(self) -> Iterator[SquareVector]:
        """Opens the loop over a batch."""
        b, fast, lanes = self.b, self.fast, self.lanes
        with b.loop("segment", 0, self._count) as segment:
            x, phase, y = b.unflatten(
                self._first + segment, segment_x=self._across, phase=self.dilation, segment_y=self._last
            )
            squares = b.let("squares", minimum(self._squares - x * lanes, lanes))
            yield SquareVector(y * fast.cells + phase, x * fast.outputs * lanes, segment * self._pitch, squares)

    def transform(self, window: Window, first_channel: int) -> None:
        """B^T d B, of a batch."""
        assert window.source is not None
        b, axis, view, matrix = self.b, self.fast.axis, self.access.source(window), matrices(self.fast.axis.taps)[2]
        last_row = self.access.extents(self.access.grid)[0] - 1 - axis.offset  # of the halo; any finite row will do
        b.add(Comment(f"Transforms {self.access.name(window.source)}."))
        with b.loop("c", 0, window.depth) as c:
            for segment in self.segments():
                rows = (minimum(segment.row + axis.offset + v * self.dilation, last_row) for v in range(SIDE))
                with b.when(self.is_far(window.source)):  # the rows that no earlier square has read
                    row = segment.row + axis.offset + (axis.taps - 1) * self.dilation
                    self.prefetch(view, window.first + c + 1, row, segment.column + self.lanes)
                lines = [to_positions(b, matrix, self.row(view, window.first + c, row, segment.column)) for row in rows]
                to = self.sources.plus((first_channel + c) * self.length + segment.lane)
                for x, column in enumerate(zip(*lines, strict=True)):
                    for y, value in enumerate(to_positions(b, matrix, column)):
                        store(b, to.plus((y * SIDE + x) * self.stride), value)

    def is_far(self, tensor: Tensor) -> Int:
        """A gradient's history always is."""
        return TRUE if self.access.schedule.program.backward else is_far(self.access, tensor.grid, tensor.channels)

    def prefetch(self, view: View, channel: Int, row: Int, column: Int) -> None:
        """As many rows and columns as a segment has."""
        for v in range(self.fast.outputs):
            self.b.call("prefetch", view.at(channel, row + v * self.dilation, column), Int(self.fast.outputs))

    def row(self, view: View, channel: Int, row: Int, column: Int) -> Line:
        """The six cells of one row of each square."""
        b, side, dilation, lanes = self.b, self.fast.outputs, self.dilation, self.lanes
        start = b.let_pointer("source_row", view.at(channel, row, column))

        def sort(vectors: Line) -> Line:
            if len(vectors) == 1:
                return vectors
            pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
            even, odd = (sort([self.shuffled("every_other", pair, odd) for pair in pairs]) for odd in (0, 1))
            return [cell for pair in zip(even, odd, strict=True) for cell in pair]

        cells = sort([b.let_value("cells", load(start.plus(x * lanes))) for x in range(side)])
        before, after, reach = load(start.plus(-lanes)), load(start.plus(side * lanes)), self.fast.axis.taps // 2
        left = [
            self.shuffled("from_left", (cells[x], before), lanes - (side - x) * dilation)
            for x in range(side - reach, side)
        ]
        return [*left, *cells, *(self.shuffled("from_right", (cells[x], after), x * dilation) for x in range(reach))]

    def shuffled(self, function: str, pair: Line, which: int) -> Value:
        return self.b.let_value("cells", apply(function, *pair, Int(self.dilation), Int(which)))
