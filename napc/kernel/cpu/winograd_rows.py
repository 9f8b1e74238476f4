"""An update whose widest windows take fast convolution down the rows alone, on the CPU.

For a few vectors of a row of tiles, a thread transforms the sources into its scratch memory, and sums the taps across
at each position. Each register tile then transforms its sums back, and adds its other windows as usual.
"""

from __future__ import annotations

from itertools import accumulate, product
from math import ceil

from napc.ir.index import Int, ceil_div, minimum, round_up
from napc.ir.program import Update
from napc.ir.window import Window
from napc.kernel.access import Argument
from napc.kernel.builder import Builder
from napc.kernel.contraction import Place
from napc.kernel.cpu.access import ColumnLanes, in_register, load, store, transform_pointers
from napc.kernel.cpu.prefetch import prefetch_tile
from napc.kernel.cpu.squares import add_outer_product, combine, to_cells, to_positions
from napc.kernel.packing import ALIGNMENT, PackedWeights, Packing
from napc.kernel.tree import Comment, Pointer, Type
from napc.kernel.update import build_epilogue, build_sum
from napc.schedule.cpu.schedule import CpuSchedule
from napc.schedule.cpu.winograd import RowWinograd
from napc.schedule.sums import Sum


def _floats(window: Window, fast: RowWinograd) -> int:
    """Of a window's transformed weights, for one position and one tile of channels."""
    return round_up(fast.axis.taps * window.depth * fast.channels, ALIGNMENT).constant


def _windows(schedule: CpuSchedule, update: Update, fast: RowWinograd) -> list[Window]:
    return list(filter(fast.takes, schedule.analysis.summed(update).windows))


def transformed_size(schedule: CpuSchedule, update: Update, fast: RowWinograd) -> int:
    """They lie as [tile of channels, position, window, tap across, source channel, channel in tile]."""
    length = sum(_floats(window, fast) for window in _windows(schedule, update, fast))
    return ceil(update.channels / fast.channels) * fast.positions * length


def build_weight_transform(schedule: CpuSchedule, update: Update, b: Builder, packed: PackedWeights) -> None:
    """G g, down each column of taps."""
    fast = schedule.updates[update].winograd_rows
    assert fast is not None
    weights, to = transform_pointers(b)
    windows, packing = _windows(schedule, update, fast), Packing(fast.channels, taps_first=True)
    *starts, length = accumulate((_floats(window, fast) for window in windows), initial=0)
    for window, start in zip(windows, starts, strict=True):
        with (
            b.loop("tile_k", 0, ceil(update.channels / fast.channels)) as tile,
            b.loop("i", 0, _floats(window, fast), schedule.lanes) as i,
        ):
            rows = (packed.offset(window.weights, packing, tile, 0, v, 0, 0, 0, 0) for v in range(fast.axis.taps))
            column = [b.let_value("weight", load(weights.plus(row + i))) for row in rows]
            for position, factors in enumerate(fast.matrices[1]):
                place = (tile * fast.positions + position) * length + start + i
                store(b, to.plus(place), combine(factors, column))


