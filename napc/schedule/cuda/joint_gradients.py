"""Which staged weight gradients share their blocks, so that the errors and sources they have in common are read once.

Every thread holds a tile of each, so the registers limit how many can. Across layers, patches cover the same part of
the image; and a product may run some steps behind the others, to find its sources at the same step as theirs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, lru_cache
from itertools import combinations
from math import ceil, prod
from typing import NamedTuple

from napc.ir.program import Operation, WeightGradient
from napc.ir.window import Axis, Tensor
from napc.schedule.analysis import Analysis, Halo, widest_halo
from napc.schedule.cuda.gradients import (
    BiasInProduct,
    Footprint,
    Product,
    Read,
    StagedGradient,
    StagedTensor,
    can_be_staged,
    cheapest_product,
    fitting_patches,
    footprint,
    lanes_for,
    most_floats,
    phase_axes,
    reads_of,
    staging_cost,
    weight_tiles,
)
from napc.schedule.cuda.machine import CHUNK, GRADIENT_THREADS, WARP
from napc.schedule.cuda.staging import is_aligned, stage_patch
from napc.schedule.layout import Settings
from napc.schedule.schedule import GradientSchedule, phase_shape
from napc.schedule.storage import Storage
from napc.schedule.tile_costs import WindowShape, shape_of
from napc.schedule.tiles import WeightTile
from napc.spec.network import Pair

# ptxas: more spill. They hold the sums, the errors of one tile, and a few indices for each product.
_REGISTERS, _INDEX_REGISTERS = 124, 4
_WIDTHS = (8, 16, 32, 64)  # of a patch, on the coarsest grid

_Block = dict[WeightGradient, StagedGradient]
_Footprints = dict[Read, tuple[Footprint, Footprint]]


class _Member(NamedTuple):
    """A product among those of a block."""

    gradient: WeightGradient
    shape: WindowShape
    size: Pair  # of one phase
    asked: Settings
    reads: tuple[tuple[Read, tuple[Axis, Axis]], ...]  # without a delay


class _Placed(NamedTuple):
    delay: int
    scale: Pair  # of its patch, against the smallest


class _Tiling(NamedTuple):
    """A tile with which one block covers all weights of a window."""

    tile: WeightTile
    block_tiles: Pair
    lanes: int
    chunk_cost: int  # of four cells


def join_gradients(
    analysis: Analysis,
    gradients: Mapping[WeightGradient, GradientSchedule],
    asked: Mapping[Operation, Settings],
    storage: Mapping[Tensor, Storage],
) -> tuple[dict[WeightGradient, GradientSchedule], list[tuple[WeightGradient, ...]]]:
    """The schedules with their copies, those of one block next to each other; and the gradients of each such block."""
    alone = {gradient: chosen for gradient, chosen in gradients.items() if isinstance(chosen, StagedGradient)}
    members = [_member(analysis, gradient, asked[gradient]) for gradient in alone]
    blocks, number = [], 0
    for numbers in _partition(members):
        together = [members[i] for i in numbers]
        if len(together) > 1 and (found := _cheapest_block(together)):
            number += 1
            blocks.append({gradient: replace(chosen, block_group=number) for gradient, chosen in found[0].items()})
        else:
            blocks += [{member.gradient: alone[member.gradient]} for member in together]
    places = {gradient: place for place, gradient in enumerate(gradients)}
    blocks.sort(key=lambda block: places[next(iter(block))])
    for gradient, chosen in gradients.items():
        is_bias = chosen.deferred and gradient.window.source is None and can_be_staged(gradient)
        if is_bias and (asked[gradient].staged or not asked[gradient].given):
            _add_bias(blocks, gradient)
    staged = {gradient: chosen for block in blocks for gradient, chosen in _with_copies(block, storage).items()}
    others = {gradient: chosen for gradient, chosen in gradients.items() if gradient not in staged}
    return {**others, **staged}, [tuple(block) for block in blocks if len(block) > 1]


def _member(analysis: Analysis, gradient: WeightGradient, asked: Settings) -> _Member:
    window, (rows, columns) = gradient.window, map(analysis.usual, phase_shape(gradient))
    reads = zip(reads_of(gradient, 0, window.channels, window.depth), phase_axes(window.axes), strict=True)
    return _Member(gradient, shape_of(window), (rows, columns), asked, tuple(reads))


def _partition(members: Sequence[_Member]) -> list[tuple[int, ...]]:
    """The layout's groups. Of the others, the two whose joining saves the most are joined, as long as any does."""
    named: dict[int, tuple[int, ...]] = defaultdict(tuple)
    free: dict[tuple[int, ...], float] = {}  # with their costs
    fixed = []
    for i, member in enumerate(members):
        if member.asked.block_group:
            named[member.asked.block_group] += (i,)
        elif member.asked.given or not _tilings(member.shape, member.asked):
            fixed.append((i,))
        elif found := cheapest_product(member.shape, member.size, member.asked):
            free[(i,)] = found[1]

    @cache
    def tensors(numbers: tuple[int, ...]) -> set[Tensor]:
        return {read.tensor for i in numbers for read, _ in members[i].reads}

    @cache
    def saving(one: tuple[int, ...], other: tuple[int, ...]) -> float:
        if tensors(one).isdisjoint(tensors(other)):
            return 0
        found = _cheapest_block([members[i] for i in sorted(one + other)])
        return free[one] + free[other] - found[1] if found else 0

    while (pair := max(combinations(free, 2), key=lambda pair: saving(*pair), default=None)) and saving(*pair) > 0:
        free[tuple(sorted(pair[0] + pair[1]))] = free.pop(pair[0]) + free.pop(pair[1]) - saving(*pair)
    return sorted([*named.values(), *fixed, *free])


