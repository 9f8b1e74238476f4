"""Collects the statements of a function, with each value named once in its scope."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import cast

from napc.ir.index import TRUE, Index, Int, index, variable
from napc.kernel.names import Names
from napc.kernel.pipeline import optimise
from napc.kernel.tree import (
    ZERO,
    AddressOf,
    Apply,
    Assign,
    Body,
    Declare,
    Do,
    For,
    Function,
    If,
    Let,
    Local,
    Nest,
    Operand,
    Phase,
    Pointer,
    Statement,
    Type,
    Value,
)


def any_of(conditions: Iterable[Int]) -> Int:
    return reduce(or_, dict.fromkeys(conditions))


@dataclass
class _Scope:
    statements: list[Statement] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    values: list[Operand] = field(default_factory=list)


class Builder:
    def __init__(self, *taken: str, add_helper: Callable[[Function], str] | None = None) -> None:
        self._add_helper = add_helper
        self._scopes, self._names = [_Scope()], Names(*taken)
        self._known: dict[Operand, str] = {}
        self._ever_used: set[str] = set()
        self._parameters: dict[Hashable, Local | Pointer] = {}
        self.arguments: dict[str, Hashable] = {}  # what the caller has to pass for each parameter
        self._strides: set[str] = set()
        self._assumes: list[Int] = []

    @property
    def body(self) -> Body:
        return tuple(self._scopes[0].statements)

    def function(self, name: str, *comment: str) -> Function:
        parameters = sorted(self._parameters.values(), key=lambda parameter: isinstance(parameter, Local))
        return Function(name, comment, tuple(parameters), self.body, tuple(self._assumes), frozenset(self._strides))

    def pointer(self, hint: str, argument: Hashable, type: Type, const: bool = False) -> Pointer:
        """A parameter."""
        if argument not in self._parameters:
            self._parameters[argument] = Pointer(self._names.new(hint, self._ever_used), type, const=const)
            self.arguments[self._parameters[argument].name] = argument
        found = self._parameters[argument]
        assert isinstance(found, Pointer)
        return found

    def given(self, hint: str, value: Int, least: int = 0, below: Index | None = None, stride: bool = False) -> Int:
        """A number that the caller works out, from what it knows. Its range is what the function may assume."""
        if value.value is not None:
            return value
        if (hint, value) not in self._parameters:
            self._parameters[hint, value] = Local(name := self._names.new(hint, self._ever_used), Type.IDX)
            self.arguments[name] = value
            self._assumes += [variable(name) >= least, TRUE if below is None else variable(name) < below]
            if stride:
                self._strides.add(name)
        return variable(self._parameters[hint, value].name)

    def given_parts(self, value: Int, **local: Int) -> Int:
        """An expression of the caller's, with `local` in place of some variables, and the others passed in."""
        passed = {name: self.given(name, variable(name)) for name in sorted(value.variables - local.keys())}
        return value.substitute(passed | local)

    def add(self, statement: Statement) -> None:
        self._scopes[-1].statements.append(statement)

    def call(self, function: str, *arguments: Operand) -> None:
        self.add(Do(Apply(function, arguments, Type.VOID)))

    @contextmanager
    def helper(self, name: str, comment: str) -> Iterator[Builder]:
        """Builds a function, and calls it here. Its parameters stand for this one's pointers and numbers."""
        assert self._add_helper
        yield (inner := Builder())
        function = optimise(inner.function(name, comment))
        arguments = (cast(Operand, inner.arguments[parameter.name]) for parameter in function.parameters)
        self.call(self._add_helper(function), *arguments)

    def _name(self, hint: str) -> str:
        self._scopes[-1].names.append(name := self._names.new(hint))
        self._ever_used.add(name)
        return name

    def _let(self, hint: str, value: Operand) -> str:
        if (name := self._known.get(value)) is None:
            name = self._known[value] = self._name(hint)
            self._scopes[-1].values.append(value)
            self.add(Let(name, value))
        return name

    def let(self, hint: str, value: Int) -> Int:
        if len(value.terms) <= 1 and not any(atom.args for atom, _ in value.terms):
            return value
        return variable(self._let(hint, value))

    def let_index(self, hint: str, value: Value) -> Int:
        """An integer that is loaded, or that a support function gives."""
        return variable(self._let(hint, value))

    def call_for_index(self, hint: str, function: str, *arguments: Operand) -> Int:
        """The result of a support function that also writes to memory, so that no earlier call can stand in for it."""
        self.add(Let(name := self._name(hint), Apply(function, arguments, Type.IDX)))
        return variable(name)

    def let_value(self, hint: str, value: Value) -> Value:
        return value if isinstance(value, Local) and not value.indices else Local(self._let(hint, value), value.type)

    def let_pointer(self, hint: str, pointer: Pointer) -> Pointer:
        return replace(pointer, name=self._let(hint, pointer), offset=Int(0)) if pointer.offset != Int(0) else pointer

    def forget(self) -> None:
        """From here on no value that was named earlier is used again, since memory may have changed."""
        self._known = {value: name for value, name in self._known.items() if not isinstance(value, Value)}

    def declare(self, hint: str, *shape: int) -> Registers:
        self.add(Declare(name := self._name(hint), tuple(side for side in shape if side > 1)))
        return Registers(name, shape)

    def declare_sums(self, hint: str, *shape: int) -> Registers:
        """Set to zero. They are one row, or a tile of channels, rows and columns."""
        sums = self.declare(hint, *shape)
        with self.unrolled(**dict(zip("i" if len(shape) == 1 else "kyx", shape, strict=True))) as at:
            self.assign(sums(*at), ZERO)
        return sums

    def assign(self, local: Local, value: Value) -> None:
        self.add(Assign(local, value))

    def accumulate(self, local: Local, value: Value) -> None:
        self.add(Assign(local, value, accumulate=True))

    def set_each(self, registers: Registers, value: Callable[..., Value], accumulate: bool = False) -> None:
        """Of a tile's channels, rows and columns; `value` gets those three."""
        with self.unrolled(**dict(zip("kyx", registers.shape, strict=True))) as at:
            self.add(Assign(registers(*at), value(*at), accumulate))

    def unflatten(self, flat: Int, **extents: Index) -> list[Int]:
        """The digits of `flat`, for extents listed from the fastest to the slowest."""
        digits, sides = [], [index(extent) for extent in extents.values()]
        for position, (hint, side) in enumerate(zip(extents, sides, strict=True)):
            last = all(rest.value == 1 for rest in sides[position + 1 :])
            digits.append(Int(0) if side.value == 1 else self.let(hint, flat if last else flat % side))
            flat //= side
        return digits

    def _open(self) -> None:
        self._scopes.append(_Scope())

    def _close(self, nest: Nest) -> None:
        scope = self._scopes.pop()
        self._names.taken.difference_update(scope.names)
        for value in scope.values:
            self._known.pop(value, None)
        self.add(replace(nest, body=tuple(scope.statements)))

    @contextmanager
    def when(self, condition: Int) -> Iterator[None]:
        if condition.value == 1:
            yield
            return
        self._open()
        yield
        self._close(If(condition))

    @contextmanager
    def phase(self, team: Pointer | AddressOf) -> Iterator[Int]:
        self._open()
        yield variable(name := self._name("member"))
        self._close(Phase(name, team))

    @contextmanager
    def loop(
        self, hint: str, begin: Index, end: Index, step: Index = 1, unroll: bool = False, unroll_by: int = 0
    ) -> Iterator[Int]:
        """A single pass is no loop, so its index folds away."""
        if (index(end) - begin).value == 1:
            yield index(begin)
            return
        self._open()
        yield variable(name := self._name(hint))
        self._close(For(name, index(begin), index(end), index(step), unroll, unroll_by))

    @contextmanager
    def unrolled(self, **extents: int) -> Iterator[list[Int]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(hint, 0, end, unroll=True)) for hint, end in extents.items()]


@dataclass(frozen=True)
class Registers:
    """An array of them. Axes of length 1 are left out of the code."""

    name: str
    shape: tuple[int, ...]

    def __call__(self, *indices: Index) -> Local:
        return Local(self.name, Type.REAL, tuple([index(i) for i, n in zip(indices, self.shape, strict=True) if n > 1]))
