"""Operators that only move values. None of them becomes a stored copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from napc.importer.elementwise import apply
from napc.importer.images import Image, align, ones_like, pad, project, scale_of, spread
from napc.importer.node import Node, Operator, Value
from napc.importer.tensors import Factor, Tensor, nchw, reshape, to_nchw, transpose
from napc.importer.terms import Constant, Unsupported, copy_of, fixed, join, parts_of, select


def _reshape(node: Node) -> Tensor:
    return reshape(node.x, node.shape)


def _transpose(node: Node) -> Tensor:
    return transpose(node.x, node.get("perm", range(len(node.shape))[::-1]))


def _depth_to_space(node: Node) -> Tensor:
    (batch, channels, rows, columns), r = node.x.shape, node.get("blocksize")
    if node.get("mode") == "CRD":
        blocks = transpose(reshape(node.x, (batch, channels // r**2, r, r, rows, columns)), (0, 1, 4, 2, 5, 3))
    else:
        blocks = transpose(reshape(node.x, (batch, r, r, channels // r**2, rows, columns)), (0, 3, 4, 1, 5, 2))
    return to_nchw(reshape(blocks, node.shape))


def _space_to_depth(node: Node) -> Tensor:
    (batch, channels, rows, columns), r = node.x.shape, node.get("blocksize")
    blocks = reshape(node.x, (batch, channels, rows // r, r, columns // r, r))
    order = (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return to_nchw(reshape(transpose(blocks, order), node.shape))


def _take(x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    if list(indices) == list(range(x.shape[axis])):
        return x
    if not x.is_channel_axis(axis) and not (x.ends_in_hw and axis % 4 > 1):
        x = to_nchw(x)
    if x.is_channel_axis(axis):
        return x.with_channels(axis, x.image.with_term(select(x.image.term, indices)))
    if axis % 4 == 0:
        raise Unsupported("it picks among the examples of the batch")
    cells = x.image.axes[axis % 4 - 2]
    return x.with_hw(x.image.with_axis(axis % 4 - 2, [cells[n] for n in indices]))


def _slice(node: Node) -> Tensor:
    x, starts = node.x, node.get("starts")
    axes, steps = node.get("axes", range(len(starts))), node.get("steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, node.get("ends"), steps, strict=True):
        x = _take(x, axis, range(x.shape[axis])[start:end:step])
    return _subsampled(x) if x.is_nchw and max(steps) > 1 else x


def _subsampled(x: Tensor) -> Tensor:
    """Every r-th row and column of a layer is a projection to a coarser one."""
    image = x.image
    strides = {b.position - a.position for axis in image.axes for a, b in pairwise(axis)}
    if len(strides) != 1 or (stride := strides.pop()) < 2 or image.has_fill:
        return x
    for n, axis in enumerate(x.image.axes):
        image = image.with_axis(n, [axis[0]._replace(position=p) for p in range(axis[0].position, image.layer[n])])
    return nchw(project(image, "subsampled", x.image.extent, (1, 1), (stride, stride)), x.batch)


def _gather(node: Node) -> Tensor:
    indices, axis = np.asarray(node.get("indices")), node.get("axis", 0)
    # PyTorch's newer exporter writes x[:, [2, 1, 0]] as a GatherND along one axis, between two transposes.
    if node.kind == "GatherND" and (indices.shape[-1] != 1 or node.get("batch_dims")):
        fix = 'for the resizing mode "nearest-exact", use "nearest", which enlarges by a whole factor alike'
        raise Unsupported(f"it picks along several axes at once; {fix}")
    return reshape(_take(node.x, axis, (indices.ravel() % node.x.shape[axis]).tolist()), node.shape)


def _split(node: Node) -> list[Tensor]:
    x, axis = node.x, node.get("axis")
    total = x.shape[axis]
    lengths = node.get("split", 1 if node.kind == "SplitToSequence" else -(-total // len(node.proto.output)))
    ends = list(accumulate(lengths)) if isinstance(lengths, list) else [*range(lengths, total, lengths), total]
    pieces = [_take(x, axis, range(start, stop)) for start, stop in pairwise([0, *ends])]
    if node.get("split") is None and node.get("keepdims") == 0:
        return [reshape(piece, tuple(np.delete(piece.shape, axis).tolist())) for piece in pieces]
    return pieces


def _sequence_at(node: Node) -> Value:
    item: Value = node.inputs[0][node.get("position")]
    return item


def _concat(node: Node) -> Tensor:
    axis = node.get("axis") % len(node.shape)
    like = next(value for value in node.inputs if isinstance(value, Tensor))
    tensors = [value if isinstance(value, Tensor) else _filled(like, value, axis) for value in node.inputs]
    if len(tensors) == 1:
        return like
    if len({x.dimensions[:axis] + x.dimensions[axis + 1 :] for x in tensors}) == 1:  # laid out alike
        if all(x.is_channel_axis(axis) for x in tensors):
            return like.with_channels(axis, _joined(tensors))
        if axis > 1 and all(x.ends_in_hw for x in tensors):
            return _side_by_side(tensors, axis - 2)
        if not like.is_nchw and all(x.shape[axis] == 1 for x in tensors):  # torch.stack
            stack = (Factor("c", len(tensors), like.image.term.count),)
            return Tensor(_joined(tensors), (*like.dimensions[:axis], stack, *like.dimensions[axis + 1 :]))
    if axis == 0:
        raise Unsupported("it joins along the batch")
    tensors = [to_nchw(x) for x in tensors]
    return nchw(_joined(tensors), like.batch) if axis == 1 else _side_by_side(tensors, axis - 2)


def _joined(tensors: Sequence[Tensor]) -> Image:
    images = align([x.image for x in tensors], keep_padding=True)
    return images[0].with_term(join([image.term for image in images]))


def _side_by_side(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Pieces of one array, as circular padding and rolling join them."""
    if len({(parts_of(x.image.term), x.image.axes[1 - axis], x.image.fill) for x in tensors}) > 1:
        raise Unsupported("it puts different arrays side by side; napc joins only channels")
    cells = [cell for x in tensors for cell in x.image.axes[axis]]
    return tensors[0].with_hw(tensors[0].image.with_axis(axis, cells))


