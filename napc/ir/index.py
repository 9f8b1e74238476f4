"""Integer expressions: sizes, addresses and conditions, known now or only when a kernel runs.

An `Int` is kept as a sum of multiples of atoms, so that equal addresses compare equal and a known size
folds away. It prints as C for kernels and as Python for launch plans. A condition is an `Int` that is 0 or 1.
Whatever is divided must not be negative, since the two languages round it differently.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import product
from typing import Literal

Language = Literal["c", "python"]

_FORMS: dict[str, tuple[str, str]] = {
    "div": ("({0} / {1})", "({0} // {1})"),
    "mod": ("({0} % {1})", "({0} % {1})"),
    "le": ("({0} <= {1})", "({0} <= {1})"),
    "eq": ("({0} == {1})", "({0} == {1})"),
    "or": ("({0} || {1})", "({0} or {1})"),
    "if": ("({0} ? {1} : {2})", "({1} if {0} else {2})"),
    "min": ("least({0}, {1})", "min({0}, {1})"),
    "max": ("most({0}, {1})", "max({0}, {1})"),
    "isqrt": ("whole_root({0})", "isqrt({0})"),
}


@dataclass(frozen=True, eq=False)
class Atom:
    op: str  # a key of _FORMS, "mul", "and", or a variable's name
    args: tuple[Int, ...] = ()

    def text(self, language: Language) -> str:
        return self.key if language == "c" else self._python

    def _print(self, language: Language) -> str:
        if not self.args:
            return self.op
        if self.op == "mul":
            return " * ".join(a.text(language) for a in self.args)
        if self.op == "and":
            parts = (a.bare(language) if a.is_comparison else a.text(language) for a in self.args)
            return f"({(' && ' if language == 'c' else ' and ').join(parts)})"
        texts = [a.text(language) for a in self.args]
        if self.op in ("div", "mod"):
            texts = [t if a.is_simple else f"({t})" for a, t in zip(self.args, texts, strict=True)]
        elif self.op in ("min", "max"):
            texts = [a.bare(language) for a in self.args]
        return _FORMS[self.op][language == "python"].format(*texts)

    @cached_property
    def key(self) -> str:
        return self._print("c")

    @cached_property
    def _python(self) -> str:
        return self._print("python")

    @cached_property
    def variables(self) -> frozenset[str]:
        return (
            frozenset(a.op for arg in self.args for a in arg.atoms() if not a.args)
            if self.args
            else frozenset([self.op])
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key


Terms = tuple[tuple[Atom, int], ...]


@dataclass(slots=True, unsafe_hash=True)  # never changed; a frozen class is slower to make
class Int:
    constant: int
    terms: Terms = ()

    @property
    def value(self) -> int | None:
        """The number, if it is known now."""
        return None if self.terms else self.constant

    @property
    def is_simple(self) -> bool:
        """Whether the text binds tighter than any operator."""
        if not self.terms:
            return self.constant >= 0
        (atom, factor), *rest = self.terms
        return not rest and not self.constant and factor == 1 and atom.op != "mul"

    @property
    def is_comparison(self) -> bool:
        return bool(self.terms) and self.is_simple and self.terms[0][0].op in ("le", "eq")

    def __add__(self, other: Index) -> Int:
        if isinstance(other, int):
            return Int(self.constant + other, self.terms) if other else self
        if not self.terms or not other.terms:
            return Int(self.constant + other.constant, self.terms or other.terms)
        return Int(self.constant + other.constant, _sum(self.terms, other.terms))

    __radd__ = __add__

    def __sub__(self, other: Index) -> Int:
        return self + other * -1

    def __rsub__(self, other: int) -> Int:
        return self * -1 + other

    def __mul__(self, other: Index) -> Int:
        if isinstance(other, int):
            if other == 1:
                return self
            return Int(self.constant * other, _scaled(self.terms, other) if other and self.terms else ())
        if not self.terms or not other.terms:
            return self * other.constant if self.terms else other * self.constant
        return self * other.constant + _product(self.terms, other.terms) + Int(0, other.terms) * self.constant

    __rmul__ = __mul__

    def _split(self, divisor: int) -> tuple[Int, Int]:
        """(q, r) with self = divisor * q + r, r holding what is not a known multiple."""
        if any(f < 0 and f % divisor for _, f in self.terms):
            return Int(0), self  # r alone could be negative
        whole = tuple((a, f // divisor) for a, f in self.terms if f % divisor == 0)
        rest = tuple((a, f) for a, f in self.terms if f % divisor)
        return Int(self.constant // divisor) + Int(0, whole), Int(self.constant % divisor, rest)

    def __floordiv__(self, other: Index) -> Int:
        if (divisor := index(other).value) == 1:
            return self
        if divisor is None:
            return _atom("div", self, index(other))
        whole, rest = self._split(divisor)
        return whole + _atom("div", rest, Int(divisor)) if rest.terms else whole

    def __mod__(self, other: Index) -> Int:
        divisor = index(other).value
        if divisor is None:
            return _atom("mod", self, index(other))
        if divisor == 1:
            return Int(0)
        rest = self._split(divisor)[1]
        return _atom("mod", rest, Int(divisor)) if rest.terms else rest

    def _compare(self, op: str, other: Index) -> Int:
        """With each term on the side where it is positive, so that equal conditions have one form."""
        gap = index(other) - self
        right = Int(0, tuple((atom, factor) for atom, factor in gap.terms if factor > 0))
        left = right - gap + gap.constant
        if not left.terms:
            return _atom(op, Int(-gap.constant), right) if op == "le" else _atom(op, right, Int(-gap.constant))
        return _atom(op, left, right + gap.constant)

    def __le__(self, other: Index) -> Int:
        gap = (index(other) - self).value
        return self._compare("le", other) if gap is None else Int(int(gap >= 0))

    def __ge__(self, other: Index) -> Int:
        return index(other) <= self

    def __lt__(self, other: Index) -> Int:
        return self <= index(other) - 1

    def __gt__(self, other: Index) -> Int:
        return index(other) < self

    def equals(self, other: Index) -> Int:
        gap = (self - other).value
        return self._compare("eq", other) if gap is None else Int(int(gap == 0))

    def __and__(self, other: Int) -> Int:
        if self.value is not None:
            return other if self.value else self
        if other.value is not None:
            return other & self
        # Of two bounds on one quantity, the tighter is enough.
        parts: dict[object, tuple[int, Int]] = {}
        for part in (*self._operands("and"), *other._operands("and")):
            sides = part._operands("le")
            gap = sides[1] - sides[0] if len(sides) == 2 else Int(0)
            key = gap.terms or part
            if key not in parts or gap.constant < parts[key][0]:
                parts[key] = gap.constant, part
        kept = [part for _, part in parts.values()]
        return _atom("and", *kept) if len(kept) > 1 else kept[0]

    def _operands(self, op: str) -> tuple[Int, ...]:
        return self.terms[0][0].args if self.terms and self.is_simple and self.terms[0][0].op == op else (self,)

    def __or__(self, other: Int) -> Int:
        if self.value is not None:
            return self if self.value else other
        return other | self if other.value is not None else _atom("or", self, other)

    def __invert__(self) -> Int:
        return self.equals(0)

    def __bool__(self) -> bool:
        if self.terms:
            raise TypeError(f"{self} is not known until the kernel runs")
        return bool(self.constant)

    def substitute(self, values: Mapping[str, Index]) -> Int:
        total = Int(self.constant)
        for atom, factor in self.terms:
            if atom.args:
                total += _BUILD[atom.op](*(a.substitute(values) for a in atom.args)) * factor
            else:
                total += index(values.get(atom.op, variable(atom.op))) * factor
        return total

    def atoms(self) -> Iterator[Atom]:
        for atom, _ in self.terms:
            yield atom
            for argument in atom.args:
                yield from argument.atoms()

    def text(self, language: Language) -> str:
        if not self.terms:
            return str(self.constant)
        text = _text(self.terms, language)
        return f"{text} {'-' if self.constant < 0 else '+'} {abs(self.constant)}" if self.constant else text

    def bare(self, language: Language = "c") -> str:
        """The text without parentheses around the whole."""
        text = self.text(language)
        return text[1:-1] if self.is_simple and text[0] == "(" else text

    def __str__(self) -> str:
        return self.text("c")


Index = Int | int
TRUE, FALSE = Int(1), Int(0)


def index(value: Index) -> Int:
    return Int(value) if isinstance(value, int) else value


def _ordered(terms: Iterable[tuple[Atom, int]]) -> Terms:
    """Equal sums get one form."""
    return tuple(sorted(((a, f) for a, f in terms if f), key=lambda t: (t[1] < 0, -abs(t[1]), t[0].key)))


@lru_cache(maxsize=1 << 14)
def _text(terms: Terms, language: Language) -> str:
    parts = [(f, a.text(language) if abs(f) == 1 else f"{abs(f)} * {a.text(language)}") for a, f in terms]
    text = " ".join(f"{'-' if sign < 0 else '+'} {part}" for sign, part in parts)
    return text[2:] if text[0] == "+" else "-" + text[2:]


@lru_cache(maxsize=1 << 14)
def _sum(left: Terms, right: Terms) -> Terms:
    factors = dict(left)
    for atom, factor in right:
        factors[atom] = factors.get(atom, 0) + factor
    return _ordered(factors.items())


@lru_cache(maxsize=1 << 14)
def _scaled(terms: Terms, factor: int) -> Terms:
    return _ordered((atom, own * factor) for atom, own in terms)


@lru_cache(maxsize=1 << 12)
def _product(left: Terms, right: Terms) -> Int:
    total = Int(0)
    for (a, f), (b, g) in product(left, right):
        parts = [part for atom in (a, b) for part in (atom.args if atom.op == "mul" else (Int(0, ((atom, 1),)),))]
        total += _atom("mul", *sorted(parts, key=str)) * (f * g)
    return total


@lru_cache(maxsize=1 << 14)
def _atom(op: str, *args: Int) -> Int:
    return Int(0, ((Atom(op, args), 1),))


def variable(name: str) -> Int:
    return _atom(name)


def ceil_div(a: Index, b: Index) -> Int:
    return (index(a) + b - 1) // b


def round_up(a: Index, b: int) -> Int:
    return ceil_div(a, b) * b


def minimum(a: Index, b: Index) -> Int:
    gap = (index(b) - a).value
    return _atom("min", index(a), index(b)) if gap is None else index(a if gap >= 0 else b)


def maximum(a: Index, b: Index) -> Int:
    gap = (index(b) - a).value
    return _atom("max", index(a), index(b)) if gap is None else index(b if gap >= 0 else a)


def select(condition: Int, then: Index, otherwise: Index) -> Int:
    if condition.value is not None or index(then) == index(otherwise):
        return index(otherwise if condition.value == 0 else then)
    return _atom("if", condition, index(then), index(otherwise))


def isqrt(a: Int) -> Int:
    return _atom("isqrt", a) if a.value is None else Int(math.isqrt(a.value))


@lru_cache(maxsize=1 << 12)
def upper_bound(expression: Int) -> int:
    """The largest value of an expression that is periodic in its variables, such as 2 * ceil(H / 2) - H."""
    if expression.value is not None:
        return expression.value
    period, rest = 1, list(expression.atoms())
    for atom in rest:
        if atom.op == "div":
            inner = [a.args[1].constant for a in atom.args[0].atoms() if a.op == "div"]
            period = math.lcm(period, atom.args[1].constant * math.prod(inner))
    names = {atom.op for atom in rest if not atom.args}
    code = compile(expression.text("python"), "<size>", "eval")
    return max(int(eval(code, dict.fromkeys(names, size))) for size in range(period, 2 * period))


_BUILD: dict[str, Callable[..., Int]] = {
    "mul": lambda *parts: reduce(Int.__mul__, parts),
    "div": Int.__floordiv__,
    "mod": Int.__mod__,
    "le": Int.__le__,
    "eq": Int.equals,
    "and": lambda *parts: reduce(Int.__and__, parts),
    "or": Int.__or__,
    "if": select,
    "min": minimum,
    "max": maximum,
    "isqrt": isqrt,
}
