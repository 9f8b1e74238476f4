"""Weights, biases, gains and initial activities: from how they are written to arrays of the full shape."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from napc.spec import limits
from napc.spec.algebra import Const, Expr, walk
from napc.spec.document import Node
from napc.spec.errors import attempt, need
from napc.spec.network import Pair, Parameter, Value
from napc.spec.scope import Scope
from napc.spec.stencils import Array, Stencil, centred, common_shape, evaluate_stencils

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Written:
    """A value as the spec has it, before it meets the shape that it has to fill."""

    node: Node
    learned: bool
    cells: tuple[Expr, ...]  # the list's innermost items, row by row; none for weights that start at random
    list_shape: Shape = ()
    stencil_shape: Shape = ()
    numbers: Array | None = None  # in place of cells, where a word stands for the whole array

    @property
    def shape(self) -> Shape:
        return self.list_shape + self.stencil_shape if self.numbers is None else self.numbers.shape

    def array(self, mean: float) -> Array:
        if self.numbers is not None:
            return self.numbers
        if all(isinstance(cell, Const) for cell in self.cells):
            return np.reshape([cell.value for cell in self.cells if isinstance(cell, Const)], self.shape)
        taps = {cell: centred(evaluate_stencils(cell, mean), self.stencil_shape) for cell in set(self.cells)}
        array = np.reshape([taps[cell] for cell in self.cells], self.shape)
        if not (np.abs(array) <= limits.NUMBER).all():
            self.node.fail("some of these weights are not finite; look for a division by 0 or a flat gabor")
        return array


def read_value(node: Node, scope: Scope, default: float | None) -> Written:
    """`default` is where a bare `learn` starts. It is None for weights, which alone may hold stencils."""
    if node.value == "learn":
        return Written(node, True, () if default is None else (Const(default),))
    learned = isinstance(node.value, dict)
    node = need(node.value.get("learn")) if learned else node
    list_shape, items = _flatten(node)
    attempts = [attempt(scope.expression, item, "weights" if default is None else None) for item in items]
    cells = tuple(map(need, attempts))
    leaves = walk(*(cell for cell in cells if not isinstance(cell, Const)))
    shapes = sorted({leaf.shape for leaf in leaves if isinstance(leaf, Stencil)})
    if len({(rows % 2, columns % 2) for rows, columns in shapes}) > 1:
        sizes = " and ".join(f"{rows}x{columns}" for rows, columns in shapes)
        node.fail(f"stencils of {sizes} have no common centre; make their sizes all odd or all even")
    return Written(node, learned, cells, list_shape, common_shape(shapes))


def _flatten(node: Node) -> tuple[Shape, list[Node]]:
    shape: Shape = ()
    items = [node]
    while isinstance(items[0].value, list):
        length = len(items[0].value)
        if length == 0:
            items[0].fail("this list is empty; write a number, or fill it")
        for item in items:
            if not isinstance(item.value, list) or len(item.value) != length:
                item.fail(f"this is not a list of {length}, as the first at its depth is; make them all alike")
        shape += (length,)
        items = [inner for item in items for inner in item.value]
    return shape, items


class Budget:
    """Counts the network's numbers before any is computed."""

    def __init__(self) -> None:
        self.spent = 0

    def spend(self, node: Node, shape: Shape) -> None:
        self.spent += math.prod(shape)
        if self.spent > limits.VALUES:
            cause = f"with these {list(shape)}, the network passes the limit of {limits.VALUES:,} weights"
            raise node.report.stop(node.place, f"{cause}; use fewer channels, smaller windows or a smaller size")


def make_value(
    written: Written,
    name: str,
    axes: dict[str, int],
    budget: Budget,
    *,
    phases: Pair | None = None,
    mean: float = 1.0,
    fan_in: int = 1,
    sign: Literal["positive", "negative"] | None = None,
) -> Value:
    """Broadcasts a value to `axes`, after `phases` if it is learned or written with them.

    `name` is the parameter's, if it is one. The result has phase axes only where it uses them.
    """
    inner = tuple(axes.values())
    full = (*(phases or ()), *inner)
    fits = all(have in (1, want) for have, want in zip(written.shape[::-1], full[::-1], strict=False))
    if not fits or len(written.shape) > len(full):
        labels = ", ".join(["phase rows", "phase columns", *axes] if phases else axes)
        cause = f"a value of shape {list(written.shape)} does not broadcast to {list(full)}"
        written.node.fail(f"{cause}; write it as [{labels}], where any axis may be 1 long")
    has_phases = written.learned or math.prod(written.shape[: -len(inner)]) > 1
    shape = full if has_phases else inner
    budget.spend(written.node, shape)
    array = None
    if written.cells or written.numbers is not None:
        array = written.array(mean)
        if sign and (array < 0 if sign == "positive" else array > 0).any():
            written.node.fail(f"some of these weights are not {sign}; change them, or remove `sign`")
        array = np.broadcast_to(array.reshape(written.shape[-len(shape) :]), shape)
    if written.learned:
        return Value(shape, parameter=Parameter(name, shape, array, fan_in, sign))
    return Value(shape, fixed=array)


def read_per_channel(node: Node, scope: Scope, default: float, name: str, count: int | None, budget: Budget) -> Value:
    """A value of shape [K]."""
    return make_value(read_value(node, scope, default), name, {"channels": need(count)}, budget)
