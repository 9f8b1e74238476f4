"""The nodes of a graph, and a spec's expressions as a person would write them for a framework."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from math import isclose, sqrt
from typing import Any

from napc.spec.algebra import ACROSS_CHANNELS, Call, Const, Expr, call, rewrite, walk

# Those whose value or slope can be infinite, each with the arguments that make it so.
_UNBOUNDED = {"div": (1,), "pow": (0, 1), "exp": (0,), "ln": (0,), "root": (0,)}


class Stage(IntEnum):
    PARAMETERS = 0  # changes only when they do
    CALL = 1
    STEP = 2


@dataclass(frozen=True)
class Leaf(Expr):
    """An array handed in: a parameter, a fixed value, an input, or a feature's activity a step ago."""

    name: str
    stage: Stage


@dataclass(frozen=True)
class Op(Expr):
    """A method of a `Library`, applied to `args` and then `settings`."""

    name: str
    args: tuple[Expr, ...]
    settings: tuple[Any, ...] = ()

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args

    def with_operands(self, *operands: Expr) -> Expr:
        return Op(self.name, operands, self.settings)


def op(name: str, x: Expr, *settings: Any) -> Expr:
    return Op(name, (x,), settings)


def stage(expr: Expr) -> Stage:
    return max((node.stage for node in walk(expr) if isinstance(node, Leaf)), default=Stage.PARAMETERS)


def idiom(node: Expr) -> Expr:
    """Writes what the expression language has expanded as the one operation that a person would call."""
    match node:
        case Call("add", (a, Call("neg", (b,)))) | Call("add", (Call("neg", (b,)), a)):
            return a - b
        case Call("exp", (Call("sub", (Call("ln", (a,)), Call("ln", (b,)))),)):
            return call("div", a, b)
        case Call("channel_max" | "channel_sum" as name, (x,)):
            return op(name, x)
        case Call("max", (Const(floor), x)):
            return op("at_least", x, floor)
        case Call("min", (Const(ceiling), x)):
            return op("at_most", x, ceiling)
        case Call("min", (Call("max", (x, Const(floor))), Const(ceiling))):
            return op("clip", x, floor, ceiling)
        case Call("div", (Call("log1pexp", (Call("mul", (Const(beta), x)),)), Const(divisor))) if beta == divisor:
            return op("softplus", x, beta)
        case Call("mul", (x, gate)) if gate == call("logistic", x):
            return op("silu", x)
        case Call("mul", (x, Call("add", (Const(0.5), Call("mul", (Const(0.5), Call("erf", (scaled,)))))))):
            return op("gelu", x) if isclose(_factor(scaled, x) or 0, sqrt(0.5)) else node
        case Call("if_less", (Const(0.0), x, then, otherwise)) if then == x:
            if slope := _factor(otherwise, x):
                return op("leaky_relu", x, slope)
            if alpha := _factor(otherwise, call("exp", x) - 1):
                return op("elu", x, alpha)
    return node


def _factor(product: Expr, x: Expr) -> float | None:
    """The number by which `product` multiplies `x`, if that is what it does."""
    match product:
        case Call("mul", (Const(factor), other)) if other == x:
            return factor
    return 1.0 if product == x else None


def with_safe_branches(expr: Expr) -> Expr:
    """The same values. But autograd multiplies the slope of a branch that is not taken by 0, which may give a NaN."""

    def guard(node: Expr) -> Expr:
        match node:
            case Call("if_less" | "if_equal" as test, (a, b, then, otherwise)) if idiom(node) == node:
                then = guarded(then, lambda x: call(test, a, b, x, 1))
                return call(test, a, b, then, guarded(otherwise, lambda x: call(test, a, b, 1, x)))
        return node

    return rewrite(expr, guard)


def guarded(branch: Expr, or_one: Callable[[Expr], Expr]) -> Expr:
    """Keeps it finite where it is not used. `or_one` gives its argument where the branch is used, and 1 elsewhere."""

    @cache
    def visit(node: Expr) -> Expr:
        if not isinstance(node, Call) or node.op in ACROSS_CHANNELS:  # other channels may use what this one does not
            return node
        arguments = list(map(visit, node.args))
        for position in _UNBOUNDED.get(node.op, ()):
            if not isinstance(arguments[position], Const):
                arguments[position] = or_one(arguments[position])
        return call(node.op, *arguments)

    return visit(branch)
