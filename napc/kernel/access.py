"""What the loop builder asks of a target: how a function loads and stores. It gets all that it needs as parameters,
so that operations of one structure share it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from math import inf
from typing import NamedTuple

from napc.ir.index import Index, Int, index, maximum, wide
from napc.ir.program import STEPS, Array, Operation, T, Update
from napc.ir.window import Axis, Grid, Tensor, Window
from napc.kernel.builder import Builder
from napc.kernel.names import without_layer
from napc.kernel.packing import PackedWeights, Packing
from napc.kernel.tree import ZERO_INDEX, Load, Local, Pointer, Type, Value, apply
from napc.schedule.schedule import Schedule
from napc.schedule.storage import Strides
from napc.schedule.tiles import WindowLoops
from napc.spec.network import Border

_TIMES = {0: "now", 1: "before", -1: "after", None: "steps"}


class StepOf(NamedTuple):
    """As an argument: a tensor at the step t - lag, or at all steps."""

    tensor: Tensor
    lag: int | None
    shared: bool = False  # its copy in shared memory


class Argument(Enum):
    """The pointers of which each operation has its own."""

    WEIGHTS = "weights"
    PARTIALS = "partials"
    RANKING = "ranking"
    TRANSFORMED = "transformed"  # weights
    SCRATCH = "scratch"  # the thread's


def border_name(border: Border) -> Value:
    return Local(border.upper() if isinstance(border, str) else "CONSTANT", Type.BORDER)


def name_of(place: Tensor | Array) -> str:
    name = without_layer(place.name)
    return name if isinstance(place, Tensor) else f"{name}_{place.role}"


@dataclass(frozen=True)
class View:
    """One step of one example (or group of examples) of a tensor."""

    pointer: Pointer
    strides: Strides
    origin: tuple[Index, Index, Index] = (0, 0, 0)  # the channel, row and column that `pointer` points at
    bordered: Tensor | None = None  # set if it has no halo, so that reads outside are mapped by this tensor's border
    outside: View | None = None  # what such reads copy from, if not from here

    def at(self, *place: Index) -> Pointer:
        parts = zip(place, self.origin, self.strides, strict=True)
        return self.pointer.plus(sum(((index(at) - origin) * stride for at, origin, stride in parts), Int(0)))


@dataclass(frozen=True)
class Cell:
    """A channel of a cell; where lanes hold columns, of the first lane's."""

    tile: Int  # which tile of channels
    channel_in_tile: Int
    tile_channels: int
    row: Int
    column: Int

    @property
    def channel(self) -> Int:
        return self.tile * self.tile_channels + self.channel_in_tile


@dataclass(frozen=True)
class Tap:
    """A read along one axis: tap `number` of the cell at `position`, on a grid with `cells` there."""

    axis: Axis
    position: Int
    number: Index
    cells: Int
    inside: bool = True  # the cell is known to exist; a tile's last ones may not
    unrolled: bool = False  # `number` is constant after unrolling

    @property
    def source(self) -> Int:
        has_one_source = self.inside and (self.cells + self.axis.shift <= self.axis.ratio).value
        return self.axis.source(Int(0) if has_one_source else self.position, self.number)


