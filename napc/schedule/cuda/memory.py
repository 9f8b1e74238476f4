"""Where a CUDA plan keeps its tensors, and how many examples and steps that leaves room for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from napc.ir.index import Int, maximum, minimum, variable
from napc.ir.program import STEPS, Program, Update, WeightGradient
from napc.ir.window import Grid, Tensor, Window
from napc.schedule.analysis import Analysis
from napc.schedule.cuda import machine
from napc.schedule.history import memory_limit, segment_length
from napc.schedule.layout import ChannelOrder, Layout
from napc.schedule.order import Order
from napc.schedule.schedule import BATCH, GradientSchedule, Kind
from napc.schedule.storage import FLOAT_BYTES, INT_BYTES, Storage

PORTION = variable("portion")  # the most examples that are in memory at once


def plan_memory(
    program: Program,
    layout: Layout,
    kind: Kind,
    stored: Mapping[Tensor, Storage],
    gradients: Mapping[WeightGradient, GradientSchedule],
) -> tuple[dict[str, Int], dict[Tensor | Update, Int]]:
    """The derived sizes and the buffers for what is `stored` in global memory. A call keeps within its memory by
    taking the batch in portions, and only then by keeping less history."""
    counts = Counter(stored.values())
    sizes = {each: FLOAT_BYTES * each.total_size for each in counts}
    example_bytes = sum((sizes[each] * n for each, n in counts.items()), Int(1))
    partial_sums = sum(each.tile.count(g.window) * each.tile.size * each.slices for g, each in gradients.items())
    fixed_bytes = FLOAT_BYTES * (partial_sums + machine.WARP) if gradients else 0  # with the room left behind them
    derived = {}
    if program.backward:
        derived["segment"] = STEPS if kind == "resident" else segment_length(layout, example_bytes + fixed_bytes)
    room = minimum(maximum(memory_limit(layout) - fixed_bytes, 0), machine.PORTION_BYTES) // example_bytes
    derived["portion"] = maximum(minimum(minimum(BATCH, room), machine.PORTION_EXAMPLES), 1)
    sizes = {each: PORTION * size for each, size in sizes.items()}
    buffers: dict[Tensor | Update, Int] = {tensor: sizes[each] for tensor, each in stored.items()}
    for update in (update for update in program.forward if update.order == "activity"):
        buffers[update] = INT_BYTES * PORTION * update.grid.rows * update.grid.columns
    return derived, buffers


def place_in_shared(
    analysis: Analysis, order: Order, offsets: dict[Tensor, int], storage: Mapping[Tensor, Storage]
) -> int:
    """Gives shared memory to what a pass reads through windows, and to the rest if it is small.
    Fills `offsets`, and returns the floats in all."""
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


def row_alignment(grid: Grid, order: ChannelOrder, kind: Kind) -> int:
    """Rows in global memory are padded to 16 bytes, unless they are very short."""
    is_short = (grid.columns.value or machine.CHUNK) < machine.CHUNK
    return 1 if kind == "resident" or is_short or order[-1] != "w" else machine.CHUNK
