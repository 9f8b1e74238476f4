"""Writes the body of a C or CUDA function: indented, with each value named once in its scope."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count

import numpy as np

from napc.ir.index import Atom, Index, Int, index, variable


def literal(value: float) -> str:
    """The shortest text that gives exactly the nearest float32."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if np.isfinite(single):
        return f"{single!s}f"
    return "NOT_A_NUMBER" if np.isnan(single) else "ENDLESS" if single > 0 else "-ENDLESS"


def identifier(prefix: str, name: str) -> str:
    """A readable C name. The numbered prefix makes it distinct, and keeps it from being a reserved word."""
    return f"{prefix}_{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[:48]}"


class Writer:
    def __init__(self, *taken: str) -> None:
        self.lines: list[str] = []
        self._scopes: list[dict[str, str]] = [{name: name for name in taken}]  # what a name holds -> the name
        self._unrolled: set[str] = set()

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._scopes) + text)

    def name(self, hint: str, holds: str | None = None) -> str:
        """A name that nothing in scope has."""
        taken = {name for scope in self._scopes for name in scope.values()}
        name = next(n for n in (f"{hint}{i if i > 1 else ''}" for i in count(1)) if n not in taken)
        self._scopes[-1][holds or name] = name
        return name

    def named(self, holds: str) -> str | None:
        return next((scope[holds] for scope in self._scopes if holds in scope), None)

    def constant(self, kind: str, hint: str, text: str) -> str:
        """Names the value of `text`, unless it has a name in scope already."""
        key = f"{kind} {text}"
        if known := self.named(key):
            return known
        name = self.name(hint, key)
        self.line(f"{kind}{'' if kind.endswith('*') else ' '}{name} = {text};")
        return name

    def let(self, hint: str, value: Int) -> Int:
        if not any(atom.args for atom, _ in value.terms) and len(value.terms) <= 1:
            return value
        return variable(self.constant("const idx", hint, value.bare()))

    def unflatten(self, flat: Int, **extents: Index) -> list[Int]:
        """The digits of `flat`, for extents listed from the fastest to the slowest."""
        digits, sides = [], [index(extent) for extent in extents.values()]
        for position, (hint, side) in enumerate(zip(extents, sides, strict=True)):
            last = all(rest.value == 1 for rest in sides[position + 1 :])
            digits.append(Int(0) if side.value == 1 else self.let(hint, flat if last else flat % side))
            flat //= side
        return digits

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    @contextmanager
    def when(self, condition: Int) -> Iterator[None]:
        with ExitStack() as stack:
            if condition.value != 1:
                stack.enter_context(self.block(f"if ({condition.bare()})"))
            yield

    @contextmanager
    def loop(
        self, hint: str, begin: Index, end: Index, step: Index = 1, unroll: bool = False, by: int = 0
    ) -> Iterator[Int]:
        """Counts from `begin` to before `end`. A single pass is no loop, so its index folds away.

        It is unrolled wholly, or `by` so many passes, or as the C compiler likes.
        """
        if (index(end) - begin).value == 1:
            yield index(begin)
            return
        start, pragma = len(self.lines), "UNROLL " if unroll else f"UNROLL_BY({by}) " * bool(by)
        with self.block():
            name = self.name(hint)
            advance = f"++{name}" if index(step).value == 1 else f"{name} += {step}"
            head = f"{pragma}for (idx {name} = {begin}; {name} < {end}; {advance}) {{"
            self.lines[start] = self.lines[start].replace("{", head)
            self._unrolled.update([name] * unroll)
            yield variable(name)
            self._unrolled.discard(name)

    def settled(self, offset: Int) -> Int:
        """The part of an offset that is a constant, or a multiple of a stride, once the loops are unrolled."""

        def is_settled(atom: Atom) -> bool:
            return all(name in self._unrolled or "_stride" in name for name in atom.variables)

        return Int(offset.constant, tuple((atom, factor) for atom, factor in offset.terms if is_settled(atom)))

    @contextmanager
    def unrolled(self, **extents: int) -> Iterator[list[Int]]:
        """Nested loops that the C compiler unrolls, so that the arrays they index live in registers."""
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(hint, 0, end, unroll=True)) for hint, end in extents.items()]
