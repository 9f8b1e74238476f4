"""Which way gradients flow through a forward program. Each update there has one store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from napc.ir.derivatives import conditional_nodes, gradient_nodes, is_singular
from napc.ir.program import Array, Program, Random, Update
from napc.ir.window import Tensor, Window
from napc.spec.algebra import Expr, closure


class GradientFlow:
    def __init__(self, program: Program) -> None:
        updates = program.forward
        self._with_gradient = {update: gradient_nodes(update.roots[0]) for update in updates}
        self._in_one_branch = {update: conditional_nodes(nodes) for update, nodes in self._with_gradient.items()}
        writers: dict[Tensor, list[Update]] = defaultdict(list)
        for update in updates:
            for tensor in update.tensors:
                writers[tensor].append(update)

        def sources(nodes: Iterable[Expr]) -> list[Update]:
            return [u for node in nodes if isinstance(node, Window) and node.source for u in writers[node.source]]

        upstream = {update: sources(nodes) for update, nodes in self._with_gradient.items()}
        downstream: dict[Update, list[Update]] = defaultdict(list)
        for update, earlier in upstream.items():
            for source in earlier:
                downstream[source].append(update)

        # The updates that have a gradient, and those whose gradient that of some parameter needs.
        self.reached = closure((update for update in updates if not update.tensors), upstream.__getitem__)
        with_parameters = (update for update in updates if any(map(_is_learned, self._with_gradient[update])))
        self.learned = closure(with_parameters, downstream.__getitem__)
        read_in_a_branch = (source for update in self.reached for source in sources(self._in_one_branch[update]))
        self._behind_a_branch = closure(read_in_a_branch, upstream.__getitem__)
        # An input may hold a NaN, for a missing value. A state or a random feature that does has no use.
        risky = [u for u in updates if not u.is_start and _may_not_be_finite(self._with_gradient[u])]
        affected = closure(risky, lambda update: (later for later in downstream[update] if not later.is_start))
        self.not_finite = {tensor for update in affected for tensor in update.tensors}

    def conditional(self, update: Update) -> set[Expr]:
        """The nodes of an update whose gradient is 0 wherever some `if` takes its other branch."""
        return self._with_gradient[update] if update in self._behind_a_branch else self._in_one_branch[update]


def _is_learned(node: Expr) -> bool:
    return isinstance(node, Window) and node.weights.learned


def _may_not_be_finite(nodes: set[Expr]) -> bool:
    if any(isinstance(node, Random) for node in nodes):
        return False
    return any(isinstance(node, Array) or is_singular(node) for node in nodes)
