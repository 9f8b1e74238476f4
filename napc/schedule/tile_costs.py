"""Chooses register tiles, from a rough count of what each costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import ceil, gcd, inf, prod
from typing import NamedTuple

from napc.ir.window import LONG_AXIS, Axis, Window
from napc.schedule.tiles import MOST_LITERALS, MOST_UNROLLED_TAPS, Tile, WeightTile, divisors, fit
from napc.spec.network import Pair

# Instructions, counted in the generated loops of both targets.
_FINISH = 4  # for each sum: clearing it, its transfer function and its store
_SHUFFLE_ADD = 2  # for each halving of the threads that share a sum
_TILE_SETUP = 24  # pointers and loop counters
_SPLIT_TAP = 8  # finding a tap of a split sum from its number
_SORT = 4  # shuffles that bring one channel of interleaved sums into a register
_CELL_STEP = 2  # a weight gradient's step to its next cell

_OPERAND_REGISTERS = 2  # that sources and weights pass through, beside a tile's sums


@dataclass(frozen=True)
class Core:
    """What a machine tells the cost model. Costs are in multiply-adds."""

    registers: int  # for accumulators and operands
    channels: int  # the most in a tile
    shapes: tuple[Pair, ...]  # rows and columns of cells that a tile may have
    load: float  # the cost of loading one source value
    weight: float  # and one weight
    latency: int  # independent sums that keep the multipliers busy
    load_beside_work: float | None  # where loads issue beside the arithmetic, the share of their cost that remains
    vector_columns: int = 1  # columns in one register
    weights_at_once: int = 1  # the most of a tile's channels whose weights one load brings
    intensity: float = 0  # products for each source load, below which loads are the limit whatever else runs
    address: float = 0.0  # the cost of finding a source cell, for all its channels
    workers: int = 1  # tiles in progress at once, below which time does not fall
    splits: tuple[int, ...] = (1,)
    in_flight: float = inf  # source loads in unrolled code; a GPU's compiler starts them all, at a register each

    def time(self, work: float, loads: float) -> float:
        return work + loads if self.load_beside_work is None else max(work, loads) + self.load_beside_work * loads


class WindowShape(NamedTuple):
    """All of a window that its cost depends on."""

    axes: tuple[Axis, Axis]
    channels: int
    depth: int
    channelwise: bool
    learned: bool
    has_source: bool


def shape_of(window: Window) -> WindowShape:
    down, across = (replace(axis, offset=0, shift=0) for axis in window.axes)
    kind = window.span is not None, window.weights.learned, window.source is not None
    return WindowShape((down, across), window.channels, window.depth, *kind)


@lru_cache(1024)
def choose_tile(windows: tuple[WindowShape, ...], sums: int, channels: int, size: Pair, core: Core) -> Tile:
    """The cheapest tile for an update of `channels` by `size` that has `sums` accumulators for each value."""
    if not windows:
        return Tile()

    def rank(tile: Tile) -> tuple[float, float]:
        return excess_loads(tile, windows, core), tile_cost(tile, windows, sums, channels, size, core)

    return min(candidate_tiles(sums, channels, core), key=rank, default=Tile(unroll=False))


def candidate_tiles(sums: int, channels: int, core: Core) -> list[Tile]:
    widths = {ceil(channels / parts) for parts in range(1, channels + 1)}
    options = product(sorted(k for k in widths if k <= core.channels), core.shapes, core.splits)
    tiles = (fit(Tile(k, y, x, split=split), sums, core.registers) for k, (y, x), split in options)
    return [tile for tile in tiles if tile]


def excess_loads(tile: Tile, windows: Sequence[WindowShape], core: Core) -> float:
    """By how many the loads of its unrolled code exceed those that may be in flight."""
    return max(0, *(_stencil_loads(window, tile) - core.in_flight for window in windows))


def interleave(plain: Tile, windows: tuple[WindowShape, ...], channels: int, size: Pair, core: Core) -> Tile:
    """A tile of whole rows whose registers hold several channels each, if that is cheaper than `plain`.

    It is where rows leave much of their last register empty. The sums are sorted back into one channel a register
    before they are finished, so nothing else knows of it.
    """
    options = (
        interleaved_tile(2**n, windows, channels, size, core) for n in range(1, core.vector_columns.bit_length())
    )
    costs = {plain: tile_cost(plain, windows, 1, channels, size, core), **dict(filter(None, options))}
    return min(costs, key=costs.__getitem__)


def interleaved_tile(
    per_vector: int,
    windows: tuple[WindowShape, ...],
    channels: int,
    size: Pair,
    core: Core,
    registers: Sequence[int] | None = None,
) -> tuple[Tile, float] | None:
    """And its cost; None if a register cannot hold so many channels, or a row would take too many registers."""
    if not windows or any(window.channelwise for window in windows):  # a register's channels share their sources
        return None
    columns, groups = core.vector_columns // per_vector, ceil(channels / per_vector)
    if not columns or (across := ceil(size[1] / columns)) > core.registers - _OPERAND_REGISTERS:
        return None
    load = core.load + 1 if columns > 1 else 1  # a source that spans several columns takes a shuffle
    shapes, most = tuple((rows, across) for rows, _ in core.shapes), core.channels // per_vector
    narrow = replace(core, vector_columns=columns, shapes=shapes, channels=most, load=load, latency=1)
    if registers:
        inner = Tile(min(registers[0], groups), min(registers[1], size[0]), across)
        inner = fit(inner, 1, core.registers) or inner
    else:
        inner = choose_tile(windows, 1, groups, size, narrow)
    inner = replace(inner, chains=max(core.latency // (inner.channels * inner.cells), 1))
    tile = Tile(inner.channels * per_vector, inner.rows, ceil(size[1] / core.vector_columns), interleaved=inner)
    sorting = channels * size[0] * (inner.columns + _SORT * tile.columns)
    return tile, tile_cost(inner, windows, 1, groups, size, narrow) + sorting


def tile_cost(tile: Tile, windows: Sequence[WindowShape], sums: int, channels: int, size: Pair, core: Core) -> float:
    """Of a whole update."""
    rows, columns = size[0], ceil(size[1] / core.vector_columns)
    count = ceil(channels / tile.channels) * ceil(rows / tile.rows) * ceil(columns / tile.columns)
    each = sum(_window_cost(window, tile, (rows, columns), core) for window in windows)
    finish = tile.channels * tile.cells * (_FINISH + _SHUFFLE_ADD * sums * (tile.split - 1).bit_length())
    return max(count * tile.split / core.workers, 1) * (each + finish + _TILE_SETUP)


def _stencil_loads(window: WindowShape, tile: Tile) -> int:
    """Of a window whose weights are written into the code, so that all its taps are unrolled."""
    if window.learned or tile.split > 1 or window.depth * prod(axis.taps for axis in window.axes) > MOST_LITERALS:
        return 0
    sides = zip(window.axes, (tile.rows, tile.columns), strict=True)
    cells = prod(min((n - 1) * axis.stride // axis.ratio + axis.span, n * axis.taps) for axis, n in sides)
    return cells * window.depth * (tile.channels if window.channelwise else 1)


def _window_cost(window: WindowShape, tile: Tile, size: Pair, core: Core) -> float:
    taps, sources, phases = 1, 1.0, 1
    for dimension, (axis, side) in enumerate(zip(window.axes, (tile.rows, tile.columns), strict=True)):
        along = axis.taps or LONG_AXIS
        taps *= along
        if dimension == 1 and core.vector_columns > 1:
            sources *= side * along * max(axis.stride, 1)
            continue
        regular = side % axis.ratio == 0 or side >= size[dimension]
        distinct = ceil(side / axis.ratio) if regular else side
        if tile.unroll and 0 < axis.taps <= MOST_UNROLLED_TAPS:
            sources *= min((distinct - 1) * axis.stride + axis.span, distinct * along)
        else:
            sources *= distinct * along
        phases *= min(axis.ratio, side) if regular else side
    work = max(tile.channels * tile.cells, core.latency) * taps
    sources *= tile.channels if window.channelwise else 1
    weights = tile.channels * taps * phases if window.learned or window.channels > 1 else 0
    loads = sources * core.load + weights * core.weight / gcd(tile.channels, core.weights_at_once)
    loads += core.load * max(sources * core.intensity - work, 0)
    each = core.time(work, loads)
    if tile.split > 1 and size[1] == 1:
        return ceil(window.depth * taps / tile.split) * (each / taps + _SPLIT_TAP)
    return ceil(window.depth / tile.split) * each


@lru_cache(1024)
def choose_weight_tile(window: WindowShape, core: Core, rows: int = 1, taps: bool = True) -> WeightTile:
    """The tile with the fewest loads for each product. Without `taps`, neighbouring workers take them."""

    def tap_options(axis: Axis) -> list[int]:
        return divisors(axis.taps, core.registers) if taps else [1]

    def cost(tile: WeightTile) -> float:
        reused = min((rows - 1) * window.axes[0].stride + tile.taps[0], rows * tile.taps[0]) / rows
        sources = reused * tile.taps[1] * (tile.depth * core.load + core.address) if window.has_source else 0
        errors = tile.channels * (core.load if core.load_beside_work is None else 1)
        each = core.time(max(tile.size, core.latency), sources + errors)
        return ceil(window.channels / tile.channels) * (each + _CELL_STEP) * tile.channels / tile.size

    def fits(tile: WeightTile) -> bool:
        loads = tile.depth * (rows - 1 + tile.taps[0]) * tile.taps[1]
        registers = tile.size + tile.channels * rows + _OPERAND_REGISTERS
        return tile.size == 1 or (registers <= core.registers and loads <= core.in_flight)

    widths = [1] if window.channelwise else range(1, min(window.channels, core.channels) + 1)
    options = product(widths, divisors(window.depth, core.registers), *map(tap_options, window.axes))
    tiles = (WeightTile(k, c, (v, u), rows) for k, c, v, u in options)
    return min(filter(fits, tiles), key=cost)
