"""Prints statements, as C and CUDA have them in common."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from napc.ir.index import TRUE, Int
from napc.kernel.tree import (
    OPERATORS,
    UNIT_STEP,
    ZERO_INDEX,
    AddressOf,
    Advance,
    Apply,
    Assign,
    Barrier,
    Body,
    Comment,
    Declare,
    Do,
    For,
    If,
    Let,
    Literal,
    Load,
    Local,
    Nest,
    Operand,
    Phase,
    Pointer,
    Return,
    Statement,
    Store,
    Type,
)

INDENT = "    "
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2}
_UNARY = 3


@lru_cache(1024)
def _literal(bits: bytes) -> str:
    single = np.frombuffer(bits, np.float32)[0]
    if np.isfinite(single):
        return f"{single!s}f"
    return "NOT_A_NUMBER" if np.isnan(single) else "INF" if single > 0 else "-INF"


def literal(value: float) -> str:
    """The shortest text that gives exactly the nearest float32."""
    with np.errstate(over="ignore"):
        return _literal(np.float32(value).tobytes())


def declaration(variable: Local | Pointer) -> str:
    if isinstance(variable, Local):
        return f"{variable.type} {variable.name}"
    return f"{'const ' if variable.const else ''}{variable.type} *{variable.name}"


class Printer:
    identities: tuple[str, ...] = ()  # support functions that this target has no need of

    def operand(self, operand: Operand, precedence: int = 0) -> str:
        """In parentheses if its own operator binds less tightly than this."""
        match operand:
            case Int():
                return operand.bare()
            case Local(name, _, indices):
                return name + "".join([f"[{i.bare()}]" for i in indices])
            case Literal(value):
                return f"({literal(value)})" if value < 0 and precedence > 1 else literal(value)
            case Pointer(name, _, offset):
                return name if offset == ZERO_INDEX else f"&{self.element(operand)}"
            case AddressOf(local):
                return f"&{self.operand(local)}"
            case Load(pointer, _, how, details):
                return self.call(how, pointer, *details) if how else self.element(pointer)
            case Apply("-", (a,)):
                text, chosen = f"-{self.operand(a, _UNARY + 1)}", _UNARY
            case Apply(function, (a, b)) if function in OPERATORS:
                chosen = _PRECEDENCE[function]
                text = f"{self.operand(a, chosen)} {function} {self.operand(b, chosen + 1)}"
            case Apply(function, (a,)) if function in self.identities:
                return self.operand(a, precedence)
            case Apply(function, arguments):
                return self.call(function, *arguments)
            case _:
                raise AssertionError(f"cannot print {operand}")
        return f"({text})" if chosen < precedence else text

    def element(self, pointer: Pointer) -> str:
        return f"{pointer.name}[{pointer.offset.bare()}]"

    def call(self, function: str, *arguments: Operand) -> str:
        return f"{function}({', '.join([self.operand(argument) for argument in arguments])})"

    def statement(self, statement: Statement) -> str:
        """Of one with a body, what stands before that."""
        match statement:
            case Let(name, Pointer() as value) | Let(name, Apply(type=Type.CELL) as value):
                pointer = value if isinstance(value, Pointer) else value.arguments[0]  # a step from another
                assert isinstance(pointer, Pointer)
                return f"{declaration(replace(pointer, name=name))} = {self.operand(value)};"
            case Let(name, value):
                return f"const {getattr(value, 'type', Type.IDX)} {name} = {self.operand(value)};"
            case Declare(name, shape):
                return f"{Type.REAL} {name}{''.join(f'[{side}]' for side in shape)};"
            case Assign(local, value, accumulate):
                return f"{self.operand(local)} {'+=' if accumulate else '='} {self.operand(value)};"
            case Store(pointer, value, "", _, accumulate):
                return f"{self.element(pointer)} {'+=' if accumulate else '='} {self.operand(value)};"
            case Store(pointer, value, how, details):
                return f"{self.call(how, pointer, *details, value)};"
            case Advance(pointer, by):
                return f"{pointer.name} = {self.call('step_pointer', pointer, by)};"
            case Do(call):
                return f"{self.operand(call)};"
            case Barrier():
                return "__syncthreads();"
            case Return():
                return "return;"
            case Comment(text):
                return f"/* {text} */"
            case For(name, begin, end, step, unroll, unroll_by):
                pragma = "UNROLL " if unroll else f"UNROLL_BY({unroll_by}) " if unroll_by else ""
                advance = f"++{name}" if step == UNIT_STEP else f"{name} += {step}"
                return f"{pragma}for (idx {name} = {begin.bare()}; {name} < {end}; {advance})"
            case If(condition):
                return "" if condition == TRUE else f"if ({condition.bare()})"
            case Phase(name, team):
                return f"EACH_SHARE({name}, {self.operand(team)})"
        raise AssertionError(f"cannot print {statement}")

    def lines(self, body: Body, indent: str = INDENT) -> Iterator[str]:
        for statement in body:
            text = self.statement(statement)
            if not isinstance(statement, Nest):
                yield indent + text
            elif _needs_no_braces(statement):
                yield indent + text
                yield from self.lines(statement.body, indent + INDENT)
            else:
                yield indent + f"{text} {{".lstrip()
                yield from self.lines(statement.body, indent + INDENT)
                yield indent + "}"


def _needs_no_braces(nest: Nest) -> bool:
    """A pragma cannot be the body of a statement."""
    if len(nest.body) != 1 or (isinstance(nest, If) and nest.condition == TRUE):
        return False
    (only,) = nest.body
    return not isinstance(only, Let | Declare | Comment | For)
