"""How CUDA sums a weight gradient over the cells, steps and examples of a segment."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import ceil, prod
from typing import NamedTuple

from napc.ir.program import Operation, WeightGradient
from napc.ir.window import SAME, Axis, Tensor, Window
from napc.schedule import gpu_machine as machine
from napc.schedule.analysis import Analysis
from napc.schedule.gpu_machine import CHUNK, GRADIENT_THREADS, WARP
from napc.schedule.layout import Settings
from napc.schedule.schedule import GradientSchedule, phase_shape
from napc.schedule.staging import Stage, is_aligned, sources_along, stage_patch
from napc.schedule.storage import Storage
from napc.schedule.tile_costs import WindowShape, choose_weight_tile, shape_of
from napc.schedule.tiles import MOST_UNROLLED_TAPS, WeightTile, weight_tile
from napc.spec.network import Pair

# In multiply-adds: a 16-byte load from shared memory, a turn of the inner loop, staging a float, and starting a patch.
_LOAD, _TURN, _STAGED_FLOAT, _PATCH = 8, 16, 4, 200
_MOST_ROWS = 8  # of cells that share their loads
_PADDING = 32  # floats, the most that spreading channels over the banks adds to each


@dataclass(frozen=True, kw_only=True)
class StagedGradient(GradientSchedule):
    """A matrix product. A block stages the errors and sources of a patch, and `lanes` of its threads go over the
    patch for each tile of weights, four columns at a time."""

    block_tiles: Pair  # of channels and of source channels; a block has all taps and phases of those
    patch: Pair  # rows and columns, in cells of one phase
    errors: Stage
    sources: Stage
    groups: int  # of blocks, which cover different weights
    bias_lanes: int = 0  # threads that add up each channel of the staged errors, if it also sums a bias's gradient

    @property
    def warps(self) -> int:
        """That share a tile, each with partial sums of its own."""
        return ceil(self.lanes / WARP)

    @property
    def blocks(self) -> int:
        return self.groups * self.slices // self.warps

    @property
    def staged_floats(self) -> int:
        return self.errors.floats + self.sources.floats

    @property
    def settings(self) -> Settings:
        found = _Product(self.tile, self.block_tiles, self.lanes, self.patch, self.groups)
        return replace(found.settings, slices=self.slices)

    def __str__(self) -> str:
        shared = f"registers {self.tile}, each for {self.lanes} threads; {self.blocks} blocks in {self.groups} groups"
        return f"{shared}; errors {self.errors}, sources {self.sources}"


@dataclass(frozen=True)
class BiasInProduct(GradientSchedule):
    """The blocks of a matrix product with the same errors sum it. Its partial sums follow that one's."""

    @property
    def settings(self) -> Settings:
        return Settings()

    def __str__(self) -> str:
        return f"from the errors that the product before it stages; {self.slices} slices"


class _Product(NamedTuple):
    tile: WeightTile
    block_tiles: Pair
    lanes: int
    patch: Pair
    groups: int

    @property
    def settings(self) -> Settings:
        registers = self.tile.channels, self.tile.depth, *self.tile.taps
        return Settings(registers, staged=True, split=self.lanes, block_tiles=self.block_tiles, patch=self.patch)


def schedule_gradient(
    analysis: Analysis, gradient: WeightGradient, own: Settings, storage: Mapping[Tensor, Storage]
) -> GradientSchedule:
    rows, columns = map(analysis.usual, phase_shape(gradient))
    window, cells = shape_of(gradient.window), rows * columns
    has_many_cells = cells >= WARP // 2
    may_stage = (has_many_cells if own.staged is None else own.staged) and _is_matrix_product(gradient)
    if may_stage and (found := _cheapest(window, (rows, columns), own)):
        return _staged(gradient, found, own, storage)
    # A warp sums a tile of weights over a slice of all cells; where cells are few, a thread does.
    if has_many_cells if own.split is None else own.split > 1:
        rows = min(own.rows_at_once or next((rows for rows in (4, 2) if cells >= 2 * WARP * rows), 1), _MOST_ROWS)
        lanes, tile = WARP, choose_weight_tile(window, machine.GRADIENT_CORE, rows)
    else:
        lanes, tile = 1, choose_weight_tile(window, machine.CORE, taps=False)
    if own.registers:
        tile = weight_tile(gradient.window, own.registers, tile.rows)
    slices = own.slices or machine.GRADIENT_WORKERS // (tile.count(gradient.window) * lanes)
    return GradientSchedule(tile, True, lanes=lanes, slices=min(max(slices, 1), machine.GRADIENT_SLICES[lanes]))


