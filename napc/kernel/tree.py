"""The kernel IR: typed values, and the statements and functions that compute them. Integers are `Int`s."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, TypeVar

from napc.ir.index import Index, Int

ZERO_INDEX, UNIT_STEP = Int(0), Int(1)


class Type(StrEnum):
    """By the names that each target's templates define."""

    IDX = "idx"  # enough for a position within one step of one example
    INT = "int"
    UNSIGNED = "unsigned"
    FLOAT = "float"
    REAL = "real"  # a register: a float in each lane
    CELL = "cell"  # in memory: a float, or a `real` where lanes hold examples
    PARTIAL = "partial"  # a partial sum of a gradient
    BORDER = "enum Border"
    EXTENT = "Extent"
    PLANE = "Plane"
    TEAM = "Team"
    CALL = "Call"
    VOID = "void"


class Value:
    type: Type

    def __add__(self, other: Value) -> Value:
        return arithmetic("+", self, other)

    def __sub__(self, other: Value) -> Value:
        return arithmetic("-", self, other)

    def __mul__(self, other: Value) -> Value:
        return arithmetic("*", self, other)


@dataclass(frozen=True)
class Literal(Value):
    value: float
    type: Type = Type.FLOAT


@dataclass(frozen=True)
class Local(Value):
    """A variable, or an element of an array that lives in registers."""

    name: str
    type: Type
    indices: tuple[Int, ...] = ()


@dataclass(frozen=True)
class Pointer:
    name: str
    type: Type  # of what it points at
    offset: Int = ZERO_INDEX
    row_stride: Int = ZERO_INDEX  # where rows are worth a pointer each
    const: bool = False

    def plus(self, offset: Index) -> Pointer:
        return Pointer(self.name, self.type, self.offset + offset, self.row_stride, self.const)


@dataclass(frozen=True)
class Load(Value):
    pointer: Pointer
    type: Type
    how: str = ""  # the support function, unless it is a plain load
    details: tuple[Int, ...] = ()  # that function's further arguments


@dataclass(frozen=True)
class Apply(Value):
    """An operator, a support function of the templates, or a generated function."""

    function: str
    arguments: tuple[Operand, ...]
    type: Type


@dataclass(frozen=True)
class AddressOf:
    local: Local


Operand = Value | Int | Pointer | AddressOf
OPERATORS = ("+", "-", "*", "/")
_NUMBERS = (Type.FLOAT, Type.REAL)


def arithmetic(operator: str, *operands: Value) -> Value:
    assert all(operand.type in _NUMBERS for operand in operands), f"{operator} of {operands}"
    return Apply(operator, operands, Type.REAL if any(v.type == Type.REAL for v in operands) else Type.FLOAT)


def real(value: Value) -> Value:
    """In every lane."""
    assert value.type in _NUMBERS, f"{value} is no number"
    return value if value.type == Type.REAL else Apply("splat", (value,), Type.REAL)


def apply(function: str, *arguments: Operand) -> Value:
    return Apply(function, arguments, Type.REAL)


def apply_index(function: str, *arguments: Operand) -> Value:
    return Apply(function, arguments, Type.IDX)


ZERO = real(Literal(0.0))


@dataclass(frozen=True)
class Let:
    name: str
    value: Operand


@dataclass(frozen=True)
class Declare:
    name: str
    shape: tuple[int, ...]  # of registers


@dataclass(frozen=True)
class Assign:
    local: Local
    value: Value
    accumulate: bool = False


@dataclass(frozen=True)
class Store:
    pointer: Pointer
    value: Value
    how: str = ""  # as in `Load`
    details: tuple[Int, ...] = ()
    accumulate: bool = False


@dataclass(frozen=True)
class Advance:
    """Moves a pointer on."""

    pointer: Pointer
    by: Int


@dataclass(frozen=True)
class Do:
    call: Apply


@dataclass(frozen=True)
class Launch:
    """On the host. The kernel finds `tensors` and `integers` in its `struct Call`."""

    kernel: str
    blocks: Int  # nothing is launched if it is 0; on the CPU it is 1
    threads: Int
    shared: int = 0  # bytes
    tensors: tuple[Pointer, ...] = ()
    integers: tuple[Int, ...] = ()


@dataclass(frozen=True)
class Barrier:
    """Of a block's threads."""


@dataclass(frozen=True)
class Return:
    pass


@dataclass(frozen=True)
class Comment:
    text: str


@dataclass(frozen=True)
class For:
    """Counts from `begin` to before `end`."""

    name: str
    begin: Int
    end: Int
    step: Int = UNIT_STEP
    unroll: bool = False  # wholly, so that the arrays that it indexes live in registers
    unroll_by: int = 0  # 0 leaves it to the C compiler
    body: Body = ()


@dataclass(frozen=True)
class If:
    condition: Int
    body: Body = ()


@dataclass(frozen=True)
class Phase:
    """Work that a team shares out and then waits for: `body` runs once for each value of `name`."""

    name: str
    team: Pointer | AddressOf
    body: Body = ()


Nest = For | If | Phase
Statement = Let | Declare | Assign | Store | Advance | Do | Launch | Barrier | Return | Comment | Nest
Body = tuple[Statement, ...]


