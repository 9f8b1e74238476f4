"""How CUDA sums a weight gradient over the cells, steps and examples of a segment."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import ceil, prod
from typing import NamedTuple

from napc.ir.program import WeightGradient
from napc.ir.window import Axis, Tensor, Window
from napc.schedule.analysis import Analysis
from napc.schedule.cuda import machine
from napc.schedule.cuda.machine import CHUNK, GRADIENT_THREADS, WARP
from napc.schedule.cuda.staging import Stage, sources_along
from napc.schedule.layout import Settings
from napc.schedule.schedule import GradientSchedule, phase_shape
from napc.schedule.tile_costs import WindowShape, choose_weight_tile, shape_of
from napc.schedule.tiles import MOST_UNROLLED_TAPS, WeightTile, divisors, floor_power_of_two, weight_tile
from napc.spec.network import Pair

# In multiply-adds: a 16-byte load from shared memory, a pass of the inner loop, and starting a patch.
_LOAD, _LOOP_PASS, _PATCH = 8, 16, 200
# And staging a float. An H100 makes 40 in the time that its memory takes for one; other blocks hide about half of that.
_STAGED_FLOAT = 20
_MOST_ROWS = 8  # of cells that share their loads
_PADDING = 32  # floats, the most that spreading channels over the banks adds to each


class Footprint(NamedTuple):
    """The cells of a tensor that a patch needs, along one axis."""

    step: int  # from one patch to the next
    start: int
    stop: int

    def joined(self, other: Footprint) -> Footprint:
        return Footprint(self.step, min(self.start, other.start), max(self.stop, other.stop))


class StagedTensor(NamedTuple):
    read: Read
    footprint: tuple[Footprint, Footprint]
    stage: Stage
    place: int  # in shared memory


class Read(NamedTuple):
    """Products that have an equal one share its copy."""

    tensor: Tensor
    lag: int  # behind the block's step
    first: int  # channel, in the first group of blocks
    channels: int
    is_error: bool


@dataclass(frozen=True, kw_only=True)
class StagedGradient(GradientSchedule):
    """A matrix product. A block stages the errors and sources of a patch, and `lanes` of its threads go over the
    patch for each tile of weights, four columns at a time. Each block has one slice of the partial sums.

    A block may sum several products, one after another from the same copies. The first one's function does all."""

    block_tiles: Pair  # of channels and of source channels; a block has all taps and phases of those
    patch: Pair  # rows and columns, in cells of one phase
    groups: int  # of blocks, which cover different weights
    block_group: int = 0  # the same for all products that share their blocks; 0 for one that has its own
    delay: int = 0  # steps behind its block's, at which it needs the same sources as the others
    reused: frozenset[Tensor] = frozenset()  # what an earlier product of the block has staged
    # Of the first in a block alone:
    others: tuple[WeightGradient, ...] = ()  # their partial sums follow its own
    staged: tuple[StagedTensor, ...] = ()

    @property
    def blocks(self) -> int:
        return self.groups * self.slices

    @property
    def staged_floats(self) -> int:
        """At the end, warps that share a tile add up their sums in the same memory."""
        exchanged = GRADIENT_THREADS // WARP * machine.GRADIENT_CORE.registers
        return max(sum(each.stage.floats for each in self.staged), exchanged)

    @property
    def settings(self) -> Settings:
        found = Product(self.tile, self.block_tiles, self.lanes, self.patch, self.groups)
        return replace(found.settings, slices=self.slices, block_group=self.block_group)

    def structure(self, number: Callable[[Tensor], int]) -> Hashable:
        """With numbers in place of the tensors, and without the other gradients."""
        staged = ((number(each.read.tensor), *each.read[1:], *each[1:]) for each in self.staged)
        return replace(self, block_group=0, reused=frozenset(), others=(), staged=()), *staged

    def reads(self, gradient: WeightGradient) -> list[Read]:
        channels, depth = self.block_tiles[0] * self.tile.channels, self.block_tiles[1] * self.tile.depth
        return reads_of(gradient, self.delay, channels, depth)

    def __str__(self) -> str:
        text = f"registers {self.tile}, each for {self.lanes} threads"
        if not self.staged:
            return f"{text}; in the blocks of the one before it"
        text += f"; {self.blocks} blocks in {self.groups} groups"
        if self.others:
            text += f", which also sum the next {len(self.others)}"
        stages = (f"{'errors' if each.read.is_error else 'sources'} {each.stage}" for each in self.staged)
        return f"{text}; {', '.join(stages)}"


