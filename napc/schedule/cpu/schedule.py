"""Schedules for the CPU. A team of threads takes a group of examples through all steps, so that its state stays in
their caches; the team's members share the rows of each operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from math import ceil

from napc.ir.index import Int
from napc.ir.program import Operation, Update, WeightGradient
from napc.ir.totals import passes_of
from napc.ir.window import SAME, Window
from napc.schedule.analysis import Analysis
from napc.schedule.cpu import machine, winograd_choice
from napc.schedule.cpu.memory import Memory, plan_memory
from napc.schedule.cpu.phases import Phases, in_phases
from napc.schedule.cpu.sweep import BAND, SLABS, STRIPS, SWEEP_STEPS
from napc.schedule.cpu.teams import MEMBERS
from napc.schedule.cpu.winograd import RowWinograd
from napc.schedule.layout import Layout, Settings
from napc.schedule.order import in_sweep
from napc.schedule.schedule import GradientSchedule, Kind, Schedule, UpdateSchedule, phase_shape, register_tile
from napc.schedule.tile_costs import choose_weight_tile, shape_of
from napc.schedule.tiles import Tile, WeightTile, WindowLoops, largest_divisor, weight_tile, window_loops
from napc.spec.network import Pair


@dataclass(frozen=True)
class CpuSchedule(Schedule):
    lanes: int
    phases: tuple[Phases, Phases]  # of a step forward and of a step back, outside a sweep
    memory: Memory

    @cached_property
    def passes(self) -> dict[Update, Pair]:
        """Of a sweep over the image: the first and the last that each update takes part in."""
        return passes_of(self.program)

    @property
    def vector_columns(self) -> int:
        return 1 if self.kind == "examples" else self.lanes

    @property
    def group(self) -> int:
        """The examples that a team takes at once."""
        return self.lanes // self.vector_columns

    @property
    def chunk(self) -> int:
        """The active cells that go through a region's list updates together."""
        return machine.PRODUCT_VECTORS * self.lanes

    def settings(self, operation: Operation) -> Settings:
        chosen = self.of(operation)
        if operation.stage in ("compact", "expand"):
            return Settings()
        if isinstance(chosen, GradientSchedule) and not (chosen.winograd or operation.mask):
            return replace(chosen.settings, rows_at_once=chosen.rows_at_once, deferred=chosen.deferred)
        return super().settings(operation)

    def plan_settings(self, value: Callable[[Int], int]) -> dict[str, int]:
        sizes = {"threads": MEMBERS}
        if self.kind == "sweep":
            sizes |= {"steps_in_tile": SWEEP_STEPS, "band": BAND, "strips": STRIPS.count, "slabs": SLABS.count}
        if any(update.mask for update in self.updates):
            sizes["list_cells"] = Int(self.memory.list_cells)
        return {key: value(size) for key, size in sizes.items()}


def schedule_cpu(analysis: Analysis, layout: Layout, kind: Kind, lanes: int, may_round: bool) -> CpuSchedule:
    program, forms = analysis.program, analysis.forms
    may_round = may_round and lanes == machine.BFLOAT16_LANES and kind != "examples"
    asked = layout.cpu.settings(program)
    of_update = cache(partial(_update, analysis, kind, lanes, may_round))
    of_gradient = cache(partial(_gradient, analysis, kind, lanes, may_round))
    updates = {update: of_update(forms[update].model, asked[update]) for update in program.updates}
    gradients = {gradient: of_gradient(forms[gradient].model, asked[gradient]) for gradient in program.weight_gradients}
    forward, backward = analysis.in_order
    if kind == "sweep":
        tile_rows = {update: chosen.tile.rows for update, chosen in updates.items()}
        forward = in_sweep([update for update in program.forward if update.grid.scale], tile_rows)
    orders, phases = (forward, backward), (in_phases(program.forward, updates), in_phases(program.backward, updates))
    memory = plan_memory(analysis, layout, kind, lanes, orders, phases, updates, gradients)
    return CpuSchedule(
        analysis,
        kind,
        orders,
        updates,
        gradients,
        memory.storage,
        memory.derived,
        memory.buffers,
        lanes,
        phases,
        memory,
    )


