"""Drops what a function does not use."""

from __future__ import annotations

from dataclasses import replace

from napc.ir.index import Int
from napc.kernel.tree import Body, Function, Let, Local, Nest, Pointer, Statement, parts


def drop_unused(function: Function) -> Function:
    """Afterwards every parameter and every named value is read."""
    body, used = _drop(function.body)
    parameters = tuple(parameter for parameter in function.parameters if parameter.name in used)
    return replace(function, parameters=parameters, body=body, assumes=(), strides=function.strides & used)


def _drop(body: Body) -> tuple[Body, set[str]]:
    """And the names that it reads from outside."""
    kept: list[Statement] = []
    used: set[str] = set()
    for statement in reversed(body):
        if isinstance(statement, Let):
            if statement.name not in used:
                continue
            used.discard(statement.name)
        elif isinstance(statement, Nest):
            inner, read = _drop(statement.body)
            if not inner:
                continue
            statement = replace(statement, body=inner)
            used |= read - {getattr(statement, "name", "")}
        for part in parts(statement):
            if isinstance(part, Int):
                used |= part.variables
            elif isinstance(part, Local | Pointer):
                used.add(part.name)
        kept.append(statement)
    return tuple(reversed(kept)), used
