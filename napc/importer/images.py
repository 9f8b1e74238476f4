"""A term as ONNX sees it: an array whose rows and columns may have been padded, cut or rolled.

None of that is computed. An image remembers which of the layer's cells each of its rows and columns shows, and the
window that reads it turns this into an offset and a border.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from napc.importer.terms import Array, Constant, Pointwise, Projection, Scale, Term, Unsupported, fixed, select
from napc.spec.network import Border, Pair, layer_shape

Margins = tuple[Pair, Pair]  # before and after, for rows and for columns
_COPYING: tuple[Border, ...] = ("wrap", "edge", "reflect", "symmetric", "fade")


class Cell(NamedTuple):
    position: int  # in the layer, or -1 for the image's `fill`
    factor: float = 1.0


Axis = tuple[Cell, ...]
FILL = Cell(-1)


@dataclass(frozen=True)
class Image:
    term: Term
    size: Pair  # of the model's finest input
    axes: tuple[Axis, Axis]
    fill: float = 0.0
    padding: Border | None = None  # as the model named it; in a tiny layer, several borders copy the same cells

    @property
    def extent(self) -> Pair:
        return len(self.axes[0]), len(self.axes[1])

    @property
    def layer(self) -> Pair:
        return layer_shape(self.size, self.term.scale)

    @property
    def is_layer(self) -> bool:
        return self.axes == _in_order(self.layer)

    @property
    def has_fill(self) -> bool:
        return any(FILL in axis for axis in self.axes)

    def with_term(self, term: Term) -> Image:
        return replace(self, term=term)

    def with_axis(self, axis: int, cells: Sequence[Cell]) -> Image:
        return replace(self, axes=(self.axes[0], tuple(cells)) if axis else (tuple(cells), self.axes[1]))


def scale_of(size: Pair, extent: Pair) -> Scale:
    """The scale at which a layer has this shape. Of several, a power of two is the likeliest."""
    if extent == (1, 1):
        return None
    ratios = sorted(range(1, max(*size, *extent) + 1), key=lambda ratio: ratio.bit_count() > 1)
    for scale in (s for ratio in ratios for s in (Fraction(ratio), Fraction(1, ratio))):
        if layer_shape(size, scale) == extent:
            return scale
    raise Unsupported(f"{sides(extent)} cells are no whole multiple or fraction of the input's {sides(size)}")


def image_of(term: Term, size: Pair, extent: Pair | None = None) -> Image:
    """The term from its first cell on. An `extent` beyond its layer is harmless until a window reads there."""
    return Image(term, size, _in_order(extent or layer_shape(size, term.scale)))


def _in_order(extent: Pair) -> tuple[Axis, Axis]:
    return tuple(map(Cell, range(extent[0]))), tuple(map(Cell, range(extent[1])))


def sides(extent: Pair) -> str:
    return f"{extent[0]}x{extent[1]}"


def pad(image: Image, margins: Margins, border: Border) -> Image:
    """A negative margin cuts."""
    if np.max(margins) > 0:
        if isinstance(border, str):
            image = replace(image, padding=border)
        elif border != image.fill and image.has_fill:
            raise Unsupported("it pads with two different numbers, and a projection has one border; pad once")
        else:
            image = replace(image, fill=border)
    for axis, (before, after) in enumerate(margins):
        cells = image.axes[axis]
        shown = _bordered(len(cells), -before, len(cells) + before + after, border)
        image = image.with_axis(axis, [FILL if cell == FILL else cells[cell.position] for cell in shown])
    return image


def _bordered(length: int, offset: int, count: int, border: Border) -> Axis:
    """What `count` reads from `offset` on find in an axis of this length."""
    positions = np.arange(offset, offset + count)
    if not isinstance(border, str):
        return tuple(Cell(p) if 0 <= p < length else FILL for p in positions.tolist())
    if border == "fade":
        nearest = positions.clip(0, length - 1)
        return tuple(map(Cell, nearest.tolist(), (0.5 ** np.abs(positions - nearest)).tolist()))
    margin = abs(offset) + count
    return tuple(map(Cell, np.pad(np.arange(length), margin, border)[positions + margin].tolist()))


def _offsets(cells: Axis, length: int, border: Border) -> Iterator[int]:
    """Those from which a layer with this border shows these cells, the likeliest first."""
    votes = Counter(cell.position - n for n, cell in enumerate(cells) if cell != FILL)
    centred = (length - len(cells)) / 2
    for offset in sorted(votes, key=lambda offset: (-votes[offset], abs(offset - centred)))[:3]:
        if _bordered(length, offset, len(cells), border) == cells:
            yield offset


def locate(image: Image, read: Pair) -> tuple[Pair, Border]:
    """The offset and the border with which a projection finds the first `read` rows and columns of the image."""
    borders = [image.fill, *_COPYING] if image.padding is None else [image.padding, image.fill, *_COPYING]
    # Padding that is not read at this size may be at another, so all of it is tried first.
    for extent in (image.extent, read):
        for border in borders:
            rows, columns = (next(_offsets(image.axes[a][: extent[a]], image.layer[a], border), None) for a in (0, 1))
            if rows is not None and columns is not None:
                return (rows, columns), border
    shown = [1 + max(cell.position for cell in axis) for axis in image.axes]
    if tuple(shown) != image.layer and min(shown) > 0:
        raise Unsupported(_wrong_size((shown[0], shown[1]), image.layer))
    cause = "its rows and columns are rearranged or padded in a way that no one border describes"
    raise Unsupported(f"{cause}; pad once and in one mode, and flip or crop outside the model")


def _wrong_size(extent: Pair, layer: Pair) -> str:
    return (
        f"it has {sides(extent)} cells where napc's layer has {sides(layer)}; pad each convolution and pooling so that "
        "its stride alone changes the size (padding=1 for a kernel of 3), and export at a size that all strides divide"
    )


def project(
    image: Image, label: str, extent: Pair, window: Pair, stride: Pair = (1, 1), count: int = 0, **fields: Any
) -> Image:
    """Slides a window over the image, to `extent` positions. `fields` are the projection's others."""
    dilation, scale = fields.get("dilation", (1, 1)), image.term.scale
    rows, columns = ((extent[a] - 1) * stride[a] + (window[a] - 1) * dilation[a] + 1 for a in (0, 1))
    # With ceil_mode, the last window passes the end.
    image = pad(image, ((0, max(rows - image.extent[0], 0)), (0, max(columns - image.extent[1], 0))), image.fill)
    offset, border = locate(image, (rows, columns))
    if border == -math.inf:  # pads a maximum, to which a copy of the last cell adds nothing either
        border = "edge" if dilation == (1, 1) else -3e38
    # A small window that happens to cover a small layer would not do so at another size.
    if extent == (1, 1) and (rows, columns) == image.extent and (max(window) > 3 or stride[0] != stride[1]):
        scale = None
    elif stride[0] != stride[1]:
        raise Unsupported(f"its strides are {sides(stride)}, and a layer has one scale; use one stride for both axes")
    if scale is not None:
        scale *= stride[0]
    elif extent != (1, 1):
        raise Unsupported("it makes several cells of a single one by padding")
    count = count or image.term.count
    projection = Projection(count, scale, label, image.term, window=window, offset=offset, border=border, **fields)
    return image_of(projection, image.size, extent)


