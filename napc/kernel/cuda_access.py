"""Memory access in CUDA. Tensors are stored without halos; a read outside is mapped by the border."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from math import gcd
from operator import mul

from napc.ir.index import TRUE, Index, Int, maximum, minimum, variable, wide
from napc.ir.program import Array, T, Update
from napc.ir.window import Tensor, Window
from napc.kernel.access import Access, Cell, Tap, View, border_name
from napc.kernel.tree import Apply, Barrier, Literal, Load, Pointer, Store, Type, Value, apply
from napc.schedule.cuda import CudaSchedule
from napc.schedule.storage import strides_of
from napc.schedule.tiles import WindowLoops

FIRST_EXAMPLE, EXAMPLES = variable("first_example"), variable("examples")  # of this portion of the batch
SHARED = Pointer("shared", Type.CELL)
_WIDEST_LOAD = 4  # floats


@dataclass(frozen=True)
class Patch:
    """The cells that a block covers, whose sources its threads stage in shared memory."""

    row: Int
    column: Int
    thread: Int


@dataclass
class Threads(Access):
    schedule: CudaSchedule
    resident: Mapping[Tensor, int] = field(default_factory=dict)  # the tensors that are in shared memory
    patch: Patch | None = None
    _stage_in_use = False

    def view(self, tensor: Tensor, lag: int) -> View:
        return self._view(tensor, lag, shared=tensor in self.resident)

    def _view(self, tensor: Tensor, lag: int, shared: bool) -> View:
        b, storage = self.b, self.schedule.storage[tensor]
        pointer, plane = self.step_of(tensor, lag if self.t is None else None, shared), self.example
        if self.t is not None:
            plane += self.at_step("slot", storage.slots.of(T - lag)) * b.given("examples", EXAMPLES)
        size = b.given(f"{self.prefix(tensor.grid)}size", storage.size, 1)
        pointer = b.let_pointer(f"{pointer.name}_own", pointer.plus(wide(plane) * size))
        return View(pointer, self.strides(tensor), bordered=tensor)

    def store_targets(self, tensor: Tensor) -> Iterator[View]:
        if tensor in self.resident:
            yield self._view(tensor, 0, shared=True)
        if tensor in self.schedule.buffers:
            yield self._view(tensor, 0, shared=False)

    def open_views(self) -> None:
        super().open_views()
        for tensor in self.operation.tensors if isinstance(self.operation, Update) else ():
            list(self.store_targets(tensor))

    def _is_read_only(self, tensor: Tensor) -> bool:
        """Whether nothing in the running kernel changes what this function reads of it."""
        if not isinstance(self.operation, Update):
            return True
        return self.schedule.kind != "resident" and tensor not in self.operation.stores

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> Value:
        if (tensor := view.bordered) is None:
            return Load(view.at(channel, row.source, column.source), Type.REAL)
        places, inside, fades = [row.source, column.source], TRUE, []
        for dimension, (tap, hint) in enumerate(((row, "row"), (column, "column"))):
            cells, reach = (
                self.extents(tensor.grid)[dimension],
                tap.axis.reach(tap.cells, tensor.grid.extents[dimension]),
            )
            if tap.inside and not any(reach):
                continue
            inside &= (tap.source >= 0) & (tap.source < cells)
            if isinstance(tensor.border, str) and view.outside is None:
                function = "copied_nearby" if max(reach) < (cells.value or 1) else "copied"
                copied = Apply(function, (border_name(tensor.border), tap.source, cells), Type.IDX)
                places[dimension] = self.b.let_index(hint, copied)
                if tensor.border == "fade":
                    fades.append(Apply("fade", (tap.source, cells), Type.FLOAT))
            else:  # the load is made anyway, from the edge: one that a condition guards cannot be shared
                places[dimension] = self.b.let(hint, maximum(minimum(tap.source, cells - 1), 0))
        value: Value = Load(view.at(channel, *places), Type.REAL, "__ldg" if self._is_read_only(tensor) else "")
        if view.outside is not None:
            return apply("select", inside, value, self.read(view.outside, channel, row, column))
        if not isinstance(tensor.border, str) and inside != TRUE:
            return apply("select", inside, value, Literal(tensor.border))
        return reduce(mul, fades, value)

    def write(self, tensor: Tensor, cell: Cell, value: Value) -> None:
        targets = list(self.store_targets(tensor))
        if len(targets) > 1:
            value = self.b.let_value(f"{self.name(tensor)}_new", value)
        for view in targets:
            self.b.add(Store(view.at(cell.channel, cell.row, cell.column), value))

    def read_array(self, array: Array, cell: Cell) -> Value:
        return Load(self.array_view(array).at(cell.channel, cell.row, cell.column), Type.REAL)

    def write_array(self, array: Array, cell: Cell, value: Value) -> None:
        pointer = self.array_view(array).at(cell.channel, cell.row, cell.column)
        self.b.add(Store(pointer, value, accumulate=array.accumulates))

    def weight(self, window: Window, cell: Cell, *tap: Index) -> Value:
        """A tile's channels lie side by side, so one wide load brings up to four of their weights."""
        pointer, width = self.weight_at(window, cell, *tap), gcd(cell.tile_channels, _WIDEST_LOAD)
        if width == 1:
            return Load(pointer, Type.REAL, "__ldg")
        return Load(pointer.plus(cell.channel_in_tile * -1), Type.REAL, f"one_of_{width}", (cell.channel_in_tile,))

    @contextmanager
    def staged(self, window: Window, loops: WindowLoops) -> Iterator[tuple[View, Int, int]]:
        b, patch, whole = self.b, self.patch, self.source(window)
        if patch is None or loops.stage is None:
            yield whole, Int(0), window.depth
            return
        depth, rows, columns = loops.stage
        down, across = (replace(axis, taps=axis.span, dilation=1) for axis in window.axes)
        with b.loop("round", 0, window.depth // depth) as turn:
            if self._stage_in_use or depth < window.depth:
                b.add(Barrier())
            self._stage_in_use = True
            first = turn * depth + window.first
            with b.loop("i", patch.thread, depth * rows * columns, self.schedule.threads) as i:
                x, y, c = b.unflatten(i, x=columns, y=rows, c=depth)
                row = Tap(down, patch.row, y, self.grid.rows, inside=False)
                column = Tap(across, patch.column, x, self.grid.columns, inside=False)
                b.add(Store(SHARED.plus(i), self.read(whole, first + c, row, column)))
            b.add(Barrier())
            b.forget()
            origin = first, down.source(patch.row), across.source(patch.column)
            yield View(SHARED, strides_of("chw", *loops.stage), origin), turn * depth, depth
