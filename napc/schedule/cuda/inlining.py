"""Shortens the chain of launches in a step, by computing small updates again where they are read.

Pooling is the usual case: it is lowered to a pass along the rows and one along the columns, and a launch for each
takes longer than the loads that it saves.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from napc.ir.program import Program, Update
from napc.ir.prune import drop_unread
from napc.ir.window import SAME, Axis, Grid, Tensor, Weights, Window
from napc.spec.algebra import Call, Const, Expr, substitute, walk

_MOST_READS, _MOST_NODES = 32, 128  # of an update, after inlining


def inline_shifted(program: Program, allowed: Callable[[Grid], bool]) -> Program:
    """Afterwards the forward pass reads no small pointwise update of shifted cells. It stays for the backward pass."""
    forward = list(program.forward)
    started = {tensor for update in forward if update.is_start for tensor in update.tensors}
    for position in range(len(forward)):
        writer = forward[position]
        if not _is_plain(writer) or not allowed(writer.grid):
            continue
        for tensor in writer.tensors:
            if tensor in started or tensor in program.varies or not _can_move(writer.stores[tensor], writer.grid):
                continue
            readers = [update for update in forward if any(source is tensor for source, _ in update.reads)]
            inlined = {reader: _inlined(reader, tensor, writer.stores[tensor]) for reader in readers}
            if all(inlined.values()):
                forward = [inlined.get(update) or update for update in forward]
    return drop_unread(replace(program, forward=tuple(forward)))


def _is_plain(update: Update) -> bool:
    return not (update.is_start or update.order or update.mask)


def _is_shifted_copy(node: Expr, grid: Grid) -> bool:
    if not (isinstance(node, Window) and node.source and node.is_single and node.source.grid == grid):
        return False
    is_shift = all(axis == Axis(offset=axis.offset) for axis in node.axes)
    return is_shift and not node.weights.learned and bool((node.weights.array == 1).all())


def _can_move(value: Expr, grid: Grid) -> bool:
    return all(isinstance(node, Const | Call) or _is_shifted_copy(node, grid) for node in walk(value))


def _inlined(reader: Update, tensor: Tensor, value: Expr) -> Update | None:
    """The reader with `value` in place of the tensor; None if that changes its result, or is too much work."""
    if not _is_plain(reader):
        return None
    values: dict[Expr, Expr] = {}
    for read in (read for source, read in reader.reads if source is tensor):
        if not isinstance(read, Window) or read.lag or not _is_shifted_copy(read, reader.grid):
            return None
        if not _has_same_border(read, tensor, value):
            return None
        inner = (node for node in walk(value) if isinstance(node, Window))
        values[read] = substitute(value, {window: _composed(read, window) for window in inner})
    inlined = reader.map(partial(substitute, replacements=values))
    return inlined if len(inlined.reads) <= _MOST_READS and len(inlined.nodes) <= _MOST_NODES else None


def _has_same_border(read: Window, tensor: Tensor, value: Expr) -> bool:
    """Whether `value`, computed where `read` reaches outside, is what the tensor's border gives there."""
    if read.axes == (SAME, SAME):
        return True
    nodes = list(walk(value))
    for window in (node for node in nodes if isinstance(node, Window) and node.source):
        shifts_twice = any(a.offset and b.offset for a, b in zip(read.axes, window.axes, strict=True))
        if shifts_twice or (window.source and window.source.border != tensor.border):
            return False
    only_picks = all(isinstance(n, Window) or (isinstance(n, Call) and n.op in ("max", "min")) for n in nodes)
    return only_picks or (isinstance(tensor.border, str) and tensor.border != "fade")


def _composed(outer: Window, inner: Window) -> Window:
    rows, columns = (Axis(offset=a.offset + b.offset) for a, b in zip(outer.axes, inner.axes, strict=True))
    weights = Weights(np.ones((1, 1, outer.channels, 1, 1, 1)), learned=False)
    if inner.span is None:  # all its channels read the same one
        return Window(inner.source, weights, (rows, columns), inner.lag, inner.first)
    return Window(inner.source, weights, (rows, columns), inner.lag, inner.first + outer.first, outer.span)