def at_origin(image: Image) -> Image:
    """The same values, with the first row and column in the layer's first."""
    if image.axes == _in_order(image.extent):
        return image
    offset, border = locate(image, image.extent)
    term = image.term
    shifted = Projection(term.count, term.scale, "shifted", term, offset=offset, border=border)
    return image_of(shifted, image.size, image.extent)


def whole_layer(image: Image) -> Term:
    """The term whose layer is exactly this image."""
    if image.extent != image.layer:
        raise Unsupported(_wrong_size(image.extent, image.layer))
    return at_origin(image).term


def project_to_global(image: Image, label: str, weights: Any, count: int = 0, bias: Constant | None = None) -> Image:
    """A projection from all of the image to a global layer."""
    offset, border = locate(image, image.extent)
    window = None if image.is_layer and isinstance(weights, str) else image.extent
    term = Projection(count or image.term.count, None, label, image.term, weights, bias, window, offset, border=border)
    return image_of(term, image.size)


def spread(image: Image, scale: Scale, extent: Pair) -> Image:
    """An image of one cell, in every cell."""
    term = image.term if image.term.scale is None else project_to_global(image, image.term.label, "mean").term
    if scale is not None:
        term = Projection(term.count, scale, term.label, term, boolean=term.boolean)
    return image_of(term, image.size, extent)


