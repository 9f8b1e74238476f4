"""Skips the products with a state that is still all zeros."""

from __future__ import annotations

from dataclasses import replace

from napc.ir.program import STATES_GIVEN, Array, Program, T, Update, WeightGradient, When, when
from napc.ir.window import Window
from napc.spec.algebra import Expr, rewrite

_HAS_STATE = (T >= 2) | (STATES_GIVEN >= 1)


def skip_zero_state(program: Program) -> Program:
    """Afterwards step 1 neither sums a learned window over a feature that starts at 0, nor that window's gradient,
    unless the call brings a state."""
    starts = (pair for update in program.forward if update.is_start for pair in update.stores.items())
    zeros = {tensor for tensor, value in starts if _is_state_or_zero(value)}

    def reads_zeros(node: Expr) -> bool:
        if not isinstance(node, Window) or node.source is None or node.source not in zeros or node.lag != 1:
            return False
        return node.weights.learned and (isinstance(node.source.border, str) or node.source.border == 0)

    def guard(node: Expr) -> Expr:
        return when(_HAS_STATE, node) if isinstance(node, Window) and reads_zeros(node) and not node.is_single else node

    def of_update(update: Update) -> Update:
        if update.order or update.mask or not any(map(reads_zeros, update.nodes)):
            return update
        return update.map(lambda root: rewrite(root, guard))

    def of_gradient(gradient: WeightGradient) -> WeightGradient:
        return replace(gradient, active=gradient.active & _HAS_STATE) if reads_zeros(gradient.window) else gradient

    forward, gradients = map(of_update, program.forward), map(of_gradient, program.weight_gradients)
    return replace(program, forward=tuple(forward), weight_gradients=tuple(gradients))


def _is_state_or_zero(value: Expr) -> bool:
    return isinstance(value, When) and isinstance(value.value, Array) and value.value.role == "state"
