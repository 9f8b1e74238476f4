"""Algebra on fixed weights and transfer functions."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from napc.ir.program import Program
from napc.ir.window import Window, ones
from napc.spec.algebra import ZERO, Call, Const, Expr, rewrite, walk


def simplify(program: Program) -> Program:
    """Afterwards fixed windows have no rim of zeros, a single fixed weight is a factor, windows that differ
    only in sign are the same node, and the book's way of dividing, exp(log a - log b), is a division."""
    return replace(program, forward=tuple(update.map(_simplified) for update in program.forward))


def _simplified(root: Expr) -> Expr:
    root = rewrite(root, _simplify)
    calls = [node for node in walk(root) if isinstance(node, Call)]
    if not any(node.op == "div" for node in calls):
        return root
    # A product with a reciprocal can be off by a last digit, which a jump would turn into a whole step.
    decisive = (a for node in calls if node.op in ("floor", "if_less", "if_equal") for a in node.args[:2])
    if any(isinstance(node, Call) and node.op == "div" for node in walk(*decisive)):
        return root
    return rewrite(root, _by_reciprocal)


def _by_reciprocal(node: Expr) -> Expr:
    match node:
        case Call("div", (a, Const(divisor))) if 1e-30 < abs(divisor) < 1e30:
            return a * (1 / divisor)
    return node


def _simplify(node: Expr) -> Expr:
    match node:
        case Window() if not node.weights.learned:
            return _fold_weights(node)
        case (
            Call("exp", (Call("add", (Call("ln", (a,)), Call("neg", (Call("ln", (b,)),)))),))
            | Call("exp", (Call("add", (Call("neg", (Call("ln", (b,)),)), Call("ln", (a,)))),))
            | Call("exp", (Call("sub", (Call("ln", (a,)), Call("ln", (b,)))),))
        ):
            return a / b
    return node


def _fold_weights(window: Window) -> Expr:
    array = window.weights.array
    if not array.any():
        return ZERO
    if (array == array[:1, :1]).all():
        array = array[:1, :1]
    axes = list(window.axes)
    for dimension, axis in enumerate(axes):
        if axis.taps > 1:
            used = np.flatnonzero(np.moveaxis(array, 4 + dimension, 0).reshape(axis.taps, -1).any(axis=1))
            start, stop = int(used[0]), int(used[-1]) + 1
            array = array.take(range(start, stop), axis=4 + dimension)
            axes[dimension] = replace(
                axis,
                offset=axis.offset + start * axis.dilation,
                taps=stop - start,
                dilation=axis.dilation if stop - start > 1 else 1,
            )
    window = replace(window, axes=(axes[0], axes[1]))
    if window.source is not None and array.shape[2:4] == (1, 1):
        window = replace(window, span=(0, 1))

    leading = float(array.flat[np.flatnonzero(array)[0]])
    if array.size == window.channels and (array == leading).all():
        return Const(leading) if window.source is None else leading * replace(window, weights=ones(array.size))
    # A sum of several windows shares one accumulator, which a sign in front of one would prevent.
    sign = -1.0 if leading < 0 and window.channels == 1 else 1.0
    array = sign * array + 0.0  # turns -0.0 into 0.0, as weights are compared by their bytes
    return sign * replace(window, weights=replace(window.weights, array=array))
