"""Overlapped tiling: a block computes the pointwise source of its stencils itself, halo and all, in shared memory.

It stages the sources of that update once. The update with the stencils finds them there too, for its own cells.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil

from napc.ir.program import Program, Update
from napc.ir.window import SAME, Axis, Tensor, Window
from napc.schedule.cuda import machine
from napc.schedule.cuda.staging import Stage, is_aligned, stage_patch
from napc.schedule.cuda.updates import CudaUpdate, SharedPatches, UpdateScheduler, unrolled
from napc.schedule.storage import FLOAT_BYTES
from napc.schedule.tiles import Tile, window_loops
from napc.spec.algebra import Call, Const


@dataclass(frozen=True, kw_only=True)
class HaloUpdate(CudaUpdate):
    """Its tile and block are its reader's, and only say which patch a block has."""

    stages: tuple[Stage, ...]  # for each number of channels that its sources have

    def __str__(self) -> str:
        return f"in the blocks of its reader, from {' and '.join(map(str, self.stages))}"


def pointwise_sources(program: Program) -> Iterator[tuple[Update, Update]]:
    """Each pointwise update that only stencils of one other update read, in the same step; and that one."""
    for updates in (program.forward, program.backward):
        taken: set[Update] = set()
        for source in filter(_is_pointwise, updates):
            (tensor,) = source.tensors
            readers = {reader for reader, _ in program.readers[tensor]}
            reader = readers.pop() if len(readers) == 1 else None
            if not isinstance(reader, Update) or reader in taken or reader not in updates or reader.mask:
                continue
            reads = [read for _, read in program.readers[tensor]]
            slide = all(isinstance(read, Window) and not read.lag and _slides(read) for read in reads)
            if slide and (reader.grid, reader.active) == (source.grid, source.active) and tensor.border != "fade":
                taken.add(reader)
                yield source, reader


def _is_pointwise(update: Update) -> bool:
    if update.is_start or update.order or update.mask or len(update.stores) != 1 or not update.tensors:
        return False
    windows = [node for node in update.nodes if not isinstance(node, Const | Call)]
    is_local = all(isinstance(w, Window) and w.is_single and w.axes == (SAME, SAME) for w in windows)
    return is_local and bool(update.reads) and all(source.grid == update.grid for source, _ in update.reads)


def _slides(window: Window) -> bool:
    return all(axis.taps and axis.stride == axis.ratio == 1 for axis in window.axes)


def schedule_with_halo(
    scheduler: UpdateScheduler, source: Update, reader: Update, alone: CudaUpdate
) -> tuple[HaloUpdate, CudaUpdate] | None:
    """With as many rows of the tile that the reader has `alone` as fit into shared memory. Only for tiles of four
    columns, which wait for memory."""
    if not (alone.float4 and alone.block and all(is_aligned(scheduler.storage[t]) for t, _ in source.reads)):
        return None
    if alone.block.channels < ceil(reader.channels / alone.tile.channels):
        return None
    for rows in range(alone.tile.rows, 0, -1):
        if alone.tile.rows % rows == 0:
            tiled = scheduler.with_loops(reader, replace(alone.tile, rows=rows), alone.block)
            found = _share_block(scheduler, source, reader, tiled)
            if found and FLOAT_BYTES * found[1].staged_floats <= machine.SMALL_SHARED:
                return found
    return None


def _share_block(
    scheduler: UpdateScheduler, source: Update, reader: Update, chosen: CudaUpdate
) -> tuple[HaloUpdate, CudaUpdate] | None:
    (tensor,), tile, block, analysis = source.tensors, chosen.tile, chosen.block, scheduler.analysis
    assert block is not None
    loops = []
    for window, each in zip(analysis.summed(reader).windows, chosen.windows, strict=True):
        if window.source is tensor:
            each = window_loops(window, tile, reader.grid.columns.value, None)
        if window.axes != (SAME, SAME) and not (each.method == "literal" and (each.stage or window.source is tensor)):
            return None
        loops.append(unrolled(window, each, tile))

    windows = [read for other, read in reader.reads if other is tensor and isinstance(read, Window)]
    down, across = (_hull([SAME, *(window.axes[side] for window in windows)]) for side in (0, 1))
    reach = replace(windows[0], axes=(down, across)).reach(reader.grid)
    # A border that copies cells commutes with a pointwise update; a constant one is put in afterwards.
    border = tensor.border if isinstance(tensor.border, str) else 0.0
    cells = block.rows * tile.rows, block.columns * tile.columns

    def stage(channels: int) -> Stage:
        return stage_patch((down, across), cells, channels, source.grid, border, reach, True, scheduler.threads)

    places: dict[tuple[Tensor, int], int] = {}
    end = 0
    for key in dict.fromkeys([*((other, read.lag) for other, read in source.reads), (tensor, 0)]):
        places[key], end = end, end + stage(key[0].channels).floats

    def patches_of(update: Update) -> SharedPatches:
        tensors = analysis.forms[update].tensors
        found = tuple(((tensors.index(t), lag), place) for (t, lag), place in places.items() if t in tensors)
        return SharedPatches(stage(1), (down.offset, across.offset), found, tensors.index(tensor), end)

    stages = tuple(map(stage, dict.fromkeys(other.channels for other, _ in source.reads)))
    whole = Tile(source.channels, tile.rows, tile.columns), (), replace(block, channels=1)
    first = HaloUpdate(*whole, float4=True, patches=patches_of(source), stages=stages)
    return first, replace(chosen, windows=tuple(loops), float4=True, patches=patches_of(reader))


def _hull(axes: list[Axis]) -> Axis:
    first = min(axis.offset for axis in axes)
    return Axis(offset=first, taps=max(axis.offset + axis.span for axis in axes) - first)