def _update(
    analysis: Analysis, kind: Kind, lanes: int, may_round: bool, update: Update, asked: Settings
) -> UpdateSchedule:
    summed, core = analysis.summed(update), machine.core(kind, lanes, update.grid.scale or 1)
    may_be_fast = kind != "examples" and asked.allows(asked.winograd)
    size = analysis.likely_shape(update.grid, kind == "sweep")
    fast = winograd_choice.choose(update, summed.sums, size, lanes, bool(asked.winograd)) if may_be_fast else None
    if fast and (asked.winograd or not (kind == "sweep" and _lags_too_far(analysis, update, fast.cells))):
        if asked.registers:
            fast = replace(fast, channels=min(asked.registers[0], update.channels), vectors=asked.registers[2])
        return UpdateSchedule(Tile(1, fast.cells, fast.outputs), (), winograd=fast)
    is_product = len(summed.sums) == 1 and update.stage in (None, "list") and _gains_by_rounding(summed.windows)
    may_round = may_round and asked.allows(asked.bfloat16)
    rounded = may_round and is_product and not update.order and update.grid.columns.value is None
    if update.stage == "list" or rounded:
        if not summed.sums:
            channels = 1
        elif asked.registers:
            channels = min(asked.registers[0], update.channels)
        else:
            channels = max(machine.product_channels(update.channels, lanes) // len(summed.sums), 1)
        if rounded:  # one vector pairs the weights of a tile's channels
            channels = min(channels, lanes)
        tile = Tile(channels, 1, machine.PRODUCT_VECTORS)
    elif update.stage:  # a vector at a time, since any may be empty
        tile = Tile()
    else:
        if kind == "columns" and all(w.span and w.axes[0].taps > 1 for w in summed.windows):
            core = replace(core, channels=1)  # channels share no loads, and each is one more stream through memory
        tile = register_tile(analysis, update, asked, core)
    may_take_rows = asked.allows(None) and asked.winograd is not False and asked.channels_per_vector is None
    if kind != "examples" and (may_take_rows if asked.winograd_rows is None else asked.winograd_rows):
        rows = winograd_choice.choose_rows(update, summed.sums, size, lanes, bool(asked.winograd_rows))
        if rows and (asked.winograd_rows or not (kind == "sweep" and _lags_too_far(analysis, update, rows.outputs))):
            return _in_rows(update, summed.windows, rows, asked, lanes)
    loops = tuple(window_loops(window, tile, update.grid.columns.value, None) for window in summed.windows)
    return UpdateSchedule(tile, loops, rounded=rounded)


def _in_rows(
    update: Update, windows: Sequence[Window], fast: RowWinograd, asked: Settings, lanes: int
) -> UpdateSchedule:
    most = machine.product_channels(update.channels, lanes, fast.outputs)
    tile = Tile(min(asked.registers[0], update.channels) if asked.registers else most, fast.outputs)
    loops = (
        WindowLoops("winograd") if fast.takes(window) else window_loops(window, tile, update.grid.columns.value, None)
        for window in windows
    )
    return UpdateSchedule(tile, tuple(loops), winograd_rows=fast)


def _lags_too_far(analysis: Analysis, update: Update, rows: int) -> bool:
    """Each step of a recurrent sweep trails the one before by the heights of its tiles, and keeps all those rows."""
    is_recurrent = any(other.is_start for other in analysis.program.forward)
    return is_recurrent and rows * (update.grid.scale or 1) > machine.SWEEP_SQUARE


def _gains_by_rounding(windows: Sequence[Window]) -> bool:
    """Whether they are one learned matrix product, wide enough to repay rounding its sources."""
    are_matrices = all(w.source and w.weights.learned and w.axes == (SAME, SAME) and not w.span for w in windows)
    sides = windows[0].channels, sum(window.depth for window in windows)
    return are_matrices and min(sides) >= machine.ROUNDED_FROM and sides[1] <= machine.ROUNDED_UP_TO


def _gradient(
    analysis: Analysis, kind: Kind, lanes: int, may_round: bool, gradient: WeightGradient, asked: Settings
) -> GradientSchedule:
    window, may_be_fast = gradient.window, kind != "examples" and asked.allows(asked.winograd)
    size = analysis.likely_shape(gradient.grid)
    if may_be_fast and (fast := winograd_choice.choose_for_gradient(gradient, size, lanes, bool(asked.winograd))):
        if asked.registers:
            vectors = largest_divisor(ceil(window.channels / lanes), asked.registers[0])
            fast = replace(fast, error_vectors=vectors, channels=largest_divisor(window.depth, asked.registers[1]))
        return GradientSchedule(WeightTile(lanes, 1, (fast.axis.taps, fast.axis.taps)), deferred=False, winograd=fast)
    if asked.registers:
        tile = weight_tile(window, asked.registers)
    else:
        tile = choose_weight_tile(shape_of(window), machine.core(kind, lanes))
    if gradient.mask:
        rounded = may_round and asked.allows(asked.bfloat16) and _gains_by_rounding([window])
        return GradientSchedule(tile, deferred=False, rows_at_once=1, rounded=rounded)
    rows, columns = map(analysis.usual, phase_shape(gradient))
    vectors = columns if kind == "examples" else ceil(columns / lanes)
    deferred = rows * vectors < machine.FEW_CELLS if asked.deferred is None else asked.deferred
    return GradientSchedule(tile, deferred, asked.rows_at_once or max(machine.GRADIENT_BLOCK // vectors, 1))
