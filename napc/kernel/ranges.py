"""Simplifies a function by what is known of its integers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf

from napc.ir.index import FALSE, TRUE, Atom, Int, variable
from napc.kernel.tree import Body, For, Function, If, Leaf, Let, Local, Phase, Pointer, Statement, map_operands

Range = tuple[float, float]  # both ends included
_ANY = -inf, inf


def simplify(function: Function) -> Function:
    """Afterwards no comparison is left whose result follows from the loops and conditions around it, nor a
    minimum, maximum, quotient or remainder that does nothing."""
    return replace(function, body=_simplify(function.body, Facts({}, ()).assuming(*function.assumes)))


@dataclass(frozen=True)
class Facts:
    ranges: dict[str, Range]
    never_negative: tuple[Int, ...]

    def range(self, value: Int) -> Range:
        low: float = value.constant
        high = low
        for atom, factor in value.terms:
            least, most = self._of_atom(atom) if atom.args else self.ranges.get(atom.op, _ANY)
            low += factor * (least if factor > 0 else most)
            high += factor * (most if factor > 0 else least)
        return low, high

    def _of_atom(self, atom: Atom) -> Range:
        lows, highs = zip(*map(self.range, atom.args), strict=True)
        match atom.op:
            case "div":  # what is divided is never negative
                return 0, highs[0] // max(lows[1], 1) if highs[0] < inf else inf
            case "mod":
                return 0, highs[1] - 1
            case "min" | "wide":
                return min(lows), min(highs)
            case "max":
                return max(lows), max(highs)
            case "if":
                return min(lows[1:]), max(highs[1:])
            case "mul" | "isqrt":
                return (0, inf) if min(lows) >= 0 else _ANY
        return 0, 1

    def is_nonnegative(self, value: Int) -> bool:
        if self.range(value)[0] >= 0:
            return True
        related = (known for known in self.never_negative if not known.variables.isdisjoint(value.variables))
        return any(self.range(value - known)[0] >= 0 for known in related)

    def assuming(self, *conditions: Int) -> Facts:
        ranges, never_negative = dict(self.ranges), list(self.never_negative)
        for part in (part for condition in conditions for part in condition.operands("and")):
            if len(sides := part.operands("le")) != 2:
                continue
            gap = sides[1] - sides[0]
            if len(gap.terms) == 1 and not gap.terms[0][0].args:
                ((atom, factor),) = gap.terms
                low, high = ranges.get(atom.op, _ANY)
                bound = gap.constant // abs(factor)
                ranges[atom.op] = (max(low, -bound), high) if factor > 0 else (low, min(high, bound))
            else:
                never_negative.append(gap)
        return Facts(ranges, tuple(never_negative))

    def defining(self, name: str, low: Int, high: Int) -> Facts:
        return Facts({**self.ranges, name: (self.range(low)[0], self.range(high)[1])}, self.never_negative)

    def simplify(self, value: Int) -> Int:
        if not any(atom.args for atom, _ in value.terms):
            return value
        total = Int(value.constant, tuple(term for term in value.terms if not term[0].args))
        for atom, factor in value.terms:
            if atom.args:
                total += self._simplify_atom(atom, *map(self.simplify, atom.args)) * factor
        return total

    def _simplify_atom(self, atom: Atom, *args: Int) -> Int:
        if atom.op in ("le", "eq", "min", "max"):
            a, b = args
            if atom.op in ("le", "eq") and self.is_nonnegative(a - b - 1):
                return FALSE
            if atom.op == "eq":
                return FALSE if self.is_nonnegative(b - a - 1) else a.equals(b)
            if self.is_nonnegative(b - a):
                return {"le": TRUE, "min": a, "max": b}[atom.op]
            if atom.op != "le" and self.is_nonnegative(a - b):
                return b if atom.op == "min" else a
        if atom.op in ("div", "mod") and self.is_nonnegative(args[1] - 1 - args[0]):
            return Int(0) if atom.op == "div" else args[0]
        return atom.with_args(*args) if args != atom.args else Int(0, ((atom, 1),))


def _simplify(body: Body, facts: Facts) -> Body:
    def change(leaf: Leaf) -> Leaf:
        if isinstance(leaf, Local):
            return leaf
        if isinstance(leaf, Pointer):
            offset = facts.simplify(leaf.offset)
            return leaf if offset is leaf.offset else replace(leaf, offset=offset)
        return facts.simplify(leaf)

    done: list[Statement] = []
    for statement in body:
        match statement := map_operands(statement, change):
            case Let(name, Int() as value):
                facts = facts.defining(name, value, value)
            case If(condition, inner):
                inner = () if condition == FALSE else _simplify(inner, facts.assuming(condition))
                if not inner:
                    continue
                # Its names may be taken again further on, so it stays a scope if it has any.
                if condition == TRUE and not any(hasattr(s, "name") and not isinstance(s, For) for s in inner):
                    done += inner
                    continue
                statement = If(condition, inner)
            case For(name, begin, end):
                inside = facts.defining(name, begin, end - 1)
                inside = inside.assuming(begin <= variable(name), variable(name) < end)
                statement = replace(statement, body=_simplify(statement.body, inside))
            case Phase(name, team, inner):
                statement = Phase(name, team, _simplify(inner, facts))
        done.append(statement)
    return tuple(done)
