"""Fast convolution (Winograd's minimal filtering): which sums get it, and its matrices.

A square of outputs and the square of sources under it are each transformed into 6 x 6 positions. At each position
the window is then one matrix product over the channels: 36 products for 16 outputs of a 3x3 window, not 144.

With few channels those transforms cost more than they save. Transforming down the rows alone is much cheaper, as it
needs no shuffles and stays in the first cache: 6 x 3 products for 4 outputs, not 36.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, inf, isfinite

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from napc.ir.program import Program, Update, WeightGradient, When, total, when
from napc.ir.window import Axis, Grid, Tensor, Window, load
from napc.schedule.cpu import machine
from napc.schedule.sums import Sum, gather_sums
from napc.spec.algebra import Expr, rewrite
from napc.spec.network import Pair

# With 0 and infinity, and each with its negative. Their product is 1, which saves operations; of such pairs, this one
# has about the least rounding error.
POINTS = (2 / 3, 3 / 2)
SIDE = 2 * len(POINTS) + 2
POSITIONS = SIDE * SIDE
_OUTPUTS = {3: 4, 5: 2}  # along each side, by the window's taps
_DILATIONS = (1, 2)
_ROW_POINTS = {3: POINTS, 5: (1 / 2, 1, 2)}  # by the window's taps, for 4 rows of outputs
Matrices = tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]


@dataclass(frozen=True)
class Winograd:
    axis: Axis  # of the windows, down and across alike
    channels: int  # of the matrix product's register tile
    vectors: int  # of squares in that tile, which are transformed together
    error_vectors: int = 0  # in a weight gradient, the tile is `channels` sources by so many vectors of errors

    @property
    def outputs(self) -> int:
        return _OUTPUTS[self.axis.taps]

    @property
    def cells(self) -> int:
        """Along each side of a group of squares; with a dilation, so many squares interleave there."""
        return self.outputs * self.axis.dilation

    def position_stride(self, channels: int, lanes: int) -> int:
        """Of transformed squares. The spare vector takes what a narrow row's last store adds."""
        return machine.odd_lines((channels * self.vectors + 1) * lanes)

    def gradient_sizes(self, window: Window, lanes: int) -> tuple[int, int, int]:
        """Floats for one vector of squares' transposed errors; and for one position, of errors and of their totals."""
        errors = self.vectors * lanes * self.error_vectors * lanes
        totals = ceil(window.channels / lanes) * lanes * window.depth
        return (self.outputs * lanes) ** 2, machine.odd_lines(errors), machine.odd_lines(totals)

    def scratch(self, windows: Sequence[Window], lanes: int) -> int:
        """The floats that a thread needs."""
        sources = POSITIONS * self.position_stride(sum(window.depth for window in windows), lanes)
        if not self.error_vectors:
            return sources + POSITIONS * self.position_stride(self.channels, lanes)
        transposed, errors, totals = self.gradient_sizes(windows[0], lanes)
        return sources + transposed + POSITIONS * (errors + totals)

    def __str__(self) -> str:
        side, taps, vectors = self.outputs, self.axis.taps, self.error_vectors or self.vectors
        return f"Winograd F({side}x{side}, {taps}x{taps}), registers {self.channels} x {vectors} sums"


@dataclass(frozen=True)
class RowWinograd:
    axis: Axis  # of the windows, down and across alike
    channels: int  # of the register tile that sums the taps across
    together: int  # positions in that tile
    vectors: int  # of columns in it

    @property
    def points(self) -> tuple[float, ...]:
        return _ROW_POINTS[self.axis.taps]

    @property
    def positions(self) -> int:
        return 2 * len(self.points) + 2

    @property
    def outputs(self) -> int:
        return self.positions - self.axis.taps + 1

    @property
    def matrices(self) -> Matrices:
        return matrices(self.axis.taps, self.points)

    def takes(self, window: Window) -> bool:
        return _plain_axis_of(window) == self.axis

    def scratch(self, windows: Sequence[Window], lanes: int) -> int:
        """The floats that a thread needs."""
        depth = sum(window.depth for window in filter(self.takes, windows))
        channels = ceil(windows[0].channels / self.channels) * self.channels
        return self.positions * (depth * (self.vectors + 1) + channels * self.vectors) * lanes

    def __str__(self) -> str:
        return f"Winograd F({self.outputs}, {self.axis.taps}) down the rows"