def _filled(like: Tensor, constant: Constant, axis: int) -> Tensor:
    """Constant channels, to be joined to those of a tensor."""
    if not like.is_channel_axis(axis):
        raise Unsupported("it joins a constant to rows or columns; pad them instead")
    (image,) = align([like.image])
    return apply("a * b", [like.with_channels(axis, ones_like(image)), constant], "constant")


def _pad(node: Node) -> Tensor:
    x, pads = node.x, node.get("pads")
    if len(x.shape) != 4:
        raise Unsupported(f"it pads an array of {list(x.shape)}, which is no image")
    margins = [(0, 0)] * 4
    for n, axis in enumerate(node.get("axes", range(4))):
        margins[axis] = pads[n], pads[n + len(pads) // 2]
    value = float(np.ravel(node.get("constant_value", node.get("value", 0)))[0])
    mode = node.get("mode")
    if any(margins[0]) or (any(margins[1]) and (mode != "constant" or min(margins[1]) < 0)):
        raise Unsupported("it pads the batch, or the channels with anything but a number")
    if any(margins[1]) or not x.ends_in_hw:
        x = to_nchw(x)
    if any(margins[1]):
        before, after = ([_filled(x, fixed(np.full((n, 1, 1), value)), 1)] if n else [] for n in margins[1])
        x = nchw(_joined([*before, x, *after]), x.batch)
    return x.with_hw(pad(x.image, (margins[2], margins[3]), value if mode == "constant" else mode))


def _expand(node: Node) -> Tensor:
    x, shape = node.x, node.shape
    if x.shape == shape:
        return x
    if node.kind == "Tile" and x.is_nchw and (x.shape[0], *x.shape[2:]) == (shape[0], *shape[2:]):
        return _take(x, 1, [k % x.shape[1] for k in range(shape[1])])
    if len(shape) == 4:
        image, extent = node.image, (shape[2], shape[3])
        if image.extent == (1, 1) != extent:
            image = spread(image, scale_of(image.size, extent), extent)
        if image.term.count == 1 < shape[1]:
            image = image.with_term(copy_of(image.term, shape[1]))
        if (result := node.result(image)).shape == shape:
            return result
    elif len(shape) == len(x.shape):  # as repeat_interleave does
        grown = [axis for axis, length in enumerate(shape) if length != x.shape[axis]]
        if len(grown) == 1 and x.shape[grown[0]] == 1:
            count, copies = x.image.term.count, shape[grown[0]]
            dimensions = list(x.dimensions)
            dimensions[grown[0]] = (Factor("c", copies, count),)
            return replace(x, image=x.image.with_term(join([x.image.term] * copies)), dimensions=tuple(dimensions))
    raise Unsupported(f"it repeats {list(x.shape)} to {list(shape)}; napc repeats only a single channel or cell")


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(["Flatten", "Reshape", "Squeeze", "Unsqueeze"], _reshape),
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Gather": _gather,
    "GatherND": _gather,
    "Pad": _pad,
    "SequenceAt": _sequence_at,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "SplitToSequence": _split,
    "Tile": _expand,
    "Transpose": _transpose,
}
