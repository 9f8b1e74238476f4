"""Memory access on the CPU. Tensors are stored with their halos, so that no load needs a check."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from napc.ir.index import TRUE, Index, Int, ceil_div, minimum, variable
from napc.ir.program import Array, T, Update
from napc.ir.window import Grid, Tensor, Window
from napc.kernel.access import Access, Argument, Cell, Tap, View, border_name
from napc.kernel.builder import Builder
from napc.kernel.tree import ZERO, ZERO_INDEX, Apply, Literal, Load, Pointer, Store, Type, Value, apply, real
from napc.schedule.analysis import NO_HALO
from napc.schedule.cpu.schedule import CpuSchedule
from napc.schedule.schedule import BATCH

# In a sweep, `height` and `width` are those of a piece of the image.
IN_IMAGE = {"height": variable("image_height"), "width": variable("image_width")}
# Its edges down and across, as `Cut.edges` gives them.
PIECE_EDGES = ("slab_start", "own_top", "own_bottom"), ("strip_start", "own_left", "own_right")


def load(pointer: Pointer) -> Value:
    return Load(pointer, Type.REAL, "load")


def store(b: Builder, pointer: Pointer, value: Value) -> None:
    b.add(Store(pointer, value, "store"))


def broadcast(pointer: Pointer) -> Value:
    return real(Load(pointer, Type.FLOAT))


def in_register(b: Builder, hint: str, value: Value) -> Value:
    return b.let_value(hint, apply("keep_in_register", value))


def transform_pointers(b: Builder) -> tuple[Pointer, Pointer]:
    """The parameters of a function that transforms an update's weights: from where, and to where."""
    return b.pointer("weights", Argument.WEIGHTS, Type.FLOAT, const=True), b.pointer(
        "to", Argument.TRANSFORMED, Type.FLOAT
    )


@dataclass
class CpuAccess(Access):
    schedule: CpuSchedule
    has_rolled_epilogue = True

    def view(self, tensor: Tensor, lag: int) -> View:
        storage = self.schedule.storage[tensor]
        strides = self.strides(tensor)
        pointer = self.step_of(tensor, lag if self.t is None else None)
        if self.t is not None:
            offset = self.at_step("slot", storage.slots.of(T - lag)) * self.b.given("step_size", storage.size)
            pointer = self.b.let_pointer(f"{self.name(tensor)}_step", pointer.plus(offset))
        return View(replace(pointer, row_stride=strides[1]), strides)

    def weight(self, window: Window, cell: Cell, *tap: Index) -> Value:
        return broadcast(self.weight_at(window, cell, *tap))

    def fill_halos(self, begin: Int, end: Int, tile_rows: int = 1) -> None:
        """Of all that the update stores, for these rows of tiles."""
        assert isinstance(self.operation, Update)
        last = minimum(end * tile_rows, self.extents(self.operation.grid)[0]) if tile_rows > 1 else end
        for tensor in self.operation.tensors:
            self.fill_halo(tensor, begin * tile_rows, last)

    def fill_halo(self, tensor: Tensor, begin: Int, end: Int) -> None:
        if (halo := self.schedule.storage[tensor].halo) == NO_HALO:
            return
        view = self.view(tensor, 0)
        sides = zip(self.extents(tensor.grid), halo, view.strides[1:], strict=True)
        extents = (Apply("extent", (cells, Int(a), Int(b), stride), Type.EXTENT) for cells, (a, b), stride in sides)
        border = border_name(tensor.border), Literal(0.0 if isinstance(tensor.border, str) else tensor.border)
        self.b.call("fill_halo", view.pointer, Int(tensor.channels), view.strides[0], *extents, *border, begin, end)


class ExampleLanes(CpuAccess):
    """Each lane holds another example, so strides, phases and global layers need no shuffle."""

    @property
    def examples_left(self) -> Int:
        return self.b.given("examples", BATCH - self.first_example, 1)

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> Value:
        return Load(view.at(channel, row.source, column.source), Type.REAL)

    def write(self, tensor: Tensor, cell: Cell, value: Value) -> None:
        self.b.add(Store(self.view(tensor, 0).at(cell.channel, cell.row, cell.column), value))

    def _across_examples(self, array: Array) -> tuple[Int, Int]:
        stride = array.frames * array.channels * array.grid.rows * array.grid.columns
        return self.b.given("example_stride", stride), self.examples_left

    def read_array(self, array: Array, cell: Cell) -> Value:
        pointer = self.array_view(array).at(cell.channel, cell.row, cell.column)
        return Load(pointer, Type.REAL, "gather", self._across_examples(array))

    def write_array(self, array: Array, cell: Cell, value: Value) -> None:
        pointer = self.array_view(array).at(cell.channel, cell.row, cell.column)
        value = value + self.read_array(array, cell) if array.accumulates else value
        self.b.add(Store(pointer, value, "scatter", self._across_examples(array)))


