"""The device function for each operation. It does one thread's work."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from napc.ir.index import TRUE, Index, Int, ceil_div, minimum, variable
from napc.ir.program import Operation, Update, WeightGradient
from napc.ir.window import Tensor
from napc.kernel.builder import Builder
from napc.kernel.contraction import Place
from napc.kernel.cuda.access import EXAMPLES, FIRST_EXAMPLE, CudaAccess, Patch
from napc.kernel.cuda.float4 import build_float4_tile
from napc.kernel.cuda.gradients import add_partial_sums, build_staged_gradient
from napc.kernel.cuda.halos import build_halo_update
from napc.kernel.cuda.regions import RegionAccess, build_in_region, region_blocks
from napc.kernel.module import FIRST_STEP, LAST_STEP
from napc.kernel.packing import PackedWeights
from napc.kernel.tree import Return
from napc.kernel.update import build_ordered, build_tile
from napc.kernel.weight_gradient import Position, build_weight_tile
from napc.schedule.cuda.gradients import StagedGradient
from napc.schedule.cuda.halos import HaloUpdate
from napc.schedule.cuda.machine import GRADIENT_BAND, GRADIENT_THREADS, MMA_COLUMNS, MMA_TILES, WARP
from napc.schedule.cuda.regions import RegionGradient, RegionUpdate
from napc.schedule.cuda.schedule import CudaSchedule
from napc.schedule.cuda.updates import tile_counts
from napc.schedule.schedule import Block, phase_shape

# What a kernel tells an operation: its block and thread, or in a resident kernel its example and item.
BLOCK, THREAD, EXAMPLE, ITEM = map(variable, ("block", "thread", "example", "item"))


def threads_of(schedule: CudaSchedule, operation: Operation) -> Int:
    """How many have work: in a resident kernel for one example, and else for all."""
    if isinstance(operation, WeightGradient):
        chosen = schedule.gradients[operation]
        if isinstance(chosen, StagedGradient):
            return Int(chosen.blocks * GRADIENT_THREADS)
        return Int(chosen.lanes * chosen.tile.count(operation.window) * chosen.slices)
    if isinstance(region := schedule.updates[operation], RegionUpdate):
        return region_blocks(operation, region.lists) * schedule.threads * EXAMPLES
    tile, block = schedule.updates[operation].tile, schedule.updates[operation].block
    across, down, deep = tile_counts(operation, tile)
    if block:
        blocks = ceil_div(across, block.columns) * ceil_div(down, block.rows) * ceil_div(deep, block.channels)
        return blocks * schedule.threads * EXAMPLES
    return tile.split * across * down * deep * (1 if schedule.kind == "resident" else EXAMPLES)


def build_operation(
    schedule: CudaSchedule, operation: Operation, resident: Mapping[Tensor, int], b: Builder, packed: PackedWeights
) -> None:
    if isinstance(schedule.of(operation), RegionUpdate | RegionGradient):
        numbers = b.given("block", BLOCK), b.given("thread", THREAD, below=schedule.threads)
        build_in_region(RegionAccess(b, schedule, operation, packed, FIRST_EXAMPLE), *numbers)
        return
    access = CudaAccess(b, schedule, operation, packed, FIRST_EXAMPLE, resident=resident)
    if isinstance(operation, WeightGradient):
        if isinstance(chosen := schedule.gradients[operation], StagedGradient):
            build_staged_gradient(
                access, operation, chosen, b.given("block", BLOCK), b.given("thread", THREAD, below=GRADIENT_THREADS)
            )
        else:
            _weight_gradient(access, operation)
        return
    block = schedule.updates[operation].block
    place = _place_in_patch(access, operation, block) if block else _place_in_order(access, operation)
    access.open_views()
    if block:
        access.stage_early(operation)
    if isinstance(with_halo := schedule.updates[operation], HaloUpdate):
        build_halo_update(access, operation, with_halo)
    elif operation.order:
        build_ordered(access, operation)
    elif schedule.updates[operation].float4:
        build_float4_tile(access, operation, place)
    else:
        build_tile(access, operation, place)


def _unflatten_unsigned(b: Builder, number: Int, **sides: Index) -> list[Int]:
    """The number of a block or an item, taken apart. Divisors that depend on the call are worth a hint."""
    if divisors := [side for side in list(sides.values())[:-1] if isinstance(side, Int) and side.value is None]:
        for value in (number, *divisors):
            b.call("not_negative", value)
    return b.unflatten(number, **sides)


def _place_in_patch(access: CudaAccess, update: Update, block: Block) -> Place:
    """A block covers a rectangle of one example. All its threads reach the barriers, in the grid or not."""
    b, tile, threads = access.b, access.schedule.updates[update].tile, access.schedule.threads
    across, down, deep = tile_counts(update, tile)
    block_x, block_y, block_k, access.example = _unflatten_unsigned(
        b,
        b.given("block", BLOCK),
        block_x=b.given("blocks_across", ceil_div(across, block.columns), 1),
        block_y=b.given("blocks_down", ceil_div(down, block.rows), 1),
        block_k=ceil_div(deep, block.channels),
        example=EXAMPLES,
    )
    thread, used = b.given("thread", THREAD, below=threads), block.rows * block.columns * block.channels
    has_mma = access.schedule.updates[update].has_mma
    if has_mma:
        warps = {"warp_x": block.columns // MMA_COLUMNS, "warp_y": block.rows, "warp_k": block.channels // MMA_TILES}
        lane_k, lane_x, x, y, k = b.unflatten(thread, lane_k=MMA_TILES, lane_x=MMA_COLUMNS, **warps)
        x, k = x * MMA_COLUMNS + lane_x, k * MMA_TILES + lane_k
    else:
        sides = {"thread_x": block.columns, "thread_y": block.rows, "thread_k": block.channels}
        x, y, k = b.unflatten(minimum(thread, used - 1), **sides)
    top, left = block_y * block.rows * tile.rows, block_x * block.columns * tile.columns
    k += block_k * block.channels
    row, column, active = top + y * tile.rows, left + x * tile.columns, thread < used
    is_busy = active  # the same in a whole warp, if that multiplies matrices
    if (update.grid.rows % (block.rows * tile.rows)).value != 0:
        is_busy &= row < access.extents(update.grid)[0]
    access.patch = Patch(block_k * block.channels * tile.channels, top, left, thread, is_busy)
    if deep % block.channels:
        k, active = b.let("tile_k", minimum(k, deep - 1)), active & (k < deep)
    return Place(k, row, column, active=active, may_be_out_of_bounds=True, lane=thread % WARP if has_mma else Int(0))


def _place_in_order(access: CudaAccess, update: Update) -> Place:
    """Threads take the tiles one after another, so that small layers leave none idle."""
    b, schedule = access.b, access.schedule
    tile, count, is_resident = schedule.updates[update].tile, threads_of(schedule, update), schedule.kind == "resident"
    if is_resident:
        item, unit = b.given("item", ITEM, below=ceil_div(count, WARP) * WARP), WARP
        access.first_example += EXAMPLE
    else:
        unit = schedule.threads
        item = b.let("item", b.given("block", BLOCK) * unit + b.given("thread", THREAD, below=unit))
    active = TRUE if (count % unit).value == 0 else item < b.given("items", count, 1)
    if tile.split > 1:  # a shuffle needs the whole warp
        item = b.let("clamped", minimum(item, b.given("items", count, 1) - 1))
    elif active != TRUE:
        with b.when(item >= b.given("items", count, 1)):
            b.add(Return())
        active = TRUE
    across, down, deep = tile_counts(update, tile)
    part, x, y, k, access.example = _unflatten_unsigned(
        b,
        item,
        part=tile.split,
        tile_x=b.given("tiles_across", across, 1),
        tile_y=b.given("tiles_down", down, 1),
        tile_k=deep,
        example=1 if is_resident else EXAMPLES,
    )
    return Place(k, y * tile.rows, x * tile.columns, part, active)


def _weight_gradient(access: CudaAccess, gradient: WeightGradient) -> None:
    b, chosen, count = access.b, access.schedule.gradients[gradient], threads_of(access.schedule, gradient)
    worker = b.let("worker", b.given("block", BLOCK) * GRADIENT_THREADS + b.given("thread", THREAD))
    if count.constant % GRADIENT_THREADS:
        with b.when(worker >= count):
            b.add(Return())
    items = chosen.tile.count(gradient.window)
    lane, item, piece = b.unflatten(worker, lane=chosen.lanes, item=items, slice=chosen.slices)

    def positions(columns: Int) -> Iterator[Position]:
        rows, most_columns = phase_shape(gradient)
        down = ceil_div(rows, chosen.tile.rows)
        bands = b.given("bands", ceil_div(down * most_columns, GRADIENT_BAND), 1)
        steps, examples = b.given("segment_steps", LAST_STEP - FIRST_STEP + 1, 1), b.given("examples", EXAMPLES, 1)
        down = b.given("tiles_down", down, 1)
        with b.loop("unit", piece, bands * steps * examples, chosen.slices) as unit:
            band, step, example = b.unflatten(unit, band=bands, step=steps, example=examples)
            t = b.let("t", b.given("first_step", FIRST_STEP) + step)
            with b.when(b.given_parts(gradient.active, t=t)):
                now = replace(access, example=example, t=t)
                now.open_views()
                end = minimum(down * columns, (band + 1) * GRADIENT_BAND)
                with b.loop("place", band * GRADIENT_BAND + lane, end, chosen.lanes) as place:
                    column, row = b.unflatten(place, tile_x=columns, tile_y=down)
                    yield Position(now, row * chosen.tile.rows, column)

    sums = build_weight_tile(access, gradient, item, positions)
    add_partial_sums(b, sums, piece * items + item, chosen.lanes, lane)
