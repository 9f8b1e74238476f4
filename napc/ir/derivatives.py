"""Derivatives of pointwise expressions, by the rules in the table of primitives."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache, partial

from napc.ir.program import When, when
from napc.spec.algebra import ONE, PRIMITIVES, ZERO, Call, Const, Expr, Var, call, closure, evaluate, walk
from napc.spec.expressions import parse_definition

_ARGUMENTS = "abcd"
_CALLS: dict[str, Callable[..., Expr]] = {op: partial(call, op) for op in PRIMITIVES}
_CHOICES = ("if_less", "if_equal")
# Their rules give a gradient of 0 for 0, whatever the values.
_KEEP_ZERO = ("add", "sub", "neg", "abs", "max", "min", "exp", *_CHOICES)


@cache
def _rules(op: str) -> tuple[Expr, ...]:
    names = {name: Var(name) for name in ("g", "y", *_ARGUMENTS)}
    return tuple(parse_definition(text, names) for text in PRIMITIVES[op].gradients)


def _gradient_operands(node: Expr) -> tuple[Expr, ...]:
    """Those that get a gradient."""
    if not isinstance(node, Call):
        return node.operands
    return tuple(a for a, rule in zip(node.args, _rules(node.op), strict=True) if rule != ZERO)


def gradient_nodes(root: Expr) -> set[Expr]:
    """The nodes that the gradient of `root` reaches."""
    return closure([root], _gradient_operands)


def is_singular(node: Expr) -> bool:
    """Whether it can be infinite or NaN for moderate arguments."""
    return isinstance(node, Call) and node.op in ("div", "pow", "ln", "root", "exp")


def conditional_nodes(nodes: Collection[Expr]) -> set[Expr]:
    """Of the `gradient_nodes`, those that one branch of an `if` uses and the other does not.

    A maximum or minimum keeps a NaN, but can leave out an infinity, and then counts as an `if` too.
    """
    found: set[Expr] = set()
    has_singular = any(map(is_singular, nodes))
    for node in nodes:
        if isinstance(node, Call) and (node.op in _CHOICES or (has_singular and node.op in ("max", "min"))):
            in_one = gradient_nodes(node.args[-2]) ^ gradient_nodes(node.args[-1])
            if node.op in _CHOICES or any(map(is_singular, in_one)):
                found |= in_one
    return found


def pull_back(root: Expr, gradient: Expr, conditional: Collection[Expr] = ()) -> dict[Expr, Expr]:
    """The gradient of each leaf of `root`, given that of `root`.

    A `conditional` node may be infinite or NaN where it is not used, so there a gradient of 0 passes on exactly 0.
    """
    gradients = {root: gradient}
    for node in reversed(list(walk(root))):
        if isinstance(node, Call) and (g := gradients.pop(node, ZERO)) != ZERO:
            guarded = node in conditional and node.op not in _KEEP_ZERO and not _scales(node)
            for argument, part in _parts(node, g):
                part = call("if_equal", g, ZERO, ZERO, part) if guarded else part
                gradients[argument] = gradients.get(argument, ZERO) + part
        elif isinstance(node, When):
            part = when(node.condition, gradients.pop(node, ZERO))
            gradients[node.value] = gradients.get(node.value, ZERO) + part
    return {leaf: g for leaf, g in gradients.items() if g != ZERO}


def _scales(node: Call) -> bool:
    return node.op == "mul" and any(isinstance(a, Const) for a in node.args)


def _parts(node: Call, g: Expr) -> list[tuple[Expr, Expr]]:
    """Each argument that gets a gradient, with its share of `g`."""
    if node.op == "add":  # by far the most common
        return [(argument, g) for argument in node.args]
    values = {"g": g, "y": node, **dict(zip(_ARGUMENTS, node.args, strict=False))}
    if node.op in ("max", "min") and values["a"] == ZERO:
        # The result is stored anyway. Recovered from a scaled activity it is rounded, so it stands in against 0 alone.
        values["b"] = node
    rules = zip(node.args, _rules(node.op), strict=True)
    return [(a, evaluate(rule, values, _CALLS)) for a, rule in rules if rule != ZERO and not isinstance(a, Const)]


def recoverable(root: Expr, stored: Expr) -> dict[Expr, Expr]:
    """The nodes of `root` whose values follow from its `stored` value, wherever they have a gradient."""
    known = {root: stored}
    while True:
        match root:
            case Call("mul", (Const(c), inner) | (inner, Const(c))) if c:
                stored = stored * (ONE / c)
            case Call("div", (inner, Const(c))) if c:
                stored = stored * c
            case Call("max" | "min", (Const(), inner)) if not stored.operands:
                pass  # it is known where it is not clamped, and the rule needs no more
            case Call("neg", (inner,)):
                stored = -stored
            case Call("if_less", (Const(0.0), inner, same, Call("mul", (Const(c), also)))) if (
                c > 0 and inner == same == also
            ):  # a leaky rectifier
                stored = call("if_less", ZERO, stored, stored, stored * (ONE / c))
            case Call("if_equal", (mask, Const(0.0), Const(0.0), inner)) if not mask.operands and mask != inner:
                pass  # it is known where the mask is not 0
            case _:
                return known
        root = inner
        known[root] = stored
