"""An update by fast convolution, on the CPU.

For each batch of squares and each tile of channels, a thread does the matrix product of each position, transforms
those sums back, and finishes the cells.
"""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from math import ceil

from napc.ir.index import Int, minimum, round_up
from napc.ir.program import Update
from napc.ir.window import Window
from napc.kernel.access import Argument, Cell, name_of
from napc.kernel.builder import Builder
from napc.kernel.cpu.access import ColumnLanes, in_register, load, store, transform_pointers
from napc.kernel.cpu.squares import Line, Squares, SquareVector, add_outer_product, combine, to_cells
from napc.kernel.packing import ALIGNMENT, PackedWeights, Packing
from napc.kernel.tree import Comment, Pointer, Type, Value
from napc.kernel.update import finish
from napc.schedule.cpu.schedule import CpuSchedule
from napc.schedule.cpu.winograd import POSITIONS, SIDE, Winograd, matrices


def _row_floats(window: Window, fast: Winograd) -> int:
    """Of a window's transformed weights, for one position and one tile of channels."""
    return round_up(window.depth * fast.channels, ALIGNMENT).constant


def transformed_size(schedule: CpuSchedule, update: Update, fast: Winograd) -> int:
    """They lie as [tile of channels, position, window, source channel, channel in tile]."""
    rows = sum(_row_floats(window, fast) for window in schedule.analysis.summed(update).windows)
    return ceil(update.channels / fast.channels) * POSITIONS * rows


def build_weight_transform(schedule: CpuSchedule, update: Update, b: Builder, packed: PackedWeights) -> None:
    """G g G^T."""
    fast, windows = schedule.updates[update].winograd, schedule.analysis.summed(update).windows
    assert fast is not None
    taps, matrix = range(fast.axis.taps), matrices(fast.axis.taps)[1]
    weights, transformed = transform_pointers(b)
    *starts, length = accumulate((_row_floats(window, fast) for window in windows), initial=0)
    packing = Packing(fast.channels, taps_first=True)
    for window, start in zip(windows, starts, strict=True):
        with (
            b.loop("tile_k", 0, ceil(update.channels / fast.channels)) as tile,
            b.loop("i", 0, _row_floats(window, fast), schedule.lanes) as i,
        ):
            places = [[packed.offset(window.weights, packing, tile, 0, v, u, 0, 0, 0) + i for v in taps] for u in taps]
            columns = [[b.let_value("weight", load(weights.plus(place))) for place in column] for column in places]
            for y, down in enumerate(matrix):
                line = [b.let_value("line", combine(down, column)) for column in columns]
                for x, across in enumerate(matrix):
                    place = (tile * POSITIONS + y * SIDE + x) * length + start + i
                    store(b, transformed.plus(place), combine(across, line))


