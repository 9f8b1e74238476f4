"""Operators that work within a cell."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce

import numpy as np
from onnx import TensorProto

from napc.importer.images import Image, align
from napc.importer.node import Node, Operator, Value
from napc.importer.tensors import Tensor, broadcast, per_channel, to_nchw, whole
from napc.importer.terms import Constant, Pointwise, Unsupported, copy_of, fixed, pointwise, reachable
from napc.importer.values import number
from napc.spec.algebra import Const
from napc.spec.expressions import ExpressionError, parse

# In a, b and c for the inputs, and {name} for an attribute.
FORMULAS = {
    "Abs": "abs(a)",
    "Add": "a + b",
    "Ceil": "-(-a // 1)",
    "Celu": "{alpha} * elu(a / {alpha})",
    "Cos": "cos(a)",
    "Div": "a / b",
    "Elu": "elu(a, {alpha})",
    "Erf": "erf(a)",
    "Exp": "exp(a)",
    "Floor": "a // 1",
    "HardSigmoid": "clip({alpha} * a + {beta}, 0, 1)",
    "HardSwish": "a * clip(a / 6 + 0.5, 0, 1)",
    "LeakyRelu": "leaky_relu(a, {alpha})",
    "Log": "log(a)",
    "Mish": "a * tanh(softplus(a))",
    "Mul": "a * b",
    "Neg": "-a",
    "Pow": "a ** b",
    "PRelu": "leaky_relu(a, b)",
    "Reciprocal": "1 / a",
    "Relu": "relu(a)",
    "Selu": "{gamma} * elu(a, {alpha})",
    "Sigmoid": "sigmoid(a)",
    "Sign": "(a > 0) - (a < 0)",
    "Sin": "sin(a)",
    "Softplus": "softplus(a)",
    "Softsign": "a / (1 + abs(a))",
    "Sqrt": "sqrt(a)",
    "Sub": "a - b",
    "Swish": "a * sigmoid(a, {alpha})",
    "Tanh": "tanh(a)",
    "ThresholdedRelu": "a if a > {alpha} else 0",
    "Where": "b if a else c",
}
CONDITIONS = {
    "And": "a * b",
    "Equal": "a == b",
    "Greater": "a > b",
    "GreaterOrEqual": "a >= b",
    "IsNaN": "a != a",
    "Less": "a < b",
    "LessOrEqual": "a <= b",
    "Not": "not a",
    "Or": "max(a, b)",
    "Xor": "a != b",
}
_WORDS = {"Add": "sum", "Sub": "difference", "Mul": "product", "Div": "ratio", "Where": "choice"}


def apply(formula: str, values: Sequence[Value], label: str, boolean: bool = False) -> Tensor:
    """A formula of values that are broadcast against each other."""
    shape = np.broadcast_shapes(*(v.shape if isinstance(v, Tensor) else v.array.shape for v in values))
    tensors = [value for value in values if isinstance(value, Tensor)]
    dimensions = broadcast(tensors, len(shape))
    if dimensions is None:
        tensors = [to_nchw(tensor) for tensor in tensors]
        dimensions = broadcast(tensors, len(shape))
    if dimensions is None:
        raise Unsupported(f"it broadcasts {' against '.join(str(list(tensor.shape)) for tensor in tensors)}")
    padded = _with_new_fill(formula, values)
    images = [padded] if padded else align([tensor.image for tensor in tensors])
    result = Tensor(images[0], dimensions)
    for axis in np.flatnonzero(np.not_equal(result.shape, shape)):  # a constant is the larger there
        if any(factor.axis == "c" for factor in result.factors()) or not result.is_channel_axis(int(axis)):
            raise Unsupported(f"it broadcasts {list(result.shape)} to {list(shape)}")
        result = replace(result, dimensions=(*dimensions[:axis], whole("c", shape[axis]), *dimensions[axis + 1 :]))

    terms = (image.term for image in images)
    arguments = [next(terms) if isinstance(v, Tensor) else per_channel(v, result.dimensions) for v in values]
    term = pointwise(formula, arguments, label, boolean)
    count = math.prod(factor.size for factor in result.factors() if factor.axis == "c")
    return replace(result, image=images[0].with_term(term if term.count == count else copy_of(term, count)))


def _with_new_fill(formula: str, values: Sequence[Value]) -> Image | None:
    """A function of an array that is padded with a number is that function, padded with another number."""
    first, *others = values
    if not isinstance(first, Tensor) or not first.is_nchw or not first.image.has_fill:
        return None
    numbers = [first.image.fill] + [
        v.array.item() for v in others if isinstance(v, Constant) and not v.learned and v.array.size == 1
    ]
    if len(numbers) < len(values) or any(cell.factor != 1 for axis in first.image.axes for cell in axis):
        return None
    with suppress(ExpressionError):
        if isinstance(fill := parse(formula, dict(zip("abc", map(Const, numbers), strict=False))), Const):
            return replace(first.image, fill=fill.value)
    return None


def _formula(node: Node) -> Tensor:
    attributes = {name: number(node.get(name)) for name in ("alpha", "beta", "gamma") if name in node.schema.attributes}
    formula = FORMULAS[node.kind].format(**attributes).replace("elu(a, 1)", "elu(a)")
    if node.kind == "Div" and any(isinstance(v, Constant) and v.array.dtype.kind in "iu" for v in node.inputs):
        raise Unsupported("it divides integers, and napc computes in float32")
    if node.kind == "Mul" and (faded := _faded(*node.inputs)):
        return faded
    if node.kind == "Where" and _restores_nan(*node.inputs):
        maximum: Tensor = node.inputs[2]
        return maximum
    return apply(formula, node.inputs, node.label(_WORDS.get(node.kind, node.kind.lower())))


def _restores_nan(condition: Value, then: Value, otherwise: Value) -> bool:
    """Whether a Where only puts back the NaNs that ONNX's maximum drops. napc's keeps them."""
    if not (isinstance(condition, Tensor) and isinstance(then, Constant) and isinstance(otherwise, Tensor)):
        return False
    return bool(np.isnan(then.array).all()) and any(
        isinstance(term, Pointwise) and term.formula == "a != a" for term in reachable([condition.image.term])
    )


def _faded(x: Value, factors: Value) -> Tensor | None:
    """A product with a fixed number for each row or for each column may be part of the border `fade`."""
    if not (isinstance(x, Tensor) and x.is_nchw and isinstance(factors, Constant)) or factors.learned:
        return None
    for axis, shape in enumerate([(x.shape[2], 1), (x.shape[3],)]):
        if factors.array.shape == shape and len(np.unique(factors.array)) > 1 and factors.array.max() == 1:
            cells = zip(x.image.axes[axis], factors.array.ravel().tolist(), strict=True)
            scaled = [cell._replace(factor=cell.factor * factor) for cell, factor in cells]
            return replace(x, image=x.image.with_axis(axis, scaled))
    return None


def _condition(node: Node) -> Tensor:
    return apply(CONDITIONS[node.kind], node.inputs, "mask", boolean=True)


def _variadic(node: Node) -> Value:
    formula = {"Max": "max(a, b)", "Min": "min(a, b)"}.get(node.kind, "a + b")
    label = node.label(node.kind.lower())
    first = next(value for value in node.inputs if isinstance(value, Tensor))
    others = list(node.inputs)
    others.remove(first)

    # A tie's gradient goes to the first operand, as it does in PyTorch's `clamp`, which is exported as Max and Min.
    result = reduce(lambda a, b: apply(formula, [a, b], label), others, first)
    return apply("a / b", [result, fixed(len(node.inputs))], label) if node.kind == "Mean" else result


def _clip(node: Node) -> Tensor:
    low, high = (np.ravel(node.get(name, bound))[0] for name, bound in (("min", -math.inf), ("max", math.inf)))
    has_low, has_high = low > -3e38, high < 3e38
    if has_low and has_high:
        formula = f"clip(a, {number(min(low, high))}, {number(high)})"
    elif has_low:
        formula = f"max(a, {number(low)})"
    elif has_high:
        formula = f"min(a, {number(high)})"
    else:
        return node.x
    return apply(formula, [node.x], node.label("clipped"))


def _gelu(node: Node) -> Tensor:
    by_tanh = "0.5 * a * (1 + tanh(sqrt(2 / pi) * (a + 0.044715 * a * a * a)))"
    return apply(by_tanh if node.get("approximate") == "tanh" else "gelu(a)", [node.x], node.label("gelu"))


def cast(x: Tensor, element: int) -> Tensor:
    if x.image.term.boolean or element in (TensorProto.FLOAT, TensorProto.DOUBLE):
        return x
    if element == TensorProto.BOOL:
        return apply("a != 0", [x], "mask", boolean=True)
    kind = TensorProto.DataType.Name(element).lower()
    raise Unsupported(f"it rounds to {kind}, and napc computes in float32; cast outside the model")


def _dropout(node: Node) -> Tensor:
    if node.get("training_mode") and node.get("ratio", 0.5):
        raise Unsupported("it is in training mode; call the module's eval() before exporting")
    return node.x


def _softmax(node: Node) -> Tensor:
    x, axis = node.x, node.get("axis") % len(node.x.shape)
    axes = range(axis, len(x.shape)) if node.schema.since_version < 13 else [axis]
    if sorted(x.factors(axes)) != list(whole("c", x.image.term.count)):
        raise Unsupported("it is not over the channels of a cell; use dim=1 of [N, C, H, W] or of a linear layer")
    if node.kind == "Softmax":
        return apply("softmax(a)", [x], node.label("softmax"))
    return apply("a - channel_max(a) - log(channel_sum(exp(a - channel_max(a))))", [x], node.label("log_softmax"))


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(FORMULAS, _formula),
    **dict.fromkeys(CONDITIONS, _condition),
    **dict.fromkeys(["Max", "Mean", "Min", "Sum"], _variadic),
    "Cast": lambda node: cast(node.x, node.get("to")),
    "Clip": _clip,
    "Dropout": _dropout,
    "Gelu": _gelu,
    "LogSoftmax": _softmax,
    "Softmax": _softmax,
}