@dataclass
class Access(ABC):
    b: Builder
    schedule: Schedule
    operation: Operation
    packed: PackedWeights
    first_example: Int  # as the caller knows it
    example: Int = ZERO_INDEX  # counted from there, where the function picks its own
    t: Int | None = None  # where the function goes over the steps itself
    channels_per_vector: int = 1
    has_rolled_epilogue = False  # whether a tile's cells are finished in a loop, for the sake of small code

    @property
    def vector_columns(self) -> int:
        return 1

    @abstractmethod
    def view(self, tensor: Tensor, lag: int) -> View: ...

    @abstractmethod
    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> Value: ...

    @abstractmethod
    def write(self, tensor: Tensor, cell: Cell, value: Value) -> None: ...

    @abstractmethod
    def read_array(self, array: Array, cell: Cell) -> Value: ...

    @abstractmethod
    def write_array(self, array: Array, cell: Cell, value: Value) -> None: ...

    @abstractmethod
    def weight(self, window: Window, cell: Cell, *tap: Index) -> Value:
        """Of a source channel, a row and a column."""

    def interleaved(self, channels_per_vector: int) -> Access:
        """The same access, for registers that hold this many channels. Only one with several columns has it."""
        raise AssertionError("a register holds one column")

    def fill_halo(self, tensor: Tensor, begin: Int, end: Int) -> None:  # noqa: B027
        """Where halos are stored, writes the part that depends on these rows."""

    @contextmanager
    def staged(self, window: Window, loops: WindowLoops) -> Iterator[tuple[View, Int, int]]:
        """The source of a window, in one or more rounds: its view, and the first and number of channels there."""
        yield self.source(window), Int(0), window.depth

    @property
    def grid(self) -> Grid:
        return self.operation.grid

    def prefix(self, grid: Grid) -> str:
        """What tells a source's names from those of the operation's own layer."""
        if grid.scale == self.grid.scale:
            return ""
        return "below_" if (grid.scale or inf) < (self.grid.scale or inf) else "above_"

    def extents(self, grid: Grid) -> tuple[Int, Int]:
        prefix = self.prefix(grid)
        return self.b.given(f"{prefix}rows", grid.rows, 1), self.b.given(f"{prefix}columns", grid.columns, 1)

    def strides(self, tensor: Tensor) -> Strides:
        hints = (f"{self.prefix(tensor.grid)}{axis}_stride" for axis in ("channel", "row", "column"))
        strides = zip(hints, self.schedule.storage[tensor].strides, strict=True)
        channel, row, column = (self.b.given(hint, stride, 1, stride=True) for hint, stride in strides)
        return channel, row, column

    def name(self, tensor: Tensor) -> str:
        return self.prefix(tensor.grid) + name_of(tensor)

    def step_of(self, tensor: Tensor, lag: int | None, shared: bool = False) -> Pointer:
        is_written = isinstance(self.operation, Update) and tensor in self.operation.stores and not lag
        hint = f"{self.name(tensor)}_{_TIMES[lag]}"
        return self.b.pointer(hint, StepOf(tensor, lag, shared), Type.CELL, const=not is_written)

    def at_step(self, hint: str, value: Int) -> Int:
        """An expression of the call's sizes and the step."""
        if self.t is None or "t" not in value.variables:
            return self.b.given(hint, value)
        return self.b.let(hint, self.b.given_parts(value, t=self.t))

    def of_call(self, name: str, type: Type, const: bool = True) -> Pointer:
        """An array that the runtime passes."""
        return self.b.pointer(name, Pointer(name, type, const=const), type, const)

    def step_weight(self) -> Value:
        return Load(self.of_call("step_weights", Type.FLOAT).plus(self.at_step("t", T)), Type.FLOAT)

    def random(self, stream: int, cell: Cell) -> Value:
        seed = Load(self.of_call("seed", Type.UNSIGNED), Type.UNSIGNED)
        step, example = self.at_step("t", T), self.b.given("first_example", self.first_example) + self.example
        top, left = self.corner(self.grid)
        return apply(
            "random_uniform", seed, Int(stream), step, example, cell.channel, top + cell.row, left + cell.column
        )

    def source(self, window: Window) -> View:
        assert window.source is not None
        view = self.view(window.source, window.lag)
        return replace(self.view(window.source, 0), outside=view) if window.fresh else view

    def weight_at(self, window: Window, cell: Cell, *tap: Index, phases: range | None = None) -> Pointer:
        rows, columns = window.axes
        packing = Packing(cell.tile_channels, self.channels_per_vector, phases)
        place = cell.tile, *tap, rows.phase(cell.row), columns.phase(cell.column), cell.channel_in_tile
        offset = self.packed.offset(window.weights, packing, *place)
        return self.b.pointer("weights", Argument.WEIGHTS, Type.FLOAT, const=True).plus(offset)

    def in_image(self, size: Int) -> Int:
        """A size as the caller's arrays have it, of which a function may see only a piece."""
        return size

    def corner(self, grid: Grid) -> tuple[Int, Int]:
        """The first row and column of that piece."""
        return Int(0), Int(0)

    def array_view(self, array: Array) -> View:
        b, name = self.b, name_of(array)
        is_written = isinstance(self.operation, Update) and array in self.operation.stores
        argument = Pointer(array.symbol, Type.FLOAT, const=not is_written)
        pointer = b.pointer(name, argument, Type.FLOAT, argument.const)
        if "state" in array.role:  # which is never a sequence
            frame = b.given("first_example", self.first_example) + self.example
        else:
            frame = self.first_example * array.frames + maximum(array.frames - 1 - STEPS + T, 0)
            frame = b.given("frame", frame) + self.example * b.given("frames", array.frames)
        (rows, columns), (top, left) = map(self.in_image, array.grid.extents), self.corner(array.grid)
        plane = b.given("plane", rows * columns, 1, stride=True)
        columns = b.given("columns" if columns == array.grid.columns else "image_columns", columns, 1)
        offset = wide(frame) * plane * array.channels + top * columns + left
        return View(b.let_pointer(f"{name}_own", pointer.plus(offset)), (plane, columns, Int(1)))

    def open_views(self) -> None:
        """Names the operation's pointers here, outside its loops."""
        for tensor, read in self.operation.reads:
            self.view(tensor, read.lag)
        for array in self.operation.arrays if isinstance(self.operation, Update) else ():
            self.array_view(array)