def _place(members: Sequence[_Member]) -> list[_Placed] | None:
    """Delays and patches with which each meets a copy of another one. None if there are none."""
    found = {0: (0, Fraction(1), Fraction(1))}
    queue = [0]  # grows while it is walked: a breadth-first search
    for i in queue:
        delay, rows, columns = found[i]
        for j, other in enumerate(members):
            pairs = ((a, b) for a in members[i].reads for b in other.reads if a[0].tensor is b[0].tensor)
            if j not in found and (pair := next(pairs, None)):
                (read, (down, across)), (other_read, (other_down, other_across)) = pair
                scale = rows * down.stride / other_down.stride, columns * across.stride / other_across.stride
                found[j] = delay + read.lag - other_read.lag, *scale
                queue.append(j)
    if len(found) < len(members):
        return None
    first, low, narrow = (min(each) for each in zip(*found.values(), strict=True))
    placed = [(found[i][0] - first, found[i][1] / low, found[i][2] / narrow) for i in range(len(members))]
    if any(rows.denominator > 1 or columns.denominator > 1 for _, rows, columns in placed):
        return None
    steps: dict[Tensor, Pair] = {}
    for member, (_, rows, columns) in zip(members, placed, strict=True):
        for read, (down, across) in member.reads:
            step = int(rows) * down.stride, int(columns) * across.stride
            if steps.setdefault(read.tensor, step) != step:
                return None
    return [_Placed(delay, (int(rows), int(columns))) for delay, rows, columns in placed]


@lru_cache(1024)
def _tilings(window: WindowShape, asked: Settings) -> list[_Tiling]:
    """Those that are most like the layout's, without any that a smaller one beats."""
    found = defaultdict[int, list[_Tiling]](list)
    for tile, chunk_cost, each in weight_tiles(window):
        tiles = window.channels // tile.channels, window.depth // tile.depth
        if lanes := lanes_for(prod(tiles) * each):
            settings = replace(Product(tile, tiles, lanes, (1, 1), 1).settings, patch=None)
            found[asked.unmet(settings)].append(_Tiling(tile, tiles, lanes, chunk_cost))
    kept: list[_Tiling] = []
    for tiling in sorted(found[min(found, default=0)], key=lambda tiling: (tiling.tile.size, tiling.tile.channels)):
        if not kept or tiling.chunk_cost / tiling.lanes < kept[-1].chunk_cost / kept[-1].lanes:
            kept.append(tiling)
    return kept


@lru_cache(4096)
def _share_registers(windows: tuple[tuple[WindowShape, Pair, Settings], ...]) -> tuple[_Tiling, ...] | None:
    """The cheapest tiles that fit the registers together."""
    best: dict[Pair, tuple[float, tuple[_Tiling, ...]]] = {(0, 0): (0, ())}  # by the registers for sums and for errors
    for window, size, asked in windows:
        before, best = best, {}
        for (sums, errors), (cost, tilings) in before.items():
            for tiling in _tilings(window, asked):
                used = sums + tiling.tile.size + _INDEX_REGISTERS, max(errors, CHUNK * tiling.tile.channels)
                total = cost + prod(size) * tiling.chunk_cost / tiling.lanes
                if sum(used) <= _REGISTERS and (used not in best or total < best[used][0]):
                    best[used] = total, (*tilings, tiling)
    return min(best.values(), key=lambda each: each[0])[1] if best else None


