"""Schedules for the CPU. A team of threads takes a group of examples through all steps, so that its state stays in
their caches; the team's members share the rows of each operation."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from math import ceil

from napc.ir.index import Int, ceil_div, maximum, round_up, variable
from napc.ir.program import Operation, Update, WeightGradient
from napc.ir.window import SAME, Grid, Tensor, Window
from napc.schedule import cpu_machine as machine
from napc.schedule import winograd
from napc.schedule.analysis import Analysis, Halo
from napc.schedule.history import Slots, keep_history
from napc.schedule.layout import Layout, TargetLayout
from napc.schedule.order import in_sweep
from napc.schedule.phases import Phases, in_phases, share_buffers
from napc.schedule.schedule import GradientSchedule, Kind, Schedule, UpdateSchedule, phase_shape, register_tile
from napc.schedule.storage import DOUBLE_BYTES, FLOAT_BYTES, INT_BYTES, Storage
from napc.schedule.sweep import BAND, IN_PIECE, WHOLE_MEMBERS, WHOLE_TEAMS, Stacked, plan_sweep
from napc.schedule.teams import MEMBERS, TEAMS, share_out
from napc.schedule.tile_costs import choose_weight_tile, shape_of
from napc.schedule.tiles import Tile, WeightTile, window_loops
from napc.schedule.winograd import Winograd
from napc.spec.network import Pair

LIST_PITCH = variable("list_pitch")  # the room for one channel of a masked region's list


@dataclass(frozen=True)
class CpuSchedule(Schedule):
    lanes: int
    scratch: Int  # floats that each thread has for itself: Winograd's squares, or the index of a mask
    homes: Mapping[Tensor, Tensor]  # for each tensor, the one in whose buffer it lies
    team_cells: Mapping[Tensor, Int]  # for each of those, a team's part of it
    stacked: Mapping[Tensor, Stacked]  # in a sweep
    phases: tuple[Phases, Phases]  # of a step forward and of a step back, outside a sweep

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


def schedule_cpu(analysis: Analysis, layout: Layout, kind: Kind, lanes: int, may_round: bool) -> CpuSchedule:
    program, forms = analysis.program, analysis.forms
    vector_columns = 1 if kind == "examples" else lanes
    may_round = may_round and lanes == machine.BFLOAT16_LANES and kind != "examples"
    of_update = cache(lambda update: _update(analysis, update, layout.cpu, kind, lanes, may_round))
    of_gradient = cache(lambda gradient: _gradient(analysis, gradient, layout.cpu, kind, lanes, may_round))
    updates = {update: of_update(forms[update].model) for update in program.updates}
    gradients = {gradient: of_gradient(forms[gradient].model) for gradient in program.weight_gradients}
    forward, backward = analysis.in_order
    if kind == "sweep":
        forward = in_sweep(program.forward, {update: own.tile.rows for update, own in updates.items()})
    deferred = [gradient for gradient, own in gradients.items() if own.deferred]
    slots = keep_history(program, {**forward.depth, **backward.depth}, deferred)
    fast_windows = _fast_windows(analysis, updates, gradients)
    storage = _lay_out(_halos(analysis, fast_windows), slots, layout.cpu, vector_columns)

    cell_bytes, is_sweep = FLOAT_BYTES * lanes // vector_columns, kind == "sweep"
    masked = list(dict.fromkeys(update.mask.grid for update in program.forward if update.mask))
    squares = max((fast.scratch(windows, lanes) + machine.SCRATCH_GAP for fast, windows in fast_windows), default=0)
    sums = sum(own.tile.size * own.tile.count(gradient.window) for gradient, own in gradients.items())
    lists = sum(tensor.channels for tensor in storage if tensor.grid.mask) * machine.LIST_CELLS * 2
    thread_bytes = FLOAT_BYTES * (squares + lists) + DOUBLE_BYTES * sums + machine.THREAD_BYTES

    stacked: Mapping[Tensor, Stacked] = {}
    phases = ([], []) if is_sweep else (in_phases(program.forward, updates), in_phases(program.backward, updates))
    homes = share_buffers(program, phases, storage)
    team_bytes = Int(0) if is_sweep else _total(_team_cells(homes, storage, False).values()) * cell_bytes
    derived = share_out(analysis, layout, team_bytes, thread_bytes, vector_columns, lanes // vector_columns)
    if is_sweep:
        sweep = plan_sweep(analysis, forward, updates, storage, lanes, layout.cpu.threads is None)
        derived[str(WHOLE_MEMBERS)] = derived.pop("members")
        derived[str(WHOLE_TEAMS)] = derived.pop("teams").substitute({"members": WHOLE_MEMBERS})
        storage, stacked, derived = sweep.storage, sweep.stacked, derived | sweep.derived
        homes = {tensor: stacked[tensor].home if tensor in stacked else tensor for tensor in storage}

    def in_piece(size: Int) -> Int:
        return size.substitute(IN_PIECE) if is_sweep else size

    @cache
    def bytes_of(own: Storage, cells: Int, overrun: Pair) -> Int:
        past = overrun[0] * own.strides[1] + overrun[1] * vector_columns * own.strides[2] + 2 * lanes
        return in_piece(cell_bytes * (TEAMS * cells + past))

    def needed(tensor: Tensor) -> Int:
        if tensor.grid.mask:
            return FLOAT_BYTES * TEAMS * MEMBERS * storage[tensor].size
        return bytes_of(storage[tensor], team_cells[homes[tensor]], _overrun(analysis, tensor, updates))

    team_cells = _team_cells(homes, storage, is_sweep)
    buffers = dict[Tensor | Update, Int](_largest((home, needed(tensor)) for tensor, home in homes.items()))
    for update in (update for update in program.forward if update.order == "activity"):
        buffers[update] = INT_BYTES * TEAMS * update.grid.rows * update.grid.columns
    lines = 2 * machine.LINE_FLOATS
    if masked:  # a block's last row may be all active; and an odd number of cache lines keeps channels apart
        cells = (
            reduce(maximum, (grid.columns for grid in masked)) + machine.LIST_CELLS + machine.PRODUCT_VECTORS * lanes
        )
        derived["list_pitch"] = in_piece(round_up(cells, lines) + machine.LINE_FLOATS)
    indices = (_mask_index_size(grid, lanes, BAND if is_sweep else grid.rows) for grid in masked)
    scratch = round_up(in_piece(reduce(maximum, indices, Int(squares))), lines)
    return CpuSchedule(
        analysis,
        kind,
        (forward, backward),
        updates,
        gradients,
        storage,
        derived,
        buffers,
        lanes,
        scratch,
        homes,
        team_cells,
        stacked,
        phases,
    )


def _update(
    analysis: Analysis, update: Update, layout: TargetLayout, kind: Kind, lanes: int, may_round: bool
) -> UpdateSchedule:
    summed, core = analysis.summed(update), machine.core(kind, lanes, update.grid.scale or 1)
    may_be_fast = kind != "examples" and layout.of(update.grid.layer).is_automatic
    if may_be_fast and (fast := winograd.choose(update, summed.sums, analysis.likely_shape(update.grid), lanes)):
        return UpdateSchedule(Tile(1, fast.cells, fast.outputs), (), winograd=fast)
    is_product = len(summed.sums) == 1 and update.stage in (None, "list") and _gains_by_rounding(summed.windows)
    rounded = may_round and may_be_fast and is_product and not update.order and update.grid.columns.value is None
    if update.stage == "list" or rounded:
        channels = machine.product_channels(update.channels, lanes) // max(len(summed.sums), 1) if summed.sums else 1
        tile = Tile(max(channels, 1), 1, machine.PRODUCT_VECTORS)
    elif update.stage:  # a vector at a time, since any may be empty
        tile = Tile()
    else:
        tile = register_tile(analysis, update, layout, core)
    loops = tuple(window_loops(window, tile, update.grid.columns.value, None) for window in summed.windows)
    return UpdateSchedule(tile, loops, rounded=rounded)


def _gains_by_rounding(windows: Sequence[Window]) -> bool:
    """Whether they are one learned matrix product, wide enough to repay rounding its sources."""
    are_matrices = all(w.source and w.weights.learned and w.axes == (SAME, SAME) and not w.span for w in windows)
    sides = windows[0].channels, sum(window.depth for window in windows)
    return are_matrices and min(sides) >= machine.ROUNDED_FROM and sides[1] <= machine.ROUNDED_UP_TO


def _gradient(
    analysis: Analysis, gradient: WeightGradient, layout: TargetLayout, kind: Kind, lanes: int, may_round: bool
) -> GradientSchedule:
    may_be_fast = kind != "examples" and layout.of(gradient.grid.layer).is_automatic
    if may_be_fast and (fast := winograd.choose_for_gradient(gradient, analysis.likely_shape(gradient.grid), lanes)):
        return GradientSchedule(WeightTile(lanes, 1, (fast.axis.taps, fast.axis.taps)), deferred=False, winograd=fast)
    tile = choose_weight_tile(shape_of(gradient.window), machine.core(kind, lanes))
    if gradient.mask:
        return GradientSchedule(
            tile, deferred=False, rows_at_once=1, rounded=may_round and _gains_by_rounding([gradient.window])
        )
    rows, columns = map(analysis.usual, phase_shape(gradient))
    vectors = columns if kind == "examples" else ceil(columns / lanes)
    return GradientSchedule(tile, rows * vectors < machine.FEW_CELLS, max(machine.GRADIENT_BLOCK // vectors, 1))


def _mask_index_size(grid: Grid, lanes: int, rows: Int) -> Int:
    """Integers for so many rows: two for each block of them, and two for each vector."""
    return 2 * (rows + 1) + 2 * rows * ceil_div(grid.columns, lanes)


def _fast_windows(
    analysis: Analysis, updates: Mapping[Update, UpdateSchedule], gradients: Mapping[WeightGradient, GradientSchedule]
) -> list[tuple[Winograd, list[Window]]]:
    found = [(own.winograd, analysis.summed(update).windows) for update, own in updates.items() if own.winograd]
    return found + [(own.winograd, [gradient.window]) for gradient, own in gradients.items() if own.winograd]


def _halos(analysis: Analysis, fast_windows: Iterable[tuple[Winograd, list[Window]]]) -> dict[Tensor, Halo]:
    """Winograd's last squares reach further, and whatever they read there takes part in their sums."""
    halos = dict(analysis.halos)
    for fast, windows in fast_windows:
        for source in (window.source for window in windows if window.source):
            rows, (left, right) = halos[source]
            spare = fast.cells - 1 if source.grid.columns.value is None else -source.grid.columns.value % fast.cells
            halos[source] = rows, (left, max(right, spare - fast.axis.offset))
    return halos


