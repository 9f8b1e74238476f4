"""Which way gradients flow through a forward program. Each update there has one store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from napc.ir.derivatives import conditional_nodes, is_singular, sloped_nodes
from napc.ir.program import Array, Program, Random, Update
from napc.ir.window import Tensor, Window
from napc.spec.algebra import Expr

Item = TypeVar("Item")


class Paths:
    def __init__(self, program: Program) -> None:
        updates = program.forward
        self._sloped = {update: sloped_nodes(update.roots[0]) for update in updates}
        self._in_one_branch = {update: conditional_nodes(nodes) for update, nodes in self._sloped.items()}
        writers: dict[Tensor, list[Update]] = defaultdict(list)
        for update in updates:
            for tensor in update.tensors:
                writers[tensor].append(update)

        def sources(nodes: Iterable[Expr]) -> list[Update]:
            return [u for node in nodes if isinstance(node, Window) and node.source for u in writers[node.source]]

        upstream = {update: sources(nodes) for update, nodes in self._sloped.items()}
        downstream: dict[Update, list[Update]] = defaultdict(list)
        for update, earlier in upstream.items():
            for source in earlier:
                downstream[source].append(update)

        # Updates that have a gradient; whose gradient some parameter's needs; whose gradient an `if` can cut off.
        self.reached = _closure([update for update in updates if not update.tensors], upstream)
        self.learned = _closure([u for u in updates if any(map(_is_learned, self._sloped[u]))], downstream)
        self._behind_a_branch = _closure([u for r in self.reached for u in sources(self._in_one_branch[r])], upstream)
        # An input may hold a NaN, for a missing value. A state or a random feature that does has no use.
        risky = [u for u in updates if not u.is_start and _may_not_be_finite(self._sloped[u])]
        steps_only = {update: [u for u in later if not u.is_start] for update, later in downstream.items()}
        self.not_finite = {tensor for update in _closure(risky, steps_only) for tensor in update.tensors}

    def conditional(self, update: Update) -> set[Expr]:
        """The nodes of an update whose gradient is 0 wherever some `if` takes its other branch."""
        return self._sloped[update] if update in self._behind_a_branch else self._in_one_branch[update]


def _is_learned(node: Expr) -> bool:
    return isinstance(node, Window) and node.weights.learned


def _may_not_be_finite(nodes: set[Expr]) -> bool:
    if any(isinstance(node, Random) for node in nodes):
        return False
    return any(isinstance(node, Array) or is_singular(node) for node in nodes)


def _closure(starts: Iterable[Item], following: Mapping[Item, Iterable[Item]]) -> set[Item]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(following.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
