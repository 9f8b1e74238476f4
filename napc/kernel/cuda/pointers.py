"""Steps the pointers of a loop along, in place of computing them from its counter in each pass.

An index has 32 bits and an address in global memory 64, and NVRTC widens and scales the index again every time.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from napc.ir.index import TRUE, Int, variable
from napc.kernel.tree import Advance, Body, Declare, For, Function, If, Let, Nest, Pointer, Statement, statements
from napc.schedule.cuda.machine import CORE


def step_pointers(function: Function) -> Function:
    """Afterwards an innermost loop names no pointer that moves by a constant from one pass to the next.

    A matrix tile is left alone: it has few passes for its products, and ptxas would take registers that cost a block.
    """
    sums = (prod(statement.shape) for statement in statements(function.body) if isinstance(statement, Declare))
    if max(sums, default=0) > CORE.registers:
        return function
    return replace(function, body=_rewrite(function.body))


def _rewrite(body: Body) -> Body:
    done: list[Statement] = []
    for statement in body:
        if isinstance(statement, For) and not statement.unroll and not any(map(_is_loop, statements(statement.body))):
            statement = _stepped(statement)
        elif isinstance(statement, Nest):
            statement = replace(statement, body=_rewrite(statement.body))
        done.append(statement)
    return tuple(done)


def _is_loop(statement: Statement) -> bool:
    return isinstance(statement, For) and not statement.unroll


def _stepped(loop: For) -> Statement:
    changing = {loop.name, *(statement.name for statement in loop.body if isinstance(statement, Let))}
    starts: list[Statement] = []
    body: list[Statement] = []
    advances: list[Statement] = []
    for statement in loop.body:
        if isinstance(statement, Let) and isinstance(pointer := statement.value, Pointer):
            by = _slope(pointer.offset, loop.name)
            rest = pointer.offset - variable(loop.name) * by
            if by and changing.isdisjoint({pointer.name, *rest.variables}):
                starts.append(Let(statement.name, replace(pointer, offset=rest + loop.begin * by)))
                advances.append(Advance(replace(pointer, name=statement.name, offset=Int(0)), loop.step * by))
                continue
        body.append(statement)
    return If(TRUE, (*starts, replace(loop, body=(*body, *advances)))) if starts else loop


def _slope(offset: Int, counter: str) -> int:
    return dict(offset.terms).get(variable(counter).terms[0][0], 0)
