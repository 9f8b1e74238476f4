"""Where a CPU plan keeps its tensors, and how many teams that leaves room for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, reduce

from napc.ir.index import Int, ceil_div, maximum, round_up, variable
from napc.ir.program import STEPS, Operation, Update, WeightGradient
from napc.ir.window import Grid, Tensor, Window
from napc.schedule.analysis import Analysis, Halo
from napc.schedule.cpu import machine, winograd
from napc.schedule.cpu.phases import Phases, share_buffers
from napc.schedule.cpu.sweep import BAND, IN_PIECE, WHOLE_MEMBERS, WHOLE_TEAMS, Stacked, plan_sweep
from napc.schedule.cpu.teams import MEMBERS, TEAMS, share_out
from napc.schedule.cpu.winograd import Winograd
from napc.schedule.cpu.zero_rows import ZeroRows, find_zero_rows
from napc.schedule.history import SEGMENT, Slots, keep_history
from napc.schedule.layout import Layout, TargetLayout
from napc.schedule.order import Order
from napc.schedule.schedule import GradientSchedule, Kind, UpdateSchedule
from napc.schedule.storage import DOUBLE_BYTES, FLOAT_BYTES, INT_BYTES, Storage
from napc.spec.network import Pair

LIST_PITCH = variable("list_pitch")  # the room for one channel of a masked region's list
Updates = Mapping[Update, UpdateSchedule]
Gradients = Mapping[WeightGradient, GradientSchedule]


@dataclass(frozen=True)
class Memory:
    storage: Mapping[Tensor, Storage]
    homes: Mapping[Tensor, Tensor]  # for each tensor, the one in whose buffer it lies
    team_cells: Mapping[Tensor, Int]  # for each of those, a team's part of it
    stacked: Mapping[Tensor, Stacked]  # in a sweep
    buffers: Mapping[Tensor | Update, Int]  # bytes
    scratch: Int  # floats that each thread has for itself: Winograd's squares, or the index of a mask
    derived: dict[str, Int]
    zero_rows: ZeroRows
    list_cells: int  # active ones in a block of a masked region


def plan_memory(
    analysis: Analysis,
    layout: Layout,
    kind: Kind,
    lanes: int,
    orders: tuple[Order, Order],
    phases: tuple[Phases, Phases],
    updates: Updates,
    gradients: Gradients,
) -> Memory:
    program, is_sweep, vector_columns = analysis.program, kind == "sweep", 1 if kind == "examples" else lanes
    group, fast_windows = lanes // vector_columns, _fast_windows(analysis, updates, gradients)
    deferred = [gradient for gradient, chosen in gradients.items() if chosen.deferred]
    slots = keep_history(program, dict.fromkeys(program.tensors, 1) | {**orders[0].depth, **orders[1].depth}, deferred)
    if is_sweep:  # each pass goes through all steps, and reads the global tensors at each
        slots |= {tensor: replace(each, kept="activities") for tensor, each in slots.items() if not tensor.grid.scale}
    zero_rows = find_zero_rows(analysis) if kind == "columns" else ZeroRows()
    storage = _lay_out(_halos(analysis, fast_windows), slots, layout.cpu, vector_columns, zero_rows)

    in_rows = ((chosen.winograd_rows, analysis.summed(update).windows) for update, chosen in updates.items())
    scratches = [fast.scratch(windows, lanes) for fast, windows in fast_windows]
    scratches += [fast.scratch(windows, lanes) for fast, windows in in_rows if fast]
    squares = max((floats + machine.SCRATCH_GAP for floats in scratches), default=0)
    sums = sum(chosen.tile.size * chosen.tile.count(gradient.window) for gradient, chosen in gradients.items())
    list_cells = layout.cpu.list_cells or machine.LIST_CELLS
    lists = sum(each.channels for each in storage.values() if each.grid.mask) * list_cells * 2
    thread_bytes = FLOAT_BYTES * (squares + lists) + DOUBLE_BYTES * sums + machine.THREAD_BYTES
    stacked: Mapping[Tensor, Stacked] = {}
    if is_sweep:
        derived = share_out(analysis, layout, Int(0), thread_bytes, vector_columns, group)
        derived[str(WHOLE_MEMBERS)] = derived.pop("members")
        derived[str(WHOLE_TEAMS)] = derived.pop("teams").substitute({"members": WHOLE_MEMBERS})
        sweep = plan_sweep(analysis, orders[0], updates, storage, lanes, layout.cpu)
        storage, stacked, derived = sweep.storage, sweep.stacked, derived | sweep.derived | {str(SEGMENT): STEPS}
        homes = {tensor: stacked[tensor].home if tensor in stacked else tensor for tensor in storage}
        team_cells = {tensor: each.total_size for tensor, each in storage.items() if not tensor.grid.scale}
        team_cells |= {place.home: storage[tensor].size for tensor, place in stacked.items()}
    else:
        homes = share_buffers(program, phases, storage, zero_rows.flagged)
        team_cells = _largest((homes[t], each.total_size) for t, each in storage.items() if not t.grid.mask)
        cells = sum((size * count for size, count in Counter(team_cells.values()).items()), Int(0))
        derived = share_out(analysis, layout, FLOAT_BYTES * group * cells, thread_bytes, vector_columns, group)

    def in_piece(size: Int) -> Int:
        return size.substitute(IN_PIECE) if is_sweep else size

    @cache
    def bytes_of(stored: Storage, cells: Int | None, overrun: Pair) -> Int:
        if cells is None:
            return FLOAT_BYTES * TEAMS * MEMBERS * stored.size  # a list, of which each thread has its own
        past = overrun[0] * stored.strides[1] + overrun[1] * vector_columns * stored.strides[2] + 2 * lanes
        return in_piece(FLOAT_BYTES * group * (TEAMS * cells + past))

    needed = ((h, bytes_of(storage[t], team_cells.get(h), _overrun(analysis, t, updates))) for t, h in homes.items())
    buffers = dict[Tensor | Update, Int](_largest(needed).items())
    for update in (update for update in program.forward if update.order == "activity"):
        buffers[update] = INT_BYTES * TEAMS * update.grid.rows * update.grid.columns
    for update in (update for update in program.forward if update.is_total):
        buffers[update] = DOUBLE_BYTES * TEAMS * MEMBERS * slots[update.tensors[0]].count * update.channels * lanes
    masked = list(dict.fromkeys(update.mask.grid for update in program.forward if update.mask))
    if masked:
        derived[str(LIST_PITCH)] = in_piece(_list_pitch(masked, lanes, list_cells))
    indices = (_mask_index_size(grid, lanes, BAND if is_sweep else grid.rows) for grid in masked)
    scratch = round_up(in_piece(reduce(maximum, indices, Int(squares))), 2 * machine.LINE_FLOATS)
    return Memory(storage, homes, team_cells, stacked, buffers, scratch, derived, zero_rows, list_cells)


def _list_pitch(masked: Iterable[Grid], lanes: int, list_cells: int) -> Int:
    """A block's last row may be all active; and an odd number of cache lines keeps channels apart."""
    cells = reduce(maximum, (grid.columns for grid in masked)) + list_cells + machine.PRODUCT_VECTORS * lanes
    return round_up(cells, 2 * machine.LINE_FLOATS) + machine.LINE_FLOATS


