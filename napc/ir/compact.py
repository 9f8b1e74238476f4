"""Skips the cells that a `where` leaves out, in its feature and in all that only that feature reads.

Those updates move to a masked grid, where a tensor has values at the active cells alone and counts as 0 elsewhere.
They form a region of three stages, which `Update.stage` tells apart:

    compact   reads ordinary tensors, through any fixed window, and stores a list of the active cells
    list      reads and stores such lists, a cell at a time: 1x1 windows, which are matrix products
    expand    stores a list at its cells of an ordinary tensor
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import TypeVar, get_args

from napc.ir.index import Int
from napc.ir.program import ACTIVE_CELLS, Program, Random, Stage, Stores, Update, WeightGradient, replace_sources, total
from napc.ir.prune import drop_unread
from napc.ir.window import SAME, Grid, Mask, Tensor, Window, load, select_channels
from napc.spec.algebra import Call, Const, Expr, walk

_MAX_COPIED_TAPS = 25  # of a window that becomes a 1x1 one, over a compacted copy of its source for each tap
_MIN_PRODUCTS_PER_MOVE = 8  # for each value that is compacted or expanded, below which a half-empty mask gains nothing
_MIN_COLUMNS = 8
_STAGES = get_args(Stage)

Op = TypeVar("Op", Update, WeightGradient)


def mask_regions(program: Program) -> Program:
    """Takes a pruned forward program with one store to an update. Afterwards each `where` that hides enough
    work is a region, whose updates follow one another."""
    updates = list(program.forward)
    for last in reversed(program.forward):
        if last in updates and (mask := _mask_of(last)):
            members = _only_read_by(last, mask, replace(program, forward=tuple(updates)))
            region = _region(members, replace(last.grid, mask=Mask(mask)))
            if _is_worthwhile(region):
                end = updates.index(last)
                updates = [*(u for u in updates[:end] if u not in members), *region, *updates[end + 1 :]]
    return replace(program, forward=tuple(updates))


def _mask_of(update: Update) -> Window | None:
    columns = update.grid.columns.value
    is_narrow = columns is not None and columns < _MIN_COLUMNS
    if update.is_start or update.order or not update.tensors or is_narrow:
        return None
    match update.roots[0]:
        case Call("if_equal", (Window(source, weights) as mask, Const(0.0), Const(0.0), _)) if source:
            is_one_channel = mask.products == 1 and (mask.span is None or mask.channels == 1)
            if is_one_channel and _is_pointwise(mask, update.grid) and not weights.learned and weights.array.all():
                return select_channels(source, mask.first, mask.first + 1, mask.lag)
    return None


def _is_pointwise(window: Window, grid: Grid) -> bool:
    return window.axes == (SAME, SAME) and (window.source is None or window.source.grid.extents == grid.extents)


def _only_read_by(last: Update, mask: Window, program: Program) -> list[Update]:
    """It, and the updates whose values only those read, at their own cells."""
    members = [last]
    for update in reversed(program.forward[: program.forward.index(last)]):
        if update.grid == last.grid and update.tensors and not (update.is_start or update.order or update.arrays):
            (tensor,) = update.tensors
            readers = program.readers[tensor]
            is_own = (
                r in members and isinstance(w, Window) and not w.lag and w.axes == (SAME, SAME) for r, w in readers
            )
            if tensor is not mask.source and all(is_own):
                members.insert(0, update)
    return members


def _region(members: Sequence[Update], grid: Grid) -> list[Update]:
    last, stager = members[-1], _Stager(grid, members[-1].active)
    masked = {t: Tensor(t.name, grid, t.channels) for update in members for t in update.tensors}
    inner = {t: own for t, own in masked.items() if t not in last.tensors}  # its step before is an ordinary tensor

    for update in members:
        (tensor,), (root,) = update.tensors, update.roots
        value = root.operands[-1] if update is last else root
        stager.add(Update(grid, update.channels, {masked[tensor]: replace_sources(inner, value)}, last.active))
    return [*_in_stages(stager.updates), replace(last, stores={last.tensors[0]: load(masked[last.tensors[0]])})]


def _is_worthwhile(region: Sequence[Update]) -> bool:
    windows = [(u, node) for u in region if u.stage == "list" for node in u.nodes if isinstance(node, Window)]
    moved = sum(update.channels for update in region if update.stage != "list")
    return sum(update.channels * window.products for update, window in windows) >= _MIN_PRODUCTS_PER_MOVE * moved


def _in_stages(updates: Iterable[Update]) -> list[Update]:
    return sorted(updates, key=lambda update: _STAGES.index(update.stage) if update.stage else -1)


def _depends_on_cell(node: Expr) -> bool:
    return isinstance(node, Random) or (isinstance(node, Window) and (bool(node.source) or node.axes != (SAME, SAME)))


class _Stager:
    """Splits updates on a masked grid, until each reads either lists or ordinary tensors."""

    def __init__(self, grid: Grid, active: Int) -> None:
        self.grid, self.active = grid, active
        self.updates: list[Update] = []
        self.stored = cache(self._stored)

    def _stored(self, value: Expr, channels: int, grid: Grid) -> Tensor:
        source = next((n.source.name for n in walk(value) if isinstance(n, Window) and n.source), f"{grid.layer}.value")
        tensor = Tensor(f"{source} {'compacted' if grid.mask else 'sum'} {len(self.updates) + 1}", grid, channels)
        self.updates.append(Update(grid, channels, {tensor: value}, self.active))
        return tensor

    def add(self, update: Update) -> None:
        of_lists: set[Expr] = set()
        for node in update.nodes:
            if (isinstance(node, Window) and self.belongs_to_list(node)) or not of_lists.isdisjoint(node.operands):
                of_lists.add(node)

        @cache
        def visit(node: Expr) -> Expr:
            if node not in of_lists:
                depends_on_cell = any(map(_depends_on_cell, walk(node)))
                return load(self.stored(node, update.channels, self.grid)) if depends_on_cell else node
            return self.on_list(node) if isinstance(node, Window) else node.with_operands(*map(visit, node.operands))

        self.updates.append(update.map(visit) if of_lists else update)

    def belongs_to_list(self, window: Window) -> bool:
        """Whatever is learned does, as its gradient is summed there."""
        is_matrix = window.depth > 1 and window.channels > 1
        return window.weights.learned or is_matrix or bool(window.source and window.source.grid.mask)

    def on_list(self, window: Window) -> Expr:
        source, (down, across) = window.source, window.axes
        if (source is None and window.axes == (SAME, SAME)) or (source and source.grid.mask):
            return window
        taps = list(product(range(down.taps), range(across.taps)))
        has_phases = any(axis.ratio > 1 or not axis.stride for axis in window.axes)
        if source is None or has_phases or len(taps) > _MAX_COPIED_TAPS:
            everywhere = self.stored(window, window.channels, replace(self.grid, mask=None))
            return load(self.stored(load(everywhere), window.channels, self.grid))
        start, stop = window.channel_range
        channels = select_channels(source, window.first + start, window.first + stop, window.lag)

        def tap(v: int, u: int) -> Window:
            axes = down.single_tap(v), across.single_tap(u)
            copy = self.stored(replace(channels, axes=axes), stop - start, self.grid)
            weights = replace(window.weights, array=window.weights.array[..., v : v + 1, u : u + 1])
            return Window(copy, weights, first=-start, span=window.span)

        return total(tap(v, u) for v, u in taps)


def complete_regions(program: Program) -> Program:
    """Takes a differentiated program. Afterwards the backward pass has regions too. Each computes its forward lists
    again, which is quicker than keeping them, and expands the errors that ordinary updates read."""
    regions: dict[Grid, list[Update]] = defaultdict(list)
    for update in program.forward:
        if update.grid.mask:
            regions[update.grid].append(update)
    again = {t: replace(t, name=f"{t.name} again") for own in regions.values() for u in own for t in u.tensors}
    errors = [(tensor, update) for update in program.backward if update.grid.mask for tensor in update.tensors]
    expanded = {t: Tensor(f"{t.name} expanded", replace(t.grid, mask=None), t.channels, t.border) for t, _ in errors}

    def going_back(grid: Grid) -> Iterator[Update]:
        stager = _Stager(grid, regions[grid][0].active)
        for update in regions[grid]:
            stores: Stores = {again[t]: replace_sources(again, update.stores[t]) for t in update.tensors}
            stager.updates.append(replace(update, stores=stores))
        for update in (update for update in program.backward if update.grid == grid):
            stager.add(update.map(partial(replace_sources, again)))
        yield from _in_stages(stager.updates)
        for tensor, update in (pair for pair in errors if pair[0].grid == grid):
            yield Update(expanded[tensor].grid, tensor.channels, {expanded[tensor]: load(tensor)}, update.active)

    backward, pending = list[Update](), set(regions)
    for update in program.backward:
        if not update.grid.mask:
            backward.append(update.map(partial(replace_sources, expanded)) if update.stage else update)
        elif update.grid in pending:
            pending.remove(update.grid)
            backward += going_back(update.grid)
    gradients = [gradient.map(partial(replace_sources, again)) for gradient in program.weight_gradients]
    return drop_unread(replace(program, backward=tuple(backward), weight_gradients=tuple(gradients)))


def flatten_lists(program: Program) -> Program:
    """Afterwards the grid of an operation on lists is one row, of as many columns as there are active cells."""

    def flat(operation: Op) -> Op:
        if operation.stage != "list":
            return operation
        return replace(operation, grid=replace(operation.grid, rows=Int(1), columns=ACTIVE_CELLS))

    return replace(
        program,
        forward=tuple(flat(update) for update in program.forward),
        backward=tuple(flat(update) for update in program.backward),
        weight_gradients=tuple(flat(gradient) for gradient in program.weight_gradients),
    )