class ColumnLanes(CpuAccess):
    """The lanes hold neighbouring columns of one example."""

    @property
    def vector_columns(self) -> int:
        return self.schedule.lanes // self.channels_per_vector

    def interleaved(self, channels_per_vector: int) -> Access:
        same = self.b, self.schedule, self.operation, self.packed, self.first_example
        return InterleavedLanes(*same, channels_per_vector=channels_per_vector)

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> Value:
        axis, first = column.axis, view.at(channel, row.source, column.source)
        if axis.stride == 0 or column.cells.value == 1:
            return broadcast(first)
        if axis.ratio > 1:
            return Load(first, Type.REAL, "load_repeated", (Int(axis.ratio), axis.phase(column.position)))
        if axis.stride == 1:
            return load(first)
        # Two taps of a stride-2 window share their loads if both start from the even column.
        skip = column.source % 2 if column.unrolled and axis.stride == 2 else Int(0)
        return Load(first.plus(skip * -1), Type.REAL, "load_strided", (Int(axis.stride), skip))

    def write(self, tensor: Tensor, cell: Cell, value: Value) -> None:
        if tensor.grid.scale or not self.grid.scale:
            store(self.b, self.view(tensor, 0).at(cell.channel, cell.row, cell.column), value)
            return
        partials = self.b.pointer("partials", Argument.PARTIALS, Type.PARTIAL).plus(cell.channel * self.vector_columns)
        with self.own_columns(cell) as columns:
            if isinstance(self.operation, Update) and self.operation.maximum:
                self.b.call("raise_partials", partials, value, columns)
            else:
                self.b.call("add_to_partials", partials, apply("first_lanes", value, columns))

    def weight(self, window: Window, cell: Cell, *tap: Index) -> Value:
        axis, columns, lanes = window.axes[1], self.grid.columns.value, self.vector_columns
        if window.weights.array.shape[1] == 1:
            return super().weight(window, cell, *tap)
        if columns is not None and columns + axis.shift <= axis.ratio:
            phases = range(axis.ratio)  # no cell comes round to the first phase again
        else:
            phases = range(lanes + (axis.shift if lanes % axis.ratio == 0 else axis.ratio - 1))
        return load(self.weight_at(window, cell, *tap, phases=phases))

    def in_image(self, size: Int) -> Int:
        return size.substitute(IN_IMAGE) if self.schedule.kind == "sweep" else size

    def corner(self, grid: Grid) -> tuple[Int, Int]:
        if self.schedule.kind != "sweep" or not grid.scale:
            return super().corner(grid)
        row, column = (self.b.given(start, variable(start) // grid.scale) for start, _, _ in PIECE_EDGES)
        return row, column

    def read_array(self, array: Array, cell: Cell) -> Value:
        pointer = self.array_view(array).at(cell.channel, cell.row, cell.column)
        return Load(pointer, Type.REAL, "load_some", (self.extents(array.grid)[1] - cell.column,))

    def write_array(self, array: Array, cell: Cell, value: Value) -> None:
        pointer = self.array_view(array).at(cell.channel, cell.row, cell.column)
        value = value + self.read_array(array, cell) if array.accumulates else value
        with self.own_columns(cell) as columns:
            self.b.add(Store(pointer, value, "store_some", (columns,)))

    @contextmanager
    def own_columns(self, cell: Cell) -> Iterator[Int]:
        """Opens a block for a vector that is not in a piece's overlap, and yields how many columns count from there."""
        is_own, right, scale = TRUE, self.extents(self.grid)[1], self.grid.scale
        if self.schedule.kind == "sweep" and scale:
            names = (name for _, begin, end in PIECE_EDGES for name in (begin, end))
            top, bottom, left, right = (self.b.given(name, ceil_div(variable(name), scale)) for name in names)
            is_own = (cell.row >= top) & (cell.row < bottom) & (cell.column >= left)
        with self.b.when(is_own):
            yield right - cell.column


class InterleavedLanes(ColumnLanes):
    """For sums alone: with n channels in a vector, lane i holds channel i % n of column i / n."""

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> Value:
        axis, first = column.axis, view.at(channel, row.source, column.source)
        if axis.stride == 0 or self.vector_columns == 1:
            return broadcast(first)
        details = Int(axis.stride), Int(axis.ratio), axis.phase(column.position), Int(self.channels_per_vector)
        return Load(first, Type.REAL, "load_spread", details)

    def weight(self, window: Window, cell: Cell, *tap: Index) -> Value:
        if window.weights.array.shape[1] > 1:
            return super().weight(window, cell, *tap)
        return Load(self.weight_at(window, cell, *tap), Type.REAL, "load_cycled", (Int(self.channels_per_vector),))


class ProductLanes(ColumnLanes):
    """For a matrix product, whose sums are finished straight from their registers."""

    has_rolled_epilogue = False


class ListLanes(ProductLanes):
    """The lanes hold neighbours in a list of active cells. There is room for whole chunks, whatever they hold."""

    @property
    def grid(self) -> Grid:
        grid = self.operation.grid
        return replace(grid, columns=Int(self.schedule.chunk)) if isinstance(self.operation, Update) else grid


@dataclass
class MaskedLanes(ColumnLanes):
    """Between a vector of a row and the lists, where its active cells lie side by side from `place` on."""

    place: Int = ZERO_INDEX
    order: Value = ZERO  # for each lane, the one that it takes its value from

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> Value:
        if view.strides[1] != ZERO_INDEX:
            return super().read(view, channel, row, column)
        return apply("expand", load(view.at(channel, 0, self.place)), self.order)

    def view(self, tensor: Tensor, lag: int) -> View:
        view = super().view(tensor, lag)
        return replace(view, strides=(view.strides[0], Int(0), Int(1))) if tensor.grid.mask else view

    def write(self, tensor: Tensor, cell: Cell, value: Value) -> None:
        if tensor.grid.mask:
            cell, value = replace(cell, column=self.place), apply("compress", value, self.order)
        super().write(tensor, cell, value)


class OneLane(ColumnLanes):
    """For cells that have to be computed one at a time."""

    @property
    def vector_columns(self) -> int:
        return 1

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> Value:
        return broadcast(view.at(channel, row.source, column.source))

    def write(self, tensor: Tensor, cell: Cell, value: Value) -> None:
        first = Apply("first_lane", (value,), Type.FLOAT)
        self.b.add(Store(self.view(tensor, 0).at(cell.channel, cell.row, cell.column), first))
