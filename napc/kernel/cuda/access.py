"""Memory access in CUDA. Tensors are stored without halos; a read outside is mapped by the border."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import gcd

from napc.ir.index import TRUE, Index, Int, ceil_div, minimum, variable, wide
from napc.ir.program import Array, T, Update
from napc.ir.window import SAME, Axis, Tensor, Window
from napc.kernel.access import Access, Cell, Tap, View
from napc.kernel.builder import Registers
from napc.kernel.cuda.staging import Mapped, PatchCopy, bordered, finish_copies, from_chunk, map_border, staged_view
from napc.kernel.tree import Barrier, Load, Pointer, Store, Type, Value, apply
from napc.schedule.cuda.machine import CHUNK
from napc.schedule.cuda.schedule import CudaSchedule
from napc.schedule.cuda.staging import Stage, is_aligned
from napc.schedule.cuda.updates import SharedPatches
from napc.schedule.tiles import WindowLoops, staged_depth
from napc.spec.network import Border

FIRST_EXAMPLE, EXAMPLES = variable("first_example"), variable("examples")  # of this portion of the batch
SHARED = Pointer("shared", Type.CELL)


@dataclass(frozen=True)
class Patch:
    """The cells that a block covers, whose sources its threads stage in shared memory."""

    channel: Int
    row: Int
    column: Int
    thread: Int
    is_busy: Int  # whether the thread has sums to make


@dataclass
class CudaAccess(Access):
    schedule: CudaSchedule
    resident: Mapping[Tensor, int] = field(default_factory=dict)  # the tensors that are in shared memory
    patch: Patch | None = None
    chunk: Int | None = None  # where a tile is four columns that are loaded and stored at once: the first
    unstored: Mapping[Tensor, Registers] = field(default_factory=dict)  # their new values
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

    @property
    def shared_patches(self) -> SharedPatches | None:
        return self.schedule.updates[self.operation].patches if isinstance(self.operation, Update) else None

    def shared_view(self, tensor: Tensor, lag: int) -> View:
        """Its patch that the block keeps in shared memory."""
        patches, patch = self.shared_patches, self.patch
        assert patches and patch
        place = dict(patches.places)[self.schedule.analysis.forms[self.operation].tensors.index(tensor), lag]
        top, left = patch.row + patches.corner[0], patch.column + patches.corner[1]
        return staged_view(patches.stage, SHARED.plus(place), Int(0), top, left)

    def source(self, window: Window) -> View:
        assert window.source is not None
        if self.schedule.reads_shared_patch(self.operation, window):
            return self.shared_view(window.source, window.lag)
        return super().source(window)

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
        if self.schedule.kind == "resident":
            return False
        has_other_slot = self.schedule.storage[tensor].slots.depth > 1 and not self.operation.order
        return has_other_slot or tensor not in self.operation.stores

    def read(self, view: View, channel: Int, row: Tap, column: Tap) -> Value:
        if (tensor := view.bordered) is None:
            pointer = view.at(channel, row.source, column.source)
            return Load(pointer, Type.REAL) if self.chunk is None else from_chunk(pointer)
        border, is_read_only = tensor.border if view.outside is None else 0.0, self._is_read_only(tensor)
        down = self._mapped("row", tensor, 0, row, border)
        if self.chunk is not None and column.axis == SAME and tensor.grid.columns == self.grid.columns:
            across = Mapped(self._chunk_inside(self.chunk))
            how, details = "one_of_4" if is_read_only else "element_of_4", (column.position - self.chunk,)
            return bordered(
                Load(view.at(channel, down.place, across.place), Type.REAL, how, details), border, down, across
            )
        if self.chunk is not None and is_read_only and self._doubles_columns(tensor, column.axis):
            across, details = Mapped(self._chunk_inside(self.chunk) // 2), ((column.position - self.chunk) // 2,)
            pair = view.at(channel, down.place, across.place)
            return bordered(Load(pair, Type.REAL, "one_of_2", details), border, down, across)
        if self.chunk is not None and (self.grid.columns % CHUNK).value != 0:  # the padding is computed too
            column = replace(column, inside=False)
        across = self._mapped("column", tensor, 1, column, border)
        value = Load(view.at(channel, down.place, across.place), Type.REAL, "__ldg" if is_read_only else "")
        if view.outside is not None:
            return apply("select", down.inside & across.inside, value, self.read(view.outside, channel, row, column))
        return bordered(value, border, down, across)

    def _chunk_inside(self, chunk: Int) -> Int:
        """A block's patch may reach beyond the last chunk of a row."""
        last = (self.extents(self.grid)[1] - 1) // CHUNK * CHUNK
        return self.b.let("chunk", minimum(chunk, last)) if self.patch else chunk

    def _doubles_columns(self, tensor: Tensor, axis: Axis) -> bool:
        """Whether a chunk reads two neighbours in a row of the tensor, which one 8-byte load brings."""
        is_half = tensor.grid.columns == ceil_div(self.grid.columns, 2)
        return axis == Axis(ratio=2) and is_half and is_aligned(self.schedule.storage[tensor])

    def _mapped(self, hint: str, tensor: Tensor, dimension: int, tap: Tap, border: Border) -> Mapped:
        reach = max(tap.axis.reach(tap.cells, tensor.grid.extents[dimension]))
        if tap.inside and not reach:
            return Mapped(tap.source)
        return map_border(self.b, hint, border, tap.source, self.extents(tensor.grid)[dimension], reach)

    def write(self, tensor: Tensor, cell: Cell, value: Value) -> None:
        if self.chunk is not None:
            self.b.assign(self.unstored[tensor](cell.column - self.chunk), value)
            return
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
        pointer, width = self.weight_at(window, cell, *tap), gcd(cell.tile_channels, CHUNK)
        if width == 1:
            return Load(pointer, Type.REAL, "__ldg")
        return Load(pointer.plus(cell.channel_in_tile * -1), Type.REAL, f"one_of_{width}", (cell.channel_in_tile,))

    def stage_early(self, update: Update) -> None:
        """Copies the patches that have places of their own."""
        parts = (part for node in self.schedule.analysis.summed(update).sums for part in node.parts)
        for (condition, window), loops in zip(parts, self.schedule.updates[update].windows, strict=True):
            if loops.stage and loops.stage.place is not None:
                with self.b.when(self.at_step("is_read", condition)):
                    self._copy(window, loops.stage, Int(0)).build()
                self._stage_in_use = True
        if self._stage_in_use:
            finish_copies(self.b)

    def _copy(self, window: Window, stage: Stage, first: Int) -> PatchCopy:
        """Of the block's patch of a window's source, from this one of the channels that it reads."""
        patch = self.patch
        assert patch and window.source
        to = SHARED.plus((self.shared_patches.floats if self.shared_patches else 0) + (stage.place or 0))
        channel = (patch.channel if window.span else first) + window.first
        corner = window.axes[0].source(patch.row), window.axes[1].source(patch.column)
        copies, extents = [(self.source(window), to)], self.extents(window.source.grid)
        return PatchCopy(self.b, stage, copies, extents, channel, *corner, patch.thread, self.schedule.threads)

    @contextmanager
    def staged(self, window: Window, loops: WindowLoops) -> Iterator[tuple[View, Int, int]]:
        b, patch = self.b, self.patch
        if patch is None or (stage := loops.stage) is None:
            whole = self.source(window)
            with b.when(patch.is_busy if patch else TRUE):
                yield whole, Int(0), window.depth
            return
        depth = staged_depth(window, stage)
        with b.loop("round", 0, window.depth // depth, unroll_by=1) as turn:
            copy = self._copy(window, stage, turn * depth)
            if stage.place is None:
                if self._stage_in_use or depth < window.depth:
                    b.add(Barrier())
                self._stage_in_use = True
                copy.build()
                finish_copies(b)
            with b.when(patch.is_busy):
                yield copy.view, turn * depth, depth
