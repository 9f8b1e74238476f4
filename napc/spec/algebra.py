"""Real-valued expressions: what a transfer function or a `combine` is once it has been parsed.

Named functions are expanded on parsing, so only primitives remain. The IR adds its own leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from napc.spec.primitives import ACROSS_CHANNELS as ACROSS_CHANNELS
from napc.spec.primitives import PRIMITIVES as PRIMITIVES

Item = TypeVar("Item")


class Expr:
    """An immutable expression. Equal expressions compare and hash equal, in constant time."""

    def __add__(self, other: Expr | float) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Expr | float) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return call("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return call("mul", other, self)

    def __truediv__(self, other: Expr | float) -> Expr:
        return call("div", self, other)

    def __neg__(self) -> Expr:
        return call("neg", self)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    def with_operands(self, *operands: Expr) -> Expr:
        return self


@dataclass(frozen=True)
class Const(Expr):
    value: float

    def __str__(self) -> str:
        return f"{self.value:.9g}"


@dataclass(frozen=True)
class Var(Expr):
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Call(Expr):
    """A primitive applied to arguments. Made by `call` alone, which returns one object for equal calls."""

    op: str
    args: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args

    def with_operands(self, *operands: Expr) -> Expr:
        return call(self.op, *operands)

    def __str__(self) -> str:
        if self.op in INFIX:
            return f"({self.args[0]} {INFIX[self.op]} {self.args[1]})"
        return f"{self.op}({', '.join(map(str, self.args))})"


INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
ZERO, ONE, X = Const(0.0), Const(1.0), Var("x")
_calls: WeakValueDictionary[tuple[str, tuple[Expr, ...]], Call] = WeakValueDictionary()


def call(op: str, *arguments: Expr | float) -> Expr:
    """Applies a primitive, folding constants and the identities that hold for every float."""
    args = tuple(a if isinstance(a, Expr) else Const(float(a)) for a in arguments)
    values = [a.value for a in args if isinstance(a, Const)]
    if len(values) == len(args) and op not in ACROSS_CHANNELS:
        with np.errstate(all="ignore"):
            return Const(float(PRIMITIVES[op](*values)))
    match op, args:
        case ("add", (Const(0.0), a)) | ("add" | "sub", (a, Const(0.0))):
            return a
        case ("mul", (Const(1.0), a)) | ("mul" | "div" | "pow", (a, Const(1.0))) | ("neg", (Call("neg", (a,)),)):
            return a
        case ("mul", (Const(-1.0), a) | (a, Const(-1.0))) | ("sub", (Const(0.0), a)):
            return call("neg", a)
        case "pow", (a, Const(2.0)):
            return call("mul", a, a)
    return _calls.setdefault((op, args), Call(op, args))


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node once, operands before their users."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))


def closure(starts: Iterable[Item], successors: Callable[[Item], Iterable[Item]]) -> set[Item]:
    """The nodes of any graph that can be reached from `starts`, which are among them."""
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(successors(pending.pop())) - found
        found |= new
        pending += new
    return found


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Applies `rule` to every node, from the leaves up."""
    new: dict[Expr, Expr] = {}
    for node in walk(root):
        new[node] = rule(node.with_operands(*(new[operand] for operand in node.operands)))
    return new[root]


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replaces the outermost nodes that are keys of `replacements`."""
    new: dict[Expr, Expr] = {}
    for node in walk(root):
        if node in replacements:
            new[node] = replacements[node]
        else:
            new[node] = node.with_operands(*(new[operand] for operand in node.operands))
    return new[root]


def evaluate(
    root: Expr, variables: Mapping[str, Any], primitives: Mapping[str, Callable[..., Any]] = PRIMITIVES
) -> Any:
    """The value of an expression over arrays; another array library brings its own `primitives`."""
    values: dict[Expr, Any] = {}
    for node in walk(root):
        match node:
            case Const(value):
                values[node] = value
            case Var(name):
                values[node] = variables[name]
            case Call(op, args):
                values[node] = primitives[op](*(values[a] for a in args))
    return values[root]
