"""Prints the pointwise part of an update, for one channel of one cell."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from napc.codegen.target import Cell, Tap, Target, border_name
from napc.codegen.writer import literal
from napc.ir.program import Array, Count, Fold, Random, StepWeight, When, shared_nodes
from napc.ir.window import Window
from napc.spec.algebra import INFIX, PRIMITIVES, Call, Const, Expr

SPECIAL = ("erf", "sin", "cos")  # templates/common/special.j2 has them
# The names that templates/common/functions.j2 and the targets give the primitives.
FUNCTIONS = {
    "pow": "power",
    "floor": "round_down",
    "abs": "magnitude",
    "max": "larger",
    "min": "smaller",
    "exp": "exponential",
    "ln": "logarithm",
    "root": "square_root",
    "tanh": "hyperbolic_tangent",
    **{op: PRIMITIVES[op].code for op in SPECIAL},
}
_WITH_CONSTANT = {
    "max": "at_least",
    "min": "at_most",
}  # which need not look for a NaN in their first argument
_LONGEST_INLINE = 72  # characters


class Pointwise:
    def __init__(self, target: Target, cell: Cell, roots: Iterable[Expr], given: Callable[[Expr], str | None]) -> None:
        """`given` names the nodes that the caller has computed, and is None for the others."""
        self.target, self.cell, self.given = target, cell, given
        self.shared = shared_nodes(roots)
        self.texts: dict[Expr, str] = {}

    def value(self, node: Expr) -> str:
        """The text of a value of type `real`."""
        text = self._operand(node)
        return self.target.broadcast(text) if isinstance(node, Const) else text

    def _operand(self, node: Expr) -> str:
        if node not in self.texts:
            text = self.given(node) or self._print(node)
            named = node in self.shared or len(text) > _LONGEST_INLINE
            if named and not isinstance(node, Const) and not text.isidentifier():
                text = self.target.w.constant("const real", "value", unwrap(text))
            self.texts[node] = text
        return self.texts[node]

    def _print(self, node: Expr) -> str:
        target, cell = self.target, self.cell
        match node:
            case Const(value):
                return literal(value)
            case Call("neg", (a,)):
                return f"(-{self._operand(a)})"
            case Call(op, (a, b)) if op in INFIX:
                return f"({self._operand(a)} {INFIX[op]} {self._operand(b)})"
            case Call(op, args):
                names = _WITH_CONSTANT if op in _WITH_CONSTANT and isinstance(args[0], Const) else FUNCTIONS
                return f"{names.get(op, op)}({', '.join(unwrap(self.value(a)) for a in args)})"
            case When(condition, value):
                name, outside = target.w.name("term"), dict(self.texts)
                target.w.line(f"real {name} = {target.broadcast('0.0f')};")
                with target.w.when(condition):
                    target.w.line(f"{name} = {unwrap(self.value(value))};")
                self.texts = outside
                return name
            case Window():
                return self._product(node)
            case Fold():
                return self._fold(node)
            case Array():
                return target.read_array(node, cell)
            case Random(stream):
                counters = ", ".join(i.bare() for i in (target.t, target.example, cell.channel, cell.row, cell.column))
                return f"random_uniform(call->seed[0], {stream}u, {counters})"
            case StepWeight():
                return target.broadcast(f"call->step_weights[{target.t}]")
            case Count(number):
                return target.broadcast(f"(float)({number.bare()})")
        raise AssertionError(f"cannot print {node}")

    def _product(self, window: Window) -> str:
        target, cell = self.target, self.cell
        if window.source is None:
            return target.weight(window, cell, 0, 0, 0)
        row, column = map(Tap, window.axes, (cell.row, cell.column), (0, 0), target.grid.extents)
        channel = cell.channel * bool(window.span) + window.first
        source = target.read(target.source(window), channel, row, column)
        if not window.weights.learned and (window.weights.array == 1).all():
            return source
        return f"({target.weight(window, cell, 0, 0, 0)} * {source})"

    def _fold(self, fold: Fold) -> str:
        target, cell = self.target, self.cell
        view = target.view(fold.source, 0)
        arguments = [f"&{view.at(cell.channel, *fold.margin)}", border_name(fold.border)]
        sides = (
            target.grid.extents,
            fold.source.grid.extents,
            fold.margin,
            view.strides[1:],
            (cell.row, cell.column),
        )
        for cells, wide, before, stride, position in zip(*sides, strict=True):
            arguments += [f"extent({cells}, {before}, {wide - cells - before}, {stride})", position.bare()]
        return f"fold({', '.join(arguments)})"


def unwrap(text: str) -> str:
    """Without the parentheses that `Pointwise` puts around an operator."""
    return text[1:-1] if text.startswith("(") and text.endswith(")") and not text.startswith("(float)") else text
