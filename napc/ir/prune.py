"""Drops what no output needs, step by step."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import replace

from napc.ir.index import FALSE, select
from napc.ir.program import FIRST_OUTPUT, RETURN_STATE, STEPS, Array, Program, T, Update
from napc.ir.window import Tensor
from napc.spec.algebra import closure

Sources = Mapping[Update, list[tuple[Update, int]]]  # the updates that each one reads, with the lags


def prune(program: Program) -> Program:
    """Afterwards an update is active only at the steps from which it can reach an output in time, the
    outputs being wanted from step FIRST_OUTPUT on; and nothing is stored that is never read.

    In a call that returns its state, whatever reaches that is active at every step.
    """
    steps = [update for update in program.forward if not update.is_start]
    writer = {tensor: update for update in steps for tensor in update.tensors}
    outputs = [update for update in steps if not update.tensors and not update.returns_state]

    sources = {update: [(writer[tensor], read.lag) for tensor, read in update.reads] for update in steps}
    fewest = _min_steps(outputs, sources)
    most = _max_steps(outputs, {update: sources[update] for update in fewest})

    returns = (update for update in steps if update.returns_state)
    feed_state = closure(returns, lambda update: (source for source, _ in sources[update]))

    def with_active_steps(update: Update) -> Update:
        if update not in fewest:
            return replace(update, active=(T >= 1) & (T <= STEPS) & RETURN_STATE)
        always = RETURN_STATE if update in feed_state else FALSE
        active = (T >= 1) & (STEPS - select(always, 0, fewest[update]) >= T)
        if update in most:
            active &= select(always, 0, FIRST_OUTPUT) - most[update] <= T
        return replace(update, active=active)

    live = [
        update if update.is_start or update.returns_state else with_active_steps(update)
        for update in program.forward
        if update.is_start or update.returns_state or update in fewest or update in feed_state
    ]
    return drop_unread(replace(program, forward=tuple(live)))


def _min_steps(outputs: list[Update], sources: Sources) -> dict[Update, int]:
    """For each update that reaches an output, the fewest steps that its value takes there."""
    fewest: dict[Update, int] = {}
    queue = deque((update, 0) for update in outputs)  # in order of steps, since a lag is 0 or 1
    while queue:
        update, steps = queue.popleft()
        if update not in fewest:
            fewest[update] = steps
            queue.extendleft((source, steps) for source, lag in sources[update] if not lag)
            queue.extend((source, steps + 1) for source, lag in sources[update] if lag)
    return fewest


def _max_steps(outputs: list[Update], sources: Sources) -> dict[Update, int]:
    """The most steps that an update's value takes to an output. One that reaches a cycle has no most."""
    readers_left = Counter(source for reads in sources.values() for source, _ in reads)
    so_far: Counter[Update] = Counter()
    done = list(outputs)
    for update in done:
        for source, lag in sources[update]:
            so_far[source] = max(so_far[source], so_far[update] + lag)
            readers_left[source] -= 1
            if not readers_left[source]:
                done.append(source)
    return {update: so_far[update] for update in done}


def drop_unread(program: Program) -> Program:
    """Afterwards every store goes to the caller or is read."""
    while True:
        read: set[Tensor] = set()
        read_at_start: set[Tensor] = set()
        for operation in program.operations:
            at_start = isinstance(operation, Update) and operation.is_start
            read.update(tensor for tensor, _ in operation.reads)
            read_at_start.update(tensor for tensor, r in operation.reads if r.lag == 1 or at_start)
        forward = _keep_stores(program.forward, read_at_start, read)
        backward = _keep_stores(program.backward, read, read)
        if (forward, backward) == (program.forward, program.backward):
            return program
        program = replace(program, forward=forward, backward=backward)


def _keep_stores(updates: tuple[Update, ...], at_start: set[Tensor], at_steps: set[Tensor]) -> tuple[Update, ...]:
    kept = []
    for update in updates:
        needed = at_start if update.is_start else at_steps
        stores = {p: value for p, value in update.stores.items() if isinstance(p, Array) or p in needed}
        if stores:
            kept.append(update if len(stores) == len(update.stores) else replace(update, stores=stores))
    return tuple(kept)