@cache
def matrices(taps: int, positive: tuple[float, ...] = POINTS) -> Matrices:
    """A, G and B of y = A^T ((G g) * (B^T d)), each as [position, cell]. Positions are 0, p, -p, q, -q and infinity."""
    points = np.array([0, *(sign * point for point in positive for sign in (1, -1))])

    def powers(count: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [polynomial.polyfromroots(np.delete(points, i)) for i in range(len(points))]
    sources = np.vstack([*(np.append(row, 0) for row in others), polynomial.polyfromroots(points)])
    scales = [*(1 / polynomial.polyval(point, row) for point, row in zip(points, others, strict=True)), 1]
    return powers(len(points) + 2 - taps), np.array(scales)[:, None] * powers(taps), sources.round(12)


def _plain_axis_of(window: Window) -> Axis | None:
    """That of a learned, dense and square window with no stride, if its taps have a fast form."""
    down, across = window.axes
    if window.source is None or window.span or window.fresh or down != across or down.taps not in _OUTPUTS:
        return None
    is_finite = isinstance(window.source.border, str) or isfinite(window.source.border)
    return down if window.weights.learned and is_finite and down.stride == down.ratio == 1 else None


def _axis_of(window: Window) -> Axis | None:
    """That of a window which can be summed in squares."""
    axis = _plain_axis_of(window)
    is_centred = axis and axis.offset == -(axis.taps // 2) * axis.dilation
    return axis if axis and is_centred and axis.dilation in _DILATIONS else None


def _direct_cost(windows: Sequence[Window], size: Pair, lanes: int) -> float:
    """Like the next two, in multiply-adds, of windows that share a sum and a fast form on a layer of this size."""
    channels = max(windows[0].channels, machine.FEWEST_CHANNELS)
    return size[0] * ceil(size[1] / lanes) * sum(window.products for window in windows) * channels


def _squares_cost(windows: Sequence[Window], size: Pair, lanes: int, channels: int) -> float:
    axis, depth = windows[0].axes[0], sum(window.depth for window in windows)
    rows, columns = (ceil(side / (_OUTPUTS[axis.taps] * axis.dilation)) * axis.dilation for side in size)
    vectors = rows * ceil(columns / lanes)
    products = ceil(vectors * min(columns, lanes) / lanes) * POSITIONS * depth * channels
    return products + vectors * (machine.SOURCE_TRANSFORM * depth + machine.OUTPUT_TRANSFORM * channels)


def _rows_cost(windows: Sequence[Window], size: Pair, lanes: int) -> float:
    channels, depth = windows[0].channels, sum(window.depth for window in windows)
    if windows[0].axes[0].dilation > 1:
        return inf
    fast, across = _row_form(windows[0], lanes), ceil(size[1] / lanes)
    sums = ceil(channels / fast.channels) * max(fast.channels, machine.FEWEST_CHANNELS)
    sums *= 1 + machine.NARROW_ROW_COST / min(across, fast.vectors) ** 2
    each_position = across * (fast.axis.taps * depth * sums + machine.ROW_OUTPUT_TRANSFORM * channels)
    each_position += (across + ceil(across / fast.vectors)) * machine.ROW_SOURCE_TRANSFORM * depth
    return ceil(size[0] / fast.outputs) * fast.positions * each_position


def _row_form(window: Window, lanes: int) -> RowWinograd:
    vectors = machine.row_vectors(lanes)
    channels = machine.product_channels(window.channels, lanes, vectors)
    fits_twice = (2 * channels + 1) * vectors < machine.REGISTERS[lanes]
    return RowWinograd(window.axes[0], channels, 2 if fits_twice else 1, vectors)


def _gains(windows: Sequence[Window], size: Pair) -> bool:
    """Whether squares are the quickest form of these windows of an update."""
    lanes = max(machine.REGISTERS)
    squares = _squares_cost(windows, size, lanes, windows[0].channels)
    is_quicker = machine.WINOGRAD_MARGIN * squares < _direct_cost(windows, size, lanes)
    return is_quicker and squares < _rows_cost(windows, size, lanes)


def choose_rows(update: Update, sums: Sequence[Sum], size: Pair, lanes: int, always: bool) -> RowWinograd | None:
    """For the windows of an update's one sum that gain most by it."""
    if len(sums) != 1 or update.mask or update.order:
        return None
    groups = defaultdict(list)
    for _, window in sums[0].parts:
        groups[_plain_axis_of(window)].append(window)
    savings = {
        windows[0]: _direct_cost(windows, size, lanes) - machine.WINOGRAD_MARGIN * _rows_cost(windows, size, lanes)
        for axis, windows in groups.items()
        if axis
    }
    best = max(savings, key=savings.__getitem__, default=None)
    return _row_form(best, lanes) if best and savings[best] > (-inf if always else 0) else None


def choose(update: Update, sums: Sequence[Sum], size: Pair, lanes: int, always: bool = False) -> Winograd | None:
    """For an update that has nothing else to sum. With `always`, also where the cost model expects no gain."""
    if len(sums) != 1 or update.mask or update.order or len(groups := _fast_groups(sums[0], size, always)) != 1:
        return None
    if len(groups[0]) != len(sums[0].parts):
        return None
    winograd = Winograd(groups[0][0][1].axes[0], 1, machine.PRODUCT_VECTORS)
    fits = winograd.cells <= lanes
    return replace(winograd, channels=machine.product_channels(update.channels, lanes)) if fits else None


def choose_for_gradient(gradient: WeightGradient, size: Pair, lanes: int, always: bool = False) -> Winograd | None:
    window, axis = gradient.window, _axis_of(gradient.window)
    if not axis or gradient.mask or not (isinstance(gradient.error, Window) and gradient.error.is_aligned):
        return None
    groups = ceil(window.channels / lanes)
    together = 2 if groups % 2 == 0 else 1
    most = min((machine.REGISTERS[lanes] - 1) // together - 1, machine.GRADIENT_SOURCES)
    fast = Winograd(
        axis, max(n for n in range(1, most + 1) if window.depth % n == 0), machine.PRODUCT_VECTORS, together
    )
    cost = machine.WINOGRAD_MARGIN * _squares_cost([window], size, lanes, groups * lanes)
    is_quicker = fast.channels * together >= machine.FMA_LATENCY and cost < _direct_cost([window], size, lanes)
    return fast if fast.cells <= lanes and (always or is_quicker) else None


def _fast_groups(node: Sum, size: Pair, always: bool) -> list[list[tuple[Expr, Window]]]:
    groups = defaultdict(list)
    for condition, window in node.parts:
        groups[_axis_of(window)].append((when(condition, window), window))
    return [group for axis, group in groups.items() if axis and (always or _gains([w for _, w in group], size))]


def separate(program: Program, size_of: Callable[[Grid], Pair], wanted: Callable[[Update], bool | None]) -> Program:
    """Afterwards the windows that gain by a fast form are summed in updates that sum nothing else.
    `wanted` is what the layout says of an update, if anything."""
    varies = dict(program.varies)

    def split(update: Update) -> Iterator[Update]:
        has_candidate = any(isinstance(node, Window) and _axis_of(node) for node in update.nodes)
        if update.mask or update.order or not has_candidate or wanted(update) is False:
            yield update
            return
        summed, size = gather_sums(update), size_of(update.grid)
        groups = [(node, group) for node in summed.sums for group in _fast_groups(node, size, bool(wanted(update)))]
        if not groups or [len(group) for _, group in groups] == [len(summed.windows)]:
            yield update
            return
        terms = {node: [when(*part) for part in node.parts] for node in summed.sums}
        for number, (node, group) in enumerate(groups):
            tensor = Tensor(f"{update.title.split(',')[0]} part {number + 1}", update.grid, update.channels)
            if update.tensors and update.tensors[0] in varies and not update.is_start:
                varies[tensor] = varies[update.tensors[0]]
            own = [term for term, _ in group]
            is_read = own[0].condition if len(own) == 1 and isinstance(own[0], When) else None
            active = update.active if is_read is None else update.active & is_read
            yield replace(update, stores={tensor: total(own)}, active=active)
            terms[node] = [term for term in terms[node] if term not in own]
            terms[node].append(load(tensor) if is_read is None else when(is_read, load(tensor)))
        yield summed.update.map(lambda root: rewrite(root, lambda n: total(terms[n]) if isinstance(n, Sum) else n))

    forward, backward = (
        tuple(new for old in part for new in split(old)) for part in (program.forward, program.backward)
    )
    is_same = (forward, backward) == (program.forward, program.backward)
    return program if is_same else replace(program, forward=forward, backward=backward, varies=varies)
