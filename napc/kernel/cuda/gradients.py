"""Weight gradients as matrix products over patches that a block stages in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from operator import add

from napc.ir.index import TRUE, Int, ceil_div, maximum, minimum
from napc.ir.program import STEPS, WeightGradient
from napc.kernel.access import Argument, View
from napc.kernel.builder import Builder, Registers, any_of
from napc.kernel.cuda.access import EXAMPLES, FIRST_EXAMPLE, SHARED, CudaAccess
from napc.kernel.cuda.staging import PatchCopy, finish_copies, from_chunk
from napc.kernel.module import FIRST_STEP, LAST_STEP
from napc.kernel.tree import ZERO_INDEX, Barrier, Load, Local, Store, Type, Value, apply, apply_index
from napc.schedule.cuda.gradients import StagedGradient, StagedTensor, phase_axes
from napc.schedule.cuda.machine import CHUNK, GRADIENT_THREADS, WARP
from napc.schedule.schedule import phase_shape


def build_staged_gradient(
    access: CudaAccess, gradient: WeightGradient, chosen: StagedGradient, block: Int, thread: Int
) -> None:
    """Sums it and the others that share its blocks. Every thread has a tile of each, so all reach the same barriers."""
    b, counts, (tiles_k, tiles_c) = access.b, chosen.tile.counts(gradient.window), chosen.block_tiles
    group_c, group_k, piece = b.unflatten(
        block, group_c=counts["tile_c"] // tiles_c, group_k=counts["tile_k"] // tiles_k, piece=chosen.slices
    )
    products = [_Product(access, each, (group_k, group_c), thread) for each in (gradient, *chosen.others)]
    down, across = (
        b.let("patches", reduce(maximum, dict.fromkeys(each.patches[axis] for each in products))) for axis in (0, 1)
    )
    steps, examples = b.given("segment_steps", LAST_STEP - FIRST_STEP + 1, 1), b.given("examples", EXAMPLES, 1)
    first_step, turns = b.given("first_step", FIRST_STEP), steps + max(each.chosen.delay for each in products)
    with b.loop("unit", piece, across * down * turns * examples, chosen.slices) as unit:
        patch_x, patch_y, step, example = b.unflatten(unit, patch_x=across, patch_y=down, step=turns, example=examples)
        now, runs = replace(access, example=example, t=b.let("t", first_step + step)), []
        for each in products:
            product_step = step - each.chosen.delay
            is_active = b.given_parts(each.gradient.active, t=first_step + product_step)
            runs.append(b.let("runs", (product_step >= 0) & (product_step < steps) & is_active))
        any_runs = any_of(runs)
        with b.when(any_runs):
            b.add(Barrier())
            # The sums leave no registers in which the copies could keep their addresses from patch to patch.
            copier = b.let_index("copier", apply_index("opaque", thread)) % GRADIENT_THREADS
            views = {}
            for staged in chosen.staged:
                group = group_k if staged.read.is_error else group_c
                copy = _copy(now, staged, group, (patch_y, patch_x), copier)
                is_read = any_of([run for each, run in zip(products, runs, strict=True) if staged.read in each.reads])
                with b.when(TRUE if is_read == any_runs else is_read):
                    copy.build()
                views[staged.read] = copy.view
            finish_copies(b)
            for each, run in zip(products, runs, strict=True):
                with b.when(TRUE if run == any_runs else run):
                    each.add_patch([views[read] for read in each.reads], patch_y, patch_x)
    start = 0
    for each in products:
        count = each.chosen.tile.count(each.gradient.window)
        add_partial_sums(
            b, each.sums, piece * count + each.item, each.chosen.lanes, each.lane, each.is_used, start, thread
        )
        start += chosen.slices * count * each.chosen.tile.size


def _copy(access: CudaAccess, staged: StagedTensor, group: Int, patch: tuple[Int, Int], thread: Int) -> PatchCopy:
    read = staged.read
    top, left = (number * along.step + along.start for number, along in zip(patch, staged.footprint, strict=True))
    copies = [(access.view(read.tensor, read.lag), SHARED.plus(staged.place))]
    extents, first = access.extents(read.tensor.grid), group * read.channels + read.first
    return PatchCopy(access.b, staged.stage, copies, extents, first, top, left, thread, GRADIENT_THREADS)


class _Product:
    """A thread's tile of one weight gradient."""

    def __init__(self, access: CudaAccess, gradient: WeightGradient, group: tuple[Int, Int], thread: Int) -> None:
        b, chosen, window = access.b, access.schedule.gradients[gradient], gradient.window
        assert isinstance(chosen, StagedGradient)
        self.b, self.gradient, self.chosen, self.reads = b, gradient, chosen, chosen.reads(gradient)
        tile, (tiles_k, tiles_c), counts = chosen.tile, chosen.block_tiles, chosen.tile.counts(window)
        sides = {
            "tile_c": tiles_c,
            **{name: counts[name] for name in ("tile_v", "phase_x", "phase_y")},
            "tile_k": tiles_k,
        }
        used = chosen.lanes * prod(sides.values())
        self.lane, *digits = b.unflatten(minimum(thread, used - 1), lane=chosen.lanes, **sides)
        at = dict(zip(sides, digits, strict=True))
        at["tile_k"] += group[0] * tiles_k
        self.is_used = thread < used
        if window.source:
            at["tile_c"] += group[1] * tiles_c
        else:  # of the blocks that stage the same errors, the first sums their bias
            self.is_used &= group[1].equals(0)
        self.channel, self.source_channel = at["tile_k"] * tile.channels, at["tile_c"] * tile.depth + window.first
        self.tap_row, self.phase = at["tile_v"] * tile.taps[0], (at["phase_y"], at["phase_x"])
        self.item = Int(0)
        for name in ("tile_k", "tile_c", "tile_v", "phase_y", "phase_x"):
            self.item = self.item * counts[name] + at[name]
        rows, columns = phase_shape(gradient)
        self.extents = b.given("phase_rows", rows, 1), b.given("phase_columns", columns, 1)
        self.patches = [ceil_div(side, part) for side, part in zip(self.extents, chosen.patch, strict=True)]
        self.sums = b.declare_sums("weight_sum" if window.source else "bias_sum", tile.size)

    def add_patch(self, views: Sequence[View], patch_y: Int, patch_x: Int) -> None:
        b, (rows, columns) = self.b, self.chosen.patch
        top, left, chunks = patch_y * rows, patch_x * columns, columns // CHUNK
        end = b.let("end", minimum(self.extents[0] - top, rows) * chunks)
        with b.when(self.is_used), b.loop("place", self.lane, end, self.chosen.lanes, unroll_by=1) as place:
            x, y = b.unflatten(place, chunk=chunks, patch_row=rows)
            with b.when(left + CHUNK * x < self.extents[1]):
                self.add_cells(views, top + y, left + CHUNK * x)

    def add_cells(self, views: Sequence[View], row: Int, column: Int) -> None:
        """Four neighbours in a row."""
        b, tile, window = self.b, self.chosen.tile, self.gradient.window
        to_errors, (down, across) = phase_axes(window.axes)
        errors = b.declare("error", tile.channels, CHUNK)
        with b.unrolled(k=tile.channels, x=CHUNK) as (k, x):
            place = to_errors[0].source(row, self.phase[0]), to_errors[1].source(column + x, self.phase[1])
            pointer = views[0].at(self.channel + k, *place)
            b.assign(errors(k, x), from_chunk(pointer) if window.axes[1].ratio == 1 else Load(pointer, Type.REAL))
        if not window.source:
            b.accumulate(self.sums(0), (errors(0, 0) + errors(0, 1)) + (errors(0, 2) + errors(0, 3)))
            return
        with b.unrolled(c=tile.depth, v=tile.taps[0], x=CHUNK, u=tile.taps[1]) as (c, v, x, u):
            place = down.source(row, self.tap_row + v), across.source(column + x, u)
            source = b.let_value("source", from_chunk(views[1].at(self.source_channel + c, *place)))
            with b.loop("k", 0, tile.channels, unroll=True) as k:
                slot = ((c * tile.taps[0] + v) * tile.taps[1] + u) * tile.channels + k
                b.accumulate(self.sums(slot), errors(k, x) * source)


