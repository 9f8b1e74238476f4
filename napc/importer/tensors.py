"""An image as ONNX holds it, after any reshapes and transposes.

These move no data here. A tensor knows, for each of its dimensions, which pieces of the examples (n), channels (c),
rows (y) and columns (x) run along it. So an operator can tell that it works on the channels of an NHWC array, or on
groups of channels, and a round trip through six dimensions turns out to be a pixel shuffle.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from napc.importer.images import Image, image_of, project, shuffle
from napc.importer.terms import Array, Constant, Shape, Unsupported, join, select


class Factor(NamedTuple):
    """`size` positions, `stride` apart, on one of the axes n, c, y and x. No factor has the size 1."""

    axis: str
    size: int
    stride: int = 1


Dimension = tuple[Factor, ...]  # the slowest first


@dataclass(frozen=True, eq=False)
class Tensor:
    image: Image
    dimensions: tuple[Dimension, ...]

    @property
    def shape(self) -> Shape:
        return tuple(_length(dimension) for dimension in self.dimensions)

    @property
    def batch(self) -> int:
        return _length(factor for factor in self.factors() if factor.axis == "n")

    @property
    def is_nchw(self) -> bool:
        """Whether it is [N, C, H, W]."""
        return self.dimensions == nchw(self.image, self.batch).dimensions

    @property
    def ends_in_hw(self) -> bool:
        """Whether it has four dimensions, of which the last two are the rows and the columns."""
        return self.dimensions[2:] == nchw(self.image, self.batch).dimensions[2:]

    @cached_property
    def as_image(self) -> Image:
        """Read as [N, C, H, W], with whatever reordering of channels or pixel shuffle that takes."""
        return self.image if self.is_nchw else _rearranged(self)

    def factors(self, axes: Iterable[int] | None = None) -> list[Factor]:
        chosen = self.dimensions if axes is None else [self.dimensions[axis] for axis in axes]
        return [factor for dimension in chosen for factor in dimension]

    def is_channel_axis(self, axis: int) -> bool:
        if self.is_nchw:
            return axis % 4 == 1
        return self.dimensions[axis] == whole("c", self.image.term.count)

    def with_hw(self, image: Image) -> Tensor:
        """Laid out alike, for an image with other rows and columns."""
        return Tensor(image, self.dimensions[:2] + nchw(image, self.batch).dimensions[2:])

    def with_channels(self, axis: int, image: Image) -> Tensor:
        """Laid out alike, for an image with another count."""
        dimensions = list(self.dimensions)
        dimensions[axis] = whole("c", image.term.count)
        return Tensor(image, tuple(dimensions))


def whole(axis: str, size: int) -> Dimension:
    return (Factor(axis, size),) if size > 1 else ()


def _length(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def nchw(image: Image, batch: int) -> Tensor:
    sizes = (batch, image.term.count, *image.extent)
    return Tensor(image, tuple(whole(axis, size) for axis, size in zip("ncyx", sizes, strict=True)))


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    rest: list[Factor] = []
    for factor in tensor.factors():
        if rest and rest[-1].axis == factor.axis and rest[-1].stride == factor.size * factor.stride:
            factor = factor._replace(size=rest.pop().size * factor.size)
        rest.append(factor)
    if math.prod(shape) != _length(rest):
        raise Unsupported(f"an array of {list(tensor.shape)} cannot take the shape {list(shape)}")
    dimensions = []
    for length in shape:
        dimension = []
        while length > 1:
            factor = rest.pop(0)
            if factor.size % length == 0 and factor.size > length:
                rest.insert(0, factor._replace(size=factor.size // length))
                factor = Factor(factor.axis, length, factor.stride * rest[0].size)
            elif length % factor.size:
                raise Unsupported(f"the shape {list(shape)} cuts across the channels, rows and columns")
            dimension.append(factor)
            length //= factor.size
        dimensions.append(tuple(dimension))
    return Tensor(tensor.image, tuple(dimensions))


def transpose(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return replace(tensor, dimensions=tuple(tensor.dimensions[axis] for axis in order))


def positions(factors: Sequence[Factor], axis: str) -> Array:
    """For each index that these factors span, where it lies on one axis."""
    result = np.zeros((), int)
    for factor in factors:
        result = np.add.outer(result, np.arange(factor.size) * (factor.stride if factor.axis == axis else 0))
    return result.ravel()


def _rearranged(tensor: Tensor) -> Image:
    if len(tensor.shape) != 4:
        cause = f"it works on an array of {list(tensor.shape)}, and napc on [batch, channels, rows, columns]"
        raise Unsupported(f"{cause}; keep those four dimensions, or flatten just before a linear layer")
    image = tensor.image
    batch, channels, rows, columns = reshape(tensor, tensor.shape).dimensions
    height, width = image.extent
    if batch == whole("n", tensor.batch):
        kept = whole("y", height), whole("x", width)
        phases = rows[len(kept[0]) :], columns[len(kept[1]) :]
        if (rows[: len(kept[0])], columns[: len(kept[1])]) == kept:
            table = positions([*phases[0], *phases[1], *channels], "c").reshape(*map(_length, phases), -1)
            if phases == ((), ()):
                return image.with_term(select(image.term, table.ravel().tolist()))
            return shuffle(image, table)
        ratio = max(height // _length(rows), 1)
        coarse = [
            (Factor(axis, length // ratio, ratio),) if length > ratio else ()
            for axis, length in zip("yx", image.extent, strict=True)
        ]
        if ratio > 1 and [rows, columns] == coarse and width == ratio * _length(columns):
            return _unshuffle(image, channels, ratio)
    cause = "its input mixes examples, channels, rows and columns in a way that is no pixel shuffle"
    raise Unsupported(f"{cause}; permute it back to [batch, channels, rows, columns]")


def _unshuffle(image: Image, channels: Dimension, ratio: int) -> Image:
    extent = image.extent[0] // ratio, image.extent[1] // ratio
    phases = []
    for y, x in np.ndindex(ratio, ratio):
        corner = image.with_axis(0, image.axes[0][y:]).with_axis(1, image.axes[1][x:])
        phases.append(project(corner, f"phase_{y}{x}", extent, (1, 1), (ratio, ratio)).term)
    c, y_phase, x_phase = (positions(channels, axis) for axis in "cyx")
    order = (y_phase * ratio + x_phase) * image.term.count + c
    return image_of(select(join(phases), order.tolist()), image.size, extent)


def to_nchw(tensor: Tensor) -> Tensor:
    return nchw(tensor.as_image, tensor.batch)


def broadcast(tensors: Sequence[Tensor], rank: int) -> tuple[Dimension, ...] | None:
    """The dimensions of an elementwise result, if the operands are laid out alike."""
    padded = [((),) * (rank - len(tensor.dimensions)) + tensor.dimensions for tensor in tensors]
    alternatives = [set(column) - {()} for column in zip(*padded, strict=True)]
    if any(len(found) > 1 for found in alternatives):
        return None
    dimensions = tuple(found.pop() if found else () for found in alternatives)
    count = max(tensor.image.term.count for tensor in tensors)
    cells = max(math.prod(tensor.image.extent) for tensor in tensors)
    if math.prod(map(_length, dimensions)) != tensors[0].batch * count * cells:
        return None
    return dimensions if all(tensor.image.term.count in (1, count) for tensor in tensors) else None


def per_channel(constant: Constant, dimensions: Sequence[Dimension]) -> Constant:
    """A constant that is broadcast against these dimensions, as one number or one for each channel."""
    array = constant.array
    if not np.isfinite(array).all():
        raise Unsupported("it uses a number that is not finite; use a large one, such as -1e30 for -inf")
    if not constant.learned and (array == array.flat[0]).all():
        return constant.with_array(np.asarray(array.flat[0], np.float32))
    if array.size == 1 and any(factor.axis == "c" for dimension in dimensions for factor in dimension):
        return constant.with_array(array.reshape(()))
    factors = [factor for dimension in dimensions for factor in dimension]
    array = np.broadcast_to(array, [_length(d) for d in dimensions]).reshape([f.size for f in factors])
    for n, factor in enumerate(factors):
        if factor.axis != "c":
            first = array[(slice(None),) * n + (slice(1),)]
            if array.strides[n] and (array != first).any():
                cause = "it uses a constant that differs from cell to cell, or between examples"
                raise Unsupported(f"{cause}; pass it as an input")
            array = first
    channels = positions([factor for factor in factors if factor.axis == "c"], "c")
    return constant.with_array(array.ravel()[np.argsort(channels)].astype(np.float32))
