"""The contraction: a weighted sum over a window of a tensor. Its adjoint is another one."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.ir.index import Index, Int, ceil_div, upper_bound
from napc.spec.algebra import Expr
from napc.spec.network import Border, Pair

LONG_AXIS = 64  # cells that an axis of any length counts as, in costs


@dataclass(frozen=True, eq=False)
class Mask:
    """The cells where one channel is not 0."""

    read: Window

    @property
    def grid(self) -> Grid:
        """Of all cells."""
        assert self.read.source is not None
        return self.read.source.grid


@dataclass(frozen=True)
class Grid:
    """The cells of a layer."""

    layer: str = field(compare=False)
    scale: int | None  # None is global
    rows: Int
    columns: Int
    mask: Mask | None = None  # of the cells that count; see compact.py

    @property
    def extents(self) -> tuple[Int, Int]:
        return self.rows, self.columns


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value for each example, step, channel and cell. Storage keeps only the steps that are needed."""

    name: str
    grid: Grid
    channels: int
    border: Border = 0.0


@dataclass(frozen=True)
class Axis:
    """Tap u of cell y reads (stride * y + shift) // ratio + offset + dilation * u, with the weights of
    phase (stride * y + shift) % ratio. At most one of `stride` and `ratio` is above 1."""

    stride: int = 1
    ratio: int = 1
    shift: int = 0
    offset: int = 0
    taps: int = 1  # 0 is the whole source, however long
    dilation: int = 1

    @property
    def span(self) -> int:
        """The cells from the first tap to the last."""
        return self.dilation * (self.taps - 1) + 1

    def source(self, cell: Int, tap: Index = 0) -> Int:
        return (cell * self.stride + self.shift) // self.ratio + self.offset + tap * self.dilation

    def single_tap(self, tap: int) -> Axis:
        return replace(self, offset=self.offset + tap * self.dilation, taps=1, dilation=1)

    def phase(self, cell: Int) -> Int:
        return (cell + self.shift) % self.ratio

    def reach(self, cells: Int, source_cells: Int) -> Pair:
        """How far the taps go before and after the source, at most."""
        if self.stride == 0:
            return 0, 0
        gap = self.source(cells - 1) + self.span - source_cells
        if gap.value is None and ceil_div(cells, self.ratio) == ceil_div(source_cells, self.stride):
            beyond = self.offset + self.span - 1 + min(self.shift, 1)  # however deep the sizes' own divisions nest
        else:
            beyond = upper_bound(gap)
        return max(-self.offset, 0), max(beyond, 0)


SAME = Axis()
SPREAD = Axis(stride=0)  # every cell reads the source's only one
TOTAL = Axis(stride=0, taps=0)  # the only cell reads all of the source's


@dataclass(frozen=True, eq=False)
class Weights:
    """[phase rows, phase columns, K, C, rows, columns], where phase axes of length 1 broadcast.

    Learned weights hold positions in the vector of all parameters, or -1 for a zero. Rearranging them
    for an adjoint or for a register tile is then plain indexing, done once at compile time.
    """

    array: NDArray[Any]
    learned: bool
    name: str = ""

    @property
    def zero(self) -> float:
        return -1 if self.learned else 0.0

    @cached_property
    def _key(self) -> tuple[bool, tuple[int, ...], bytes]:
        return self.learned, self.array.shape, self.array.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weights) and self._key == other._key


def ones(channels: int) -> Weights:
    return Weights(np.ones((1, 1, channels, 1, 1, 1)), learned=False)


@dataclass(frozen=True)
class Window(Expr):
    """For channel k of a cell: the sum over source channels and taps of weight times source.

    Without a source it is the weight itself, which is how biases and gains appear.
    """

    source: Tensor | None
    weights: Weights
    axes: tuple[Axis, Axis] = (SAME, SAME)
    lag: int = 0  # reads step t - lag
    first: int = 0  # the first source channel; if channelwise, k reads first + k
    span: Pair | None = None  # makes it channelwise: for these channels (half-open), and zero for the others
    fresh: bool = False  # in an ordered update, from its own tensor: cells already updated give this step's value
    maximum: bool = False  # over a whole layer, in place of the sum. No kernel has it; see totals.py

    @property
    def channels(self) -> int:
        return int(self.weights.array.shape[2])

    @property
    def depth(self) -> int:
        """How many source channels each channel reads."""
        return int(self.weights.array.shape[3])

    @property
    def channel_range(self) -> Pair:
        """The source channels that it reads, counted from `first`."""
        return self.span or (0, self.depth)

    @property
    def products(self) -> int:
        """Multiplications for one channel of one cell; a whole axis counts as a long one."""
        return self.depth * (self.axes[0].taps or LONG_AXIS) * (self.axes[1].taps or LONG_AXIS)

    @property
    def is_single(self) -> bool:
        """Whether it is one product for every channel, and so needs no accumulator."""
        return self.products == 1 and self.span in (None, (0, self.channels))

    @property
    def is_aligned(self) -> bool:
        """Whether it is just the source's value at the same channel and cell."""
        return self.source is not None and self == load(self.source, self.lag)

    def reach(self, grid: Grid) -> tuple[Pair, Pair]:
        """How far outside the source it reads, for rows and columns, when computed on `grid`."""
        assert self.source is not None
        rows, columns = map(Axis.reach, self.axes, grid.extents, self.source.grid.extents)
        return rows, columns

    def __str__(self) -> str:
        weights = self.weights.name or "fixed"
        if self.source is None:
            return weights
        read = f"{self.source.name}[t{-self.lag:+}]" if self.lag else f"{self.source.name}[t]"
        if self.is_aligned:
            return read
        rows, columns = self.axes
        notes = [f"{rows.taps or 'all'}x{columns.taps or 'all'}"]
        for key in ("stride", "ratio", "offset", "dilation"):
            pair = getattr(rows, key), getattr(columns, key)
            if set(pair) != {getattr(SAME, key)}:
                notes.append(f"{key} {pair}")
        return f"window({weights} * {read}, {', '.join(notes)})"


