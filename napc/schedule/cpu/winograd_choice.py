"""Which sums take one of Winograd's forms, by a cost model; and the pass that gives those updates of their own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import ceil, inf

from napc.ir.program import Program, Update, WeightGradient, When, total, when
from napc.ir.window import Axis, Grid, Tensor, Window, load
from napc.schedule.cpu import machine
from napc.schedule.cpu.winograd import OUTPUTS, POSITIONS, RowWinograd, Winograd, plain_axis_of
from napc.schedule.sums import Sum, gather_sums
from napc.schedule.tiles import largest_divisor
from napc.spec.algebra import Expr, rewrite
from napc.spec.network import Pair

_DILATIONS = (1, 2)


def _axis_of(window: Window) -> Axis | None:
    """That of a window which can be summed in squares."""
    axis = plain_axis_of(window)
    is_centred = axis and axis.offset == -(axis.taps // 2) * axis.dilation
    return axis if axis and is_centred and axis.dilation in _DILATIONS else None


def _direct_cost(windows: Sequence[Window], size: Pair, lanes: int) -> float:
    """Like the next two, in multiply-adds, of windows that share a sum and a fast form on a layer of this size."""
    channels = max(windows[0].channels, machine.FEWEST_CHANNELS)
    return size[0] * ceil(size[1] / lanes) * sum(window.products for window in windows) * channels


def _squares_cost(windows: Sequence[Window], size: Pair, lanes: int, channels: int) -> float:
    axis, depth = windows[0].axes[0], sum(window.depth for window in windows)
    rows, columns = (ceil(side / (OUTPUTS[axis.taps] * axis.dilation)) * axis.dilation for side in size)
    vectors = rows * ceil(columns / lanes)
    products = ceil(vectors * min(columns, lanes) / lanes) * POSITIONS * depth * channels
    return products + vectors * (machine.SOURCE_TRANSFORM * depth + machine.OUTPUT_TRANSFORM * channels)


def _rows_cost(windows: Sequence[Window], size: Pair, lanes: int) -> float:
    channels, depth = windows[0].channels, sum(window.depth for window in windows)
    if windows[0].axes[0].dilation > 1:
        return inf
    fast, across = _row_form(windows[0], lanes), ceil(size[1] / lanes)
    sums = ceil(channels / fast.channels) * max(fast.channels, machine.FEWEST_CHANNELS)
    sums *= 1 + machine.NARROW_ROW_COST / min(across, fast.vectors) ** 2
    each_position = across * (fast.axis.taps * depth * sums + machine.ROW_OUTPUT_TRANSFORM * channels)
    each_position += (across + ceil(across / fast.vectors)) * machine.ROW_SOURCE_TRANSFORM * depth
    return ceil(size[0] / fast.outputs) * fast.positions * each_position


def _row_form(window: Window, lanes: int) -> RowWinograd:
    vectors = machine.row_vectors(lanes)
    channels = machine.product_channels(window.channels, lanes, vectors)
    fits_twice = (2 * channels + 1) * vectors < machine.REGISTERS[lanes]
    return RowWinograd(window.axes[0], channels, 2 if fits_twice else 1, vectors)


def _gains(windows: Sequence[Window], size: Pair) -> bool:
    """Whether squares are the quickest form of these windows of an update."""
    lanes = max(machine.REGISTERS)
    squares = _squares_cost(windows, size, lanes, windows[0].channels)
    is_quicker = machine.WINOGRAD_MARGIN * squares < _direct_cost(windows, size, lanes)
    return is_quicker and squares < _rows_cost(windows, size, lanes)


def choose_rows(update: Update, sums: Sequence[Sum], size: Pair, lanes: int, always: bool) -> RowWinograd | None:
    """For the windows of an update's one sum that gain most by it."""
    if len(sums) != 1 or update.mask or update.order:
        return None
    groups = defaultdict(list)
    for _, window in sums[0].parts:
        groups[plain_axis_of(window)].append(window)
    savings = {
        windows[0]: _direct_cost(windows, size, lanes) - machine.WINOGRAD_MARGIN * _rows_cost(windows, size, lanes)
        for axis, windows in groups.items()
        if axis
    }
    best = max(savings, key=savings.__getitem__, default=None)
    return _row_form(best, lanes) if best and savings[best] > (-inf if always else 0) else None


