"""Chooses register tiles, from a rough count of what each costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import ceil, gcd, inf, prod

from napc.ir.program import WeightGradient
from napc.ir.window import Axis, Window
from napc.spec.network import Pair

MOST_UNROLLED_TAPS = 9  # along one axis
MOST_LITERALS = 128  # fixed weights that are written into the code, where zeros vanish


@dataclass(frozen=True)
class Machine:
    """What a target tells the cost model. Costs are in multiply-adds."""

    registers: int  # for accumulators and operands
    channels: int  # the most in a tile
    shapes: tuple[Pair, ...]  # rows and columns of cells that a tile may have
    step: int = 1  # columns in one register
    load: float = 1.0  # the cost of loading one source value
    weight: float = 1.0  # and one weight
    weights_at_once: int = 1  # the most of a tile's channels whose weights one load brings
    intensity: float = 0  # products for each source load, below which loads are the limit whatever else runs
    address: float = 0.0  # and of finding a source cell, for all its channels
    overlap: bool = True  # whether loads issue beside the arithmetic
    latency: int = 8  # independent sums that keep the multipliers busy
    workers: int = 1  # tiles in progress at once, below which time does not fall
    splits: tuple[int, ...] = (1,)
    in_flight: float = inf  # source loads in unrolled code; a GPU's compiler starts them all, at a register each


@dataclass(frozen=True)
class Tile:
    """The sums that one worker keeps in registers."""

    channels: int = 1
    rows: int = 1
    columns: int = 1
    unroll: bool = True  # taps are unrolled along the tile's axes, so that neighbours share their loads
    split: int = 1  # threads that share each sum
    chains: int = 1  # copies of each sum that take turns, so that a product need not wait for the one before
    interleaved: Tile | None = None  # the registers, if each holds several channels of so many times fewer columns

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    def element(self, array: str, *indices: object) -> str:
        """By channel, row and column, of which those that the tile has only one of are left out."""
        sides = self.channels, self.rows, self.columns
        return array + "".join(f"[{i}]" for i, side in zip(indices, sides, strict=True) if side > 1)

    def unrolls(self, window: Window) -> tuple[bool, bool]:
        rows, columns = (
            self.unroll and side > 1 and 0 < axis.taps <= MOST_UNROLLED_TAPS
            for side, axis in zip((self.rows, self.columns), window.axes, strict=True)
        )
        return rows, columns

    def __str__(self) -> str:
        if self.interleaved:
            return f"{self.interleaved}, each of {self.channels // self.interleaved.channels} channels"
        split = f", each split over {self.split} threads" if self.split > 1 else ""
        return f"{self.channels} x {self.rows} x {self.columns} sums{split}"


def fit(tile: Tile, sums: int, machine: Machine) -> Tile | None:
    """The tile, unrolled if there are registers for that, or None if it has too few anyway."""
    spare = machine.registers - sums * tile.channels * tile.cells - 1
    return replace(tile, unroll=spare >= tile.cells) if spare >= min(tile.channels, tile.cells) else None


def choose_tile(windows: Sequence[Window], sums: int, channels: int, size: Pair, machine: Machine) -> Tile:
    """The cheapest tile for an update of `channels` by `size` that has `sums` accumulators for each value."""
    if not windows:
        return Tile()

    def rank(tile: Tile) -> tuple[float, float]:
        excess = max(0, *(_stencil_loads(window, tile) - machine.in_flight for window in windows))
        return excess, _tile_cost(tile, windows, sums, channels, size, machine)

    widths = {ceil(channels / parts) for parts in range(1, channels + 1)}
    options = product(sorted(k for k in widths if k <= machine.channels), machine.shapes, machine.splits)
    tiles = (fit(Tile(k, y, x, split=split), sums, machine) for k, (y, x), split in options)
    return min((tile for tile in tiles if tile), key=rank, default=Tile(unroll=False))


def interleave(plain: Tile, windows: Sequence[Window], channels: int, size: Pair, machine: Machine) -> Tile:
    """A tile of whole rows whose registers hold several channels each, if that is cheaper than `plain`.

    It is where rows leave much of their last register empty. The sums are sorted back into one channel a register
    before they are finished, so nothing else knows of it.
    """
    if not windows or any(window.span for window in windows):  # the channels of a register share their sources
        return plain
    costs = {plain: _tile_cost(plain, windows, 1, channels, size, machine)}
    for abreast in (2**n for n in range(1, machine.step.bit_length())):
        step, groups = machine.step // abreast, ceil(channels / abreast)
        shapes = tuple((rows, ceil(size[1] / step)) for rows, _ in machine.shapes)
        if shapes[0][1] > machine.registers - 2:
            break
        # A source that spans several columns takes a shuffle.
        load = machine.load + 1 if step > 1 else 1
        narrow = replace(machine, step=step, shapes=shapes, channels=machine.channels // abreast, load=load, latency=1)
        inner = choose_tile(windows, 1, groups, size, narrow)
        inner = replace(inner, chains=max(machine.latency // (inner.channels * inner.cells), 1))
        tile = Tile(inner.channels * abreast, inner.rows, ceil(size[1] / machine.step), interleaved=inner)
        sorting = channels * size[0] * (inner.columns + 4 * tile.columns)
        costs[tile] = _tile_cost(inner, windows, 1, groups, size, narrow) + sorting
    return min(costs, key=costs.__getitem__)


def _tile_cost(tile: Tile, windows: Sequence[Window], sums: int, channels: int, size: Pair, machine: Machine) -> float:
    rows, columns = size[0], ceil(size[1] / machine.step)
    count = ceil(channels / tile.channels) * ceil(rows / tile.rows) * ceil(columns / tile.columns)
    each = sum(_window_cost(window, tile, (rows, columns), machine) for window in windows)
    finish = tile.channels * tile.cells * (4 + 2 * sums * (tile.split - 1).bit_length())
    return max(count * tile.split / machine.workers, 1) * (each + finish + 24)


def _stencil_loads(window: Window, tile: Tile) -> int:
    """Of a window whose weights are written into the code, so that all its taps are unrolled."""
    if window.weights.learned or tile.split > 1 or window.weights.array[:, :, 0].size > MOST_LITERALS:
        return 0
    sides = zip(window.axes, (tile.rows, tile.columns), strict=True)
    cells = prod((side - 1) * axis.stride // axis.ratio + axis.taps for axis, side in sides)
    return cells * window.depth * (tile.channels if window.span else 1)


def _window_cost(window: Window, tile: Tile, size: Pair, machine: Machine) -> float:
    taps, sources, phases = 1, 1.0, 1
    sides = tile.rows, tile.columns
    for dimension, (axis, side, unrolled) in enumerate(zip(window.axes, sides, tile.unrolls(window), strict=True)):
        along = axis.taps or 64
        in_lanes = dimension == 1 and machine.step > 1
        regular = side % axis.ratio == 0 or side >= size[dimension]
        taps *= along
        if in_lanes:
            sources *= side * along * max(axis.stride, 1)
        else:
            distinct = ceil(side / axis.ratio) if regular else side
            sources *= min((distinct - 1) * axis.stride + along, distinct * along) if unrolled else distinct * along
            phases *= min(axis.ratio, side) if regular else side
    work = max(tile.channels * tile.cells, machine.latency) * taps
    sources *= tile.channels if window.span else 1
    weights = tile.channels * taps * phases if window.weights.learned or window.channels > 1 else 0
    loads = sources * machine.load + weights * machine.weight / gcd(tile.channels, machine.weights_at_once)
    loads += 4 * max(sources * machine.intensity - work, 0)
    each = max(work, loads) + 0.15 * loads if machine.overlap else work + loads
    if tile.split > 1 and size[1] == 1:
        return ceil(window.products / tile.split) * (each / taps + 8)
    return ceil(window.depth / tile.split) * each


@dataclass(frozen=True)
class WeightTile:
    """The weights whose gradients one worker keeps in registers."""

    channels: int
    depth: int
    taps: Pair
    rows: int = 1  # of cells taken together, which share their loads

    @property
    def size(self) -> int:
        return self.channels * self.depth * prod(self.taps)

    def __str__(self) -> str:
        return f"{self.channels} x {self.depth} x {self.taps[0]} x {self.taps[1]} weights"


def choose_weight_tile(correlation: WeightGradient, machine: Machine, rows: int = 1, taps: bool = True) -> WeightTile:
    """The tile with the fewest loads for each product. Without `taps`, neighbouring workers take them."""
    window = correlation.window

    def divisors(number: int) -> list[int]:
        return [d for d in range(1, min(number, machine.registers) + 1) if number % d == 0]

    def tap_options(axis: Axis) -> list[int]:
        return divisors(axis.taps) if taps else [1]

    def cost(tile: WeightTile) -> float:
        reused = min((rows - 1) * window.axes[0].stride + tile.taps[0], rows * tile.taps[0]) / rows
        sources = reused * tile.taps[1] * (tile.depth * machine.load + machine.address) if window.source else 0
        loads, work = (
            sources + tile.channels * (1 if machine.overlap else machine.load),
            max(tile.size, machine.latency),
        )
        each = max(work, loads) + 0.15 * loads if machine.overlap else work + loads
        return ceil(window.channels / tile.channels) * (each + 2) * tile.channels / tile.size

    def fits(tile: WeightTile) -> bool:
        loads = tile.depth * (rows - 1 + tile.taps[0]) * tile.taps[1]
        return tile.size == 1 or (
            tile.size + tile.channels * rows + 2 <= machine.registers and loads <= machine.in_flight
        )

    widths = [1] if window.span else range(1, min(window.channels, machine.channels) + 1)
    options = product(widths, divisors(window.depth), *map(tap_options, window.axes))
    tiles = (WeightTile(k, c, (v, u), rows) for k, c, v, u in options)
    return min(filter(fits, tiles), key=cost)