@dataclass(frozen=True, kw_only=True)
class BiasInProduct(StagedGradient):
    """The blocks of a matrix product with the same errors sum it, so it has no choices of its own."""

    @property
    def settings(self) -> Settings:
        return Settings(staged=True)


class Product(NamedTuple):
    tile: WeightTile
    block_tiles: Pair
    lanes: int
    patch: Pair
    groups: int

    @property
    def settings(self) -> Settings:
        registers = self.tile.channels, self.tile.depth, *self.tile.taps
        return Settings(registers, staged=True, split=self.lanes, block_tiles=self.block_tiles, patch=self.patch)

    def schedule(self, slices: int | None) -> StagedGradient:
        return StagedGradient(
            self.tile,
            True,
            lanes=self.lanes,
            slices=slices or ceil(machine.GRADIENT_SLICES[WARP] / self.groups),
            block_tiles=self.block_tiles,
            patch=self.patch,
            groups=self.groups,
        )


def schedule_gradient(analysis: Analysis, gradient: WeightGradient, asked: Settings) -> GradientSchedule:
    """In blocks of its own. A staged one gets its copies from `join_gradients`."""
    rows, columns = map(analysis.usual, phase_shape(gradient))
    window, cells = shape_of(gradient.window), rows * columns
    has_many_cells = cells >= WARP // 2
    may_stage = (has_many_cells if asked.staged is None else asked.staged) and _is_product(gradient)
    if may_stage and (found := cheapest_product(window, (rows, columns), asked)):
        return found[0].schedule(asked.slices)
    # A warp sums a tile of weights over a slice of all cells; where cells are few, a thread does.
    if has_many_cells if asked.split is None else asked.split > 1:
        rows = min(asked.rows_at_once or next((rows for rows in (4, 2) if cells >= 2 * WARP * rows), 1), _MOST_ROWS)
        lanes, tile = WARP, choose_weight_tile(window, machine.GRADIENT_CORE, rows)
    else:
        lanes, tile = 1, choose_weight_tile(window, machine.CORE, taps=False)
    if asked.registers:
        tile = weight_tile(gradient.window, asked.registers, tile.rows)
    slices = asked.slices or machine.GRADIENT_WORKERS // (tile.count(gradient.window) * lanes)
    return GradientSchedule(tile, True, lanes=lanes, slices=min(max(slices, 1), machine.GRADIENT_SLICES[lanes]))


def can_be_staged(gradient: WeightGradient) -> bool:
    window, error = gradient.window, gradient.error
    slides = all(0 < axis.taps <= MOST_UNROLLED_TAPS and axis.stride and not axis.shift for axis in window.axes)
    is_stored = isinstance(error, Window) and error.is_aligned and not error.lag
    return slides and is_stored and window.span is None


def _is_product(gradient: WeightGradient) -> bool:
    return can_be_staged(gradient) and gradient.window.source is not None


def reads_of(gradient: WeightGradient, delay: int, channels: int, depth: int) -> list[Read]:
    """Its errors, and then its sources if it has any."""
    error, window = gradient.error, gradient.window
    assert isinstance(error, Window) and error.source
    errors = Read(error.source, delay, 0, channels, True)
    return [errors, Read(window.source, delay + window.lag, window.first, depth, False)] if window.source else [errors]


def phase_axes(axes: tuple[Axis, Axis]) -> tuple[tuple[Axis, Axis], tuple[Axis, Axis]]:
    """From the cells of one phase: to the errors of all phases, and to the sources."""
    down, across = (Axis(axis.ratio, taps=axis.ratio) for axis in axes)
    rows, columns = (Axis(axis.stride, offset=axis.offset, taps=axis.taps, dilation=axis.dilation) for axis in axes)
    return (down, across), (rows, columns)


