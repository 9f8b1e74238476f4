"""Keeps values in registers that would otherwise go through memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from napc.ir.program import Array, Fold, Program, Update, WeightGradient
from napc.ir.prune import drop_unread
from napc.ir.window import Grid, Weights, Window, load
from napc.spec.algebra import Call, Expr, substitute, walk

_CHEAP = {"add", "sub", "mul", "neg", "abs", "max", "min"}
_MOST_INLINED = 6  # operations that are quicker to repeat than a value is to store and load
_MOST_WINDOWS = 8  # in a merged update; each may need accumulators of its own
_MOST_NODES = 200  # in a merged update, beyond which it runs out of registers

Allowed = Callable[[Grid], bool]


def inline(program: Program, allowed: Allowed) -> Program:
    """Afterwards no cheap pointwise feature is stored just to be read at its own cell in the same step."""
    values: dict[Expr, Expr] = {}
    forward, in_forward = [], set(program.forward)
    for update in program.forward:
        if not update.is_start:
            if any(read in values for _, read in update.reads):
                update = update.map(partial(substitute, replacements=values))
            for tensor in update.tensors if allowed(update.grid) and not update.order else ():
                local = all(r in in_forward and read == load(tensor) for r, read in program.readers[tensor])
                if local and _is_cheap(update.stores[tensor]):
                    values[load(tensor)] = update.stores[tensor]
        forward.append(update)
    return drop_unread(replace(program, forward=tuple(forward)))


def _is_cheap(value: Expr) -> bool:
    nodes = list(walk(value))
    calls = [node.op for node in nodes if isinstance(node, Call)]
    heavy = any(isinstance(n, Array | Fold) or (isinstance(n, Window) and not n.is_single) for n in nodes)
    return not heavy and len(calls) <= _MOST_INLINED and _CHEAP.issuperset(calls)


def merge(program: Program, allowed: Allowed) -> Program:
    """Afterwards updates of one shape are one, where the later reads the earlier only at its own cell, or
    both read the same tensor. So are weight gradients that sum the same products, as a feature's biases do."""
    forward, backward = _merge(program.forward, allowed), _merge(program.backward, allowed)
    return drop_unread(
        replace(program, forward=forward, backward=backward, weight_gradients=_alias(program.weight_gradients))
    )


def _alias(weight_gradients: tuple[WeightGradient, ...]) -> tuple[WeightGradient, ...]:
    alike = defaultdict(list)
    for c in weight_gradients:
        blank = Weights(np.zeros(c.window.weights.array.shape, bool), learned=True)
        alike[c.grid, c.error, c.active, replace(c.window, weights=blank)].append(c)
    return tuple(replace(first, aliases=tuple(c.window.weights for c in rest)) for first, *rest in alike.values())


def _merge(updates: tuple[Update, ...], allowed: Allowed) -> tuple[Update, ...]:
    merged: list[Update] = []
    for update in updates:
        needed = {tensor for tensor, read in update.reads if read.lag == 0}
        for position in reversed(range(len(merged) if allowed(update.grid) else 0)):
            earlier = merged[position]
            if (both := _join(earlier, update)) is not None:
                merged[position] = both
                break
            if not needed.isdisjoint(earlier.tensors):
                merged.append(update)
                break
        else:
            merged.append(update)
    return tuple(merged)


def _join(earlier: Update, later: Update) -> Update | None:
    if (earlier.grid, earlier.channels, earlier.active) != (later.grid, later.channels, later.active):
        return None
    if earlier.order or later.order:
        return None
    direct = [read for tensor, read in later.reads if tensor in earlier.stores and read.lag == 0]
    if not all(isinstance(read, Window) and read.is_aligned for read in direct):
        return None
    common = {(t, r.lag) for t, r in earlier.reads} & {(t, r.lag) for t, r in later.reads}
    if not (direct or common or later.is_start or (earlier.returns_state and later.returns_state)):
        return None
    values: dict[Expr, Expr] = {load(tensor): earlier.stores[tensor] for tensor in earlier.tensors}
    stores = later.map(partial(substitute, replacements=values)).stores
    both = replace(earlier, stores={**earlier.stores, **stores})
    nodes = list(walk(*both.roots))
    windows = [[n for n in walk(*u.roots) if isinstance(n, Window) and not n.is_single] for u in (earlier, later)]
    if all(windows):
        # Two sets of accumulators halve the register tile: a loss, unless both are stencils over the same loads.
        stencils = all(not w.weights.learned for w in windows[0] + windows[1])
        if not (stencils and common and len({*windows[0], *windows[1]}) <= _MOST_WINDOWS):
            return None
    return both if len(nodes) + len(both.stores) <= _MOST_NODES else None