def load(tensor: Tensor, lag: int = 0) -> Window:
    return select_channels(tensor, 0, tensor.channels, lag)


def along(tensor: Tensor, rows: Axis, columns: Axis) -> Window:
    """Each channel by itself, with weights of 1."""
    return replace(load(tensor), axes=(rows, columns))


def matrix(tensor: Tensor, weights: NDArray[np.float64]) -> Window:
    """Fixed weights [K, C] times a cell's channels."""
    return Window(tensor, Weights(weights[None, None, :, :, None, None], learned=False))


def select_channels(tensor: Tensor, start: int, stop: int, lag: int = 0) -> Window:
    return Window(tensor, ones(stop - start), lag=lag, first=start, span=(0, stop - start))


def adjoint(window: Window, error: Tensor, margin: Pair = (0, 0)) -> Window:
    """What flows back to the source of `window`, given the derivative `error` of its result.

    It is computed on the source's grid with `margin` more rows and columns in front.
    """
    assert window.source is not None
    array, zero = window.weights.array, window.weights.zero
    axes = []
    for dimension, (axis, before) in enumerate(zip(window.axes, margin, strict=True)):
        moved = np.moveaxis(array, (dimension, 4 + dimension), (0, 1))
        new_axis, moved = _reverse(axis, moved, zero, before)
        array = np.moveaxis(moved, (0, 1), (dimension, 4 + dimension))
        axes.append(new_axis)

    start, stop = window.channel_range
    array = array[:, :, start:stop] if window.span else array.swapaxes(2, 3)
    span = window.first + start, window.first + stop
    padding = [(0, 0)] * 6
    padding[2] = span[0], window.source.channels - span[1]
    name = f"{window.weights.name}'" if window.weights.name else ""
    weights = replace(window.weights, array=np.pad(array, padding, constant_values=zero), name=name)
    if window.span:
        return Window(error, weights, (axes[0], axes[1]), -window.lag, -window.first, span)
    return Window(error, weights, (axes[0], axes[1]), -window.lag)


def _reverse(axis: Axis, weights: NDArray[Any], zero: float, margin: int) -> tuple[Axis, NDArray[Any]]:
    """The axis along which each link of `axis` runs the other way. Weights are [phase, tap, ...]."""
    rest = weights.shape[2:]
    if axis.stride == 0:
        return (TOTAL if axis == SPREAD else SPREAD), weights
    if axis.dilation > 1:
        if axis.stride == axis.ratio == 1:
            return replace(axis, offset=-(axis.offset + axis.span - 1 + margin)), weights[:, ::-1]
        # Phases and dilation do not mix, so the cells between the taps get zeros.
        dense = np.full((len(weights), axis.span, *rest), zero, weights.dtype)
        dense[:, :: axis.dilation] = weights
        axis, weights = replace(axis, taps=axis.span, dilation=1), dense
    if axis.ratio > 1:  # phases become taps
        weights = np.broadcast_to(weights, (axis.ratio, axis.taps, *rest))
        taps = axis.ratio * axis.taps
        offset = -axis.ratio * (axis.offset + axis.taps - 1 + margin)
        return Axis(axis.ratio, offset=offset, taps=taps), weights[:, ::-1].swapaxes(0, 1).reshape(1, taps, *rest)
    # Taps become phases. Shifting the phases, rather than padding each to a common window, wastes no products.
    taps = -(-axis.taps // axis.stride)
    padded = np.full((taps * axis.stride, *rest), zero, weights.dtype)
    padded[: axis.taps] = weights[0]
    whole, shift = divmod(-margin - axis.offset, axis.stride)
    reversed_axis = Axis(ratio=axis.stride, shift=shift, offset=whole - taps + 1, taps=taps)
    return reversed_axis, padded.reshape(taps, axis.stride, *rest)[::-1].swapaxes(0, 1)
