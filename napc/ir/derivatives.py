"""Derivatives of pointwise expressions."""

from __future__ import annotations

from collections.abc import Callable

from napc.ir.program import When, when
from napc.spec.algebra import ONE, ZERO, Call, Const, Expr, call, walk


def _less(a: Expr | float, b: Expr | float, then: Expr | float, otherwise: Expr | float) -> Expr:
    return call("if_less", a, b, then, otherwise)


def _to_winner(g: Expr, low: Expr, high: Expr) -> tuple[Expr, Expr]:
    """To the second argument where low < high, else to the first. A result that was recovered from a scaled
    activity is rounded, so it can stand in for the second argument only against 0."""
    return _less(low, high, 0, g), _less(low, high, g, 0)


def _one_minus_exp(y: Expr) -> Expr:
    """1 - exp(-y), by its series where the difference would cancel."""
    return _less(y, 0.03, y * (1 - y * (0.5 - y * (1 / 6))), 1 - call("exp", -y))


# For each primitive: from the gradient g of its result y and its arguments, the gradient of each argument.
# Rules use y where they can, because an activity is stored anyway. They select rather than multiply by 0,
# so that an infinite slope behind a flat piece gives 0.
RULES: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g * y / b)),
    "neg": lambda g, y, a: (-g,),
    "pow": lambda g, y, a, b: (g * b * call("pow", a, b - 1), _less(0, a, g * y * call("ln", a), 0)),
    "floor": lambda g, y, a: (ZERO,),
    "abs": lambda g, y, a: (_less(0, a, g, _less(a, 0, -g, 0)),),
    "max": lambda g, y, a, b: _to_winner(g, a, y if a == ZERO else b),
    "min": lambda g, y, a, b: _to_winner(g, y if a == ZERO else b, a),
    "exp": lambda g, y, a: (call("if_equal", g, 0, 0, g * y),),
    "ln": lambda g, y, a: (g / a,),
    "root": lambda g, y, a: (g * 0.5 / y,),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "logistic": lambda g, y, a: (g * (y * (1 - y)),),
    "log1pexp": lambda g, y, a: (g * _one_minus_exp(y),),
    "if_less": lambda g, y, a, b, p, q: (ZERO, ZERO, _less(a, b, g, 0), _less(a, b, 0, g)),
    "if_equal": lambda g, y, a, b, p, q: (
        ZERO,
        ZERO,
        call("if_equal", a, b, g, 0),
        call("if_equal", a, b, 0, g),
    ),
}


def pull_back(root: Expr, gradient: Expr) -> dict[Expr, Expr]:
    """The gradient of each leaf of `root`, given that of `root`."""
    gradients = {root: gradient}
    for node in reversed(list(walk(root))):
        if isinstance(node, Call) and (g := gradients.pop(node, ZERO)) != ZERO:
            for argument, part in zip(node.args, RULES[node.op](g, node, *node.args), strict=True):
                gradients[argument] = gradients.get(argument, ZERO) + part
        elif isinstance(node, When):
            part = when(node.condition, gradients.pop(node, ZERO))
            gradients[node.value] = gradients.get(node.value, ZERO) + part
    return {leaf: g for leaf, g in gradients.items() if g != ZERO}


def recoverable(root: Expr, stored: Expr) -> dict[Expr, Expr]:
    """The nodes of `root` whose values follow, without loss, from its `stored` value."""
    known = {root: stored}
    while True:
        match root:
            case Call("mul", (Const(c), inner) | (inner, Const(c))) if c:
                stored = stored * (ONE / c)
            case Call("div", (inner, Const(c))) if c:
                stored = stored * c
            case Call("neg", (inner,)):
                stored = -stored
            case _:
                return known
        root = inner
        known[root] = stored
