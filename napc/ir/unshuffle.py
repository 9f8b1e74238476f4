"""Computes a wide backward projection on its source's grid, where it is an ordinary convolution."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from napc.ir.program import Program, Update
from napc.ir.window import Axis, Tensor, Weights, Window
from napc.spec.algebra import Expr, rewrite

_MIN_PRODUCTS_PER_PHASE = 8  # for each that sorting the phases into their cells takes, below which it gains nothing


def unshuffle(program: Program) -> Program:
    """Takes a forward program. Afterwards each phase of such a projection is a channel of a tensor of its own, as
    before PyTorch's pixel shuffle. No lane then repeats another's loads, and fast convolution applies."""
    updates: list[Update] = []

    def change(user: Update, node: Expr) -> Expr:
        if not isinstance(node, Window) or node.source is None or node.span or not node.weights.learned:
            return node
        (down, across), array = node.axes, node.weights.array
        channels = down.ratio * across.ratio * node.channels
        has_phases = array.shape[:2] == (down.ratio, across.ratio) != (1, 1) and node.source.grid.scale
        if not has_phases or min(down.taps, across.taps) < 2 or node.products < _MIN_PRODUCTS_PER_PHASE * channels:
            return node
        weights = replace(node.weights, array=array.reshape(1, 1, channels, *array.shape[3:]))
        plain = replace(node, weights=weights, axes=(replace(down, ratio=1), replace(across, ratio=1)))
        phases = Tensor(f"{user.tensors[0].name} phases {len(updates)}", node.source.grid, channels)
        updates.append(Update(phases.grid, channels, {phases: plain}, user.active))
        own_channel = np.eye(channels).reshape(*array.shape[:3], channels, 1, 1)
        return Window(phases, Weights(own_channel, learned=False), (Axis(ratio=down.ratio), Axis(ratio=across.ratio)))

    for update in program.forward:
        if not update.order and any(isinstance(node, Window) and node.axes[1].ratio > 1 for node in update.nodes):
            update = update.map(partial(rewrite, rule=partial(change, update)))
        updates.append(update)
    return replace(program, forward=tuple(updates))
