"""Memory access on the CPU. Tensors are stored with their frames, so that no load needs a check."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from napc.codegen.history import History
from napc.codegen.tables import Tables
from napc.codegen.target import BATCH, Cell, Strides, Tap, Target, View, border_name, strides_of
from napc.codegen.writer import Writer, literal
from napc.ir.index import Index, Int, round_up, variable
from napc.ir.program import Array, Program
from napc.ir.window import Grid, Tensor, Window
from napc.schedule.layout import ChannelOrder
from napc.spec.network import Pair

TEAM = variable("team")


@dataclass(frozen=True)
class Storage:
    """One step of a tensor, in cells: floats where lanes hold columns, vectors where they hold examples."""

    symbol: str
    frame: tuple[Pair, Pair]  # rows above and below, columns left and right
    strides: Strides
    origin: Int  # of channel 0 at row 0, column 0
    size: Int


def lay_out(
    program: Program, symbols: Mapping[Tensor, str], order: Callable[[Grid], ChannelOrder], step: int
) -> dict[Tensor, Storage]:
    """Tensors of one grid leave equal room beside their rows, so that they share their strides."""
    frames, sides = {}, dict[Grid, Pair]()
    for tensor, readers in program.readers.items():
        reaches = [read.reach(operation.grid) for operation, read in readers if isinstance(read, Window)]
        frames[tensor] = _, (left, right) = np.max([((0, 0), (0, 0)), *reaches], axis=0).tolist()
        widest = sides.get(tensor.grid, (0, 0))
        sides[tensor.grid] = max(widest[0], left), max(widest[1], right)
    storage = {}
    for tensor, ((above, below), (left, right)) in frames.items():
        # Rows start on a vector, so that stores and the loads of a cell's own column are aligned.
        front, behind = sides[tensor.grid]
        rows = tensor.grid.rows + above + below
        columns = round_up(front, step) + round_up(tensor.grid.columns + behind, step)
        strides = strides_of(order(tensor.grid), tensor.channels, rows, columns)
        origin = above * strides[1] + round_up(front, step) * strides[2]
        size = tensor.channels * rows * columns
        storage[tensor] = Storage(symbols[tensor], ((above, below), (left, right)), strides, origin, size)
    return storage


@dataclass(frozen=True)
class Memory:
    tables: Tables
    history: History
    storage: dict[Tensor, Storage]
    lanes: int


class CpuTarget(Target):
    rolls_finish = True

    def __init__(self, writer: Writer, memory: Memory, grid: Grid, t: Int) -> None:
        super().__init__(writer, memory.tables, grid, t, variable("example"))
        self.memory = memory

    def view(self, tensor: Tensor, lag: int) -> View:
        storage, history = self.memory.storage[tensor], self.memory.history
        slot = self.w.let("slot", TEAM * history.slots(tensor) + history.slot(tensor, self.t - lag))
        offset = slot * self.w.let("slot_size", storage.size) + storage.origin
        hint = storage.symbol + {0: "", 1: "_before", -1: "_after"}[lag]
        pointer = self.w.constant("cell *", hint, f"call->{storage.symbol} + {offset}")
        channel, row, column = map(self.w.let, ("channel_stride", "row_stride", "column_stride"), storage.strides)
        return View(pointer, (channel, row, column))

    def below(self, pointer: str, offset: Int, row_stride: Int) -> str:
        """With a stride that only the call knows, each row's pointer is a step from the last one's."""
        rows = dict(offset.terms).get(row_stride.terms[0][0], 0) if row_stride.terms else 0
        if rows:
            near = sorted(range(rows - 4, rows + 5), key=lambda n: abs(n - rows))
            known = ((n, self.w.named(f"{pointer} {n}")) for n in near)
            start, line = next(((n, name) for n, name in known if name), (0, pointer))
            if start != rows:
                below = self.w.name("row", holds=f"{pointer} {rows}")
                self.w.line(f"cell *{below} = step({line}, {row_stride * (rows - start)});")
                line = below
            pointer = line
        return super().below(pointer, offset - row_stride * rows, row_stride)

    def held(self, value: str) -> str:
        return f"held({value})"

    def broadcast(self, scalar: str) -> str:
        return f"splat({scalar})"

    def weight(self, window: Window, cell: Cell, source: Index, row: Index, column: Index) -> str:
        return f"splat(weights[{self.weight_offset(window, cell, source, row, column).bare()}])"

    def fill_frame(self, tensor: Tensor, begin: Int, end: Int) -> None:
        frame, view = self.memory.storage[tensor].frame, self.view(tensor, 0)
        if np.any(frame):
            sides = zip(tensor.grid.extents, frame, view.strides[1:], strict=True)
            extents = ", ".join(f"extent({cells}, {a}, {b}, {stride})" for cells, (a, b), stride in sides)
            value = literal(0.0 if isinstance(tensor.border, str) else tensor.border)
            head = f"{view.pointer}, {tensor.channels}, {view.strides[0]}, {extents}"
            self.w.line(f"fill_frame({head}, {border_name(tensor.border)}, {value}, {begin}, {end});")


class ExampleLanes(CpuTarget):
    """Each lane holds another example, so strides, phases and global layers need no shuffle."""

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> str:
        return self.at(view, channel, row.source, column.source)

    def write(self, tensor: Tensor, cell: Cell, value: str) -> None:
        self.w.line(f"{self.at(self.view(tensor, 0), cell.channel, cell.row, cell.column)} = {value};")

    def _across_examples(self, array: Array, cell: Cell) -> str:
        stride = array.frames * array.channels * array.grid.rows * array.grid.columns
        return f"&{self.array_view(array).at(cell.channel, cell.row, cell.column)}, {stride}, {BATCH - self.example}"

    def read_array(self, array: Array, cell: Cell) -> str:
        return f"gather({self._across_examples(array, cell)})"

    def write_array(self, array: Array, cell: Cell, value: str) -> None:
        added = f" + {self.read_array(array, cell)}" if array.accumulates else ""
        self.w.line(f"scatter({self._across_examples(array, cell)}, {f'({value})' if added else value}{added});")


class ColumnLanes(CpuTarget):
    """The lanes hold neighbouring columns of one example."""

    def __init__(self, writer: Writer, memory: Memory, grid: Grid, t: Int) -> None:
        super().__init__(writer, memory, grid, t)
        self.step = memory.lanes

    def interleaved(self, abreast: int) -> Target:
        return InterleavedLanes(self.w, self.memory, self.grid, self.t, abreast)

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> str:
        axis, first = column.axis, column.source
        if axis.stride == 0 or column.cells.value == 1:
            return f"splat({self.at(view, channel, row.source, first)})"
        if axis.ratio > 1:
            phase = axis.phase(column.position)
            return f"load_repeated(&{self.at(view, channel, row.source, first)}, {axis.ratio}, {phase})"
        if axis.stride == 1:
            return f"load(&{self.at(view, channel, row.source, first)})"
        # Two taps of a stride-2 window share their loads if both start from the even column.
        skip = first % 2 if column.unrolled and axis.stride == 2 else Int(0)
        return f"load_strided(&{self.at(view, channel, row.source, first - skip)}, {axis.stride}, {skip.bare()})"

    def write(self, tensor: Tensor, cell: Cell, value: str) -> None:
        self.w.line(f"store(&{self.at(self.view(tensor, 0), cell.channel, cell.row, cell.column)}, {value});")

    def weight(self, window: Window, cell: Cell, source: Index, row: Index, column: Index) -> str:
        axis, columns = window.axes[1], self.grid.columns.value
        if window.weights.array.shape[1] == 1:
            return super().weight(window, cell, source, row, column)
        if columns is not None and columns + axis.shift <= axis.ratio:
            phases = range(axis.ratio)  # no cell comes round to the first phase again
        else:
            phases = range(self.step + (axis.shift if self.step % axis.ratio == 0 else axis.ratio - 1))
        return f"load(&weights[{self.weight_offset(window, cell, source, row, column, phases=phases).bare()}])"

    def _across_columns(self, array: Array, cell: Cell) -> str:
        return f"&{self.array_view(array).at(cell.channel, cell.row, cell.column)}, {array.grid.columns - cell.column}"

    def read_array(self, array: Array, cell: Cell) -> str:
        return f"load_some({self._across_columns(array, cell)})"

    def write_array(self, array: Array, cell: Cell, value: str) -> None:
        added = f" + {self.read_array(array, cell)}" if array.accumulates else ""
        self.w.line(f"store_some({self._across_columns(array, cell)}, {f'({value})' if added else value}{added});")


class InterleavedLanes(ColumnLanes):
    """For sums alone: lane i holds channel i % abreast of column i / abreast."""

    def __init__(self, writer: Writer, memory: Memory, grid: Grid, t: Int, abreast: int) -> None:
        super().__init__(writer, memory, grid, t)
        self.step, self.abreast = memory.lanes // abreast, abreast

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> str:
        axis, first = column.axis, self.at(view, channel, row.source, column.source)
        if axis.stride == 0 or self.step == 1:
            return f"splat({first})"
        return f"load_spread(&{first}, {axis.stride}, {axis.ratio}, {axis.phase(column.position)}, {self.abreast})"

    def weight(self, window: Window, cell: Cell, source: Index, row: Index, column: Index) -> str:
        if window.weights.array.shape[1] > 1:
            return super().weight(window, cell, source, row, column)
        return f"load_cycled(&weights[{self.weight_offset(window, cell, source, row, column).bare()}], {self.abreast})"


class OneLane(ColumnLanes):
    """For cells that have to be computed one at a time."""

    def __init__(self, writer: Writer, memory: Memory, grid: Grid, t: Int) -> None:
        super().__init__(writer, memory, grid, t)
        self.step = 1

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> str:
        return f"splat({self.at(view, channel, row.source, column.source)})"

    def write(self, tensor: Tensor, cell: Cell, value: str) -> None:
        self.w.line(f"{self.at(self.view(tensor, 0), cell.channel, cell.row, cell.column)} = ({value})[0];")