def _lay_out(
    halos: Mapping[Tensor, Halo], slots: Mapping[Tensor, Slots], layout: TargetLayout, alignment: int
) -> dict[Tensor, Storage]:
    """Tensors are stored with their halos, so that no load needs a check. Rows start on a vector, so that stores
    and the loads of a cell's own column are aligned."""
    room: dict[Grid, Pair] = {}
    for tensor, (_, (left, right)) in halos.items():
        widest = room.get(tensor.grid, (0, 0))
        room[tensor.grid] = max(widest[0], left), max(widest[1], right)
    order, shared = cache(lambda layer: layout.of(layer).channel_order or "hcw"), cache(Storage)
    return {
        t: shared(replace(t.grid, rows=Int(1), columns=LIST_PITCH), t.channels + machine.LIST_GAP, "chw", Slots(1))
        if t.grid.mask
        else shared(t.grid, t.channels, order(t.grid.layer), slots[t], halo, room[t.grid], alignment)
        for t, halo in halos.items()
    }


def _team_cells(homes: Mapping[Tensor, Tensor], storage: Mapping[Tensor, Storage], is_sweep: bool) -> dict[Tensor, Int]:
    """Of each buffer but the lists', for one team."""
    sizes = ((t, own.size if is_sweep else own.slots.count * own.size) for t, own in storage.items())
    return _largest((homes[tensor], size) for tensor, size in sizes if not tensor.grid.mask)


def _largest(sizes: Iterable[tuple[Tensor, Int]]) -> dict[Tensor, Int]:
    found = defaultdict(list)
    for home, size in dict.fromkeys(sizes):
        found[home].append(size)
    return {home: reduce(maximum, own) for home, own in found.items()}


def _total(sizes: Iterable[Int]) -> Int:
    return sum((size * count for size, count in Counter(sizes).items()), Int(0))


def _overrun(analysis: Analysis, tensor: Tensor, updates: Mapping[Update, UpdateSchedule]) -> Pair:
    """The rows and vectors by which the last tiles of its readers go past a tensor. Nothing comes of those."""

    def of(reader: Operation, read: object) -> Pair:
        down, across = (max(axis.stride, 1) for axis in read.axes) if isinstance(read, Window) else (1, 1)
        if isinstance(reader, Update):
            return updates[reader].tile.rows * down, (updates[reader].tile.columns + 1) * across
        return down, max(2 * across, 2 * reader.window.axes[1].ratio, winograd.SIDE)

    overruns = (of(*pair) for pair in analysis.program.readers[tensor])
    rows, columns = map(max, zip((0, 0), *overruns, strict=True))
    return rows, columns
