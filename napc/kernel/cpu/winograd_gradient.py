"""A weight gradient by fast convolution, on the CPU: G^T (the sum over squares of (B^T d B) * (A e A^T)) G.

The errors are transposed, so that their channels are in the lanes. The sum over squares then needs no sum over lanes.
"""

from __future__ import annotations

from math import ceil

from napc.ir.index import Int, ceil_div, minimum, select
from napc.ir.program import WeightGradient
from napc.ir.window import Window
from napc.kernel.access import Argument
from napc.kernel.cpu.access import ColumnLanes, broadcast, in_register, load, store
from napc.kernel.cpu.squares import Squares, SquareVector, to_cells, to_positions
from napc.kernel.tree import ZERO, Comment, Type
from napc.schedule.cpu.winograd import POSITIONS, SIDE, Winograd, matrices


class WinogradGradient(Squares):
    def __init__(self, access: ColumnLanes, gradient: WeightGradient, fast: Winograd) -> None:
        super().__init__(access, fast, gradient.window.depth)
        self.gradient, self.depth, self.groups = gradient, gradient.window.depth, ceil(gradient.channels / self.lanes)
        transposed, self.error_stride, self.total_stride = fast.gradient_sizes(gradient.window, self.lanes)
        self.cells = self.rest  # [row, column, channel] of one segment's errors
        self.errors = self.cells.plus(transposed)  # [position, square, channel] of a tile of channels
        self.totals = self.errors.plus(POSITIONS * self.error_stride)  # [position, group of channels, C, channel]

    def build(self, begin: Int, end: Int) -> None:
        b, together = self.b, self.fast.error_vectors
        self.access.open_views()
        with b.when(begin < end):
            with b.loop("i", 0, POSITIONS * self.total_stride, self.lanes) as i:
                store(b, self.totals.plus(i), ZERO)
            for _ in self.batches(begin, end):
                self.transform(self.gradient.window, 0)
                with b.loop("tile_k", 0, self.groups // together) as tile:
                    b.add(Comment("Transforms the errors."))
                    with b.loop("group", 0, together) as group:
                        for segment in self.segments():
                            self.transform_errors(tile, group, segment)
                    self.multiply(tile)
            self.finish()

    def transform_errors(self, tile: Int, group: Int, segment: SquareVector) -> None:
        b, fast, lanes, dilation, error = self.b, self.fast, self.lanes, self.dilation, self.gradient.error
        assert isinstance(error, Window)
        side, view, (rows, columns) = fast.outputs, self.access.source(error), self.access.extents(self.access.grid)
        channel = (tile * fast.error_vectors + group) * lanes
        with b.loop("y", 0, side) as y, b.loop("x", 0, minimum(ceil_div(columns - segment.column, lanes), side)) as x:
            row, column = segment.row + y * dilation, segment.column + x * lanes
            channels = select(row < rows, self.gradient.channels - channel, 0)
            to = self.cells.plus((y * side + x) * lanes * lanes)
            b.call("transpose_cells", to, view.at(channel, row, column), view.strides[0], channels, columns - column)
        matrix = matrices(fast.axis.taps)[0]
        with b.loop("square", 0, segment.squares) as square:
            first = self.cells.plus((square // dilation * fast.cells + square % dilation) * lanes)
            cells = [
                [load(first.plus((v * side * lanes + u * dilation) * lanes)) for u in range(side)] for v in range(side)
            ]
            lines = [to_positions(b, matrix, [b.let_value("error", cell) for cell in line]) for line in cells]
            to = self.errors.plus(((segment.lane + square) * fast.error_vectors + group) * lanes)
            for u, line in enumerate(zip(*lines, strict=True)):
                for v, value in enumerate(to_positions(b, matrix, line)):
                    store(b, to.plus((v * SIDE + u) * self.error_stride), value)

    def multiply(self, tile: Int) -> None:
        b, lanes, depth, together = self.b, self.lanes, self.fast.channels, self.fast.error_vectors
        with b.loop("position", 0, POSITIONS) as position, b.loop("tile_c", 0, self.depth // depth) as tile_c:
            sums = b.declare_sums("weight_sum", depth, 1, together)
            for segment in self.segments():
                with b.loop("square", segment.lane, segment.lane + segment.squares, unroll_by=1) as square:
                    first = self.errors.plus(position * self.error_stride + square * together * lanes)
                    errors = [in_register(b, "error", load(first.plus(n * lanes))) for n in range(together)]
                    with b.loop("c", 0, depth, unroll=True) as c:
                        place = position * self.stride + (tile_c * depth + c) * self.length + square
                        source = broadcast(self.sources.plus(place))
                        source = in_register(b, "source", source) if together > 1 else source
                        for n, error in enumerate(errors):
                            b.accumulate(sums(c, 0, n), source * error)
            with b.unrolled(group=together, c=depth) as (group, c):
                item = (tile * together + group) * self.depth + tile_c * depth + c
                total = self.totals.plus(position * self.total_stride + item * lanes)
                store(b, total, load(total) + sums(c, 0, group))

    def finish(self) -> None:
        b, taps = self.b, self.fast.axis.taps
        matrix, partials = matrices(taps)[1], b.pointer("partials", Argument.PARTIALS, Type.PARTIAL)
        with b.loop("item", 0, self.groups * self.depth) as item:
            totals = [
                self.totals.plus(position * self.total_stride + item * self.lanes) for position in range(POSITIONS)
            ]
            columns = [
                to_cells(b, matrix, [b.let_value("total", load(t)) for t in totals[u::SIDE]]) for u in range(SIDE)
            ]
            for v, line in enumerate(zip(*columns, strict=True)):
                for u, value in enumerate(to_cells(b, matrix, line)):
                    b.call("add_to_partials", partials.plus(((item * taps + v) * taps + u) * self.lanes), value)
