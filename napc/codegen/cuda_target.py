"""Memory access in CUDA. Tensors are stored without frames; a read outside is mapped by the border."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import gcd

from napc.codegen.history import History
from napc.codegen.tables import Tables
from napc.codegen.target import Cell, Tap, Target, View, strides_of
from napc.codegen.writer import Writer, literal
from napc.ir.index import Index, Int, variable
from napc.ir.program import Array
from napc.ir.window import Grid, Tensor, Window
from napc.schedule.layout import ChannelOrder
from napc.spec.network import Pair

FIRST_EXAMPLE, EXAMPLES = variable("first_example"), variable("examples")  # of this pass over the batch
THREAD = variable("thread")
STAGE_FLOATS = 8192  # of shared memory in a tiled block; several such blocks fit a multiprocessor


@dataclass(frozen=True)
class Memory:
    tables: Tables
    history: History
    symbols: Mapping[Tensor, str]
    order: Callable[[Grid], ChannelOrder]
    in_global: frozenset[Tensor]


@dataclass(frozen=True)
class Patch:
    """The cells that a block covers, whose sources it stages in shared memory."""

    row: Int
    column: Int
    shape: Pair
    threads: int


def size_of(tensor: Tensor) -> Int:
    return tensor.channels * tensor.grid.rows * tensor.grid.columns


def stage_shape(window: Window, cells: Pair) -> tuple[int, int, int] | None:
    """The channels, rows and columns that are staged at once for a patch; None if it reads them directly."""
    overlaps = any(axis.taps > axis.stride > 0 for axis in window.axes)
    scatters = window.axes[1].taps >= window.axes[1].stride > 1  # read directly, a warp would skip columns
    if not (overlaps or scatters) or (window.span and window.channels > 1):
        return None
    rows, columns = (
        (axis.stride * (side - 1) + axis.ratio - 1) // axis.ratio + axis.span
        for axis, side in zip(window.axes, cells, strict=True)
    )
    fitting = [c for c in range(1, window.depth + 1) if window.depth % c == 0 and c * rows * columns <= STAGE_FLOATS]
    return (fitting[-1], rows, columns) if fitting else None


class CudaTarget(Target):
    pointer_type = "auto *"

    def __init__(
        self,
        writer: Writer,
        memory: Memory,
        grid: Grid,
        t: Int,
        example: Int,
        written: Callable[[Tensor], bool],
        resident: Mapping[Tensor, int] | None = None,
        patch: Patch | None = None,
    ) -> None:
        """`written` tells what the running kernel may change of what this function reads. `resident` gives
        the offsets of the tensors that are in shared memory."""
        super().__init__(writer, memory.tables, grid, t, FIRST_EXAMPLE + example)
        self.memory, self.local_example, self.written = memory, example, written
        self.resident, self.patch = resident or {}, patch
        self._read_only: set[str] = set()
        self._stage_in_use = False

    def view(self, tensor: Tensor, lag: int) -> View:
        return self._view(tensor, lag, shared=tensor in self.resident)

    def _view(self, tensor: Tensor, lag: int, shared: bool) -> View:
        memory, w = self.memory, self.w
        slot = w.let("slot", memory.history.slot(tensor, self.t - lag, passing=shared))
        hint = memory.symbols[tensor] + {0: "", 1: "_before", -1: "_after"}[lag]
        if shared:
            pointer = w.constant("cell *", hint, f"shared + {slot * size_of(tensor) + self.resident[tensor]}")
        else:
            plane = (slot * EXAMPLES + self.local_example).bare()
            text = f"call->{memory.symbols[tensor]} + (wide)({plane}) * ({size_of(tensor).bare()})"
            pointer = w.constant("cell *", hint + "_kept" * (tensor in self.resident), text)
            if not self.written(tensor):
                self._read_only.add(pointer)
        strides = strides_of(memory.order(tensor.grid), tensor.channels, *tensor.grid.extents)
        channel, row, column = map(w.let, ("channel_stride", "row_stride", "column_stride"), strides)
        return View(pointer, (channel, row, column), unframed=tensor)

    def homes(self, tensor: Tensor) -> list[View]:
        places = [True] * (tensor in self.resident) + [False] * (tensor in self.memory.in_global)
        return [self._view(tensor, 0, shared) for shared in places]

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> str:
        places, tensor = [row.source, column.source], view.unframed
        if tensor is not None and view.outside is not None:
            rows, columns = tensor.grid.extents
            test = f"inside({row.source.bare()}, {rows.bare()}) && inside({column.source.bare()}, {columns.bare()})"
            return f"({test} ? {view.at(channel, *places)} : {self.read(view.outside, channel, row, column)})"
        tests, fades = [], ""
        for dimension, (tap, hint) in enumerate(((row, "row"), (column, "column")) if tensor else ()):
            assert tensor is not None
            cells = tensor.grid.extents[dimension]
            reach = max(tap.axis.reach(tap.cells, cells))
            if tap.inside and not reach:
                continue
            where = f"{tap.source.bare()}, {cells.bare()}"
            # A constant border's load is made too, from the edge: one that a condition guards cannot be shared.
            border = tensor.border if isinstance(tensor.border, str) else "edge"
            function = "copied_nearby" if reach < (cells.value or 1) else "copied"
            places[dimension] = variable(self.w.constant("const idx", hint, f"{function}({border.upper()}, {where})"))
            fades += f" * fade({where})" * (border == "fade")
            tests += [f"inside({where})"] * (border != tensor.border)
        is_own = places != [row.source, column.source] and self.w.settled(view.offset(channel, *places)).value == 0
        value = view.at(channel, *places) if is_own else self.at(view, channel, *places)
        value = f"__ldg(&{value})" if view.pointer in self._read_only else value
        if tests:
            assert tensor is not None and not isinstance(tensor.border, str)
            return f"either({' & '.join(tests)}, {value}, {literal(tensor.border)})"
        return f"({value}{fades})" if fades else value

    def write(self, tensor: Tensor, cell: Cell, value: str) -> None:
        places = [self.at(view, cell.channel, cell.row, cell.column) for view in self.homes(tensor)]
        self.w.line(f"{' = '.join(places)} = {value};")

    def read_array(self, array: Array, cell: Cell) -> str:
        return self.array_view(array).at(cell.channel, cell.row, cell.column)

    def write_array(self, array: Array, cell: Cell, value: str) -> None:
        self.w.line(f"{self.read_array(array, cell)} {'+=' if array.accumulates else '='} {value};")

    def weight(self, window: Window, cell: Cell, source: Index, row: Index, column: Index) -> str:
        """A tile's channels lie side by side, so one wide load brings up to four of their weights."""
        offset, width = self.weight_offset(window, cell, source, row, column), gcd(cell.width, 4)
        first = offset - cell.lane if width > 1 else offset
        address = "&" + self.at(View("weights", (Int(1), Int(0), Int(0))), first, Int(0), Int(0))
        return f"one_of_{width}({address}, {cell.lane})" if width > 1 else f"__ldg({address})"

    @contextmanager
    def staged(self, window: Window) -> Iterator[tuple[View, Int, int]]:
        w, patch, whole = self.w, self.patch, self.source(window)
        if patch is None or (shape := stage_shape(window, patch.shape)) is None:
            yield whole, Int(0), window.depth
            return
        depth, rows, columns = shape
        top, left = window.axes[0].source(patch.row), window.axes[1].source(patch.column)
        # A scope of its own, or a value named for `shared[i]` would be taken for the next window's too.
        with w.block(), w.loop("round", 0, window.depth // depth) as turn:
            if self._stage_in_use or depth < window.depth:
                w.line("__syncthreads();")
            self._stage_in_use = True
            first = turn * depth + window.first
            with w.loop("i", THREAD, depth * rows * columns, patch.threads) as i:
                x, y, c = w.unflatten(i, x=columns, y=rows, c=depth)
                down = Tap(replace(window.axes[0], dilation=1), patch.row, y, self.grid.rows, inside=False)
                across = Tap(replace(window.axes[1], dilation=1), patch.column, x, self.grid.columns, inside=False)
                w.line(f"shared[{i}] = {self.read(whole, first + c, down, across)};")
            w.line("__syncthreads();")
            yield View("shared", strides_of("chw", *shape), (first, top, left)), turn * depth, depth
