"""Fast convolution (Winograd's minimal filtering): which sums get it, and its matrices.

A square of outputs and the square of sources under it are each transformed into 6 x 6 positions. At each position
the window is then one matrix product over the channels: 36 products for 16 outputs of a 3x3 window, not 144.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, isfinite

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from napc.ir.program import Program, Update, WeightGradient, When, total, when
from napc.ir.window import Axis, Grid, Tensor, Window, load
from napc.schedule import cpu_machine as machine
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


@cache
def matrices(taps: int) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """A, G and B of y = A^T ((G g) * (B^T d)), each as [position, cell]. Positions are 0, p, -p, q, -q and infinity."""
    points = np.array([0, *(sign * point for point in POINTS for sign in (1, -1))])

    def powers(count: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [polynomial.polyfromroots(np.delete(points, i)) for i in range(len(points))]
    sources = np.vstack([*(np.append(row, 0) for row in others), polynomial.polyfromroots(points)])
    scales = [*(1 / polynomial.polyval(point, row) for point, row in zip(points, others, strict=True)), 1]
    return powers(SIDE - taps + 1), np.array(scales)[:, None] * powers(taps), sources.round(12)


def _axis_of(window: Window) -> Axis | None:
    """That of a window which has a fast form."""
    down, across = window.axes
    if window.source is None or window.span or window.fresh or down != across or down.taps not in _OUTPUTS:
        return None
    is_finite = isinstance(window.source.border, str) or isfinite(window.source.border)
    is_centred = down == Axis(offset=-(down.taps // 2) * down.dilation, taps=down.taps, dilation=down.dilation)
    return down if window.weights.learned and is_finite and is_centred and down.dilation in _DILATIONS else None


def gains(windows: Sequence[Window], size: Pair, lanes: int = max(machine.REGISTERS), padded: int = 0) -> bool:
    """Whether windows that share a sum and a fast form are quicker that way, on a layer of this size.
    `padded` is how many channels the fast form computes, if more than there are."""
    axis, channels, depth = windows[0].axes[0], windows[0].channels, sum(window.depth for window in windows)
    rows, columns = (ceil(side / (_OUTPUTS[axis.taps] * axis.dilation)) * axis.dilation for side in size)
    direct = size[0] * ceil(size[1] / lanes) * axis.taps**2 * depth * channels
    vectors, channels = rows * ceil(columns / lanes), padded or channels
    products = ceil(vectors * min(columns, lanes) / lanes) * POSITIONS * depth * channels
    fast = products + vectors * (machine.SOURCE_TRANSFORM * depth + machine.OUTPUT_TRANSFORM * channels)
    return machine.WINOGRAD_MARGIN * fast < direct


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
    is_quicker = fast.channels * together >= machine.FMA_LATENCY and gains([window], size, lanes, groups * lanes)
    return fast if fast.cells <= lanes and (always or is_quicker) else None


def _fast_groups(node: Sum, size: Pair, always: bool) -> list[list[tuple[Expr, Window]]]:
    groups = defaultdict(list)
    for condition, window in node.parts:
        groups[_axis_of(window)].append((when(condition, window), window))
    return [group for axis, group in groups.items() if axis and (always or gains([w for _, w in group], size))]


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
