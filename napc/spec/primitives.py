"""The operations that every expression is made of. All stages take what they know of one from this table."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Primitive:
    meaning: Callable[..., Any]  # over NumPy arrays
    # The gradient of each of the arguments a, b, c, d, given the result y and its gradient g. Rules use y where they
    # can, because an activity is stored anyway. They select and do not multiply by 0, so that an infinite slope
    # behind a flat piece gives 0.
    gradients: tuple[str, ...]
    code: str  # the operator or function in generated code; "r_" stands before the names that C reserves
    onnx: str | None  # None where it takes several operators

    def __call__(self, *arguments: Any) -> Any:
        return self.meaning(*arguments)


def _across_channels(reduce: Callable[..., Any], onnx: str) -> Primitive:
    """Of [N, K, H, W], in a feature's transfer alone. Lowering turns it into windows."""
    return Primitive(lambda x: np.broadcast_to(reduce(x, axis=1, keepdims=True), x.shape), (), "", onnx)


_ONE_MINUS_EXP = "if_less(y, 0.03, y * (1 - y * (0.5 - y * (1 / 6))), 1 - exp(-y))"  # a series where it would cancel

PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(np.add, ("g", "g"), "+", "Add"),
    "sub": Primitive(np.subtract, ("g", "-g"), "-", "Sub"),
    "mul": Primitive(np.multiply, ("g * b", "g * a"), "*", "Mul"),
    "div": Primitive(np.divide, ("g / b", "-(g * y / b)"), "/", "Div"),
    "neg": Primitive(np.negative, ("-g",), "-", "Neg"),
    "pow": Primitive(np.power, ("g * b * pow(a, b - 1)", "if_less(0, a, g * y * ln(a), 0)"), "r_pow", "Pow"),
    "floor": Primitive(np.floor, ("0",), "r_floor", "Floor"),
    "abs": Primitive(np.abs, ("if_less(0, a, g, if_less(a, 0, -g, 0))",), "r_abs", "Abs"),
    # These two keep a NaN, and give a tie's gradient to their first argument.
    "max": Primitive(np.maximum, ("if_less(a, b, 0, g)", "if_less(a, b, g, 0)"), "max_nan", "Max"),
    "min": Primitive(np.minimum, ("if_less(b, a, 0, g)", "if_less(b, a, g, 0)"), "min_nan", "Min"),
    "exp": Primitive(np.exp, ("if_equal(g, 0, 0, g * y)",), "r_exp", "Exp"),
    "ln": Primitive(np.log, ("g / a",), "r_log", "Log"),
    "root": Primitive(np.sqrt, ("g * 0.5 / y",), "r_sqrt", "Sqrt"),
    "tanh": Primitive(np.tanh, ("g * (1 - y * y)",), "r_tanh", "Tanh"),
    "logistic": Primitive(lambda x: np.exp(-np.logaddexp(0.0, -x)), ("g * (y * (1 - y))",), "logistic", "Sigmoid"),
    "log1pexp": Primitive(lambda x: np.logaddexp(0.0, x), (f"g * {_ONE_MINUS_EXP}",), "log1pexp", "Softplus"),
    "erf": Primitive(np.vectorize(math.erf, [float]), ("g * (2 / root(pi) * exp(-(a * a)))",), "r_erf", "Erf"),
    "sin": Primitive(np.sin, ("g * cos(a)",), "r_sin", "Sin"),
    "cos": Primitive(np.cos, ("-(g * sin(a))",), "r_cos", "Cos"),
    "if_less": Primitive(
        lambda a, b, then, otherwise: np.where(a < b, then, otherwise),
        ("0", "0", "if_less(a, b, g, 0)", "if_less(a, b, 0, g)"),
        "if_less",
        None,
    ),
    "if_equal": Primitive(
        lambda a, b, then, otherwise: np.where(a == b, then, otherwise),
        ("0", "0", "if_equal(a, b, g, 0)", "if_equal(a, b, 0, g)"),
        "if_equal",
        None,
    ),
    "channel_max": _across_channels(np.max, "ReduceMax"),
    "channel_sum": _across_channels(np.sum, "ReduceSum"),
}
ACROSS_CHANNELS = ("channel_max", "channel_sum")  # a checked network never applies them to a constant
