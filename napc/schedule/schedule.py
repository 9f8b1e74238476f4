"""A schedule: all that has been decided about a program on one target. Kernels follow from it alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from napc.ir.index import Int, ceil_div, variable
from napc.ir.program import Operation, Program, Update, WeightGradient
from napc.ir.window import Tensor
from napc.schedule.analysis import Analysis
from napc.schedule.cpu.winograd import RowWinograd, Winograd
from napc.schedule.layout import Settings
from napc.schedule.order import Order
from napc.schedule.storage import Storage
from napc.schedule.tile_costs import Core, choose_tile, interleave, interleaved_tile, shape_of
from napc.schedule.tiles import Tile, WeightTile, WindowLoops, fit

BATCH = variable("batch")
# What a vector's lanes, or a warp's threads, hold: examples or columns. The others say how steps are ordered too.
Kind = Literal["examples", "columns", "sweep", "tiled", "latency", "resident"]


@dataclass(frozen=True)
class Block:
    """The threads of a tiled block, by what they cover."""

    rows: int
    columns: int
    channels: int  # tiles of them


@dataclass(frozen=True)
class UpdateSchedule:
    tile: Tile
    windows: tuple[WindowLoops, ...]  # for each window that has several products
    block: Block | None = None  # CUDA; without one, threads take the tiles one after another
    winograd: Winograd | None = None  # CPU; `tile` is then one channel of a row of its squares
    rounded: bool = False  # CPU: the operands of its one sum are bfloat16, where the processor has that
    winograd_rows: RowWinograd | None = None  # CPU; `tile` then has as many rows as that gives

    @property
    def settings(self) -> Settings:
        """Those that give this schedule, if the update has sums."""
        if self.winograd:
            return Settings((self.winograd.channels, 1, self.winograd.vectors), winograd=True)
        tile, per_vector = self.tile.interleaved or self.tile, self.tile.channels_per_vector
        return Settings(
            (tile.channels, tile.rows, tile.columns),
            winograd_rows=True if self.winograd_rows else None,
            bfloat16=self.rounded or None,
            channels_per_vector=per_vector if per_vector > 1 else None,
        )

    def __str__(self) -> str:
        if self.winograd:
            return str(self.winograd)
        if self.winograd_rows:
            return f"{self.winograd_rows}, registers {self.tile}"
        if block := self.block:
            return f"registers {self.tile}; staged for {block.channels} x {block.rows} x {block.columns} threads"
        return f"registers {self.tile}{', of bfloat16' if self.rounded else ''}"


@dataclass(frozen=True)
class GradientSchedule:
    tile: WeightTile
    deferred: bool  # it runs once for all steps of a segment
    rows_at_once: int = 0  # CPU: that stay in the cache while every tile goes over them
    lanes: int = 1  # CUDA: threads that share a tile
    slices: int = 1  # CUDA: of the cells, each with partial sums of its own
    winograd: Winograd | None = None  # CPU; `tile` is then only the order of the partial sums
    rounded: bool = False  # CPU: as in an update

    @property
    def settings(self) -> Settings:
        """Those that give this schedule."""
        if self.winograd:
            return Settings((self.winograd.error_vectors, self.winograd.channels, 1, 1), winograd=True)
        registers = self.tile.channels, self.tile.depth, *self.tile.taps
        return Settings(registers, bfloat16=self.rounded or None)

    def __str__(self) -> str:
        if self.winograd:
            return str(self.winograd)
        text = f"registers {self.tile}, over {'all steps of a segment' if self.deferred else 'one step'}"
        if self.rounded:
            text += ", of bfloat16"
        if self.slices > 1:
            text += f"; {self.slices} slices of the cells, each for {'a warp' if self.lanes > 1 else 'a thread'}"
        return text


@dataclass(frozen=True)
class Schedule:
    analysis: Analysis
    kind: Kind
    orders: tuple[Order, Order]  # going forward and going back
    updates: Mapping[Update, UpdateSchedule]
    gradients: Mapping[WeightGradient, GradientSchedule]
    storage: Mapping[Tensor, Storage]
    derived: Mapping[str, Int]  # what is decided when a call's sizes are known, in order
    buffers: Mapping[Tensor | Update, Int]  # bytes; an update has one for its ranking, or for its partial totals

    @property
    def program(self) -> Program:
        return self.analysis.program

    def of(self, operation: Operation) -> UpdateSchedule | GradientSchedule:
        return self.updates[operation] if isinstance(operation, Update) else self.gradients[operation]

    def settings(self, operation: Operation) -> Settings:
        """What a layout has to say of the operation to give it this schedule; nothing if there is no choice."""
        if isinstance(operation, Update) and (operation.order or not self.analysis.summed(operation).sums):
            return Settings()
        return self.of(operation).settings

    def plan_settings(self, value: Callable[[Int], int]) -> dict[str, int]:
        """The same for the keys of a `TargetLayout`, in a call for which `value` works out a size."""
        raise NotImplementedError

    def place(self, tensor: Tensor) -> str:
        return str(self.storage[tensor])

    def lines(self) -> Iterator[str]:
        yield f"plan {self.kind}"
        yield from (f"  {name} = {value.bare()}" for name, value in self.derived.items())
        for direction, order in zip(("forward", "backward"), self.orders, strict=True):
            if order.delay:
                yield f"{direction}, a step every {order.period}:"
            for update, delay in order.delay.items():
                yield f"  at {delay}: {update.title}: {self.updates[update]}"
                windows = zip(self.analysis.summed(update).windows, self.updates[update].windows, strict=False)
                yield from (f"    {window}: {loops}" for window, loops in windows)
        if self.gradients:
            yield "weight gradients:"
            yield from (f"  {gradient.title}: {chosen}" for gradient, chosen in self.gradients.items())
        yield "tensors:"
        yield from (f"  {tensor.name}: {self.place(tensor)}" for tensor in self.storage)

    def __str__(self) -> str:
        return "\n".join(self.lines())


def phase_shape(gradient: WeightGradient) -> tuple[Int, Int]:
    """The rows and columns of the cells of one phase, at most."""
    rows, columns = map(ceil_div, gradient.grid.extents, (axis.ratio for axis in gradient.window.axes))
    return rows, columns


def register_tile(analysis: Analysis, update: Update, asked: Settings, core: Core) -> Tile:
    """The layout's, or else the cheapest."""
    if update.order:
        return Tile(unroll=False)
    summed = analysis.summed(update)
    windows, size = tuple(map(shape_of, summed.windows)), analysis.usual_shape(update.grid)
    may_interleave = update.grid.columns.value is not None and asked.channels_per_vector != 1
    if may_interleave and asked.channels_per_vector:
        found = interleaved_tile(asked.channels_per_vector, windows, update.channels, size, core, asked.registers)
        if found:
            return found[0]
    if summed.sums and asked.registers:
        channels, rows, columns = asked.registers
        if (rows, columns) not in core.shapes:  # the compiler's own may be larger than a small layer
            sides = zip((rows, columns), update.grid.extents, strict=True)
            rows, columns = (min(side, cells.value or side) for side, cells in sides)
        tile = Tile(min(channels, update.channels), rows, columns)
        return fit(tile, len(summed.sums), core.registers) or tile
    tile = choose_tile(windows, len(summed.sums), update.channels, size, core)
    return interleave(tile, windows, update.channels, size, core) if may_interleave else tile
