"""What every schedule of a program needs to know of it, worked out once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod

from napc.ir.index import Int
from napc.ir.program import Fold, Operation, Program, Update, When
from napc.ir.window import Axis, Grid, Tensor, Weights, Window
from napc.schedule.order import Order, in_order
from napc.schedule.sums import gather_sums
from napc.spec.algebra import Call, Expr, walk
from napc.spec.network import Pair

Halo = tuple[Pair, Pair]  # rows above and below, columns left and right
NO_HALO = (0, 0), (0, 0)
_LIKELY_CELLS = 24  # along a side of a layer of any size, at least
_SWEPT_PIXELS = 1024  # and along a side of an image that is large enough for a sweep
_PRIMITIVE_COST = 2  # in products


@dataclass(frozen=True)
class Form:
    """An operation, as the first one of the same structure and what it has in place of that one's operands."""

    model: Operation
    tensors: tuple[Tensor, ...]
    weights: tuple[Weights, ...]


class Analysis:
    def __init__(self, program: Program, usual_size: Pair, usual_steps: int) -> None:
        """Choices that a call's own sizes cannot make are made for the spec's usual ones."""
        self.program, self.usual_size, self.usual_steps = program, usual_size, usual_steps
        self._usual_size = {"height": usual_size[0], "width": usual_size[1], "active_cells": prod(usual_size)}
        self.summed = cache(gather_sums)

    def usual(self, size: Int) -> int:
        """A size at the usual image size; 1 if rounding down leaves none."""
        return max(size.substitute(self._usual_size).constant, 1)

    def usual_shape(self, grid: Grid) -> Pair:
        return self.usual(grid.rows), self.usual(grid.columns)

    def likely_shape(self, grid: Grid, is_swept: bool = False) -> Pair:
        """For a choice that matters most on large layers. A spec's size is often just that of an example."""
        least = max(_LIKELY_CELLS, _SWEPT_PIXELS // grid.scale) if is_swept and grid.scale else _LIKELY_CELLS
        rows, columns = (max(self.usual(side), 0 if side.value else least) for side in grid.extents)
        return rows, columns

    @cached_property
    def forms(self) -> dict[Operation, Form]:
        models: dict[Hashable, Operation] = {}
        forms = {}
        for operation in self.program.operations:
            structure, tensors, weights = _structure(operation)
            forms[operation] = Form(models.setdefault(structure, operation), tensors, weights)
        return forms

    @cached_property
    def products(self) -> dict[Grid, int]:
        """Roughly the arithmetic for one cell of each grid, in one step."""
        found = Counter[Grid]()
        for model, count in Counter(form.model for form in self.forms.values()).items():
            nodes = walk(*model.roots)
            each = sum(node.products if isinstance(node, Window) else _PRIMITIVE_COST for node in nodes)
            found[model.mask.grid if model.mask else model.grid] += count * model.channels * each
        return found

    @cached_property
    def halos(self) -> dict[Tensor, Halo]:
        """How far outside each tensor is read."""

        @cache
        def reach(axes: tuple[Axis, Axis], grid: Grid, source: Grid) -> Halo:
            rows, columns = map(Axis.reach, axes, grid.extents, source.extents)
            return rows, columns

        halos = {}
        for tensor, readers in self.program.readers.items():
            windows = [] if tensor.grid.mask else [(op, read) for op, read in readers if isinstance(read, Window)]
            halos[tensor] = widest_halo(reach(read.axes, op.grid, tensor.grid) for op, read in windows)
        return halos

    @cached_property
    def in_order(self) -> tuple[Order, Order]:
        """Going forward and going back."""
        return in_order(self.program.forward), in_order(self.program.backward)


def widest_halo(halos: Iterable[Halo]) -> Halo:
    """The smallest that covers them all."""
    sides = [(*rows, *columns) for rows, columns in (NO_HALO, *halos)]
    above, below, left, right = map(max, zip(*sides, strict=True))
    return (above, below), (left, right)


def _structure(operation: Operation) -> tuple[Hashable, tuple[Tensor, ...], tuple[Weights, ...]]:
    """All of an operation but which tensors and which learned weights it has; and those, in order."""
    tensors: dict[Tensor, int] = {}
    learned: dict[Weights, int] = {}
    numbers: dict[Expr, int] = {}

    def of_tensor(tensor: Tensor) -> Hashable:
        return tensors.setdefault(tensor, len(tensors)), tensor.grid, tensor.channels, tensor.border

    def of_weights(weights: Weights) -> Hashable:
        if not weights.learned:
            return weights
        return learned.setdefault(weights, len(learned)), weights.array.shape, (weights.array < 0).tobytes()

    def of_node(node: Expr) -> Hashable:
        numbers[node] = len(numbers)
        match node:
            case Call(op, args):
                return op, *(numbers[argument] for argument in args)
            case When(condition, value):
                return condition, numbers[value]
            case Window(source, weights):
                geometry = node.axes, node.lag, node.first, node.span, node.fresh
                return source and of_tensor(source), of_weights(weights), geometry
            case Fold(source, border, margin):
                return of_tensor(source), border, margin
        return node

    parts: list[Hashable] = [operation.grid, operation.grid.layer, operation.channels]
    parts += map(of_node, walk(*operation.roots))
    parts += [numbers[root] for root in operation.roots]
    if isinstance(operation, Update):
        parts += [
            operation.order,
            operation.maximum,
            *(of_tensor(p) if isinstance(p, Tensor) else p for p in operation.stores),
        ]
    else:
        parts.append(operation.active)
    if operation.mask and operation.mask.read.source:
        parts.append(of_tensor(operation.mask.read.source))
    return tuple(parts), tuple(tensors), tuple(learned)
