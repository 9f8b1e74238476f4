"""Schedules for CUDA. Both kinds run the updates in waves. Tiled: a wave is a launch, and a block covers a patch of
one layer. Resident: a block keeps one example in shared memory for all steps, and a wave ends at a barrier."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import ceil, prod

from napc.ir.index import Int, ceil_div, maximum, minimum, variable
from napc.ir.program import STEPS, Update, WeightGradient
from napc.ir.window import Tensor, Window
from napc.schedule import gpu_machine as machine
from napc.schedule.analysis import Analysis
from napc.schedule.gpu_machine import WARP
from napc.schedule.history import keep_history, memory_limit, segment_length
from napc.schedule.layout import Layout, TargetLayout
from napc.schedule.order import Order
from napc.schedule.schedule import (
    BATCH,
    Block,
    GradientSchedule,
    Kind,
    Schedule,
    UpdateSchedule,
    phase_shape,
    register_tile,
)
from napc.schedule.storage import FLOAT_BYTES, INT_BYTES, Storage
from napc.schedule.tile_costs import choose_weight_tile, shape_of
from napc.schedule.tiles import Tile, window_loops
from napc.spec.network import Pair

PORTION = variable("portion")  # the most examples that are in memory at once


@dataclass(frozen=True)
class CudaSchedule(Schedule):
    threads: int  # in a block
    blocks_at_once: int  # that a multiprocessor has to have registers for
    resident: tuple[Mapping[Tensor, int], Mapping[Tensor, int]]  # in each pass, where tensors lie in shared memory
    shared_bytes: int  # the most that a launch asks for

    def place(self, tensor: Tensor) -> str:
        places = [f"shared memory at {offsets[tensor]}" for offsets in self.resident if tensor in offsets]
        if tensor in self.buffers:
            places.append("global memory")
        return f"{super().place(tensor)}, in {' and '.join(places)}"


def schedule_cuda(analysis: Analysis, layout: Layout, kind: Kind) -> CudaSchedule:
    """`latency` is tiled, for so few cells that small register tiles finish sooner."""
    program, forms, orders = analysis.program, analysis.forms, analysis.in_waves
    slots = keep_history(program, {**orders[0].depth, **orders[1].depth}, program.weight_gradients)
    order, shared = cache(lambda layer: layout.cuda.of(layer).channel_order or "chw"), cache(Storage)
    storage = {t: shared(t.grid, t.channels, order(t.grid.layer), slots[t]) for t in program.tensors}

    resident: tuple[dict[Tensor, int], dict[Tensor, int]] = {}, {}
    floats, threads = 0, machine.TILED_THREADS
    if kind == "resident":
        floats = max(_place(analysis, *each, storage) for each in zip(orders, resident, strict=True))
        threads = machine.RESIDENT_THREADS * (1 if FLOAT_BYTES * floats <= machine.SMALL_SHARED else 2)
    threads = layout.cuda.threads or threads

    of_update = cache(lambda update: _update(analysis, update, layout.cuda, kind, threads))
    of_gradient = cache(lambda gradient: _gradient(analysis, gradient))
    updates = {update: of_update(forms[update].model) for update in program.updates}
    gradients = {gradient: of_gradient(forms[gradient].model) for gradient in program.weight_gradients}
    shared_bytes = max([FLOAT_BYTES * floats, *map(staged_bytes, updates.values())])

    # It keeps within the memory by taking the batch in portions, and only then by keeping less history.
    in_shared = resident[0].keys() | resident[1].keys()
    stored = {t: own for t, own in storage.items() if t not in in_shared or own.slots.outlives_its_pass}
    counts = Counter(stored.values())
    sizes = {own: FLOAT_BYTES * own.slots.count * own.size for own in counts}
    example_bytes = sum((sizes[own] * n for own, n in counts.items()), Int(1))
    derived = {}
    if program.backward:
        derived["segment"] = STEPS if kind == "resident" else segment_length(layout, example_bytes)
    room = minimum(memory_limit(layout), machine.PORTION_BYTES) // example_bytes
    derived["portion"] = maximum(minimum(minimum(BATCH, room), machine.PORTION_EXAMPLES), 1)
    sizes = {own: PORTION * size for own, size in sizes.items()}
    buffers: dict[Tensor | Update, Int] = {tensor: sizes[own] for tensor, own in stored.items()}
    for update in (update for update in program.forward if update.order == "activity"):
        buffers[update] = INT_BYTES * PORTION * update.grid.rows * update.grid.columns

    is_static = all(tensor.grid.columns.value for tensor in program.tensors)
    at_once = max((machine.THREADS_AT_ONCE if is_static else machine.THREADS_AT_ONCE_ANY_SIZE) // threads, 1)
    common = analysis, kind, orders, updates, gradients, storage, derived, buffers
    return CudaSchedule(*common, threads, at_once, resident, shared_bytes)


def _place(analysis: Analysis, order: Order, offsets: dict[Tensor, int], storage: Mapping[Tensor, Storage]) -> int:
    """Gives shared memory to what a pass reads through windows, and to the rest if it is small; the floats."""
    floats, wanted = {}, set()
    for tensor in order.depth:
        if reads := [read for reader, read in analysis.program.readers[tensor] if reader in order.delay]:
            slots = storage[tensor].slots
            needs_two = slots.has_start and tensor in analysis.program.varies
            floats[tensor] = max(slots.depth, 2 if needs_two else 1) * storage[tensor].size.constant
            if any(not isinstance(read, Window) or not read.is_single for read in reads):
                wanted.add(tensor)
    end, all_fit = 0, FLOAT_BYTES * sum(floats.values()) <= machine.SMALL_SHARED
    for tensor, size in floats.items():
        if all_fit or tensor in wanted:
            offsets[tensor], end = end, end + size
    return end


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
    most = min(machine.STAGE_FLOATS // (rows * columns), window.depth)
    fitting = [channels for channels in range(1, most + 1) if window.depth % channels == 0]
    return (fitting[-1], rows, columns) if fitting else None


def can_stage(windows: list[Window]) -> bool:
    """Whether a tiled block would bring some of their sources into shared memory."""
    return any(stage_shape(window, (1, 1)) for window in windows)


def staged_bytes(own: UpdateSchedule) -> int:
    return FLOAT_BYTES * max((prod(loops.stage) for loops in own.windows if loops.stage), default=0)


def tile_counts(update: Update, tile: Tile) -> tuple[Int, Int, int]:
    """How many register tiles an example has: across, down and along the channels."""
    if update.order:
        return Int(1), Int(1), 1
    grid = update.grid
    return ceil_div(grid.columns, tile.columns), ceil_div(grid.rows, tile.rows), ceil(update.channels / tile.channels)


def _update(analysis: Analysis, update: Update, layout: TargetLayout, kind: Kind, threads: int) -> UpdateSchedule:
    core, windows = machine.CORE, analysis.summed(update).windows
    if kind != "tiled":
        core = replace(core, workers=(threads if kind == "resident" else machine.DEVICE_THREADS) // 2)
    if kind == "latency":
        chosen = layout.of(update.grid.layer).tile  # whose threads share no sum
        core = replace(core, intensity=0, splits=(1,) if chosen else machine.SPLITS)
    if update.grid.columns.value == 1:
        core = replace(core, intensity=0, splits=machine.SPLITS, workers=max(core.workers, machine.NARROW_WORKERS))

    def block_for(tile: Tile) -> Block | None:
        if kind == "resident" or update.order or tile.split > 1 or not can_stage(windows):
            return None
        return _block(analysis, update, tile, layout.of(update.grid.layer).tile, threads)

    tile = register_tile(analysis, update, layout, core)
    if kind != "resident" and not block_for(tile):
        # A load from global memory also holds its address and its border test.
        tile = register_tile(analysis, update, layout, replace(core, in_flight=core.in_flight / 2))
    block = block_for(tile)
    stages = [
        stage_shape(w, (block.rows * tile.rows, block.columns * tile.columns)) if block else None for w in windows
    ]
    loops = (window_loops(w, tile, update.grid.columns.value, stage) for w, stage in zip(windows, stages, strict=True))
    return UpdateSchedule(tile, tuple(loops), block)


def _block(analysis: Analysis, update: Update, tile: Tile, chosen: Pair | None, threads: int) -> Block | None:
    """The shape of block that wastes the fewest threads, or None if staging does not pay."""
    across, down, deep = tile_counts(update, tile)
    columns, rows = analysis.usual(across), analysis.usual(down)
    if chosen:
        room = max(threads // prod(chosen), 1)
        return Block(*chosen, max(k for k in range(1, room + 1) if deep % k == 0))

    def use(block: Block) -> float:
        blocks = ceil(rows / block.rows) * ceil(columns / block.columns) * (deep // block.channels)
        gain = (1 + machine.WIDE_BLOCK_GAIN * block.columns) * (1 + machine.DEEP_BLOCK_GAIN * block.channels / deep)
        return rows * columns * deep / (blocks * threads) * gain

    is_static = update.grid.columns.value is not None
    widths = {WARP // 2, WARP, min(columns, WARP)} if is_static else {WARP}
    shapes = product(sorted(widths), (k for k in range(1, machine.BLOCK_CHANNEL_TILES + 1) if deep % k == 0))
    best = max((Block(threads // (x * k), x, k) for x, k in shapes if x * k <= threads), key=use)
    # A layer that is small at the usual size may be large in a plan for any size.
    return best if use(best) >= machine.LEAST_BLOCK_USE or not is_static else None


def _gradient(analysis: Analysis, gradient: WeightGradient) -> GradientSchedule:
    """A warp sums a tile of weights over a slice of all cells; where cells are few, a thread does."""
    cells, window = prod(map(analysis.usual, phase_shape(gradient))), shape_of(gradient.window)
    if cells >= WARP // 2:
        rows = next((rows for rows in (4, 2) if cells >= 2 * WARP * rows), 1)
        lanes, tile = WARP, choose_weight_tile(window, machine.GRADIENT_CORE, rows)
    else:
        lanes, tile = 1, choose_weight_tile(window, machine.CORE, taps=False)
    slices = machine.GRADIENT_WORKERS // (tile.count(gradient.window) * lanes)
    return GradientSchedule(tile, True, lanes=lanes, slices=min(max(slices, 1), machine.GRADIENT_SLICES[lanes]))
