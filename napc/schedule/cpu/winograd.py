"""Fast convolution (Winograd's minimal filtering): its two forms, and their matrices.

A square of outputs and the square of sources under it are each transformed into 6 x 6 positions. At each position
the window is then one matrix product over the channels: 36 products for 16 outputs of a 3x3 window, not 144.

With few channels those transforms cost more than they save. Transforming down the rows alone is much cheaper, as it
needs no shuffles and stays in the first cache: 6 x 3 products for 4 outputs, not 36.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil, isfinite

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from napc.ir.window import Axis, Window
from napc.schedule.cpu import machine

# With 0 and infinity, and each with its negative. Their product is 1, which saves operations; of such pairs, this one
# has about the least rounding error.
POINTS = (2 / 3, 3 / 2)
SIDE = 2 * len(POINTS) + 2
POSITIONS = SIDE * SIDE
OUTPUTS = {3: 4, 5: 2}  # along each side, by the window's taps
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
        return OUTPUTS[self.axis.taps]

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
        return plain_axis_of(window) == self.axis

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


def plain_axis_of(window: Window) -> Axis | None:
    """That of a learned, dense and square window with no stride, if its taps have a fast form."""
    down, across = window.axes
    if window.source is None or window.span or window.fresh or down != across or down.taps not in OUTPUTS:
        return None
    is_finite = isinstance(window.source.border, str) or isfinite(window.source.border)
    return down if window.weights.learned and is_finite and down.stride == down.ratio == 1 else None
