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
from weakref import WeakValueDictionary

Language = Literal["c", "python"]

_FORMS: dict[str, tuple[str, str]] = {
    "div": ("({0} / {1})", "({0} // {1})"),
    "mod": ("({0} % {1})", "({0} % {1})"),
    "le": ("({0} <= {1})", "({0} <= {1})"),
    "eq": ("({0} == {1})", "({0} == {1})"),
    "or": ("({0} || {1})", "({0} or {1})"),
    "if": ("({0} ? {1} : {2})", "({1} if {0} else {2})"),
    "min": ("imin({0}, {1})", "min({0}, {1})"),
    "max": ("imax({0}, {1})", "max({0}, {1})"),
    "isqrt": ("isqrt({0})", "isqrt({0})"),
    "wide": ("(wide){0}", "{0}"),
}
_PARENTHESISED = ("div", "mod", "le", "eq", "and", "or", "if")


@dataclass(frozen=True, eq=False)
class Atom:
    """Made by `_atom` alone, which returns one object for equal atoms."""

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
        if self.op in ("div", "mod", "wide"):
            texts = [t if a.is_simple else f"({t})" for a, t in zip(self.args, texts, strict=True)]
        elif self.op in ("min", "max"):
            texts = [a.bare(language) for a in self.args]
        in_c, in_python = _FORMS[self.op]
        return (in_c if language == "c" else in_python).format(*texts)

    @cached_property
    def key(self) -> str:
        return self._print("c")

    @cached_property
    def _python(self) -> str:
        return self._print("python")

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset().union(*(arg.variables for arg in self.args)) if self.args else frozenset([self.op])

    def with_args(self, *args: Int) -> Int:
        return _BUILD[self.op](*args)


Terms = tuple[tuple[Atom, int], ...]
_atoms: WeakValueDictionary[tuple[str, tuple[Int, ...]], Atom] = WeakValueDictionary()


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
    def atom(self) -> Atom | None:
        """The one atom that it consists of, if that is all."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant else None

    @property
    def is_comparison(self) -> bool:
        return self.atom is not None and self.atom.op in ("le", "eq")

    @property
    def variables(self) -> frozenset[str]:
        return _variables(self.terms)

    def __add__(self, other: Index) -> Int:
        if isinstance(other, int):
            return Int(self.constant + other, self.terms) if other else self
        if not self.terms or not other.terms:
            return Int(self.constant + other.constant, self.terms or other.terms)
        return Int(self.constant + other.constant, _sum(self.terms, other.terms))

    __radd__ = __add__

    def __sub__(self, other: Index) -> Int:
        if isinstance(other, int):
            return Int(self.constant - other, self.terms)
        terms = _sum(self.terms, _scaled(other.terms, -1)) if other.terms else self.terms
        return Int(self.constant - other.constant, terms)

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
        if (inner := Int(0, rest.terms).atom) and inner.op == "div" and (first := inner.args[1].value):
            return whole + (inner.args[0] + first * rest.constant) // (first * divisor)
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
        for part in (*self.operands("and"), *other.operands("and")):
            sides = part.operands("le")
            gap = sides[1] - sides[0] if len(sides) == 2 else Int(0)
            key = gap.terms or part
            if key not in parts or gap.constant < parts[key][0]:
                parts[key] = gap.constant, part
        kept = [part for _, part in parts.values()]
        return _atom("and", *kept) if len(kept) > 1 else kept[0]

    def operands(self, op: str) -> tuple[Int, ...]:
        """Those of its outermost operation if that is `op`, or else itself."""
        return self.atom.args if self.atom and self.atom.op == op else (self,)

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
        total = Int(self.constant, tuple(term for term in self.terms if term[0].variables.isdisjoint(values)))
        for atom, factor in self.terms:
            if not atom.variables.isdisjoint(values):
                new = atom.with_args(*(a.substitute(values) for a in atom.args)) if atom.args else values[atom.op]
                total += new * factor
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
        return text[1:-1] if self.atom and self.atom.op in _PARENTHESISED else text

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
def _variables(terms: Terms) -> frozenset[str]:
    return frozenset().union(*(atom.variables for atom, _ in terms))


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
    return Int(0, ((_atoms.setdefault((op, args), Atom(op, args)), 1),))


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


def wide(a: Int) -> Int:
    """The same number in 64 bits, for a product that may need them."""
    return _atom("wide", a) if a.terms else a


@lru_cache(maxsize=1 << 12)
def upper_bound(expression: Int) -> int:
    """The largest value of a periodic difference of rounded sizes, such as 2 * ceil(H / 2) - H."""
    if expression.value is not None:
        return expression.value
    period = math.lcm(*(_period(atom) for atom, _ in expression.terms))

    def jumps(sign: int) -> list[range]:
        """The sizes in one period at which the terms of one sign grow."""
        return [_jumps(atom, period) for atom, factor in expression.terms if factor * sign > 0]

    # It peaks where an added term has just grown, and so also just before a subtracted one does.
    candidates = min(jumps(1), jumps(-1), key=lambda ranges: sum(map(len, ranges)))
    sizes = {
        period,
        *(period + (size - before) % period for steps in candidates for size in steps for before in (0, 1)),
    }
    code = compile(expression.text("python"), "<size>", "eval")
    return max(int(eval(code, dict.fromkeys(expression.variables, size))) for size in sizes)


def _period(atom: Atom) -> int:
    if not atom.args:
        return 1
    return atom.args[1].constant * math.lcm(*(_period(inner) for inner, _ in atom.args[0].terms))


def _jumps(atom: Atom, period: int) -> range:
    if not atom.args:
        return range(period, 2 * period)
    dividend, divisor = atom.args[0], atom.args[1].constant
    ((inner, factor),) = dividend.terms
    if inner.args or factor != 1:
        return _jumps(inner, period)
    return range(period + -dividend.constant % divisor, 2 * period, divisor)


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
    "wide": wide,
}
