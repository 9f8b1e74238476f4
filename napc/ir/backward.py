"""Backpropagation through time (section 6.3), derived from the forward program.

Going back, a tensor's gradient gathers the adjoints of the windows that read it, and passes through the
derivative of its update. That is again window sums and a pointwise expression: an update like any other.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from napc.ir.derivatives import pull_back, recoverable
from napc.ir.gradient_flow import GradientFlow
from napc.ir.index import Int
from napc.ir.program import (
    PULLBACK,
    STEPS,
    Array,
    Fold,
    Program,
    StepWeight,
    Stores,
    T,
    Update,
    WeightGradient,
    summands,
    total,
    when,
)
from napc.ir.window import Grid, Tensor, Weights, Window, adjoint, load, select_channels
from napc.spec.algebra import Call, Expr, Var, call, substitute, walk

_GRADIENT = Var("gradient")  # stands for an update's gradient until all its readers are known


def differentiate(program: Program) -> Program:
    """Takes a pruned forward program with one store to an update. Afterwards it reads targets in place of
    writing outputs, and computes the loss and the gradients of all parameters and, on request, inputs and the state."""
    return _Backward(program).program()


class _Backward:
    def __init__(self, forward: Program) -> None:
        self.forward = forward
        self.weight_gradients: list[WeightGradient] = []
        self.varies: dict[Tensor, Int] = {}
        # For each tensor: an update that reads it, the window by which, and the tensor that holds that window's error.
        self.readers: dict[Tensor, list[tuple[Update, Window, Tensor]]] = defaultdict(list)
        # For each tensor of the state, what its gradient gains from that of the state that the call returned.
        self.returned: dict[Tensor, Expr] = {}
        self.flow = GradientFlow(forward)
        self.finite_copies: list[Update] = []

    def program(self) -> Program:
        computed = [update for update in self.forward.forward if update.tensors]
        exports = [update for update in self.forward.forward if not update.tensors]
        backward = [u for output in exports if not output.returns_state for u in self.seed(output)]
        returns = [self.seed_state(update) for update in exports if update.returns_state]
        derived = [self.derive(update) if update in self.flow.reached else (update, {}) for update in computed]
        for update, (_, stores) in reversed(list(zip(computed, derived, strict=True))):
            if stores:
                active = update.active if update in self.flow.learned else update.active & PULLBACK
                first, *others = stores
                if isinstance(first, Array) and first.optional and not others:
                    active = update.active & first.is_given
                folds, gradient = self.gather(update, active)
                stores = {place: substitute(value, {_GRADIENT: gradient}) for place, value in stores.items()}
                backward += [*folds, *_guard_optional(replace(update, stores=stores, active=active))]
        backward += self.finite_copies
        forward = (*(update for update, _ in derived), *returns)
        return Program(forward, self.forward.parameters, tuple(backward), tuple(self.weight_gradients), self.varies)

    def seed(self, export: Update) -> list[Update]:
        """The error of one output, gamma_t (output - target), and its share of the loss (equation 6.14)."""
        ((output, value),) = export.stores.items()
        assert isinstance(output, Array) and isinstance(value, Window) and value.source is not None
        given = replace(output, role="target")
        active, is_sequence = export.active & given.is_given, given.frames >= 2
        target = Tensor(f"target of {output.name}", output.grid, output.channels)
        error = Tensor(f"error of {output.name}", output.grid, output.channels)
        self.varies[target] = is_sequence
        gamma = StepWeight()
        difference = when(PULLBACK, load(target)) + when(~PULLBACK, gamma * (value - load(target)))
        seed = replace(export, stores={error: call("if_equal", gamma, 0, 0, difference)}, active=active)
        self.readers[value.source].append((seed, value, error))

        loss = Weights(np.full((1, 1, output.channels, 1, 1, 1), self.forward.parameters), True, "loss")
        share = call("if_equal", gamma, 0, 0, load(error) * (load(error) * (call("div", 0.5, gamma))))
        self.weight_gradients.append(WeightGradient(output.grid, Window(None, loss), share, active & ~PULLBACK))
        return [replace(export, stores={target: given}, active=active & (is_sequence | T.equals(STEPS))), seed]

    def seed_state(self, export: Update) -> Update:
        """A pullback takes the gradient of the returned state, and returns none itself."""
        ((state, _),), ((tensor, _),) = export.stores.items(), export.reads
        assert isinstance(state, Array)
        self.returned[tensor] = when(state.gradient.is_given & T.equals(STEPS), state.gradient)
        return replace(export, active=export.active & ~PULLBACK)

    def derive(self, update: Update) -> tuple[Update, Stores]:
        """The forward update, now also saving the sums that its derivative needs; and what its backward
        update stores, in terms of _GRADIENT: one error for each group of windows that share theirs."""
        (root,) = update.roots
        stores: Stores = {}
        groups: dict[Expr, list[Window]] = defaultdict(list)
        conditional = self.flow.conditional(update)
        for leaf, gradient in pull_back(root, _GRADIENT, conditional).items():
            if isinstance(leaf, Window) and (leaf.source is not None or leaf.weights.learned):
                groups[gradient].append(leaf)
            elif isinstance(leaf, Array):
                stores[leaf.gradient] = gradient
        for number, (gradient, windows) in enumerate(groups.items()):
            name = f"{update.title} error {number + 1}" if number else f"{update.title} error"
            error = Tensor(name, update.grid, update.channels)
            if _wraps(windows, error):
                error = replace(error, border="wrap")
            stores[error] = gradient
            for window in windows:
                if window.source is not None:
                    self.readers[window.source].append((update, window, error))
                if window.weights.learned:
                    read = self.finite(window, update) if window in conditional else window
                    self.weight_gradients.append(WeightGradient(update.grid, read, load(error), update.active))
        return _save_sums(update, stores)

    def finite(self, window: Window, update: Update) -> Window:
        """The window over a copy of its source that has 0 for each infinity and NaN, if there can be any.

        Where an `if` leaves the window out, its error is 0, and that times a NaN would spoil the weights' gradient.
        """
        source = window.source
        if source is None or source not in self.flow.not_finite:
            return window
        start, stop = (window.first + end for end in window.channel_range)
        copy = Tensor(f"{source.name} finite {len(self.finite_copies) + 1}", source.grid, stop - start, source.border)
        value = select_channels(source, start, stop, window.lag)
        stores: Stores = {copy: call("if_less", call("abs", value), math.inf, value, 0)}
        self.finite_copies.append(Update(copy.grid, copy.channels, stores, update.active))
        return replace(window, source=copy, lag=0, first=window.first - start)

    def gather(self, update: Update, active: Int) -> tuple[list[Update], Expr]:
        """The gradient of what `update` stores, and the update that it needs first if a border copies cells."""
        (tensor,) = update.tensors
        flows: list[tuple[Int, Window, Tensor]] = []
        reach = np.zeros((2, 2), int)
        for reader, window, error in self.readers[tensor]:
            if update.is_start == reader.is_start or (update.is_start and window.lag):
                read = reader.active.substitute({"t": T + window.lag})
                flows.append((Int(1) if read == update.active else read, window, error))
                if isinstance(tensor.border, str) and error.border != "wrap":
                    reach = np.maximum(reach, window.reach(reader.grid))
        # With a halo, all windows that can go there do, which leaves the fold a small loop of its own.
        folded, direct = [], []
        for read, window, error in flows:
            if reach.any() and error.border != "wrap" and all(axis.stride for axis in window.axes):
                folded.append((read, window, error))
            else:
                direct.append(when(read, adjoint(window, error)))
        if tensor in self.returned and not update.is_start:
            direct.append(self.returned[tensor])
        if not folded:
            return [], total(direct)

        margin = int(reach[0, 0]), int(reach[1, 0])
        grid = update.grid
        grid = replace(grid, rows=grid.rows + int(reach[0].sum()), columns=grid.columns + int(reach[1].sum()))
        wide = Tensor(f"{update.title} gradient with halo", grid, tensor.channels)
        value = total(when(read, adjoint(window, error, margin)) for read, window, error in folded)
        first = Update(grid, tensor.channels, {wide: value}, active, update.is_start)
        return [first], total(direct) + Fold(wide, tensor.border, margin)


def _save_sums(update: Update, stores: Stores) -> tuple[Update, Stores]:
    """The forward update, which also stores the window sums that its backward `stores` use; and those, loading them."""
    (tensor,), (root,) = update.tensors, update.roots
    known = recoverable(root, load(tensor)) if isinstance(root, Call) and not update.is_start else {}
    saved = dict(update.stores)
    forward_nodes, pending, seen = set(walk(root)), list(stores.values()), set()
    while pending:
        node = pending.pop()
        if node in known or node in seen:
            continue
        seen.add(node)
        if node in forward_nodes and any(isinstance(s, Window) and not s.is_single for s in summands(node)):
            kept = Tensor(f"{tensor.name} sum {len(saved)}", update.grid, update.channels)
            saved[kept], known[node] = node, load(kept)
        else:
            pending.extend(node.operands)
    return replace(update, stores=saved), {place: substitute(g, known) for place, g in stores.items()}


def _guard_optional(update: Update) -> list[Update]:
    """A store into an array that a call may lack becomes an update of its own, unless it is one already."""
    if len(update.stores) == 1:
        return [update]
    stores: Stores = {}
    copies = []
    for place, value in update.stores.items():
        if isinstance(place, Array) and place.optional:
            kept = Tensor(f"{'initial ' if update.is_start else ''}{place}", update.grid, update.channels)
            stores[kept] = value
            copies.append(replace(update, stores={place: load(kept)}, active=update.active & place.is_given))
        else:
            stores[place] = value
    return [replace(update, stores=stores), *copies]


def _wraps(windows: list[Window], error: Tensor) -> bool:
    """Whether `error` can wrap around, which makes the adjoints of wrapped windows exact without a fold."""
    wanted = False
    for window in windows:
        if window.source is None:
            continue
        outside = np.any(window.reach(error.grid))
        if window.source.border == "wrap" and _is_periodic(window, error.grid):
            wanted |= bool(outside)
        elif outside or np.any(adjoint(window, error).reach(window.source.grid)):
            return False
    return wanted


def _is_periodic(window: Window, grid: Grid) -> bool:
    assert window.source is not None
    sides = zip(window.axes, grid.extents, window.source.grid.extents, strict=True)
    return all(cells * axis.stride == source_cells * axis.ratio for axis, cells, source_cells in sides)
