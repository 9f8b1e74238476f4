"""Resize, in whichever mode. Its weights are read off ONNX Runtime's answer to a unit impulse."""

from __future__ import annotations

from fractions import Fraction

import numpy as np
from onnx import TensorProto, helper

from napc.importer.images import at_origin, image_of, pad, project, scale_of, sides, spread, whole_layer
from napc.importer.model import session_of
from napc.importer.node import Node, Operator
from napc.importer.tensors import Tensor
from napc.importer.terms import Array, Projection, Unsupported, fixed
from napc.spec.stencils import bilinear

_CELLS = 12  # of the coarser side in the trial; no mode reaches half as far
_OPSET = 19


def _resize(node: Node) -> Tensor:
    image, shape, label = node.image, node.shape, node.label("resized")
    extent = shape[2], shape[3]
    if shape[:2] != node.x.shape[:2]:
        raise Unsupported("it resizes the batch or the channels")
    if node.schema.since_version < 11 or node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unsupported("it crops, or is of an opset before 11; export with a newer opset")
    if image.term.scale is None:
        return node.result(spread(image, scale_of(image.size, extent), extent))
    ratios = {Fraction(extent[a], image.extent[a]) for a in (0, 1)}
    if scales := node.get("scales"):
        ratios = {Fraction(scale).limit_denominator(1000) for scale in ([1, 1, *scales])[-2:]}
    ratio = ratios.pop()
    if ratios or 1 not in (ratio.numerator, ratio.denominator):
        cause = f"it resizes {sides(image.extent)} to {sides(extent)}, which is not by one whole factor"
        raise Unsupported(f"{cause}; export at a size that all strides divide, or resize outside the model")

    taps, offset = _taps(node, ratio)
    count, length = image.term.count, taps.shape[1]
    weights = np.einsum("pu,qv->pquv", taps, taps)[:, :, None, None].repeat(count, axis=2)
    if ratio < 1:
        margins = (-offset, max(offset + length - ratio.denominator, 0))
        padded, stride = pad(image, (margins, margins), "edge"), (ratio.denominator, ratio.denominator)
        kernel = fixed(weights[0, 0])
        return node.result(project(padded, label, extent, (length, length), stride, weights=kernel, groups=count))
    scale = image.term.scale / ratio
    if (length, offset) == (1, 0):
        source = at_origin(image).term
        term = source if ratio == 1 else Projection(count, scale, label, source, boolean=source.boolean)
    elif (length, offset) == (3, -1) and np.allclose(weights, bilinear(ratio.numerator), atol=1e-6):
        term = Projection(count, scale, label, whole_layer(image), "bilinear")
    else:
        window, start = (length, length), (offset, offset)
        source = whole_layer(image)
        term = Projection(count, scale, label, source, fixed(weights), None, window, start, groups=count, border="edge")
    return node.result(image_of(term, image.size, extent))


def _taps(node: Node, ratio: Fraction) -> tuple[Array, int]:
    """The weights along one axis, as [phase, tap], and the first tap's offset. The border is `edge`."""
    phases, stride = ratio.numerator, ratio.denominator
    length = _CELLS * stride
    matrix = _response(node, length, ratio)
    middle = matrix[_CELLS // 2 * phases :][:phases]
    used = np.flatnonzero(np.abs(middle).max(axis=0) > 1e-6)
    taps, offset = middle[:, used[0] : used[-1] + 1], int(used[0]) - _CELLS // 2 * stride
    expected = np.zeros_like(matrix)
    for y, row in enumerate(expected):
        np.add.at(row, (y // phases * stride + offset + np.arange(taps.shape[1])).clip(0, length - 1), taps[y % phases])
    if not np.allclose(matrix, expected, atol=1e-5):
        cause = "its weights differ from place to place, as with align_corners or antialias"
        raise Unsupported(f"{cause}; set both to False, and fine-tune the model if its results change")
    return taps.round(6), offset


def _response(node: Node, length: int, ratio: Fraction) -> Array:
    """The matrix by which the node would multiply a row of this length."""
    trial = helper.make_node("Resize", ["x", "", "", "sizes"], ["y"])
    trial.attribute.extend(a for a in node.proto.attribute if a.name not in ("axes", "keep_aspect_ratio_policy"))
    sizes = helper.make_tensor("sizes", TensorProto.INT64, [4], [1, length, 1, int(length * ratio)])
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([trial], "trial", [x], [y], [sizes])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", _OPSET)])
    (result,) = session_of(model).run(None, {"x": np.eye(length, dtype=np.float32)[None, :, None]})
    matrix: Array = result[0, :, 0].T
    return matrix


OPERATORS: dict[str, Operator] = {"Resize": _resize}