@dataclass(frozen=True)
class Function:
    """Two that differ in name and comment alone are equal."""

    name: str = field(compare=False)
    comment: tuple[str, ...] = field(compare=False)
    parameters: tuple[Local | Pointer, ...]
    body: Body
    assumes: tuple[Int, ...] = ()  # of its parameters
    strides: frozenset[str] = frozenset()  # the parameters that are strides
    role: str = "operation"  # or a kernel, which is launched; or a driver, which a kernel calls to run operations
    launch_bounds: tuple[int, int] | None = None  # of a kernel: threads in a block, and blocks on a multiprocessor

    def __str__(self) -> str:
        head = f"{self.name}({', '.join(parameter.name for parameter in self.parameters)}):"
        return "\n".join([head, *_lines(self.body, "  ")])


_Operand = TypeVar("_Operand", bound=Operand)
_Statement = TypeVar("_Statement", bound=Statement)
Leaf = Int | Pointer | Local


def map_leaves(operand: _Operand, change: Callable[[Leaf], Leaf]) -> _Operand:
    """`change` gives something of the kind that it gets."""
    result: object = operand
    if isinstance(operand, Apply):
        result = Apply(operand.function, tuple([map_leaves(a, change) for a in operand.arguments]), operand.type)
    elif isinstance(operand, Load):
        details = tuple([map_leaves(detail, change) for detail in operand.details])
        result = Load(map_leaves(operand.pointer, change), operand.type, operand.how, details)
    elif isinstance(operand, AddressOf):
        result = AddressOf(map_leaves(operand.local, change))
    elif isinstance(operand, Leaf):
        result = change(operand)
    return result  # type: ignore[return-value]


_OPERAND_FIELDS = {
    Let: ("value",),
    Assign: ("local", "value"),
    Store: ("pointer", "value", "details"),
    Advance: ("pointer", "by"),
    Do: ("call",),
    Launch: ("blocks", "threads", "tensors", "integers"),
    For: ("begin", "end", "step"),
    If: ("condition",),
    Phase: ("team",),
}


def map_operands(statement: _Statement, change: Callable[[Leaf], Leaf]) -> _Statement:
    """Changes the leaves of a statement's own operands, and not those of its body."""
    changed: dict[str, Any] = {}
    for name in _OPERAND_FIELDS.get(type(statement), ()):
        old = getattr(statement, name)
        changed[name] = tuple(map_leaves(o, change) for o in old) if type(old) is tuple else map_leaves(old, change)
    return type(statement)(**vars(statement) | changed) if changed else statement


def parts(statement: Statement) -> Iterator[Operand]:
    """A statement's own operands, and all that they consist of."""
    pending = [getattr(statement, name) for name in _OPERAND_FIELDS.get(type(statement), ())]
    while pending:
        part = pending.pop()
        if type(part) is tuple:
            pending += part
            continue
        yield part
        if isinstance(part, Apply):
            pending += part.arguments
        elif isinstance(part, Load):
            pending += part.pointer, *part.details
        elif isinstance(part, Pointer):
            pending.append(part.offset)
        elif isinstance(part, Local):
            pending += part.indices
        elif isinstance(part, AddressOf):
            pending.append(part.local)


def statements(body: Body) -> Iterator[Statement]:
    """At every depth."""
    for statement in body:
        yield statement
        if isinstance(statement, Nest):
            yield from statements(statement.body)


def _text(operand: Operand) -> str:
    match operand:
        case Literal(value):
            return f"{value:g}"
        case Local(name, _, indices):
            return name + "".join(f"[{i.bare()}]" for i in indices)
        case Pointer(name, _, offset):
            return name if offset == ZERO_INDEX else f"{name} + {offset}"
        case AddressOf(local):
            return f"&{_text(local)}"
        case Load(pointer, _, how, details):
            return _text(Apply(how or "load", (pointer, *details), operand.type))
        case Apply(function, (a, b)) if function in OPERATORS:
            return f"({_text(a)} {function} {_text(b)})"
        case Apply(function, arguments):
            return f"{function}({', '.join(map(_text, arguments))})"
    assert isinstance(operand, Int)
    return operand.bare()


def _line(statement: Statement) -> str:
    match statement:
        case Let(name, value):
            kind = f"*{value.type}" if isinstance(value, Pointer) else getattr(value, "type", Type.IDX)
            return f"{name}: {kind} = {_text(value)}"
        case Declare(name, shape):
            return f"{name}: {Type.REAL}{list(shape) or ''}"
        case Assign(local, value, accumulate):
            return f"{_text(local)} {'+=' if accumulate else '='} {_text(value)}"
        case Store(pointer, value, how, details, accumulate):
            return _text(Apply(how or ("accumulate" if accumulate else "store"), (pointer, *details, value), Type.VOID))
        case Advance(pointer, by):
            return f"{pointer.name} += {by}"
        case Do(call):
            return _text(call)
        case Launch(kernel, blocks, threads):
            return f"launch {kernel}, {blocks.bare()} blocks of {threads.bare()}"
        case Comment(text):
            return f"# {text}"
        case For(name, begin, end, step, unroll):
            stepping = "" if step == UNIT_STEP else f" by {step}"
            return f"{'unrolled' if unroll else 'for'} {name} in {begin}..{end}{stepping}:"
        case If(condition):
            return f"if {condition.bare()}:"
        case Phase(name):
            return f"phase, for each {name}:"
    return type(statement).__name__.lower()


def _lines(body: Body, indent: str) -> Iterator[str]:
    for statement in body:
        yield indent + _line(statement)
        if isinstance(statement, Nest):
            yield from _lines(statement.body, indent + "  ")
