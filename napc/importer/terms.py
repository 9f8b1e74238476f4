"""What a model computes, in the spec language's terms, before it is cut into features.

A term has `count` channels in every cell of one layer. Terms compare by identity, and sort in the order of making,
in which each comes after those that it reads.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napc.spec.algebra import closure
from napc.spec.network import Border, Pair

Array = NDArray[Any]
Shape = tuple[int, ...]
PlaceholderKind = Literal["input", "uniform", "normal", "previous"]
Scale = Fraction | None  # cells of the finest input to a cell's side; None is global

_serials = itertools.count()


class Unsupported(Exception):
    """Says why the spec language cannot express a node."""


@dataclass(frozen=True, eq=False)
class Constant:
    """An array that no input changes."""

    array: Array
    learned: bool = False
    origin: str = ""  # the initializer that it was computed from

    def with_array(self, array: Array) -> Constant:
        return replace(self, array=array)

    def is_fixed_at(self, number: float) -> bool:
        return not self.learned and bool((self.array == number).all())


def fixed(values: Any) -> Constant:
    return Constant(np.asarray(values, np.float32))


@dataclass(frozen=True, eq=False)
class Term:
    count: int
    scale: Scale
    label: str  # a name for it, should it become a feature
    boolean: bool = field(default=False, kw_only=True)  # it is 0 or 1
    serial: int = field(default_factory=lambda: next(_serials), init=False)

    @property
    def operands(self) -> tuple[Term, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Placeholder(Term):
    """An input, random numbers, or a state as the step before left it."""

    kind: PlaceholderKind


class Part(NamedTuple):
    term: Term
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Channels(Term):
    """Slices of other terms, side by side. It is a list of sources, and never stored."""

    parts: tuple[Part, ...]

    @property
    def operands(self) -> tuple[Term, ...]:
        return tuple(part.term for part in self.parts)


@dataclass(frozen=True, eq=False)
class Projection(Term):
    """By default a copy. Weights are [K, C / groups, rows, columns] and a bias [K], both after any phase axes."""

    source: Term
    weights: Constant | Literal["copy", "mean", "sum", "max", "bilinear"] = "copy"  # the words are channelwise
    bias: Constant | None = None
    window: Pair | None = (1, 1)  # None is a whole layer, at any size
    offset: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    border: Border = 0.0

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class Pointwise(Term):
    """An expression of the spec language in `a`, `b` and `c`. A constant is one number, or one for each channel."""

    formula: str
    arguments: tuple[Term | Constant, ...]

    @property
    def operands(self) -> tuple[Term, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Term))

    @property
    def compares_channels(self) -> bool:
        return "softmax" in self.formula or "channel_" in self.formula


@dataclass(frozen=True, eq=False)
class Normalized(Term):
    source: Term
    groups: int
    over: Literal["cells", "channels"]
    epsilon: float

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class Masked(Term):
    source: Term
    mask: Term

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.source, self.mask)


@dataclass(frozen=True)
class State:
    previous: Placeholder
    new: Term
    initial: Placeholder | Constant


@dataclass(frozen=True)
class Graph:
    """A whole model. Its dicts are by ONNX's names."""

    size: Pair  # of the finest input
    steps: int
    inputs: dict[str, Placeholder]
    random: dict[str, Placeholder]
    outputs: dict[str, Term]
    states: list[State]


def reachable(roots: Iterable[Term], excluded: Container[Term] = ()) -> list[Term]:
    """The roots and all that they read, each after its operands. The search does not enter `excluded` terms."""

    def allowed(terms: Iterable[Term]) -> list[Term]:
        return [term for term in terms if term not in excluded]

    return sorted(closure(allowed(roots), lambda term: allowed(term.operands)), key=lambda term: term.serial)


def parts_of(term: Term) -> tuple[Part, ...]:
    return term.parts if isinstance(term, Channels) else (Part(term, 0, term.count),)


def join(terms: Sequence[Term]) -> Term:
    return _channels([part for term in terms for part in parts_of(term)])


def single_channels(term: Term) -> list[Part]:
    return [Part(part.term, k, k + 1) for part in parts_of(term) for k in range(part.start, part.stop)]


def select(term: Term, channels: Iterable[int]) -> Term:
    singles = single_channels(term)
    return _channels([singles[k] for k in channels])