def ones_like(image: Image) -> Image:
    anchor = select(image.term, [0])
    return image.with_term(Pointwise(1, anchor.scale, "ones", "1", (anchor,)))


def align(images: Sequence[Image], keep_padding: bool = False) -> list[Image]:
    """The images, broadcast and shifted so that each of their cells lies at the same place in one layer."""
    largest = max(images, key=lambda image: (math.prod(image.extent), image.term.scale is not None))
    scale, extent = largest.term.scale, largest.extent
    images = [spread(x, scale, extent) if x.extent == (1, 1) and x.term.scale != scale else x for x in images]
    if any(image.extent != extent for image in images):
        raise Unsupported("it broadcasts a row or a column")
    if any(image.term.scale != scale for image in images):
        raise Unsupported("it joins arrays of one size that have passed through different strides")
    only_copies = all(cell != FILL and cell.factor == 1 for axis in largest.axes for cell in axis)
    if (only_copies or keep_padding) and all((x.axes, x.fill) == (largest.axes, largest.fill) for x in images):
        return images
    return [at_origin(image) for image in images]


def shuffle(image: Image, table: Array) -> Image:
    """Pixel shuffle: channel k of the cell at phase (p, q) is the source's channel table[p, q, k]."""
    ratio = table.shape[0], table.shape[1]
    image = at_origin(image)
    if image.term.scale is None:
        scale = scale_of(image.size, ratio)
    elif ratio[0] == ratio[1]:
        scale = image.term.scale / ratio[0]
    else:
        raise Unsupported(f"it enlarges by {sides(ratio)}, and a layer has one scale for rows and columns")
    extent = image.extent[0] * ratio[0], image.extent[1] * ratio[1]
    return image_of(_shuffled(image.term, table, scale), image.size, extent)


def _shuffled(term: Term, table: Array, scale: Scale) -> Term:
    count = table.shape[2]
    match term:
        case Projection(weights=Constant() as weights, bias=bias) if term.source.scale == term.scale and (
            term.groups == 1 or _keeps_groups(table, term)
        ):
            bias = bias and bias.with_array(bias.array[table])
            return replace(term, count=count, scale=scale, weights=weights.with_array(weights.array[table]), bias=bias)
        case Pointwise(operands=(Projection() | Pointwise() as x,)) if (
            x.count == term.count
            and not term.compares_channels
            and all(a is x or (isinstance(a, Constant) and a.array.size == 1) for a in term.arguments)
        ):
            arguments = tuple(_shuffled(x, table, scale) if a is x else a for a in term.arguments)
            return replace(term, count=count, scale=scale, arguments=arguments)
    # Each channel picks from its own group of the source's.
    phases = table.shape[0] * table.shape[1]
    picks = np.eye(phases).reshape(*table.shape[:2], 1, phases, 1, 1).repeat(count, axis=2)
    source = select(term, table.transpose(2, 0, 1).ravel().tolist())
    return Projection(count, scale, "shuffled", source, fixed(picks), groups=count)


def _keeps_groups(table: Array, projection: Projection) -> bool:
    count, groups = table.shape[2], projection.groups
    if count % groups:
        return False
    return bool((table // (projection.count // groups) == np.arange(count) // (count // groups)).all())