class RowWinogradUpdate:
    """Transformed sources lie as [position, channel, column], and their sums as [channel, position, column]."""

    def __init__(self, access: ColumnLanes, update: Update, fast: RowWinograd) -> None:
        self.access, self.b, self.update, self.fast = access, access.b, update, fast
        (self.sum,), self.lanes = access.schedule.analysis.summed(update).sums, access.vector_columns
        self.parts = [part for part in self.sum.parts if fast.takes(part[1])]
        *self.first_channels, self.depth = accumulate((window.depth for _, window in self.parts), initial=0)
        self.length = fast.vectors * self.lanes
        self.pitch = self.length + self.lanes  # of the sources, which reach further
        self.sources = self.b.pointer("scratch", Argument.SCRATCH, Type.FLOAT)
        self.sums = self.sources.plus(fast.positions * self.depth * self.pitch)

    def build(self, begin: Int, end: Int) -> None:
        access, b, fast, update = self.access, self.b, self.fast, self.update
        tile = access.schedule.updates[update].tile
        access.extents(update.grid)  # so that they come first among the parameters
        access.open_views()
        across = b.given("vectors_across", ceil_div(update.grid.columns, self.lanes), 1)
        with b.loop("tile_y", begin, end) as y, b.loop("first_x", 0, across, fast.vectors) as first:
            row, vectors = y * fast.outputs, b.let("vectors", minimum(across - first, fast.vectors))
            for (condition, window), channel in zip(self.parts, self.first_channels, strict=True):
                with b.when(access.at_step("is_read", condition)):
                    self.transform(window, channel, row, first * self.lanes, vectors)
            self.multiply(vectors)
            with b.loop("tile_k", 0, ceil(update.channels / tile.channels)) as k, b.loop("x", 0, vectors) as x:
                prefetch_tile(access, update, place := Place(k, row, (first + x) * self.lanes))
                self.finish(place, self.sums.plus(x * self.lanes))
        access.fill_halos(begin, end, fast.outputs)

    def transform(self, window: Window, first_channel: int, row: Int, column: Int, vectors: Int) -> None:
        """B^T d."""
        assert window.source is not None
        b, fast, view = self.b, self.fast, self.access.source(window)
        # Rows beyond the halo only reach outputs that are not stored, so any finite row will do for them.
        last_row = self.access.extents(self.access.grid)[0] + fast.axis.offset + fast.axis.taps - 2
        b.add(Comment(f"Transforms {self.access.name(window.source)}."))
        rows = (minimum(row + fast.axis.offset + v, last_row) for v in range(fast.positions))
        starts = [b.let_pointer("source_row", view.at(window.first, y, column + fast.axis.offset)) for y in rows]
        with b.loop("c", 0, window.depth) as c, b.loop("x", 0, vectors + 1) as x:
            cells = [b.let_value("cells", load(start.plus(c * view.strides[0] + x * self.lanes))) for start in starts]
            for position, value in enumerate(to_positions(b, fast.matrices[2], cells, fast.points)):
                place = (position * self.depth + first_channel + c) * self.pitch + x * self.lanes
                store(b, self.sources.plus(place), value)

    def multiply(self, vectors: Int) -> None:
        transformed = self.b.pointer("transformed", Argument.TRANSFORMED, Type.FLOAT, const=True)
        conditions = [self.access.at_step("is_read", condition) for condition, _ in self.parts]
        fast = self.fast
        with self.b.helper("multiply_rows", "Sums the taps across and the source channels, at each position.") as b:
            weights = b.pointer("weights", transformed, Type.FLOAT, const=True)
            sources = b.pointer("sources", self.sources, Type.FLOAT, const=True)
            sums = b.pointer("sums", self.sums, Type.FLOAT)
            are_read, vectors = [b.given("is_read", condition) for condition in conditions], b.given("vectors", vectors)
            for width in range(fast.vectors, 0, -1):
                with (
                    b.when(vectors.equals(width)),
                    b.loop("first", 0, fast.positions, fast.together) as first,
                    b.loop("tile_k", 0, ceil(self.update.channels / fast.channels)) as tile,
                ):
                    to = sums.plus((tile * fast.channels * fast.positions + first) * self.length)
                    at_position = sources.plus(first * self.depth * self.pitch)
                    self.product(b, at_position, weights, tile * fast.positions + first, to, are_read, width)

    def product(
        self, b: Builder, sources: Pointer, weights: Pointer, first: Int, to: Pointer, are_read: list[Int], vectors: int
    ) -> None:
        """At `together` positions, whose weights start with those numbered `first`."""
        fast, length = self.fast, sum(_floats(window, self.fast) for _, window in self.parts)
        sums, weights = b.declare_sums("sum", fast.channels, fast.together, vectors), weights.plus(first * length)
        for (_, window), is_read in zip(self.parts, are_read, strict=True):
            with b.when(is_read), b.loop("c", 0, window.depth, unroll_by=1) as c:
                for u, position in product(range(fast.axis.taps), range(fast.together)):
                    source = sources.plus((position * self.depth + c) * self.pitch + u)
                    values = [in_register(b, "source", load(source.plus(x * self.lanes))) for x in range(vectors)]
                    first_weight = weights.plus(position * length + (u * window.depth + c) * fast.channels)
                    add_outer_product(b, sums, position, first_weight, values)
            sources, weights = sources.plus(window.depth * self.pitch), weights.plus(_floats(window, fast))
        with b.unrolled(k=fast.channels, position=fast.together, x=vectors) as (k, p, vector):
            place = (k * fast.positions + p) * self.length + vector * self.lanes
            store(b, to.plus(place), sums(k, p, vector))

    def finish(self, place: Place, transformed: Pointer) -> None:
        access, b, fast = self.access, self.b, self.fast
        chosen, others = (
            access.schedule.updates[self.update],
            [part for part in self.sum.parts if part not in self.parts],
        )
        loops = (each for each in chosen.windows if each.method != "winograd")
        sums = build_sum(access, Sum(tuple(others)), loops, chosen.tile, place) if others else None
        b.add(Comment("Transforms the sums back."))
        done = b.declare("done", chosen.tile.channels, fast.outputs, 1)
        with b.loop("k", 0, chosen.tile.channels, unroll=True) as k:
            channel = minimum(place.tile * chosen.tile.channels + k, self.update.channels - 1)
            first = b.let_pointer("own_sums", transformed.plus(channel * fast.positions * self.length))
            positions = [b.let_value("sum", load(first.plus(p * self.length))) for p in range(fast.positions)]
            for y, value in enumerate(to_cells(b, fast.matrices[0], positions)):
                b.assign(done(k, y, 0), sums(k, y, 0) + value if sums else value)
        build_epilogue(access, self.update, place, {self.sum: done})