class WinogradUpdate(Squares):
    def __init__(self, access: ColumnLanes, update: Update, fast: Winograd) -> None:
        self.update, self.summed = update, access.schedule.analysis.summed(update)
        self.parts = self.summed.sums[0].parts
        *self.first_channels, depth = accumulate((window.depth for _, window in self.parts), initial=0)
        super().__init__(access, fast, depth)
        self.sums, self.sum_stride = self.rest, fast.position_stride(fast.channels, self.lanes)  # like the sources

    def build(self, begin: Int, end: Int) -> None:
        access, b, fast = self.access, self.b, self.fast
        access.open_views()
        for vectors in self.batches(begin, end):
            for (condition, window), channel in zip(self.parts, self.first_channels, strict=True):
                with b.when(access.at_step("is_read", condition)):
                    self.transform(window, channel)
            with b.loop("tile_k", 0, ceil(self.update.channels / fast.channels)) as tile:
                self.multiply(tile, vectors)
                b.add(Comment("Transforms the sums back."))
                with b.loop("k", 0, minimum(fast.channels, self.update.channels - tile * fast.channels)) as k:
                    for segment in self.segments():
                        self.finish(tile, k, segment)
        access.fill_halos(begin, end, fast.cells)

    def multiply(self, tile: Int, vectors: Int) -> None:
        """In a function of its own, where the transforms' constants take none of its registers."""
        length = sum(_row_floats(window, self.fast) for _, window in self.parts)
        transformed = self.b.pointer("transformed", Argument.TRANSFORMED, Type.FLOAT, const=True)
        conditions = [self.access.at_step("is_read", condition) for condition, _ in self.parts]
        with self.b.helper("multiply_squares", "The matrix product of each position, for a tile of channels.") as b:
            weights = b.pointer("weights", transformed.plus(tile * POSITIONS * length), Type.FLOAT, const=True)
            sources = b.pointer("sources", self.sources, Type.FLOAT, const=True)
            sums = b.pointer("sums", self.sums, Type.FLOAT)
            are_read, vectors = [b.given("is_read", condition) for condition in conditions], b.given("vectors", vectors)
            for width in range(self.fast.vectors, 0, -1):
                with b.when(vectors.equals(width)), b.loop("position", 0, POSITIONS) as position:
                    at_position = sources.plus(position * self.stride), weights.plus(position * length)
                    self.product(b, *at_position, sums.plus(position * self.sum_stride), are_read, width)

    def product(
        self, b: Builder, sources: Pointer, weights: Pointer, to: Pointer, are_read: list[Int], vectors: int
    ) -> None:
        channels = self.fast.channels
        sums = b.declare_sums("sum", channels, 1, vectors)
        for (_, window), is_read in zip(self.parts, are_read, strict=True):
            with b.when(is_read), b.loop("c", 0, window.depth, unroll_by=2) as c:
                source = sources.plus(c * self.length)
                values = [in_register(b, "square", load(source.plus(x * self.lanes))) for x in range(vectors)]
                add_outer_product(b, sums, 0, weights.plus(c * channels), values)
            sources, weights = sources.plus(window.depth * self.length), weights.plus(_row_floats(window, self.fast))
        with b.unrolled(k=channels, x=vectors) as (k, vector):
            store(b, to.plus(k * self.length + vector * self.lanes), sums(k, 0, vector))

    def finish(self, tile: Int, k: Int, segment: SquareVector) -> None:
        b, fast, lanes, side = self.b, self.fast, self.lanes, self.fast.outputs
        sums = self.sums.plus(k * self.length + segment.lane)

        for tensor in self.update.tensors:
            with b.when(self.is_far(tensor)):
                self.prefetch(self.access.view(tensor, 0), tile * fast.channels + k + 1, segment.row, segment.column)
        back = partial(to_cells, b, matrices(fast.axis.taps)[0])

        def merge(cells: Line) -> Line:
            """The inverse of sorting."""
            if len(cells) == 1:
                return cells
            pairs = zip(merge(cells[::2]), merge(cells[1::2]), strict=True)
            return [self.shuffled("interleave", pair, second) for pair in pairs for second in (0, 1)]

        def at(y: int, x: int) -> Value:
            return b.let_value("sum", load(sums.plus((y * SIDE + x) * self.sum_stride)))

        columns = [back([at(y, x) for y in range(SIDE)]) for x in range(SIDE)]
        done = b.declare(f"{name_of(next(iter(self.update.stores)))}_done", side, side)
        for y, line in enumerate(zip(*columns, strict=True)):
            for x, value in enumerate(merge(back(line))):
                b.assign(done(y, x), value)
        rows, width = self.access.extents(self.update.grid)
        with (
            b.loop("y", 0, side, unroll_by=1) as down,
            b.when((row := segment.row + down * self.dilation) < rows),
            b.loop("x", 0, side, unroll=True) as across,
            b.when((column := segment.column + across * lanes) < width),
        ):
            cell = Cell(tile, k, fast.channels, row, column)
            finish(self.access, self.summed.update, cell, {self.summed.sums[0]: done(down, across)})
