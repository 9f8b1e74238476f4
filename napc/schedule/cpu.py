"""Schedules for the CPU. A team of threads takes a group of examples through all steps, so that its state stays in
their caches; the team's members share the rows of each operation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from math import ceil

from napc.ir.index import Int, ceil_div, maximum, minimum, select, variable
from napc.ir.program import STEPS, Operation, Update, WeightGradient
from napc.ir.window import Grid, Tensor, Window
from napc.schedule import cpu_machine as machine
from napc.schedule.analysis import Analysis
from napc.schedule.history import Slots, keep_history, memory_limit, segment_length
from napc.schedule.layout import Layout, TargetLayout
from napc.schedule.order import Order, in_sweep
from napc.schedule.schedule import BATCH, GradientSchedule, Kind, Schedule, UpdateSchedule, phase_shape, register_tile
from napc.schedule.storage import FLOAT_BYTES, INT_BYTES, Storage
from napc.schedule.tile_costs import choose_weight_tile, shape_of
from napc.schedule.tiles import Tile, window_loops
from napc.spec.network import Pair

THREADS, TEAMS, MEMBERS = variable("threads"), variable("teams"), variable("members")
SWEEP_STEPS, BAND = variable("sweep_steps"), variable("band")


@dataclass(frozen=True)
class CpuSchedule(Schedule):
    lanes: int

    @property
    def vector_columns(self) -> int:
        return 1 if self.kind == "examples" else self.lanes

    @property
    def group(self) -> int:
        """The examples that a team takes at once."""
        return self.lanes // self.vector_columns


def schedule_cpu(analysis: Analysis, layout: Layout, kind: Kind, lanes: int) -> CpuSchedule:
    program, forms = analysis.program, analysis.forms
    vector_columns = 1 if kind == "examples" else lanes

    @cache
    def of_update(update: Update) -> UpdateSchedule:
        tile = register_tile(analysis, update, layout.cpu, machine.core(kind, lanes, update.grid.scale or 1))
        windows = analysis.summed(update).windows
        return UpdateSchedule(tile, tuple(window_loops(w, tile, update.grid.columns.value, None) for w in windows))

    @cache
    def of_gradient(gradient: WeightGradient) -> GradientSchedule:
        rows, columns = map(analysis.usual, phase_shape(gradient))
        vectors = ceil(columns / vector_columns)
        tile = choose_weight_tile(shape_of(gradient.window), machine.core(kind, lanes))
        return GradientSchedule(tile, rows * vectors < machine.FEW_CELLS, max(machine.GRADIENT_BLOCK // vectors, 1))

    updates = {update: of_update(forms[update].model) for update in program.updates}
    gradients = {gradient: of_gradient(forms[gradient].model) for gradient in program.weight_gradients}
    forward, backward = analysis.in_order
    if kind == "sweep":
        forward = in_sweep(program.forward, {update: own.tile.rows for update, own in updates.items()})
    deferred = [gradient for gradient, own in gradients.items() if own.deferred]
    slots = keep_history(program, {**forward.depth, **backward.depth}, deferred)
    storage = _lay_out(analysis, slots, layout.cpu, vector_columns)

    cell_bytes = FLOAT_BYTES * lanes // vector_columns
    team_bytes = _total_cells(storage) * cell_bytes
    derived = _share_out(analysis, layout, team_bytes, vector_columns, lanes // vector_columns)
    if kind == "sweep":
        derived |= _sweep_sizes(analysis, forward, team_bytes)

    @cache
    def bytes_of(own: Storage, overrun: Pair) -> Int:
        past = overrun[0] * own.strides[1] + overrun[1] * vector_columns * own.strides[2] + 2 * lanes
        return cell_bytes * (TEAMS * own.slots.count * own.size + past)

    tiles = {update: own.tile for update, own in updates.items()}
    buffers: dict[Tensor | Update, Int] = {t: bytes_of(own, _overrun(analysis, t, tiles)) for t, own in storage.items()}
    for update in (update for update in program.forward if update.order == "activity"):
        buffers[update] = INT_BYTES * TEAMS * update.grid.rows * update.grid.columns
    return CpuSchedule(analysis, kind, (forward, backward), updates, gradients, storage, derived, buffers, lanes)


def _lay_out(
    analysis: Analysis, slots: Mapping[Tensor, Slots], layout: TargetLayout, vector_columns: int
) -> dict[Tensor, Storage]:
    """Tensors are stored with their halos, so that no load needs a check. Rows start on a vector, so that stores
    and the loads of a cell's own column are aligned."""
    room: dict[Grid, Pair] = {}
    for tensor, (_, (left, right)) in analysis.halos.items():
        widest = room.get(tensor.grid, (0, 0))
        room[tensor.grid] = max(widest[0], left), max(widest[1], right)
    order, shared = cache(lambda layer: layout.of(layer).channel_order or "hcw"), cache(Storage)
    return {
        t: shared(t.grid, t.channels, order(t.grid.layer), slots[t], halo, room[t.grid], vector_columns)
        for t, halo in analysis.halos.items()
    }


