"""Groups the windows of an update into the sums that get an accumulator each."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from napc.ir.index import TRUE, Int
from napc.ir.program import Update, When, shared_nodes, summands, total
from napc.ir.window import Window
from napc.spec.algebra import Expr, walk


@dataclass(frozen=True)
class Sum(Expr):
    """Windows that share one accumulator, each with the condition under which it counts."""

    parts: tuple[tuple[Int, Window], ...]


class Summed(NamedTuple):
    update: Update  # with a `Sum` in place of the windows that have several products
    sums: list[Sum]

    @property
    def windows(self) -> list[Window]:
        return [window for node in self.sums for _, window in node.parts]


def gather_sums(update: Update) -> Summed:
    shared = shared_nodes(update.roots)

    def as_part(node: Expr) -> tuple[Int, Window] | None:
        condition, value = (node.condition, node.value) if isinstance(node, When) else (TRUE, node)
        return (condition, value) if isinstance(value, Window) and not value.is_single else None

    @cache
    def visit(node: Expr) -> Expr:
        terms = summands(node, shared)
        windows = [term for term in terms if as_part(term) and (term is node or term not in shared)]
        if len(terms) == 1 and not windows:
            return node.with_operands(*map(visit, node.operands))
        summed = [Sum(tuple(filter(None, map(as_part, windows))))] if windows else []
        return total([*summed, *(visit(term) for term in terms if term not in windows)])

    grouped = update.map(visit)
    return Summed(grouped, [node for node in walk(*grouped.roots) if isinstance(node, Sum)])