def choose(update: Update, sums: Sequence[Sum], size: Pair, lanes: int, always: bool = False) -> Winograd | None:
    """For an update that has nothing else to sum. With `always`, also where the cost model expects no gain."""
    if len(sums) != 1 or update.mask or update.order or len(groups := _fast_groups(sums[0], size, always)) != 1:
        return None
    if len(groups[0]) != len(sums[0].parts):
        return None
    winograd = Winograd(groups[0][0][1].axes[0], 1, machine.PRODUCT_VECTORS)
    fits = winograd.cells <= lanes
    return replace(winograd, channels=machine.product_channels(update.channels, lanes)) if fits else None


def choose_for_gradient(gradient: WeightGradient, size: Pair, lanes: int, always: bool = False) -> Winograd | None:
    window, axis = gradient.window, _axis_of(gradient.window)
    if not axis or gradient.mask or not (isinstance(gradient.error, Window) and gradient.error.is_aligned):
        return None
    groups = ceil(window.channels / lanes)
    together = 2 if groups % 2 == 0 else 1
    most = min((machine.REGISTERS[lanes] - 1) // together - 1, machine.GRADIENT_SOURCES)
    fast = Winograd(axis, largest_divisor(window.depth, most), machine.PRODUCT_VECTORS, together)
    cost = machine.WINOGRAD_MARGIN * _squares_cost([window], size, lanes, groups * lanes)
    is_quicker = fast.channels * together >= machine.FMA_LATENCY and cost < _direct_cost([window], size, lanes)
    return fast if fast.cells <= lanes and (always or is_quicker) else None


def _fast_groups(node: Sum, size: Pair, always: bool) -> list[list[tuple[Expr, Window]]]:
    groups = defaultdict(list)
    for condition, window in node.parts:
        groups[_axis_of(window)].append((when(condition, window), window))
    return [group for axis, group in groups.items() if axis and (always or _gains([w for _, w in group], size))]


def separate(program: Program, size_of: Callable[[Grid], Pair], wanted: Callable[[Update], bool | None]) -> Program:
    """Afterwards the windows that gain by a fast form are summed in updates that sum nothing else.
    `wanted` is what the layout says of an update, if anything."""
    varies = dict(program.varies)

    def split(update: Update) -> Iterator[Update]:
        has_candidate = any(isinstance(node, Window) and _axis_of(node) for node in update.nodes)
        if update.mask or update.order or not has_candidate or wanted(update) is False:
            yield update
            return
        summed, size = gather_sums(update), size_of(update.grid)
        groups = [(node, group) for node in summed.sums for group in _fast_groups(node, size, bool(wanted(update)))]
        if not groups or [len(group) for _, group in groups] == [len(summed.windows)]:
            yield update
            return
        terms = {node: [when(*part) for part in node.parts] for node in summed.sums}
        for number, (node, group) in enumerate(groups):
            tensor = Tensor(f"{update.title.split(',')[0]} part {number + 1}", update.grid, update.channels)
            if update.tensors and update.tensors[0] in varies and not update.is_start:
                varies[tensor] = varies[update.tensors[0]]
            fast_terms = [term for term, _ in group]
            is_read = fast_terms[0].condition if len(fast_terms) == 1 and isinstance(fast_terms[0], When) else None
            active = update.active if is_read is None else update.active & is_read
            yield replace(update, stores={tensor: total(fast_terms)}, active=active)
            terms[node] = [term for term in terms[node] if term not in fast_terms]
            terms[node].append(load(tensor) if is_read is None else when(is_read, load(tensor)))
        yield summed.update.map(lambda root: rewrite(root, lambda n: total(terms[n]) if isinstance(n, Sum) else n))

    forward, backward = (
        tuple(new for old in part for new in split(old)) for part in (program.forward, program.backward)
    )
    is_same = (forward, backward) == (program.forward, program.backward)
    return program if is_same else replace(program, forward=forward, backward=backward, varies=varies)