def _channels(parts: Sequence[Part]) -> Term:
    if not parts:
        raise Unsupported("its result has no channels")
    merged = [parts[0]]
    for part in parts[1:]:
        if part.term is merged[-1].term and part.start == merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=part.stop)
        else:
            merged.append(part)
    first, count = merged[0].term, sum(part.stop - part.start for part in merged)
    if len(merged) == 1 and count == first.count:
        return first
    return Channels(count, first.scale, first.label, tuple(merged), boolean=all(p.term.boolean for p in merged))


def copy_of(term: Term, count: int | None = None) -> Term:
    return Pointwise(count or term.count, term.scale, term.label, "a", (term,), boolean=term.boolean)


def pointwise(formula: str, arguments: Sequence[Term | Constant], label: str, boolean: bool = False) -> Term:
    """The formula as a term, in the form that makes the fewest features. Terms have one scale."""
    terms = [a for a in arguments if isinstance(a, Term)]
    count = max(a.count if isinstance(a, Term) else a.array.size for a in arguments)
    if formula == "a * b" and len(terms) == 2 and all(term.boolean for term in terms):
        boolean = True
    whole = Pointwise(count, terms[0].scale, "mask" if boolean else label, formula, tuple(arguments), boolean=boolean)
    return _idiom(whole) or _on_each_part(whole) or whole


def _idiom(term: Pointwise) -> Term | None:
    orders = [term.arguments, term.arguments[::-1]] if term.formula in ("a + b", "a * b") else [term.arguments]
    for arguments in orders:
        match term.formula, arguments:
            case "a * b" | "a / b", (Term() as x, Constant() as one) if x.count == term.count and one.is_fixed_at(1):
                return x
            case "a + b" | "a - b", (Term() as x, Constant() as zero) if x.count == term.count and zero.is_fixed_at(0):
                return x
            case "a * b", (x, Pointwise(formula="sigmoid(a)", arguments=(y,))) if x is y:
                return replace(term, formula="silu(a)", arguments=(x,))
            case "a + b", (Projection(weights=Constant(), bias=None) as x, Constant() as bias):
                if bias.array.shape == (x.count,):
                    return replace(x, bias=bias)
            case "a * b", (Term(boolean=False) as x, Term(boolean=True, count=1) as mask):
                return _masked(x, mask)
            case "b if a else c", (Term(boolean=True) as x, Constant() as one, Constant() as zero):
                if one.is_fixed_at(1) and zero.is_fixed_at(0):
                    return x
            case "b if a else c", (Term(count=1) as mask, Term() as x, Constant() as zero):
                if x.count == term.count and zero.is_fixed_at(0):
                    return _masked(x, mask)
            case "a // 1", (Pointwise(formula="a + b", arguments=(Placeholder(kind="uniform") as x, Constant() as p)),):
                if not p.learned and p.array.size == 1 and 0 <= p.array.item() <= 1:  # 1 with the probability p
                    return pointwise("a >= b", [x, fixed(1 - p.array)], term.label, boolean=True)
    return None


def _masked(source: Term, mask: Term) -> Term:
    if isinstance(mask, Pointwise) and mask.formula == "a != 0":
        mask = mask.operands[0]
    return Masked(source.count, source.scale, f"{source.label}_masked", source, mask)


def _on_each_part(term: Pointwise) -> Term | None:
    """A function of a concatenation as a concatenation, so that it can become each part's transfer."""
    widths = {tuple(part.stop - part.start for part in parts_of(operand)) for operand in term.operands}
    if len(widths) > 1 or term.compares_channels:
        return None
    if any(isinstance(a, Constant) and (a.learned or a.array.size > 1) for a in term.arguments):
        return None
    first = term.operands[0]
    if len(parts_of(first)) == 1:
        return None
    if len(term.operands) == 1 and _is_whole_terms(first):  # in any order of channels
        results = {
            x: pointwise(term.formula, [x if a is first else a for a in term.arguments], term.label, term.boolean)
            for x in dict.fromkeys(first.operands)
        }
        return join([select(results[part.term], range(part.start, part.stop)) for part in parts_of(first)])
    if not all(part.stop - part.start == part.term.count for operand in term.operands for part in parts_of(operand)):
        return None
    pieces = [
        [a.operands[n] if isinstance(a, Term) else a for a in term.arguments] for n in range(len(parts_of(first)))
    ]
    return join([pointwise(term.formula, piece, term.label, term.boolean) for piece in pieces])


def _is_whole_terms(term: Term) -> bool:
    return len(set(single_channels(term))) == sum(operand.count for operand in set(term.operands))
