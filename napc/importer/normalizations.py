"""Group, instance, layer and batch normalisation."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from napc.importer.elementwise import apply
from napc.importer.images import align, image_of, whole_layer
from napc.importer.node import Node, Operator
from napc.importer.tensors import Tensor, reshape
from napc.importer.terms import Constant, Normalized, Term, Unsupported


def _normalized(node: Node, x: Tensor, axes: range) -> Tensor:
    term: Term = x.image.term
    kept = [f for f in x.factors(range(axes.start)) if f.axis != "n"]
    channels = [f for f in kept if f.axis == "c"]
    groups = math.prod(f.size for f in channels)
    cells_kept = math.prod(f.size for f in kept if f.axis != "c")
    in_blocks = all(f.stride >= term.count // groups for f in channels)
    if any(f.axis == "n" for f in x.factors(axes)) or not in_blocks or cells_kept not in (1, math.prod(x.image.extent)):
        raise Unsupported("it is neither over a group of channels in all cells, nor over the channels of one cell")
    label, epsilon = node.owner(node.constant("scale") or node.constant("Scale"), "norm"), node.get("epsilon")
    if cells_kept > 1:
        (image,) = align([x.image])
        term = Normalized(term.count, term.scale, label, image.term, groups, "channels", epsilon)
        return replace(x, image=image.with_term(term))
    term = Normalized(term.count, term.scale, label, whole_layer(x.image), groups, "cells", epsilon)
    return replace(x, image=image_of(term, x.image.size))


def _affine(node: Node, x: Tensor, scale: Constant | None, shift: Constant | None, trailing: int = 0) -> Tensor:
    """`trailing` dimensions of x follow those of the scale and the shift."""
    for formula, constant, neutral in (("a * b", scale, 1), ("a + b", shift, 0)):
        if constant is None:
            continue
        # Where a module has no such parameter, exporters make one up.
        if (constant.array == neutral).all() and constant.origin.startswith("val_"):
            continue
        shaped = constant.with_array(constant.array.reshape(constant.array.shape + (1,) * trailing))
        x = apply(formula, [x, shaped], node.owner(scale, "norm"))
    return x


def _instance_normalization(node: Node) -> Tensor:
    rank = len(node.x.shape)
    result = _normalized(node, node.x, range(2, rank))
    return _affine(node, result, node.constant("scale"), node.constant("B"), rank - 2)


def _group_normalization(node: Node) -> Tensor:
    x, groups = node.x, node.get("num_groups")
    grouped = reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    result = _normalized(node, grouped, range(2, 3))
    scale, shift = node.constant("scale"), node.constant("bias")
    if node.schema.since_version < 21:  # one for each group
        return reshape(_affine(node, result, scale, shift, 1), x.shape)
    return _affine(node, reshape(result, x.shape), scale, shift, len(x.shape) - 2)


def _layer_normalization(node: Node) -> Tensor:
    rank = len(node.x.shape)
    result = _normalized(node, node.x, range(node.get("axis") % rank, rank))
    return _affine(node, result, node.constant("Scale"), node.constant("B"))


def _batch_normalization(node: Node) -> Tensor:
    if node.get("training_mode") or len(node.proto.output) > 1:
        raise Unsupported("it is in training mode, which mixes examples; call the module's eval() before exporting")
    scale, shift, mean, variance = (node.constant(formal.name) for formal in node.schema.inputs[1:])
    assert scale and shift and mean and variance  # the schema requires them
    gain = scale.array / np.sqrt(variance.array + node.get("epsilon"))
    shift = shift.with_array(shift.array - gain * mean.array)
    return _affine(node, node.x, scale.with_array(gain), shift, len(node.x.shape) - 2)


OPERATORS: dict[str, Operator] = {
    "BatchNormalization": _batch_normalization,
    "GroupNormalization": _group_normalization,
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _layer_normalization,
}
