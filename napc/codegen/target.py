"""What the loop builder asks of a target: how to load, store and sum across lanes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from napc.codegen.tables import Tables
from napc.codegen.writer import Writer
from napc.ir.index import Index, Int, index, maximum, variable
from napc.ir.program import STEPS, Array
from napc.ir.window import Axis, Grid, Tensor, Window
from napc.schedule.layout import ChannelOrder
from napc.spec.network import Border

BATCH = variable("batch")
Strides = tuple[Int, Int, Int]  # between channels, rows and columns


def strides_of(order: ChannelOrder, channels: Index, rows: Index, columns: Index) -> Strides:
    extents, strides, stride = {"c": channels, "h": rows, "w": columns}, {}, Int(1)
    for axis in reversed(order):
        strides[axis], stride = stride, stride * extents[axis]
    return strides["c"], strides["h"], strides["w"]


def border_name(border: Border) -> str:
    return border.upper() if isinstance(border, str) else "CONSTANT"


@dataclass(frozen=True)
class View:
    """One step of one example (or group of examples) of a tensor."""

    pointer: str
    strides: Strides
    origin: tuple[Index, Index, Index] = (0, 0, 0)  # the channel, row and column that `pointer` points at
    unframed: Tensor | None = None  # set if reads outside have to be mapped by this tensor's border
    outside: View | None = None  # what such reads copy from, if not from here

    def offset(self, *place: Index) -> Int:
        parts = zip(place, self.origin, self.strides, strict=True)
        return sum(((index(at) - origin) * stride for at, origin, stride in parts), Int(0))

    def at(self, channel: Index, row: Index, column: Index) -> str:
        return f"{self.pointer}[{self.offset(channel, row, column).bare()}]"


@dataclass(frozen=True)
class Cell:
    """A channel of a cell; where lanes hold columns, of the first lane's."""

    tile: Int  # which tile of channels
    lane: Int  # which channel in it
    width: int  # channels in a tile
    row: Int
    column: Int

    @property
    def channel(self) -> Int:
        return self.tile * self.width + self.lane


@dataclass(frozen=True)
class Tap:
    """A read along one axis: tap `number` of the cell at `position`, on a grid with `cells` there."""

    axis: Axis
    position: Int
    number: Index
    cells: Int
    inside: bool = True  # the cell is known to exist; a tile's last ones may not
    unrolled: bool = False  # `number` is known once the C compiler has unrolled

    @property
    def source(self) -> Int:
        has_one_source = self.inside and (self.cells + self.axis.shift <= self.axis.ratio).value
        return self.axis.source(Int(0) if has_one_source else self.position, self.number)


class Target(ABC):
    """One function's access to memory."""

    step = 1  # columns in a register
    abreast = 1  # and channels
    pointer_type = "cell *"
    rolls_finish = False  # whether a tile's cells are finished in a loop, for the sake of small code

    def __init__(self, writer: Writer, tables: Tables, grid: Grid, t: Int, example: Int) -> None:
        self.w, self.tables, self.grid, self.t, self.example = writer, tables, grid, t, example

    @abstractmethod
    def view(self, tensor: Tensor, lag: int) -> View: ...

    @abstractmethod
    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> str: ...

    @abstractmethod
    def write(self, tensor: Tensor, cell: Cell, value: str) -> None: ...

    @abstractmethod
    def read_array(self, array: Array, cell: Cell) -> str: ...

    @abstractmethod
    def write_array(self, array: Array, cell: Cell, value: str) -> None: ...

    @abstractmethod
    def weight(self, window: Window, cell: Cell, source: Index, row: Index, column: Index) -> str: ...

    def interleaved(self, abreast: int) -> Target:
        """The same access, for registers that hold this many channels. Only one with several columns has it."""
        raise AssertionError("a register holds one column")

    def at(self, view: View, *place: Index) -> str:
        """A cell, as a pointer that the whole register tile shares and an offset that unrolling settles.

        Left to themselves, compilers keep a pointer for each row of each tensor, and run out of registers.
        """
        offset = view.offset(*place)
        settled = self.w.settled(offset)
        if settled == offset:
            return view.at(*place)
        hint = "taps" if view.pointer == "weights" else "cells"
        pointer = self.w.constant(self.pointer_type, hint, f"&{view.pointer}[{(offset - settled).bare()}]")
        return self.below(pointer, settled, view.strides[1])

    def below(self, pointer: str, offset: Int, row_stride: Int) -> str:
        """The cell at an offset, which may span rows."""
        return f"{pointer}[{offset.bare()}]"

    def held(self, value: str) -> str:
        """A loaded value that several products use."""
        return value

    def broadcast(self, scalar: str) -> str:
        return scalar

    @contextmanager
    def staged(self, window: Window) -> Iterator[tuple[View, Int, int]]:
        """The source of a window, in one or more rounds: its view, and the first and number of channels there."""
        yield self.source(window), Int(0), window.depth

    def source(self, window: Window) -> View:
        assert window.source is not None
        view = self.view(window.source, window.lag)
        return replace(self.view(window.source, 0), outside=view) if window.fresh else view

    def fill_frame(self, tensor: Tensor, begin: Int, end: Int) -> None:  # noqa: B027
        """Where frames are stored, writes the part that depends on these rows."""

    def weight_offset(self, window: Window, cell: Cell, *tap: Index, phases: range | None = None) -> Int:
        rows, columns = window.axes
        packed = self.tables.pack(window.weights, cell.width, phases, self.abreast)
        return packed.at(cell.tile, *tap, rows.phase(cell.row), columns.phase(cell.column), cell.lane)

    def array_view(self, array: Array) -> View:
        rows, columns = array.grid.extents
        frame = self.example * array.frames + maximum(array.frames - 1 - STEPS + self.t, 0)
        text = f"call->{array.symbol} + (wide)({frame.bare()}) * ({(array.channels * rows * columns).bare()})"
        pointer = self.w.constant("float *", array.symbol, text)
        return View(pointer, strides_of("chw", array.channels, rows, columns))
