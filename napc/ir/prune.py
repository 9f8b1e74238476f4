"""Drops what no output needs, step by step."""

from __future__ import annotations

import math
from dataclasses import replace

from napc.ir.index import FALSE, Int, select
from napc.ir.program import RETURN_STATE, STEPS, Array, Program, T, Update
from napc.ir.window import Tensor


def prune(program: Program, first_output: Int) -> Program:
    """Afterwards an update is active only at the steps from which it can reach an output in time, the
    outputs being wanted from step `first_output` on; and nothing is stored that is never read.

    In a call that returns its state, whatever reaches that is active at every step.
    """
    steps = [update for update in program.forward if not update.is_start]
    writer = {tensor: update for update in steps for tensor in update.tensors}
    outputs = [update for update in steps if not update.tensors and not update.returns_state]

    # The fewest and the most steps that a value takes to an output; on a cycle, the most is unbounded.
    fewest: dict[Update, int] = dict.fromkeys(outputs, 0)
    most: dict[Update, float] = dict.fromkeys(outputs, 0)
    longest = len({tensor for update in steps for tensor, read in update.reads if read.lag})
    changed = True
    while changed:
        changed = False
        for update in (u for u in reversed(steps) if u in fewest):
            for tensor, read in update.reads:
                source = writer[tensor]
                low, high = fewest[update] + read.lag, most[update] + read.lag
                if high > longest or source is update:
                    high = math.inf
                if low < fewest.get(source, math.inf) or high > most[source]:
                    fewest[source] = min(low, fewest.get(source, low))
                    most[source] = max(high, most.get(source, high))
                    changed = True

    feed_state, pending = set[Update](), [update for update in steps if update.returns_state]
    while pending:
        sources = {writer[tensor] for tensor, _ in pending.pop().reads} - feed_state
        feed_state |= sources
        pending += sources

    def window_of(update: Update) -> Update:
        if update not in fewest:
            return replace(update, active=(T >= 1) & (T <= STEPS) & RETURN_STATE)
        always = RETURN_STATE if update in feed_state else FALSE
        active = (T >= 1) & (STEPS - select(always, 0, fewest[update]) >= T)
        if most[update] < math.inf and first_output.value != 1:
            active &= select(always, 0, first_output) - int(most[update]) <= T
        return replace(update, active=active)

    live = [u if u.is_start or u.returns_state else window_of(u) for u in program.forward]
    return drop_unread(replace(program, forward=tuple(live)))


def drop_unread(program: Program) -> Program:
    """Afterwards every store goes to the caller or is read."""
    while True:
        read: set[Tensor] = set()
        read_at_start: set[Tensor] = set()
        for operation in program.operations:
            at_start = isinstance(operation, Update) and operation.is_start
            read.update(tensor for tensor, _ in operation.reads)
            read_at_start.update(tensor for tensor, r in operation.reads if r.lag == 1 or at_start)

        def keep(updates: tuple[Update, ...], starts: set[Tensor], steps: set[Tensor]) -> tuple[Update, ...]:
            kept = []
            for update in updates:
                needed = starts if update.is_start else steps
                stores = {p: value for p, value in update.stores.items() if isinstance(p, Array) or p in needed}
                if stores:
                    kept.append(update if len(stores) == len(update.stores) else replace(update, stores=stores))
            return tuple(kept)

        forward, backward = keep(program.forward, read_at_start, read), keep(program.backward, read, read)
        if (forward, backward) == (program.forward, program.backward):
            return program
        program = replace(program, forward=forward, backward=backward)
