"""Copies a patch of a tensor into shared memory. The copies are asynchronous: `finish_copies` waits for them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from math import ceil
from operator import mul
from typing import NamedTuple

from napc.ir.index import FALSE, TRUE, Index, Int, index, maximum, minimum, select
from napc.kernel.access import View, border_name
from napc.kernel.builder import Builder
from napc.kernel.tree import Apply, Barrier, Literal, Load, Pointer, Store, Type, Value, apply, apply_index
from napc.schedule.cuda.machine import CHUNK
from napc.schedule.cuda.staging import CopyThreads, Stage, is_copied
from napc.schedule.storage import FLOAT_BYTES
from napc.spec.network import Border

_MOST_UNROLLED = 16  # copies


class Mapped(NamedTuple):
    """A position along one axis, after the border has mapped it."""

    place: Int  # that can be loaded from
    inside: Int = TRUE
    fades: tuple[Value, ...] = ()


def map_border(b: Builder, hint: str, border: Border, position: Int, cells: Int, reach: int) -> Mapped:
    """`reach` is how far outside the result still matters."""
    inside = (position >= 0) & (position < cells)
    if not isinstance(border, str):  # the load is made anyway, from the edge: one under a condition cannot be shared
        return Mapped(b.let(hint, maximum(minimum(position, cells - 1), 0)), inside)
    function = "copied_nearby" if reach < (cells.value or 1) else "copied"
    place = b.let_index(hint, apply_index(function, border_name(border), position, cells))
    return Mapped(place, TRUE, (Apply("fade", (position, cells), Type.FLOAT),) if border == "fade" else ())


def bordered(value: Value, border: Border, row: Mapped, column: Mapped) -> Value:
    """Of what has been loaded from the mapped place."""
    if not isinstance(border, str) and (inside := row.inside & column.inside) != TRUE:
        return apply("select", inside, value, Literal(border))
    return reduce(mul, row.fades + column.fades, value)


def from_chunk(pointer: Pointer) -> Value:
    """A load from shared memory that its neighbours share. The part of the offset that is no multiple of four must
    be constant after unrolling."""
    offset = pointer.offset
    rest = Int(offset.constant % CHUNK, tuple(term for term in offset.terms if term[1] % CHUNK))
    return Load(pointer.plus(rest * -1), Type.REAL, "element_of_4", (rest,))


def finish_copies(b: Builder) -> None:
    b.call("wait_for_copies")
    b.add(Barrier())
    b.forget()


def _first_copied(stage: Stage, left: Int) -> Int:
    before = ceil(stage.reach[1][0] / stage.width) * stage.width  # since what is divided must not be negative
    return (left + before) // stage.width * stage.width - before


def staged_view(stage: Stage, place: Pointer, first: Int, top: Int, left: Int) -> View:
    """Of a patch whose first channel, row and needed column are these."""
    return View(place, (Int(stage.plane), Int(stage.pitch), Int(1)), (first, top, _first_copied(stage, left)))


@dataclass(frozen=True)
class PatchCopy:
    b: Builder
    stage: Stage
    copies: Sequence[tuple[View, Pointer]]  # from where to where; several share the work of finding their cells
    extents: tuple[Int, Int]  # of the sources
    first: Int  # channel
    top: Int
    left: Int  # the first column that is needed
    thread: Int
    threads: int

    @property
    def origin(self) -> Int:
        return _first_copied(self.stage, self.left)

    @property
    def view(self) -> View:
        """Of the first copy."""
        return staged_view(self.stage, self.copies[0][1], self.first, self.top, self.left)

    def build(self) -> None:
        stage, (rows, columns) = self.stage, self.extents
        interior = FALSE
        if stage.has_interior:
            interior = (self.top >= 0) & (self.top + stage.rows <= rows)
            interior = self.b.let(
                "is_interior", interior & (self.origin >= 0) & (self.origin + stage.columns <= columns)
            )
            with self.b.when(interior):
                self.interior()
        with self.b.when(~interior):
            self.at_border()
            if stage.edge_share:
                self.edges(stage.edge_share)

    @contextmanager
    def thread_columns(self, share: CopyThreads, count: int) -> Iterator[list[Int]]:
        """A thread's place among the `count` of a row, its group of channels and its first row."""
        b, used = self.b, share.columns * share.channels * share.rows
        with b.when(self.thread < used if used < self.threads else TRUE):
            x, group, y = b.unflatten(self.thread, copy_x=share.columns, copy_c=share.channels, copy_y=share.rows)
            if share.columns == count:
                yield [x, group, y]
            else:
                with b.loop("x", x, count, share.columns, unroll_by=1) as x:
                    yield [x, group, y]

    def interior(self) -> None:
        b, stage, share = self.b, self.stage, self.stage.share
        turns = ceil(stage.rows / share.rows)
        unroll = turns * stage.channels // share.channels <= _MOST_UNROLLED
        with (
            self.thread_columns(share, stage.columns // CHUNK) as (x, group, first),
            b.loop("turn", 0, turns, unroll=unroll, unroll_by=1) as turn,
            b.when(first + turn * share.rows < stage.rows if stage.rows % share.rows else TRUE),
        ):
            y = first + turn * share.rows
            self.channels(share, group, y, CHUNK * x, CHUNK, Mapped(self.top + y), Mapped(self.origin + CHUNK * x))

    def at_border(self) -> None:
        b, stage, width, columns = self.b, self.stage, self.stage.width, self.extents[1]
        with self.thread_columns(stage.share, stage.columns // width) as (x, group, y):
            column = self.origin + width * x
            if stage.edge_share:
                with b.when((column >= 0) & (column + width <= columns)):
                    self.rows(stage.share, group, y, width * x, width, Mapped(column))
                return
            reach = ceil(max(stage.reach[1]) / width)
            mapped = map_border(b, "column", stage.border, column // width, columns // width, reach)
            self.rows(stage.share, group, y, width * x, width, mapped._replace(place=mapped.place * width))

    def edges(self, share: CopyThreads) -> None:
        """The columns that no whole chunk holds, a cell at a time."""
        b, stage, columns, before = self.b, self.stage, self.extents[1], self.stage.reach[1][0]
        whole = columns // CHUNK * CHUNK
        with (
            b.when((self.origin < 0) | (self.origin + stage.columns > whole)),
            self.thread_columns(share, stage.edge_columns) as (n, group, y),
        ):
            column = b.let("edge", n - before + (select(n < before, 0, whole) if before else whole))
            with b.when(((x := column - self.origin) >= 0) & (x < stage.columns)):
                mapped = map_border(b, "column", stage.border, column, columns, max(stage.reach[1]))
                self.rows(share, group, y, x, 1, mapped)

    def rows(self, share: CopyThreads, group: Int, first: Int, x: Int, width: int, column: Mapped) -> None:
        b, stage = self.b, self.stage
        end: Index = first + 1 if share.rows == stage.rows else stage.rows
        with b.loop("y", first, end, share.rows, unroll_by=1) as y:
            row = map_border(b, "row", stage.border, self.top + y, self.extents[0], max(stage.reach[0]))
            self.channels(share, group, y, x, width, row, column)

    def channels(
        self, share: CopyThreads, group: Int, y: Int, x: Index, width: int, row: Mapped, column: Mapped
    ) -> None:
        b, stage = self.b, self.stage
        count = stage.channels // share.channels
        with b.loop("c", 0, count, unroll=count <= _MOST_UNROLLED, unroll_by=4) as c:
            channel = group * count + c
            for view, place in self.copies:
                to = place.plus(channel * stage.plane + y * stage.pitch + index(x))
                source = view.at(self.first + channel, row.place, column.place)
                if is_copied(stage.border):
                    b.call(f"copy_{FLOAT_BYTES * width}_bytes", to, source, row.inside & column.inside)
                else:
                    b.add(Store(to, bordered(Load(source, Type.REAL), stage.border, row, column)))