def _mask_index_size(grid: Grid, lanes: int, rows: Int) -> Int:
    """Integers for so many rows: two for each block of them, and two for each vector."""
    return 2 * (rows + 1) + 2 * rows * ceil_div(grid.columns, lanes)


def _fast_windows(analysis: Analysis, updates: Updates, gradients: Gradients) -> list[tuple[Winograd, list[Window]]]:
    found = [
        (chosen.winograd, analysis.summed(update).windows) for update, chosen in updates.items() if chosen.winograd
    ]
    return found + [(chosen.winograd, [gradient.window]) for gradient, chosen in gradients.items() if chosen.winograd]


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
    halos: Mapping[Tensor, Halo],
    slots: Mapping[Tensor, Slots],
    layout: TargetLayout,
    alignment: int,
    zero_rows: ZeroRows,
) -> dict[Tensor, Storage]:
    """Tensors are stored with their halos, so that no load needs a check. Rows start on a vector, so that stores
    and the loads of a cell's own column are aligned."""
    room: dict[Grid, Pair] = {}
    for tensor, (_, (left, right)) in halos.items():
        widest = room.get(tensor.grid, (0, 0))
        room[tensor.grid] = max(widest[0], left), max(widest[1], right)
    for grid in {tensor.grid for tensor in zero_rows.flagged}:
        room[grid] = room[grid][0] + 1, room[grid][1]
    order, shared = cache(lambda layer: layout.of(layer).channel_order or "hcw"), cache(Storage)
    return {
        t: shared(replace(t.grid, rows=Int(1), columns=LIST_PITCH), t.channels + machine.LIST_GAP, "chw", Slots(1))
        if t.grid.mask
        else shared(t.grid, t.channels, order(t.grid.layer), slots[t], halo, room[t.grid], alignment)
        for t, halo in halos.items()
    }


def _largest(sizes: Iterable[tuple[Tensor, Int]]) -> dict[Tensor, Int]:
    found = defaultdict(list)
    for home, size in dict.fromkeys(sizes):
        found[home].append(size)
    return {home: reduce(maximum, each) for home, each in found.items()}


def _overrun(analysis: Analysis, tensor: Tensor, updates: Updates) -> Pair:
    """The rows and vectors by which the last tiles of its readers go past a tensor. Nothing comes of those."""

    def of(reader: Operation, read: object) -> Pair:
        down, across = (max(axis.stride, 1) for axis in read.axes) if isinstance(read, Window) else (1, 1)
        if isinstance(reader, Update):
            return updates[reader].tile.rows * down, (updates[reader].tile.columns + 1) * across
        return down, max(2 * across, 2 * reader.window.axes[1].ratio, winograd.SIDE)

    overruns = (of(*pair) for pair in analysis.program.readers[tensor])
    rows, columns = map(max, zip((0, 0), *overruns, strict=True))
    return rows, columns
