"""Operators that become projections: convolutions, linear layers, pooling and reductions."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from napc.importer.elementwise import apply
from napc.importer.images import (
    Image,
    Margins,
    align,
    image_of,
    ones_like,
    pad,
    project,
    project_to_global,
    whole_layer,
)
from napc.importer.node import Node, Operator
from napc.importer.tensors import Tensor, nchw, positions, reshape, to_nchw
from napc.importer.terms import (
    Array,
    Constant,
    Pointwise,
    Projection,
    Term,
    Unsupported,
    fixed,
    join,
    parts_of,
    select,
    single_channels,
)
from napc.importer.values import fixed_weights
from napc.spec.network import Pair


def _pair(node: Node, name: str) -> Pair:
    rows, columns = node.get(name, (1, 1))
    return rows, columns


def _extent(node: Node) -> Pair:
    """The rows and columns of its result. Refuses a node that makes no image."""
    if len(node.shape) != 4:
        raise Unsupported(f"it is {len(node.shape) - 2}-dimensional, and napc works on images; use the 2-d operator")
    return node.shape[2], node.shape[3]


def _margins(node: Node, totals: list[int]) -> Margins:
    """`totals` is the padding on each axis that `auto_pad` shares out."""
    mode = node.get("auto_pad")
    if mode.startswith("SAME") or node.get("output_shape"):
        rows, columns = ((n // 2, n - n // 2) if mode == "SAME_UPPER" else (n - n // 2, n // 2) for n in totals)
        return rows, columns
    top, left, bottom, right = node.get("pads", (0, 0, 0, 0))
    return (top, bottom), (left, right)


def _padded(node: Node, image: Image, window: Pair, fill: float) -> Image:
    stride, dilation, extent = _pair(node, "strides"), _pair(node, "dilations"), _extent(node)
    totals = [max((extent[a] - 1) * stride[a] + (window[a] - 1) * dilation[a] + 1 - image.extent[a], 0) for a in (0, 1)]
    return pad(image, _margins(node, totals), fill)


def _slide(node: Node, image: Image, label: str, window: Pair, **fields: Any) -> Image:
    stride, dilation = _pair(node, "strides"), _pair(node, "dilations")
    return project(image, label, _extent(node), window, stride, dilation=dilation, **fields)


def _conv(node: Node) -> Tensor:
    _extent(node)
    x, weights, bias, groups = node.x, node.constant("W"), node.constant("B"), node.get("group")
    assert weights  # the schema requires it
    count, filters = x.image.term.count, len(weights.array)
    folded = reshape(nchw(x.image, x.batch), (x.batch * count, 1, *x.image.extent))
    if count == 1 or x.dimensions != folded.dimensions:
        return node.result(_convolve(node, node.image, weights, bias, groups))
    # Channels that were folded into the batch all pass through the same filters.
    weights = weights.with_array(np.tile(weights.array, (count, 1, 1, 1)))
    bias = bias and bias.with_array(np.tile(bias.array, count))
    result = node.result(_convolve(node, x.image, weights, bias, count))
    return reshape(result, (x.batch * count, filters, *result.shape[2:]))


def _convolve(node: Node, image: Image, weights: Constant, bias: Constant | None, groups: int) -> Image:
    count, _, *taps = weights.array.shape
    window = taps[0], taps[1]
    image = _padded(node, image, window, 0.0)
    if bias and bias.is_fixed_at(0):
        bias = None
    channels = image.term.count
    if not weights.learned and bias is None and groups == channels and (channels > 1 or count == 1):
        # A fixed bank of filters is a feature for each filter.
        banks = [weights.array[n :: count // channels] for n in range(count // channels)]
        filtered = [_filtered(node, image, bank) for bank in banks]
        order = np.arange(count).reshape(-1, channels).T.ravel().tolist()
        return filtered[0].with_term(select(join([each.term for each in filtered]), order))
    if groups == 1:
        source, weights = _in_fewest_sources(image.term, weights)
        image = image.with_term(source)
    label = node.owner(weights, "conv")
    return _slide(node, image, label, window, count=count, weights=weights, bias=bias, groups=groups)


def _filtered(node: Node, image: Image, filters: Array) -> Image:
    count, _, rows, columns = filters.shape
    stencil = re.search(r"sobel\(\d+|binomial", str(fixed_weights(filters)[0]))
    label = node.label(stencil[0] if stencil else "filtered")
    result = _slide(node, image, label, (rows, columns), weights=fixed(filters), groups=count)
    term = result.term
    assert isinstance(term, Projection)
    taps = np.argwhere(filters[0, 0])
    if len(taps) == 1 and (filters == filters[0]).all() and filters.sum() == count:
        row, column = (np.array(term.offset) + taps[0] * term.dilation).tolist()
        if (row, column) == (0, 0) and term.scale == term.source.scale:
            return result.with_term(term.source)
        return result.with_term(replace(term, weights="copy", window=(1, 1), offset=(row, column), dilation=(1, 1)))
    return result


def _in_fewest_sources(source: Term, weights: Constant) -> tuple[Term, Constant]:
    """Where channels were interleaved or shuffled, reorders the weights instead."""
    singles = single_channels(source)
    ranks = {term: n for n, term in enumerate(dict.fromkeys(part.term for part in singles))}
    order = sorted(range(source.count), key=lambda k: (ranks[singles[k].term], singles[k].start))
    if len(parts_of(sorted_source := select(source, order))) < len(parts_of(source)):
        return sorted_source, weights.with_array(weights.array[:, order])
    return source, weights


def _conv_transpose(node: Node) -> Tensor:
    extent, image, weights, groups = _extent(node), node.image, node.constant("W"), node.get("group")
    assert weights  # the schema requires it
    stride, dilation, extra = _pair(node, "strides"), _pair(node, "dilations"), node.get("output_padding", (0, 0))
    source = whole_layer(image)
    if stride[0] != stride[1] or source.scale is None:
        raise Unsupported("it needs one stride for rows and columns, and a source of more than one cell")
    ratio, (channels, per_group, *taps) = stride[0], weights.array.shape
    full = [(image.extent[a] - 1) * ratio + (taps[a] - 1) * dilation[a] + 1 + extra[a] for a in (0, 1)]
    margins = _margins(node, [full[a] - extent[a] for a in (0, 1)])

    # Tap u adds source cell i to cell y = ratio * i + dilation * u - margin. So i = y // ratio - shift.
    distances = [dilation[a] * np.arange(taps[a]) - margins[a][0] for a in (0, 1)]
    shifts, phases = [d // ratio for d in distances], [d % ratio for d in distances]
    spacing = (dilation[0], dilation[1]) if ratio == 1 else (1, 1)
    rows, columns = ((shifts[a].max() - shifts[a]) // spacing[a] for a in (0, 1))
    kernel = weights.array.reshape(groups, -1, per_group, *taps).swapaxes(1, 2).reshape(-1, channels // groups, *taps)
    window = int(rows.max()) + 1, int(columns.max()) + 1
    table = np.zeros((ratio, ratio, *kernel.shape[:2], *window), np.float32)
    for u, v in np.ndindex(*taps):
        table[phases[0][u], phases[1][v], :, :, rows[u], columns[v]] = kernel[:, :, u, v]
    term = Projection(
        count=len(kernel),
        scale=source.scale / ratio,
        label=node.owner(weights, "conv_transpose"),
        source=source,
        weights=weights.with_array(table if ratio > 1 else table[0, 0]),
        bias=node.constant("B"),
        window=window,
        offset=(-int(shifts[0].max()), -int(shifts[1].max())),
        dilation=spacing,
        groups=groups,
    )
    return node.result(image_of(term, image.size, extent))


def _linear(node: Node) -> Tensor:
    x, weights, bias = node.x, node.constant("B"), node.constant("C")
    if weights is None or weights.array.ndim != 2 or node.get("transA"):
        raise Unsupported("it is no linear layer: that multiplies the last dimension by a constant matrix")
    matrix = (weights.array if node.get("transB") else weights.array.T) * np.float32(node.get("alpha", 1))
    image, summed, count, label = x.image, x.dimensions[-1], len(matrix), node.owner(weights, "linear")
    sizes = (image.term.count, *image.extent)
    if all(factor.axis == "c" for factor in summed) and x.shape[-1] == sizes[0]:
        (image,) = align([image])
        kernel = matrix[:, np.argsort(positions(summed, "c")), None, None]
        source, weights = _in_fewest_sources(image.term, weights.with_array(kernel))
        result = x.with_channels(-1, image.with_term(Projection(count, source.scale, label, source, weights)))
    elif all(factor.axis != "n" for factor in summed) and x.shape[-1] == math.prod(sizes):
        kernel = np.zeros((count, *sizes), np.float32)
        kernel[:, positions(summed, "c"), positions(summed, "y"), positions(summed, "x")] = matrix
        result = x.with_channels(-1, project_to_global(image, label, weights.with_array(kernel), count))
    else:
        raise Unsupported("it sums neither over the channels of a cell nor over a whole image")
    if bias is None:
        return result
    return apply("a + b", [result, bias.with_array(bias.array * np.float32(node.get("beta")))], label)


def _pool(node: Node) -> Tensor:
    _extent(node)
    image, window, label = node.image, _pair(node, "kernel_shape"), node.label("pooled")
    kind, fill = ("max", -math.inf) if node.kind == "MaxPool" else ("mean", 0.0)
    padded = _padded(node, image, window, fill)
    has_padding = padded.extent != image.extent
    if window == image.extent and not has_padding and max(window) > 3:  # adaptive pooling to one cell
        return node.result(project_to_global(image, label, kind))
    if node.get("ceil_mode"):
        padded = pad(padded, ((0, window[0]), (0, window[1])), fill)
    result = node.result(_slide(node, padded, label, window, weights=kind))
    if kind == "max" or not (node.get("ceil_mode") or (has_padding and not node.get("count_include_pad"))):
        return result
    if has_padding and node.get("count_include_pad"):
        raise Unsupported("it counts its padding, but not the cells that ceil_mode adds")
    inside = _slide(node, _padded(node, ones_like(image), window, 0.0), "inside", window, weights="mean")
    return apply("a / b", [result, node.result(inside)], label)


def _global_pool(node: Node) -> Tensor:
    return _reduced(node, range(2, len(node.x.shape)), "max" if node.kind == "GlobalMaxPool" else "mean", node.x)


def _reduce(node: Node) -> Tensor:
    x, kind = node.x, node.kind.removeprefix("Reduce").lower()
    axes = node.get("axes") or ([] if node.get("noop_with_empty_axes") else range(len(x.shape)))
    before, kind, after = {
        "min": ("-a", "max", "-a"),
        "l1": ("abs(a)", "sum", None),
        "l2": ("square(a)", "sum", "sqrt(a)"),
        "sumsquare": ("square(a)", "sum", None),
    }.get(kind, (None, kind, None))
    result = _reduced(node, axes, kind, apply(before, [x], node.label("each")) if before else x)
    return apply(after, [result], node.label("reduced")) if after else result


def _reduced(node: Node, axes: Any, kind: str, x: Tensor) -> Tensor:
    axes, label = [axis % len(x.shape) for axis in axes], node.label(kind)
    if len(x.shape) == 4 and any(len({factor.axis for factor in dimension}) > 1 for dimension in x.dimensions):
        x = to_nchw(x)
    image, factors = x.image, x.factors(axes)
    channels, cells = (math.prod(f.size for f in factors if f.axis in group) for group in ("c", "yx"))
    examples = any(factor.axis == "n" for factor in factors)
    if examples or channels not in (1, image.term.count) or cells not in (1, math.prod(image.extent)):
        raise Unsupported("it reduces neither all cells of a channel nor all channels of a cell")
    if cells > 1 or (x.is_nchw and {2, 3} <= set(axes) and image.term.scale is not None):
        image = project_to_global(image, label, kind)
    if channels > 1:
        (image,) = align([image])
        source = image.term
        if kind == "max":
            term = select(Pointwise(channels, source.scale, label, "channel_max(a)", (source,)), [0])
        else:
            weights = fixed(np.full((1, channels, 1, 1), 1 / channels if kind == "mean" else 1))
            term = Projection(1, source.scale, label, source, weights)
        image = image.with_term(term)
    kept = tuple(() if axis in axes else dimension for axis, dimension in enumerate(x.dimensions))
    return reshape(Tensor(image, kept), node.shape)


OPERATORS: dict[str, Operator] = {
    **{f"Reduce{kind}": _reduce for kind in ("L1", "L2", "Max", "Mean", "Min", "Sum", "SumSquare")},
    "AveragePool": _pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _linear,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "MatMul": _linear,
    "MaxPool": _pool,
}