def footprint(axis: Axis, cells: int) -> Footprint:
    return Footprint(axis.stride * cells, axis.offset, axis.offset + sources_along(axis, cells))


def most_floats(channels: int, rows: int, columns: int, is_error: bool) -> int:
    """Of a copy, however it is aligned and padded."""
    return channels * (rows * columns if is_error else rows * (columns + 2 * CHUNK) + _PADDING)


def staging_cost(floats: int) -> float:
    """For each thread of a block that stages a patch."""
    return floats * _STAGED_FLOAT / GRADIENT_THREADS + _PATCH


def lanes_for(tiles: int) -> int:
    """The threads for each of a block's tiles: a power of two, or 0 if there are too few."""
    return floor_power_of_two(GRADIENT_THREADS // tiles)


@lru_cache(1024)
def cheapest_product(window: WindowShape, size: Pair, asked: Settings) -> tuple[Product, float] | None:
    """Of those that are most like the layout's, with its cost; None if no patch fits into shared memory."""
    is_free = not asked.given

    def rank(option: tuple[Product, float]) -> tuple[int, float]:
        return 0 if is_free else asked.unmet(option[0].settings), option[1]

    return min(_products(window, size), key=rank, default=None)


def weight_tiles(window: WindowShape) -> Iterator[tuple[WeightTile, int, int]]:
    """Each with the cost of four cells, and with how many of it cover the taps and phases."""
    (down, across), most = window.axes, machine.GRADIENT_CORE.channels
    for k, c, v in product(divisors(window.channels, most), divisors(window.depth, most), divisors(down.taps, most)):
        tile = WeightTile(k, c, (v, across.taps))
        if tile.size <= machine.GRADIENT_CORE.registers:
            loads = k * across.ratio + c * v * ceil((across.stride * (CHUNK - 1) + across.span + 1) / CHUNK)
            yield tile, CHUNK * tile.size + _LOAD * loads + _LOOP_PASS, down.ratio * across.ratio * down.taps // v


def _products(window: WindowShape, size: Pair) -> Iterator[tuple[Product, float]]:
    """Each way to do it, with its cost for one step of one example."""
    for tile, chunk_cost, each in weight_tiles(window):
        tiles = window.channels // tile.channels, window.depth // tile.depth
        for tiles_k, tiles_c in product(*(divisors(count, GRADIENT_THREADS // each) for count in tiles)):
            if not (lanes := lanes_for(tiles_k * tiles_c * each)):
                continue
            groups = prod(tiles) // (tiles_k * tiles_c)
            for patch, floats in _patches(window.axes, size, tiles_k * tile.channels, tiles_c * tile.depth):
                count = ceil(size[0] / patch[0]) * ceil(size[1] / patch[1])
                work = ceil(prod(patch) / (CHUNK * lanes)) * chunk_cost + staging_cost(floats)
                yield Product(tile, (tiles_k, tiles_c), lanes, patch, groups), groups * count * work


@lru_cache(4096)
def _patches(axes: tuple[Axis, Axis], size: Pair, channels: int, depth: int) -> list[tuple[Pair, int]]:
    to_errors, to_sources = phase_axes(axes)

    def floats(*patch: int) -> int:
        errors, sources = ([*map(sources_along, each, patch)] for each in (to_errors, to_sources))
        return most_floats(channels, errors[0], errors[1], True) + most_floats(depth, sources[0], sources[1], False)

    return fitting_patches(size, (WARP // 2, WARP, 2 * WARP), floats)


def fitting_patches(size: Pair, widths: Iterable[int], floats: Callable[[int, int], int]) -> list[tuple[Pair, int]]:
    """For a few widths at most, the highest patch that fits, with its floats. Patches cover the grid evenly."""
    found = []
    for columns in sorted({ceil(size[1] / ceil(size[1] / most) / CHUNK) * CHUNK for most in widths}):
        if (first := floats(1, columns)) <= machine.GRADIENT_STAGE_FLOATS:
            most_rows = 1 + (machine.GRADIENT_STAGE_FLOATS - first) // (floats(2, columns) - first)
            rows = ceil(size[0] / ceil(size[0] / most_rows))
            found.append(((rows, columns), floats(rows, columns)))
    return found
