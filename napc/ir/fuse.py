"""Keeps values in registers that would otherwise go through memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from napc.ir.program import Array, Fold, Program, Update, WeightGradient, replace_sources
from napc.ir.prune import drop_unread
from napc.ir.window import Grid, Tensor, Weights, Window, load
from napc.spec.algebra import Call, Expr, substitute, walk

_CHEAP = {"add", "sub", "mul", "neg", "abs", "max", "min"}
_MAX_INLINED = 6  # operations that are quicker to repeat than a value is to store and load
_MAX_WINDOWS = 8  # in a merged update; each may need accumulators of its own
_MAX_NODES = 200  # in a merged update, beyond which it runs out of registers
_MAX_LOOKBACK = 128  # updates that a merge looks back over, which keeps the pass linear

Allowed = Callable[[Grid], bool]


def inline(program: Program, allowed: Allowed) -> Program:
    """Afterwards no cheap pointwise feature is stored just to be read at its own cell in the same step."""
    values: dict[Expr, Expr] = {}
    forward, in_forward = [], set(program.forward)
    for update in program.forward:
        if not update.is_start:
            if any(read in values for _, read in update.reads):
                update = update.map(partial(substitute, replacements=values))
            if allowed(update.grid) and not (update.order or update.mask):
                for tensor in update.tensors:
                    is_local = all(r in in_forward and read == load(tensor) for r, read in program.readers[tensor])
                    if is_local and _is_cheap(update.stores[tensor]):
                        values[load(tensor)] = update.stores[tensor]
        forward.append(update)
    return drop_unread(replace(program, forward=tuple(forward)))


def _is_cheap(value: Expr) -> bool:
    nodes = list(walk(value))
    calls = [node.op for node in nodes if isinstance(node, Call)]
    heavy = any(isinstance(n, Array | Fold) or (isinstance(n, Window) and not n.is_single) for n in nodes)
    return not heavy and len(calls) <= _MAX_INLINED and _CHEAP.issuperset(calls)


def merge(program: Program, allowed: Allowed) -> Program:
    """Afterwards updates of one shape are one, where the later reads the earlier only at its own cell, or
    both read the same tensor. So are weight gradients that sum the same products, as a feature's biases do."""
    forward, backward = _merge(program.forward, allowed), _merge(program.backward, allowed)
    program = _store_once(replace(program, forward=forward, backward=backward))
    return drop_unread(replace(program, weight_gradients=_alias(program.weight_gradients)))


def _store_once(program: Program) -> Program:
    """Where an update stores one value in several tensors, as the error of a sum's terms is, all read the first."""
    started = {tensor for update in program.forward if update.is_start for tensor in update.tensors}
    aliases: dict[Tensor, Tensor] = {}
    for update in program.updates:
        first: dict[object, Tensor] = {}
        for tensor in (tensor for tensor in update.tensors if tensor not in started):
            if (other := first.setdefault((update.stores[tensor], tensor.border), tensor)) is not tensor:
                aliases[tensor] = other
    masks = {update.mask.read.source for update in program.updates if update.mask}
    change = partial(replace_sources, {tensor: other for tensor, other in aliases.items() if tensor not in masks})

    def changed(updates: tuple[Update, ...]) -> tuple[Update, ...]:
        return tuple(u.map(change) if any(t in aliases for t, _ in u.reads) else u for u in updates)

    gradients = tuple(g.map(change) for g in program.weight_gradients) if aliases else program.weight_gradients
    return replace(
        program, forward=changed(program.forward), backward=changed(program.backward), weight_gradients=gradients
    )


def _alias(weight_gradients: tuple[WeightGradient, ...]) -> tuple[WeightGradient, ...]:
    alike = defaultdict(list)
    for gradient in weight_gradients:
        blank = Weights(np.zeros(gradient.window.weights.array.shape, bool), learned=True)
        alike[gradient.grid, gradient.error, gradient.active, replace(gradient.window, weights=blank)].append(gradient)
    return tuple(replace(first, aliases=tuple(g.window.weights for g in rest)) for first, *rest in alike.values())


class _Merged:
    """An update, with what deciding on a merge asks of it again and again."""

    def __init__(self, update: Update) -> None:
        self.update = update
        self.kind = hash((update.grid, update.channels, update.active))  # a quick first test
        self.sources = {(tensor, read.lag) for tensor, read in update.reads}
        self.sums = {node for node in update.nodes if isinstance(node, Window) and not node.is_single}
        self.learns = any(window.weights.learned for window in self.sums)


def _merge(updates: tuple[Update, ...], allowed: Allowed) -> tuple[Update, ...]:
    merged: list[_Merged] = []
    for later in map(_Merged, updates):
        needed = {tensor for tensor, lag in later.sources if lag == 0}
        candidates = range(len(merged))[-_MAX_LOOKBACK:] if allowed(later.update.grid) else range(0)
        for position in reversed(candidates):
            earlier = merged[position]
            if earlier.kind == later.kind and (both := _join(earlier, later)) is not None:
                merged[position] = _Merged(both)
                break
            if not needed.isdisjoint(earlier.update.tensors):
                merged.append(later)
                break
        else:
            merged.append(later)
    return tuple(each.update for each in merged)


def _follows_expansion(earlier: Update, later: Update) -> bool:
    """A region goes over a few rows at a time, so what joins its last stage may read only its own cell."""
    is_pointwise = all(isinstance(read, Window) and read.is_aligned for _, read in later.reads)
    return earlier.stage == "expand" and not later.mask and is_pointwise


def _join(first: _Merged, second: _Merged) -> Update | None:
    earlier, later = first.update, second.update
    if earlier.order or later.order:
        return None
    if (earlier.stage, earlier.mask) != (later.stage, later.mask) and not _follows_expansion(earlier, later):
        return None
    common = not first.sources.isdisjoint(second.sources)
    # Two sets of accumulators halve the register tile: a loss, unless both are stencils over the same loads.
    stencils = common and not (first.learns or second.learns)
    if first.sums and second.sums and not (stencils and len(first.sums | second.sums) <= _MAX_WINDOWS):
        return None
    if len(earlier.nodes) + len(earlier.stores) + len(later.stores) > _MAX_NODES:
        return None
    direct = [read for tensor, read in later.reads if read.lag == 0 and tensor in earlier.stores]
    if not all(isinstance(read, Window) and read.is_aligned for read in direct):
        return None
    if not (direct or common or later.is_start or (earlier.returns_state and later.returns_state)):
        return None
    if (earlier.grid, earlier.channels, earlier.active) != (later.grid, later.channels, later.active):
        return None
    if direct:
        values: dict[Expr, Expr] = {load(tensor): earlier.stores[tensor] for tensor in earlier.tensors}
        later = later.map(partial(substitute, replacements=values))
    both = replace(earlier, stores={**earlier.stores, **later.stores})
    return both if len(both.nodes) + len(both.stores) <= _MAX_NODES else None
