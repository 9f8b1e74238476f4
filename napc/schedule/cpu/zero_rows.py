"""Skips the rows of zeros around a masked region's active cells, such as those around a growing automaton.

Such a tensor has a flag before each row, which says that the row holds only zeros. Whatever writes the row sets it. An
update that makes zeros of zeros computes nothing where all its sources have the flag, and stores nothing where its own
tensors have it too.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from napc.ir.index import TRUE, Int
from napc.ir.program import Array, Update, When
from napc.ir.window import Tensor, Window
from napc.schedule.analysis import NO_HALO, Analysis
from napc.schedule.cpu import machine
from napc.spec.algebra import ZERO, Expr, substitute


class Source(NamedTuple):
    condition: Int  # under which it is read
    tensor: Tensor | None = None  # None for the caller's array, which may hold anything
    lag: int = 0
    above: int = 0  # rows by which the reads go up, and down
    below: int = 0


@dataclass(frozen=True)
class ZeroRows:
    sources: Mapping[Update, list[Source]] = field(default_factory=dict)  # of the updates that skip rows
    flagged: tuple[Tensor, ...] = ()


def find_zero_rows(analysis: Analysis) -> ZeroRows:
    program = analysis.program
    grids = {update.mask.grid for update in program.updates if update.mask}
    ordered = {tensor for update in program.updates if update.order for tensor in update.tensors}

    def can_flag(place: Tensor | Array) -> bool:
        if not isinstance(place, Tensor) or place.grid not in grids or place in ordered:
            return False
        return place.border == 0 or analysis.halos[place] == NO_HALO

    found = {}
    for update in program.updates:
        if update.channels >= machine.ZERO_ROWS_FROM and all(map(can_flag, update.stores)) and _keeps_zeros(update):
            sources = list(dict.fromkeys(each for root in update.roots for each in _sources(root)))
            if all(s.condition != TRUE if s.tensor is None else can_flag(s.tensor) for s in sources):
                found[update] = sources
    used = ([*update.tensors, *(s.tensor for s in sources if s.tensor)] for update, sources in found.items())
    return ZeroRows(found, tuple(dict.fromkeys(tensor for tensors in used for tensor in tensors)))


def _keeps_zeros(update: Update) -> bool:
    reads = [read for _, read in update.reads]
    if not all(isinstance(read, Window) and read.axes[0].stride == read.axes[0].ratio == 1 for read in reads):
        return False
    if any(tensor.grid.extents != update.grid.extents for tensor, _ in update.reads):
        return False
    zeros: dict[Expr, Expr] = dict.fromkeys([*reads, *update.arrays], ZERO)
    return bool(reads) and all(substitute(root, zeros) == ZERO for root in update.roots)


def _sources(root: Expr) -> Iterator[Source]:
    seen, pending = set[tuple[Expr, Int]](), [(root, TRUE)]
    while pending:
        if (pair := pending.pop()) in seen:
            continue
        seen.add(pair)
        node, condition = pair
        if isinstance(node, Window) and node.source:
            read = node.source.grid.mask.read if node.source.grid.mask else node  # a list is as empty as its mask
            assert read.source is not None
            down = read.axes[0]
            yield Source(condition, read.source, read.lag, -down.offset, down.offset + down.span - 1)
        elif isinstance(node, Array):
            yield Source(condition)
        inner = condition & node.condition if isinstance(node, When) else condition
        pending += [(operand, inner) for operand in node.operands]