def join_biases(
    gradients: Mapping[WeightGradient, GradientSchedule], asked: Mapping[Operation, Settings]
) -> tuple[dict[WeightGradient, GradientSchedule], list[tuple[WeightGradient, WeightGradient]]]:
    """The schedules with each bias behind a staged product that has its errors, if there is one; and those pairs."""
    biases = {
        (gradient.error, gradient.active): gradient
        for gradient, own in gradients.items()
        if own.deferred and _is_bias(gradient.window) and not asked[gradient].given
    }
    pairs: dict[WeightGradient, WeightGradient] = {}
    for gradient, own in gradients.items():
        has_room = isinstance(own, StagedGradient) and own.errors.channels <= GRADIENT_THREADS
        if has_room and (bias := biases.pop((gradient.error, gradient.active), None)):
            pairs[gradient] = bias
    joined: dict[WeightGradient, GradientSchedule] = {}
    for gradient, own in gradients.items():
        if gradient in pairs and isinstance(own, StagedGradient):
            lanes = 1 << (GRADIENT_THREADS // own.errors.channels).bit_length() - 1
            slices = own.slices // own.warps * ceil(lanes / WARP)
            joined[gradient] = replace(own, bias_lanes=lanes)
            joined[pairs[gradient]] = BiasInProduct(WeightTile(1, 1, (1, 1)), True, lanes=lanes, slices=slices)
        elif gradient not in pairs.values():
            joined[gradient] = own
    return joined, list(pairs.items())


def _is_bias(window: Window) -> bool:
    return window.source is None and window.span is None and window.axes == (SAME, SAME)


def _is_matrix_product(gradient: WeightGradient) -> bool:
    window, error = gradient.window, gradient.error
    slides = all(0 < axis.taps <= MOST_UNROLLED_TAPS and axis.stride and not axis.shift for axis in window.axes)
    is_stored = isinstance(error, Window) and error.is_aligned and not error.lag
    return slides and is_stored and window.source is not None and window.span is None


def phase_axes(axes: tuple[Axis, Axis]) -> tuple[tuple[Axis, Axis], tuple[Axis, Axis]]:
    """From the cells of one phase: to the errors of all phases, and to the sources."""
    down, across = (Axis(axis.ratio, taps=axis.ratio) for axis in axes)
    rows, columns = (Axis(axis.stride, offset=axis.offset, taps=axis.taps, dilation=axis.dilation) for axis in axes)
    return (down, across), (rows, columns)


def _staged(
    gradient: WeightGradient, found: _Product, own: Settings, storage: Mapping[Tensor, Storage]
) -> StagedGradient:
    (tile, block_tiles, lanes, patch, groups), window = found, gradient.window
    assert isinstance(gradient.error, Window) and gradient.error.source and window.source
    error, source, (to_errors, to_sources) = gradient.error.source, window.source, phase_axes(window.axes)
    # The last four columns may reach past the grid. Their errors are zeros, and their sources must be numbers.
    vertical, (left, right) = window.reach(gradient.grid)
    of_errors = (0, 0), (0, CHUNK * window.axes[1].ratio)
    of_sources = vertical, (left, right + (CHUNK - 1) * window.axes[1].stride)
    channels, depth = block_tiles[0] * tile.channels, block_tiles[1] * tile.depth
    # Eight threads load 16 bytes at once. With fewer lanes they span several tiles, which should start in other banks.
    apart = CHUNK * max(lanes // tile.depth, 1)
    bank = (apart, 2 * apart) if CHUNK * lanes < WARP else (0, CHUNK)
    errors = stage_patch(
        to_errors, patch, channels, error.grid, 0, of_errors, is_aligned(storage[error]), GRADIENT_THREADS
    )
    aligned = is_aligned(storage[source])
    sources = stage_patch(
        to_sources, patch, depth, source.grid, source.border, of_sources, aligned, GRADIENT_THREADS, bank
    )
    warps = ceil(lanes / WARP)
    slices = ceil((own.slices or machine.GRADIENT_SLICES[WARP] / groups) / warps) * warps
    return StagedGradient(
        tile,
        True,
        lanes=lanes,
        slices=slices,
        block_tiles=block_tiles,
        patch=patch,
        errors=errors,
        sources=sources,
        groups=groups,
    )


def _divisors(number: int, most: int) -> list[int]:
    return [d for d in range(1, min(number, most) + 1) if number % d == 0]


@lru_cache(1024)
def _cheapest(window: WindowShape, size: Pair, own: Settings) -> _Product | None:
    """Of those that are most like the layout's; None if not even a small patch fits into shared memory."""
    is_free = not own.given
    costs = {found: (0 if is_free else own.unmet(found.settings), cost) for found, cost in _products(window, size)}
    return min(costs, key=costs.__getitem__, default=None)


def _products(window: WindowShape, size: Pair) -> Iterator[tuple[_Product, float]]:
    """Each way to do it, with its cost for one step of one example."""
    (down, across), most = window.axes, machine.GRADIENT_CORE.channels
    for k, c, v in product(_divisors(window.channels, most), _divisors(window.depth, most), _divisors(down.taps, most)):
        tile = WeightTile(k, c, (v, across.taps))
        if tile.size > machine.GRADIENT_CORE.registers:
            continue
        loads = k * across.ratio + c * v * ceil((across.stride * (CHUNK - 1) + across.span + 1) / CHUNK)
        turn = CHUNK * tile.size + _LOAD * loads + _TURN
        each = down.ratio * across.ratio * down.taps // v
        tiles = window.channels // k, window.depth // c
        for own_k, own_c in product(*(_divisors(count, GRADIENT_THREADS // each) for count in tiles)):
            if not (room := GRADIENT_THREADS // (own_k * own_c * each)):
                continue
            lanes, groups = min(1 << room.bit_length() - 1, 2 * WARP), prod(tiles) // (own_k * own_c)
            for patch, floats in _patches(window.axes, size, own_k * k, own_c * c):
                count = ceil(size[0] / patch[0]) * ceil(size[1] / patch[1])
                work = ceil(prod(patch) / (CHUNK * lanes)) * turn + floats * _STAGED_FLOAT / GRADIENT_THREADS + _PATCH
                yield _Product(tile, (own_k, own_c), lanes, patch, groups), groups * count * work


@lru_cache(4096)
def _patches(axes: tuple[Axis, Axis], size: Pair, channels: int, depth: int) -> list[tuple[Pair, int]]:
    """For a few widths, the highest patch that fits, with its floats at most. Patches cover the grid evenly."""
    to_errors, to_sources = phase_axes(axes)

    def floats(*patch: int) -> int:
        rows, columns = map(sources_along, to_sources, patch)
        errors = prod(map(sources_along, to_errors, patch))
        return channels * errors + depth * (rows * (columns + 2 * CHUNK) + _PADDING)

    found = []
    for columns in {ceil(size[1] / ceil(size[1] / most) / CHUNK) * CHUNK for most in (WARP // 2, WARP, 2 * WARP)}:
        first, more = floats(1, columns), floats(2, columns) - floats(1, columns)
        if first <= machine.GRADIENT_STAGE_FLOATS:
            rows = ceil(size[0] / ceil(size[0] / (1 + (machine.GRADIENT_STAGE_FLOATS - first) // more)))
            found.append(((rows, columns), floats(rows, columns)))
    return found
