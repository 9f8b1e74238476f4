"""Hoists the part of each address that a whole register tile shares."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from napc.ir.index import Int, variable
from napc.kernel.names import Names
from napc.kernel.tree import (
    Advance,
    Apply,
    Body,
    For,
    Function,
    If,
    Leaf,
    Let,
    Nest,
    Pointer,
    Statement,
    map_operands,
    statements,
)

_NEAR_ROWS = 4  # from which a row's pointer is stepped to, and not computed anew


def hoist_addresses(function: Function) -> Function:
    """Afterwards an access is a pointer that is named outside the unrolled loops, and an offset that is constant
    after unrolling. Where only the call knows a row's stride, each row has a pointer, a step from its neighbour's.

    Left to themselves, compilers keep a pointer for each row of each tensor, and run out of registers.
    """
    return replace(function, body=_Hoisting(function).rewrite(function.body, _Scope(is_unrolled=False)))


def _row_hint(tile: Pointer) -> str:
    return f"{tile.name.rpartition('_')[0]}_row"


@dataclass
class _Scope:
    is_unrolled: bool  # or a condition: either way, it repeats nothing at run time
    defines: set[str] = field(default_factory=set)
    statements: list[Statement] = field(default_factory=list)
    pointers: dict[Hashable, str] = field(default_factory=dict)
    counter: Int | None = None  # of a long unrolled loop
    advances: list[Statement] = field(default_factory=list)  # at the end of its body


class _Hoisting:
    def __init__(self, function: Function) -> None:
        named = (getattr(statement, "name", "") for statement in statements(function.body))
        self.names = Names(*named, *(parameter.name for parameter in function.parameters))
        self.constant_after_unroll = set(function.strides)
        self.scopes: list[_Scope] = []
        self.cursors: set[str] = set()

    def rewrite(self, body: Body, scope: _Scope) -> Body:
        self.scopes.append(scope)
        for statement in body:
            if not (isinstance(statement, Let) and isinstance(statement.value, Pointer)):
                statement = map_operands(statement, self.address)
            if isinstance(statement, Nest):
                statement = replace(statement, body=self.nested(statement))
            elif isinstance(statement, Let):
                scope.defines.add(statement.name)
            scope.statements.append(statement)
        self.scopes.pop()
        self.names.taken.difference_update(scope.pointers.values())
        return (*scope.statements, *scope.advances)

    def nested(self, nest: Nest) -> Body:
        if isinstance(nest, If):
            return self.rewrite(nest.body, _Scope(is_unrolled=True))
        if not (isinstance(nest, For) and nest.unroll):
            return self.rewrite(nest.body, _Scope(False, {nest.name}))
        self.constant_after_unroll.add(nest.name)
        counter = variable(nest.name) if nest.end.constant > _NEAR_ROWS else None
        body = self.rewrite(nest.body, _Scope(True, {nest.name}, counter=counter))
        self.constant_after_unroll.remove(nest.name)
        return body

    def address(self, leaf: Leaf) -> Leaf:
        if not isinstance(leaf, Pointer):
            return leaf
        terms = leaf.offset.terms
        shared = tuple(term for term in terms if not term[0].variables <= self.constant_after_unroll)
        if not shared:
            return leaf
        base = replace(leaf, offset=Int(0, shared))
        offset = leaf.offset - base.offset
        stride = leaf.row_stride.atom
        name = self.find(base) or self.define(base, f"{leaf.name}_tile", base, {leaf.name, *base.offset.variables})
        if not stride:
            return replace(leaf, name=name, offset=offset)
        tile, rows = replace(leaf, name=name, offset=Int(0)), dict(offset.terms).get(stride, 0)
        if len(self.scopes) > 1 and (cursor := self.cursor(tile, offset)):
            return cursor
        return replace(leaf, name=self.row(tile, rows), offset=offset - leaf.row_stride * rows)

    def cursor(self, tile: Pointer, offset: Int) -> Pointer | None:
        """Where the innermost loop goes down the rows: a pointer that moves along with it."""
        outer, loop = self.scopes[-2:]
        if loop.counter is None or tile.name in loop.defines:
            return None
        down = tile.row_stride * loop.counter
        rest = offset - down
        if (down.terms[0][0], 1) not in offset.terms or loop.counter.variables & rest.variables:
            return None
        first = tile.plus(Int(0, rest.terms))
        if (first, loop.counter) not in loop.pointers:
            loop.pointers[first, loop.counter] = name = self.names.new(_row_hint(tile), self.cursors)
            self.cursors.add(name)
            outer.statements.append(Let(name, first))
            loop.advances.append(Advance(replace(tile, name=name), tile.row_stride))
        return replace(tile, name=loop.pointers[first, loop.counter], offset=Int(offset.constant))

    def row(self, tile: Pointer, rows: int) -> str:
        near = sorted(range(rows - _NEAR_ROWS, rows + _NEAR_ROWS + 1), key=lambda row: abs(row - rows))
        found = ((row, self.find((tile.name, row))) for row in near)
        start, name = next(((row, name) for row, name in found if name), (0, tile.name))
        if start == rows:
            return name
        stepped = Apply("step_pointer", (replace(tile, name=name), tile.row_stride * (rows - start)), tile.type)
        return self.define((tile.name, rows), _row_hint(tile), stepped, None)

    def find(self, key: Hashable) -> str | None:
        return next((scope.pointers[key] for scope in self.scopes if key in scope.pointers), None)

    def define(self, key: Hashable, hint: str, value: Pointer | Apply, needs: set[str] | None) -> str:
        """As far out as costs nothing, if what it `needs` is known; else here."""
        position = len(self.scopes) - 1
        while needs and self.scopes[position].is_unrolled and needs.isdisjoint(self.scopes[position].defines):
            position -= 1
        scope = self.scopes[position]
        scope.pointers[key] = name = self.names.new(hint, self.cursors)
        scope.defines.add(name)
        scope.statements.append(Let(name, value))
        return name