def _total_cells(storage: Mapping[Tensor, Storage]) -> Int:
    return sum((own.slots.count * own.size * n for own, n in Counter(storage.values()).items()), Int(0))


def _overrun(analysis: Analysis, tensor: Tensor, tiles: Mapping[Update, Tile]) -> Pair:
    """The rows and vectors by which the last tiles of its readers go past a tensor. Nothing comes of those."""

    def of(reader: Operation, read: object) -> Pair:
        down, across = (max(axis.stride, 1) for axis in read.axes) if isinstance(read, Window) else (1, 1)
        if isinstance(reader, Update):
            return tiles[reader].rows * down, (tiles[reader].columns + 1) * across
        return down, 2 * max(across, reader.window.axes[1].ratio)

    rows, columns = map(max, zip((0, 0), *(of(*pair) for pair in analysis.program.readers[tensor]), strict=True))
    return rows, columns


def _share_out(analysis: Analysis, layout: Layout, team_bytes: Int, vector_columns: int, group: int) -> dict[str, Int]:
    """How threads form teams, and how much history each keeps. Teams work apart and need memory of their own;
    the members of one pay for their barriers."""
    program, groups = analysis.program, ceil_div(BATCH, group)
    work, useful, fitting = variable("work"), variable("useful_threads"), variable("fitting_teams")
    vectors = (grid.rows * ceil_div(grid.columns, vector_columns) * n for grid, n in analysis.products.items())
    derived = {
        "work": sum(vectors, Int(0)),
        "useful_threads": minimum(THREADS, groups * STEPS * work // machine.THREAD_COST + 1),
    }
    if program.backward:
        derived["segment"] = segment_length(layout, team_bytes)
    derived["fitting_teams"] = maximum(minimum(memory_limit(layout) // (team_bytes + 1), groups), 1)

    barriers = machine.BARRIER_COST * len(program.operations)
    members = minimum(useful, work // barriers + 1)
    apart = ceil_div(groups, minimum(useful, fitting)) * work
    together = groups * (work // members + barriers) // minimum(useful // members, fitting)
    chosen = layout.cpu.threads
    derived["members"] = select(together < apart, members, 1) if chosen is None else minimum(THREADS, chosen)
    derived["teams"] = maximum(minimum(useful // MEMBERS, fitting), 1)
    return derived


def pixel_rows(analysis: Analysis) -> Int:
    """The height of the image, in whole cells of the coarsest layer."""
    coarsest = max((update.grid for update in analysis.program.forward), key=lambda grid: grid.scale or 0)
    return coarsest.rows * (coarsest.scale or 1)


def _sweep_sizes(analysis: Analysis, order: Order, team_bytes: Int) -> dict[str, Int]:
    row_bytes = team_bytes // pixel_rows(analysis) + 1
    most = maximum(Int(machine.SWEEP_CACHE) // (row_bytes * order.period), 2)
    return {
        "sweep_steps": ceil_div(STEPS + 1, ceil_div(STEPS + 1, most)),
        "band": machine.SWEEP_BAND * minimum(MEMBERS, machine.SWEEP_MEMBERS),
    }
