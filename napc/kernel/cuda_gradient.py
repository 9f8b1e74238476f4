"""A weight gradient as a matrix product over patches that a block stages in shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from math import ceil, prod
from operator import add

from napc.ir.index import FALSE, TRUE, Int, ceil_div, minimum
from napc.ir.program import STEPS, WeightGradient
from napc.ir.window import Window
from napc.kernel.access import Own, View
from napc.kernel.builder import Builder, Registers
from napc.kernel.cuda_access import EXAMPLES, FIRST_EXAMPLE, SHARED, Threads
from napc.kernel.cuda_staging import PatchCopy, finish_copies, from_chunk
from napc.kernel.module import FIRST_STEP, LAST_STEP
from napc.kernel.tree import ZERO, Barrier, Load, Local, Store, Type, apply
from napc.schedule.cuda_gradients import StagedGradient, phase_axes
from napc.schedule.gpu_machine import CHUNK, GRADIENT_THREADS, WARP
from napc.schedule.schedule import phase_shape


@dataclass(frozen=True)
class _Weights:
    """Where a thread's tile lies among the window's weights."""

    channel: Int
    source_channel: Int
    tap_row: Int
    phase: tuple[Int, Int]


def build_staged_gradient(
    access: Threads, gradient: WeightGradient, own: StagedGradient, block: Int, thread: Int
) -> None:
    b, tile, window, (own_k, own_c) = access.b, own.tile, gradient.window, own.block_tiles
    counts = tile.counts(window)
    group_c, group_k, piece = b.unflatten(
        block, group_c=counts["tile_c"] // own_c, group_k=counts["tile_k"] // own_k, piece=own.slices // own.warps
    )
    sides = {**counts, "tile_c": own_c, "tile_k": own_k}
    used = own.lanes * prod(sides.values())
    lane, tile_c, tile_v, phase_x, phase_y, tile_k = b.unflatten(
        minimum(thread, used - 1),
        lane=own.lanes,
        **{name: sides[name] for name in ("tile_c", "tile_v", "phase_x", "phase_y", "tile_k")},
    )
    tile_c, tile_k = group_c * own_c + tile_c, group_k * own_k + tile_k
    weights = _Weights(
        tile_k * tile.channels, tile_c * tile.depth + window.first, tile_v * tile.taps[0], (phase_y, phase_x)
    )
    sums = b.declare("weight_sum", tile.size)
    with b.loop("i", 0, tile.size, unroll=True) as i:
        b.assign(sums(i), ZERO)
    bias = _Bias(b, own, thread, group_k, group_c) if own.bias_lanes else None

    extents = [
        b.given(f"phase_{hint}", side, 1) for hint, side in zip(("rows", "columns"), phase_shape(gradient), strict=True)
    ]
    down, across = (b.let("patches", ceil_div(side, part)) for side, part in zip(extents, own.patch, strict=True))
    steps, examples = b.given("segment_steps", LAST_STEP - FIRST_STEP + 1, 1), b.given("examples", EXAMPLES, 1)
    with b.loop("unit", piece, across * down * steps * examples, own.slices // own.warps) as unit:
        patch_x, patch_y, step, example = b.unflatten(unit, patch_x=across, patch_y=down, step=steps, example=examples)
        t, corner = (
            b.let("t", b.given("first_step", FIRST_STEP) + step),
            (patch_y * own.patch[0], patch_x * own.patch[1]),
        )
        with b.when(b.given_parts(gradient.active, t=t)):
            firsts = group_k * own.errors.channels, group_c * own.sources.channels + window.first
            errors, sources = _stage(replace(access, example=example, t=t), gradient, own, firsts, corner, thread)
            if bias:
                bias.add(errors, access.extents(gradient.grid)[1], gradient.grid.columns)
            chunks = own.patch[1] // CHUNK
            end = b.let("end", minimum(extents[0] - corner[0], own.patch[0]) * chunks)
            with b.when(thread < used), b.loop("place", lane, end, own.lanes, unroll_by=1) as place:
                x, y = b.unflatten(place, chunk=chunks, patch_row=own.patch[0])
                row, column = corner[0] + y, corner[1] + CHUNK * x
                with b.when(TRUE if ((extents[1] + CHUNK - 1) // CHUNK % chunks).value == 0 else column < extents[1]):
                    _multiply(b, window, own, sums, weights, errors, sources, row, column)

    item = FALSE
    for name, digit in (
        ("tile_k", tile_k),
        ("tile_c", tile_c),
        ("tile_v", tile_v),
        ("phase_y", phase_y),
        ("phase_x", phase_x),
    ):
        item = item * counts[name] + digit
    own_slice = piece * own.warps + (lane // WARP if own.warps > 1 else 0)
    add_partial_sums(b, sums, own_slice * tile.count(window) + item, min(own.lanes, WARP), lane, thread < used)
    if bias:
        bias.store(window, piece)


class _Bias:
    """Adds up each channel of the staged errors. Of the blocks that stage the same ones, the first does."""

    def __init__(self, b: Builder, own: StagedGradient, thread: Int, group_k: Int, group_c: Int) -> None:
        self.b, self.own, self.sum = b, own, b.declare("bias_sum", 1)
        b.assign(self.sum(0), ZERO)
        self.lane = thread % own.bias_lanes
        self.channel = group_k * own.errors.channels + thread // own.bias_lanes
        self.is_active = group_c.equals(0) & (thread < own.errors.channels * own.bias_lanes)

    def add(self, errors: View, columns: Int, whole_columns: Int) -> None:
        """Rows below the grid are zeros, but only the first few columns beside it."""
        b, stage, (_, top, left) = self.b, self.own.errors, errors.origin
        across = stage.pitch // CHUNK
        with (
            b.when(self.is_active),
            b.loop("chunk", self.lane, stage.rows * across, self.own.bias_lanes, unroll_by=1) as chunk,
            b.when(TRUE if (whole_columns % stage.pitch).value == 0 else CHUNK * (chunk % across) + left < columns),
        ):
            values = (from_chunk(errors.at(self.channel, top, CHUNK * chunk + left + x)) for x in range(CHUNK))
            b.accumulate(self.sum(0), reduce(add, values))

    def store(self, window: Window, piece: Int) -> None:
        own, lanes = self.own, self.own.bias_lanes
        own_slice = piece * ceil(lanes / WARP) + self.lane // WARP
        number = own.slices * own.tile.count(window) * own.tile.size + own_slice * window.channels + self.channel
        add_partial_sums(self.b, self.sum, number, min(lanes, WARP), self.lane, self.is_active)


def _stage(
    access: Threads,
    gradient: WeightGradient,
    own: StagedGradient,
    firsts: tuple[Int, Int],
    corner: tuple[Int, Int],
    thread: Int,
) -> list[View]:
    """The errors and the sources."""
    assert isinstance(gradient.error, Window)
    reads, stages, places = (gradient.error, gradient.window), (own.errors, own.sources), (0, own.errors.floats)
    views = []
    access.b.add(Barrier())
    for read, stage, place, first, axes in zip(
        reads, stages, places, firsts, phase_axes(gradient.window.axes), strict=True
    ):
        assert read.source is not None
        whole, extents = access.view(read.source, read.lag), access.extents(read.source.grid)
        top, left = axes[0].source(corner[0]), axes[1].source(corner[1])
        copies = [(whole, SHARED.plus(place))]
        copy = PatchCopy(access.b, stage, copies, extents, first, top, left, thread, GRADIENT_THREADS)
        copy.build()
        views.append(copy.view)
    finish_copies(access.b)
    return views


def _multiply(
    b: Builder,
    window: Window,
    own: StagedGradient,
    sums: Registers,
    at: _Weights,
    errors: View,
    sources: View,
    row: Int,
    column: Int,
) -> None:
    """Adds the products of four cells."""
    tile, (to_errors, (down, across)) = own.tile, phase_axes(window.axes)
    held = b.declare("error", tile.channels, CHUNK)
    with b.unrolled(k=tile.channels, x=CHUNK) as (k, x):
        pointer = errors.at(
            at.channel + k, to_errors[0].source(row, at.phase[0]), to_errors[1].source(column + x, at.phase[1])
        )
        b.assign(held(k, x), from_chunk(pointer) if window.axes[1].ratio == 1 else Load(pointer, Type.REAL))
    with b.unrolled(c=tile.depth, v=tile.taps[0], x=CHUNK, u=tile.taps[1]) as (c, v, x, u):
        pointer = sources.at(at.source_channel + c, down.source(row, at.tap_row + v), across.source(column + x, u))
        source = b.let_value("source", from_chunk(pointer))
        with b.loop("k", 0, tile.channels, unroll=True) as k:
            b.accumulate(sums(((c * tile.taps[0] + v) * tile.taps[1] + u) * tile.channels + k), held(k, x) * source)


def add_partial_sums(b: Builder, sums: Registers, number: Int, lanes: int, lane: Int, is_active: Int = TRUE) -> None:
    """Adds a tile's sums over the `lanes` threads that share it, and then to the tile with this number in memory."""
    (size,) = sums.shape
    is_first = b.given("is_first", FIRST_EXAMPLE.equals(FALSE) & LAST_STEP.equals(STEPS))
    partials = b.pointer("partials", Own.PARTIALS, Type.PARTIAL).plus(number * size)
    if lanes == WARP:
        with b.when(is_active):
            b.call("add_warp_sums", partials, Local(sums.name, Type.REAL), lane % WARP, is_first)
        return
    with b.loop("i", 0, size, unroll=True) as i:
        total = b.let_value("total", apply("lane_sum", sums(i), Int(lanes))) if lanes > 1 else sums(i)
        with b.when(is_active & lane.equals(0)):
            b.add(Store(partials.plus(i), apply("select", is_first, total, Load(partials.plus(i), Type.REAL) + total)))
