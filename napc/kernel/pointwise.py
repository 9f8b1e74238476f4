"""The pointwise part of an update, for one channel of one cell."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import isnan

from napc.ir.index import Int
from napc.ir.program import Array, Count, Fold, Random, StepWeight, When, shared_nodes
from napc.ir.window import Window
from napc.kernel.access import Access, Cell, Tap, border_name
from napc.kernel.tree import OPERATORS, ZERO, Apply, Literal, Operand, Type, Value, apply, arithmetic, real
from napc.spec.algebra import Call, Const, Expr
from napc.spec.primitives import PRIMITIVES

_WITH_CONSTANT = {"max": "at_least", "min": "at_most"}  # which need not look for a NaN in their first argument
_MOST_INLINE = 6  # operations in one line


class Pointwise:
    def __init__(
        self, access: Access, cell: Cell, name: str, roots: Iterable[Expr], given: Callable[[Expr], Value | None]
    ) -> None:
        """`given` has the nodes that the caller has computed. Other values are named after `name`."""
        self.access, self.cell, self.name, self.given = access, cell, name, given
        self.shared = shared_nodes(roots)
        self.values: dict[Expr, Value] = {}
        self.lengths: dict[Expr, int] = {}

    def value(self, node: Expr) -> Value:
        return real(self._operand(node))

    def _operand(self, node: Expr) -> Value:
        if node not in self.values:
            value = self.given(node) or self._compute(node)
            length = 1 + sum(self.lengths.get(operand, 0) for operand in node.operands)
            if not isinstance(node, Const) and (node in self.shared or length > _MOST_INLINE):
                value, length = self.access.b.let_value(self._hint(node), value), 0
            self.values[node], self.lengths[node] = value, length
        return self.values[node]

    def _hint(self, node: Expr) -> str:
        if isinstance(node, Window) and node.source is not None:
            return f"{self.access.name(node.source)}_in"
        return f"{self.name}_{node.op if isinstance(node, Call) else 'term'}"

    def _compute(self, node: Expr) -> Value:
        access, cell, b = self.access, self.cell, self.access.b
        match node:
            case Const(value):
                return Literal(value)
            case Call(op, args) if PRIMITIVES[op].code in OPERATORS:
                return arithmetic(PRIMITIVES[op].code, *map(self._operand, args))
            case Call("max" | "min" as op, (Const(limit), other) | (other, Const(limit))) if not isnan(limit):
                return apply(_WITH_CONSTANT[op], real(Literal(limit)), self.value(other))
            case Call(op, args):
                return apply(PRIMITIVES[op].code, *map(self.value, args))
            case When(condition, value):
                term, outside = b.declare(f"{self.name}_term")(), dict(self.values)
                b.assign(term, ZERO)
                with b.when(access.at_step("is_read", condition)):
                    b.assign(term, self.value(value))
                self.values = outside
                return term
            case Window():
                return self._product(node)
            case Fold():
                return self._fold(node)
            case Array():
                return access.read_array(node, cell)
            case Random(stream):
                return access.random(stream, cell)
            case StepWeight():
                return access.step_weight()
            case Count(number):
                return Apply("to_float", (b.given("count", access.in_image(number)),), Type.FLOAT)
        raise AssertionError(f"no kernel computes {node}")

    def _product(self, window: Window) -> Value:
        access, cell = self.access, self.cell
        if window.source is None:
            return access.weight(window, cell, 0, 0, 0)
        row, column = map(Tap, window.axes, (cell.row, cell.column), (0, 0), access.grid.extents)
        channel = (cell.channel if window.span else Int(0)) + window.first
        source = access.read(access.source(window), channel, row, column)
        if not window.weights.learned and (window.weights.array == 1).all():
            return source
        return access.weight(window, cell, 0, 0, 0) * source

    def _fold(self, fold: Fold) -> Value:
        access, cell = self.access, self.cell
        view, grid = access.view(fold.source, 0), access.grid
        arguments: list[Operand] = [view.at(cell.channel, *fold.margin), border_name(fold.border)]
        for axis, position in enumerate((cell.row, cell.column)):
            before = Int(fold.margin[axis])
            after = fold.source.grid.extents[axis] - grid.extents[axis] - before
            extent = access.extents(grid)[axis], before, after, view.strides[1 + axis]
            arguments += Apply("extent", extent, Type.EXTENT), position
        return apply("fold", *arguments)
