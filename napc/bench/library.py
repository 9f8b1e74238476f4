"""What a graph asks of an array library, and the part of it that reads the same in all of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from napc.bench.graph import Pass
from napc.spec.network import Border, Pair

Array = Any
Strip = tuple[int, int, float]  # start and stop of the cells that are copied, and a factor


class Library(ABC):
    """An image is a batch of activities in the library's own order of axes. `axes` says where each is."""

    axes: tuple[int, int, int]  # channel, row, column
    primitives: Mapping[str, Callable[..., Array]]  # as in the algebra

    @abstractmethod
    def array(self, values: Any) -> Array:
        """On the device, from NumPy. Real numbers become float32."""

    @abstractmethod
    def image(self, x: Array) -> Array:
        """From [N, C, H, W]."""

    @abstractmethod
    def fill(self, x: Array, shape: tuple[int, ...]) -> Array:
        """Broadcasts an image to [N, C, H, W] = `shape`."""

    @abstractmethod
    def plain(self, x: Array) -> Array:
        """To [N, C, H, W]."""

    @abstractmethod
    def join(self, *parts_then_axis: Any) -> Array: ...

    @abstractmethod
    def pad(self, x: Array, margins: tuple[Pair, ...], value: float) -> Array: ...

    @abstractmethod
    def merge_phases(self, weights: Array) -> Array:
        """[r, r, K, C, rows, columns] to [K r r, C, rows, columns], in the order that `shuffle` undoes."""

    @abstractmethod
    def kernel(self, weights: Array) -> Array:
        """[K, C, rows, columns] as `convolve` takes it."""

    @abstractmethod
    def convolve(self, x: Array, kernel: Array, stride: Pair, zeros: Pair, dilation: Pair, groups: int) -> Array: ...

    @abstractmethod
    def pool(self, x: Array, window: Pair) -> Array:
        """The means of windows that tile the image."""

    @abstractmethod
    def pool_max(self, x: Array, window: Pair, stride: Pair, dilation: Pair) -> Array: ...

    @abstractmethod
    def channel_max(self, x: Array) -> Array:
        """In every channel. A tie's gradient goes to the first."""

    @abstractmethod
    def channel_sum(self, x: Array) -> Array: ...

    @abstractmethod
    def repeat(self, x: Array, ratio: Pair) -> Array: ...

    @abstractmethod
    def shuffle(self, x: Array, ratio: Pair) -> Array:
        """Spreads the phases in the channels over the cells."""

    @abstractmethod
    def at_least(self, x: Array, floor: float) -> Array:
        """Has derivative 0 at the floor, as `at_most` has at the ceiling."""

    @abstractmethod
    def at_most(self, x: Array, ceiling: float) -> Array: ...

    @abstractmethod
    def softplus(self, x: Array, beta: float) -> Array: ...

    @abstractmethod
    def clip(self, x: Array, floor: float, ceiling: float) -> Array:
        """Has derivative 1 at both ends."""

    @abstractmethod
    def silu(self, x: Array) -> Array: ...

    @abstractmethod
    def gelu(self, x: Array) -> Array: ...

    @abstractmethod
    def elu(self, x: Array, alpha: float) -> Array: ...

    @abstractmethod
    def leaky_relu(self, x: Array, slope: float) -> Array: ...

    @abstractmethod
    def normalize_cells(self, x: Array, groups: int, epsilon: float) -> Array:
        """To mean 0 and variance 1 in each example and group of channels."""

    @abstractmethod
    def normalize_channels(self, x: Array, groups: int, epsilon: float) -> Array:
        """The same in each cell by itself."""

    @abstractmethod
    def expand(self, x: Array, channels: int) -> Array:
        """One channel for all."""

    @abstractmethod
    def to_bfloat16(self, x: Array) -> Array: ...

    @abstractmethod
    def to_float32(self, x: Array) -> Array: ...

    def reshape(self, x: Array, shape: tuple[int, ...]) -> Array:
        return x.reshape(shape)

    def tie(self, parameter: Array, positions: Array) -> Array:
        return parameter.reshape(-1)[positions] * (positions >= 0)

    def cut(self, x: Array, axis: int, start: int, stop: int, step: int = 1) -> Array:
        return x[(slice(None),) * axis + (slice(start, stop, step),)]

    def channels(self, x: Array, start: int, stop: int) -> Array:
        return self.cut(x, self.axes[0], start, stop)

    def stack_channels(self, *parts: Array) -> Array:
        return self.join(*parts, self.axes[0])

    def matrix(self, weights: Array) -> Array:
        kernel = self.image(self.merge_phases(weights))
        return kernel.reshape(kernel.shape[0], -1).T

    def dense(self, x: Array, matrix: Array) -> Array:
        return self.image((x.reshape(x.shape[0], -1) @ matrix)[:, :, None, None])

    def tap(self, x: Array, axis: int, tap: int, taps: int, stride: Pair, dilation: Pair) -> Array:
        """What one of a window's taps down the rows (`axis` 0) or along them (1) reads, for every window."""
        own, start = self.axes[1 + axis], dilation[axis] * tap
        return self.cut(x, own, start, start + x.shape[own] - dilation[axis] * (taps - 1), stride[axis])

    def stencil(self, x: Array, kernel: Array, passes: tuple[Pass, ...], stride: Pair, dilation: Pair) -> Array:
        """One window for all channels, given both ways. Shifted sums suit a library that fuses them."""
        for taps, step in passes:
            terms = [
                weight * self.tap(self.tap(x, 0, v, len(taps), step, dilation), 1, u, len(row), step, dilation)
                for v, row in enumerate(taps)
                for u, weight in enumerate(row)
            ]
            x = sum(terms[1:], terms[0])
        return x

    def with_border(self, x: Array, margins: tuple[Pair, ...], border: Border) -> Array:
        """Adds a border at each end of the rows and columns, or cuts cells off where a margin is negative."""
        grown = tuple((max(before, 0), max(after, 0)) for before, after in margins)
        if grown != ((0, 0), (0, 0)) and isinstance(border, str):
            axes = zip(self.axes[1:], grown, strict=True)
            x = self.copy_strips(x, *[_strips(x.shape[axis], margin, border) for axis, margin in axes])
        elif grown != ((0, 0), (0, 0)):
            x = self.pad(x, grown, float(border))
        for axis, (before, after) in zip(self.axes[1:], margins, strict=True):
            if min(before, after) < 0:
                x = self.cut(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
        return x

    def copy_strips(self, x: Array, rows: list[Strip], columns: list[Strip]) -> Array:
        for axis, strips in zip(self.axes[1:], (rows, columns), strict=True):
            parts = [(self.cut(x, axis, start, stop), factor) for start, stop, factor in strips]
            x = self.join(*[part if factor == 1 else part * factor for part, factor in parts], axis)
        return x


def _strips(extent: int, margin: Pair, border: str) -> list[Strip]:
    """An axis with its border, from first cell to last."""

    def side(positions: range) -> list[Strip]:
        if border == "wrap" and 0 < len(positions) <= extent:
            return [(positions[0] % extent, positions[-1] % extent + 1, 1.0)]
        cells = [(_copied_cell(position, extent, border), position) for position in positions]
        return [(cell, cell + 1, 0.5 ** abs(at - cell) if border == "fade" else 1.0) for cell, at in cells]

    return [*side(range(-margin[0], 0)), (0, extent, 1.0), *side(range(extent, extent + margin[1]))]


def _copied_cell(position: int, extent: int, border: str) -> int:
    """As `numpy.pad`, in plain integers so that `torch.compile` sees constants."""
    if border == "wrap":
        return position % extent
    if border in ("edge", "fade") or extent == 1:
        return min(max(position, 0), extent - 1)
    period = 2 * extent if border == "symmetric" else 2 * extent - 2
    mirror = period - 1 if border == "symmetric" else period
    return min(position % period, mirror - position % period)
