"""Runs a large image that wraps around in overlapping pieces, so that the working memory stays small.

A piece at the image's edge holds the image's start and then its end. Its own border then wraps as the image's does,
and the cut between the two parts lies in the overlap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from napc_runtime.arguments import Arrays
from napc_runtime.executor import BoundPlan, CarriedState

MAX_BYTES = 224 << 20  # that a piece takes, with its copies of the caller's arrays


class Span(NamedTuple):
    """A piece along one axis, in pixels: the image's first `head`, and then those from `start` on."""

    size: int
    head: int
    start: int
    own: range  # of the image: where its results count

    def parts(self, scale: int) -> Iterator[tuple[slice, slice]]:
        """Cells of the piece, and those of the image that they hold."""
        head, start, size = self.head // scale, self.start // scale, -(-self.size // scale)
        yield slice(head), slice(head)
        yield slice(head, size), slice(start, start + size - head)

    def results(self, scale: int) -> tuple[slice, slice]:
        begin, end = self.own.start // scale, -(-self.own.stop // scale)
        shift = 0 if self.own.start < self.head else (self.head - self.start) // scale
        return slice(begin + shift, end + shift), slice(begin, end)


def spans(length: int, count: int, overlap: int, unit: int) -> list[Span]:
    """About `count` of one size. Each leaves out a multiple of `unit`, so that all layers' cells stay the image's."""
    step = math.ceil(length / count / unit) * unit
    size = step + 2 * overlap + length % unit
    if size >= length:
        return [Span(length, 0, 0, range(length))]
    found = []
    for first in range(0, length, step):
        own, start = range(first, min(first + step, length)), first - overlap
        if start < 0:
            found.append(Span(size, own.stop + overlap, length - size + own.stop + overlap, own))
        else:
            found.append(Span(size, max(start + size - length, 0), start, own))
    return found


def cut(
    reach: Mapping[str, Any], shape: tuple[int, int], steps: int, fits: Callable[[int, int], bool]
) -> tuple[list[Span], list[Span]]:
    """Down and across: the largest pieces that fit, or else the smallest whose results are as long as an overlap."""
    unit, counts = reach["unit"], [1, 1]
    overlaps = [max(math.ceil((once + each * steps) / unit), 1) * unit for once, each in reach["pixels"]]
    while True:
        down, across = (spans(shape[axis], counts[axis], overlaps[axis], unit) for axis in (0, 1))
        axis = max((0, 1), key=lambda axis: shape[axis] / counts[axis] / overlaps[axis])
        if fits(down[0].size, across[0].size) or shape[axis] / counts[axis] < 2 * overlaps[axis]:
            return down, across
        counts[axis] += counts[axis] // 8 + 1


class InPieces:
    """Stands for a plan at the image's size, given one at the pieces'. `scales` has those of the caller's arrays."""

    def __init__(self, plan: BoundPlan, down: list[Span], across: list[Span], scales: Mapping[str, int]) -> None:
        self._plan, self._down, self._across, self._scales = plan, down, across, scales

    def run(self, parameters: Any, read: Arrays, written: Arrays, carried: CarriedState | None) -> None:
        if carried:
            read, written = {**read, **carried.read}, {**written, **carried.written}
        sources, results = self._pieces_like(read), self._pieces_like(written)
        for down, across in product(self._down, self._across):
            for symbol, piece in sources.items():
                scale = self._scales[symbol]
                for (y, image_y), (x, image_x) in product(down.parts(scale), across.parts(scale)):
                    piece[..., y, x] = read[symbol][..., image_y, image_x]
            self._plan.run(parameters, sources, results, None)
            for symbol, piece in results.items():
                (y, image_y), (x, image_x) = (span.results(self._scales[symbol]) for span in (down, across))
                written[symbol][..., image_y, image_x] = piece[..., y, x]

    def _pieces_like(self, arrays: Arrays) -> dict[str, Any]:
        def like(shape: tuple[int, ...], scale: int) -> Any:
            cells = (-(-axis[0].size // scale) for axis in (self._down, self._across))
            return np.empty((*shape[:-2], *cells), np.float32)

        return {symbol: like(array.shape, self._scales[symbol]) for symbol, array in arrays.items()}