def add_partial_sums(
    b: Builder,
    sums: Registers,
    number: Int,
    lanes: int,
    lane: Int,
    is_active: Int = TRUE,
    start: int = 0,
    thread: Int = ZERO_INDEX,
) -> None:
    """Adds a tile's sums over the `lanes` threads that share it, and then to the tile with this number in memory,
    counted from `start`. If those are several warps, they use shared memory, and all of the block has to come here."""
    (size,) = sums.shape
    is_first = b.given("is_first", FIRST_EXAMPLE.equals(0) & LAST_STEP.equals(STEPS))
    partials = b.pointer("partials", Argument.PARTIALS, Type.PARTIAL).plus(number * size + start)

    def store(i: Int, total: Value) -> None:
        b.add(Store(partials.plus(i), apply("select", is_first, total, Load(partials.plus(i), Type.REAL) + total)))

    if lanes > WARP:
        b.add(Barrier())
        b.call("add_warp_sums", SHARED.plus(thread // WARP * size), Local(sums.name, Type.REAL), thread % WARP, TRUE)
        b.add(Barrier())
        b.forget()
        with b.when(is_active), b.loop("i", lane, size, lanes, unroll_by=1) as i:
            warps = (thread // lanes * (lanes // WARP) + warp for warp in range(lanes // WARP))
            parts: list[Value] = [Load(SHARED.plus(warp * size + i), Type.REAL) for warp in warps]
            store(i, b.let_value("total", reduce(add, parts)))
    elif lanes == WARP:
        with b.when(is_active):
            b.call("add_warp_sums", partials, Local(sums.name, Type.REAL), lane % WARP, is_first)
    else:
        with b.loop("i", 0, size, unroll=True) as i:
            total = b.let_value("total", apply("lane_sum", sums(i), Int(lanes))) if lanes > 1 else sums(i)
            with b.when(is_active & lane.equals(0)):
                store(i, total)