def _cheapest_block(members: Sequence[_Member]) -> tuple[_Block, float] | None:
    """The block, and its cost for one step of one example; None if they cannot share a block."""
    placed = _place(members)
    tilings = placed and _share_registers(tuple((member.shape, member.size, member.asked) for member in members))
    if not placed or not tilings:
        return None
    parts = list(zip(members, placed, tilings, strict=True))
    rows, columns = (max(ceil(member.size[i] / at.scale[i]) for member, at, _ in parts) for i in (0, 1))

    def scaled(patch: Pair, at: _Placed) -> Pair:
        return patch[0] * at.scale[0], patch[1] * at.scale[1]

    def floats(rows: int, columns: int) -> int:
        found: _Footprints = {}
        for member, at, _ in parts:
            for read, axes in member.reads:
                _cover(found, read._replace(lag=read.lag + at.delay), axes, scaled((rows, columns), at))
        return sum(
            most_floats(read.channels, down.stop - down.start, across.stop - across.start, read.is_error)
            for read, (down, across) in found.items()
        )

    def rank(option: tuple[Pair, int]) -> tuple[int, float]:
        patch, staged = option
        unmet = sum(member.asked.patch not in (None, scaled(patch, at)) for member, at, _ in parts)
        work = sum(
            ceil(prod(scaled(patch, at)) / (CHUNK * tiling.lanes)) * tiling.chunk_cost for _, at, tiling in parts
        )
        return unmet, ceil(rows / patch[0]) * ceil(columns / patch[1]) * (work + staging_cost(staged))

    if not (best := min(fitting_patches((rows, columns), _WIDTHS, floats), key=rank, default=None)):
        return None
    slices = next((member.asked.slices for member in members if member.asked.slices), None)
    block = {}
    for member, at, tiling in parts:
        found = Product(tiling.tile, tiling.block_tiles, tiling.lanes, scaled(best[0], at), 1)
        block[member.gradient] = replace(found.schedule(slices), delay=at.delay)
    return block, rank(best)[1]


def _cover(found: _Footprints, read: Read, axes: tuple[Axis, Axis], patch: Pair) -> None:
    down, across = map(footprint, axes, patch)
    known = found.get(read, (down, across))
    found[read] = down.joined(known[0]), across.joined(known[1])


def _add_bias(blocks: Sequence[_Block], bias: WeightGradient) -> None:
    """To the first block that stages its errors in whole chunks of each phase, if there is one."""
    (errors,), (down, across) = reads_of(bias, 0, bias.channels, 1), bias.window.axes
    for block in blocks:
        for gradient, chosen in block.items():
            read = chosen.reads(gradient)[0]
            if read.tensor is not errors.tensor or gradient.channels != bias.channels:
                continue
            rows, columns = (side * axis.ratio for side, axis in zip(chosen.patch, gradient.window.axes, strict=True))
            lanes = lanes_for(read.channels * down.ratio * across.ratio)
            if lanes and rows % down.ratio == 0 and columns % (CHUNK * across.ratio) == 0:
                block[bias] = BiasInProduct(
                    WeightTile(1, 1, (1, 1)),
                    True,
                    lanes=lanes,
                    slices=chosen.slices,
                    block_tiles=(read.channels, 1),
                    patch=(rows // down.ratio, columns // across.ratio),
                    groups=chosen.groups,
                    delay=chosen.delay,
                )
                return


def _with_copies(block: _Block, storage: Mapping[Tensor, Storage]) -> _Block:
    footprints: _Footprints = {}
    readers = defaultdict[Read, list[WeightGradient]](list)
    found = {}
    for gradient, chosen in block.items():
        found[gradient] = replace(
            chosen, reused=frozenset(read.tensor for read in chosen.reads(gradient) if read in readers)
        )
        for read, axes in zip(chosen.reads(gradient), phase_axes(gradient.window.axes), strict=False):
            _cover(footprints, read, axes, chosen.patch)
            readers[read].append(gradient)
    staged, place = [], 0
    for read, sides in footprints.items():
        reach = widest_halo(_reach(gradient, read.is_error) for gradient in readers[read])
        down, across = (Axis(side.step, offset=side.start, taps=side.stop - side.start) for side in sides)
        border, bank = 0 if read.is_error else read.tensor.border, (0, CHUNK)
        # Eight threads load 16 bytes at once. Fewer lanes span several tiles, which should start in other banks.
        chosen = min((block[gradient] for gradient in readers[read]), key=lambda chosen: chosen.lanes)
        if not read.is_error and CHUNK * chosen.lanes < WARP:
            apart = CHUNK * max(chosen.lanes // chosen.tile.depth, 1)
            bank = apart, 2 * apart
        grid, aligned = read.tensor.grid, is_aligned(storage[read.tensor])
        stage = stage_patch((down, across), (1, 1), read.channels, grid, border, reach, aligned, GRADIENT_THREADS, bank)
        staged.append(StagedTensor(read, sides, stage, place))
        place += stage.floats
    first, *others = block
    return found | {first: replace(found[first], others=tuple(others), staged=tuple(staged))}


def _reach(gradient: WeightGradient, is_error: bool) -> Halo:
    """The last four columns may reach past the grid. Their errors are zeros, and their sources must be numbers."""
    across = gradient.window.axes[1]
    if is_error:
        return (0, 0), (0, CHUNK * across.ratio)
    (above, below), (left, right) = gradient.window.reach(gradient.grid)
    return (above, below), (left, right + (CHUNK - 1) * across.stride)
