"""From a network to its forward program: one update for each feature, as equations 4.1 and 4.2 have it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

import numpy as np

from napc.ir.index import Int, ceil_div
from napc.ir.program import FIRST_OUTPUT, RETURN_STATE, STEPS, Array, Count, Program, T, Update, reads, total, when
from napc.ir.window import SAME, SPREAD, TOTAL, Axis, Grid, Tensor, Weights, Window, load, ones, select_channels
from napc.spec.algebra import ACROSS_CHANNELS, ONE, ZERO, Call, Expr, Var, X, call, rewrite, substitute, walk
from napc.spec.network import Border, Feature, Layer, Network, Projection, Value

Size = tuple[Int, Int]
_MOST_POOLED = 4  # taps of a maximum that are taken in one update


def lower(network: Network, size: Size) -> Program:
    """Afterwards every feature is computed at every step, whether or not an output needs it.

    Each feature in `carried(network)` starts from the caller's state, where that has it, and is handed back on request.
    """
    return _Lowering(network, size).program()


def carried(network: Network) -> list[Feature]:
    """The features that are read a step later: all the state that a network has."""
    delayed = {s.feature for f in network.features.values() for p in f.projections for s in p.sources if s.delayed}
    return [feature for feature in network.features.values() if feature.name in delayed]


def optional_inputs(network: Network) -> set[str]:
    """Those that a call may leave out, by their names as inputs: what only `initial` reads is then zero."""
    features = network.features.values()
    sources = [*network.outputs.values(), *(s for f in features for p in f.projections for s in p.sources)]
    starts = {f.initial for f in features if isinstance(f.initial, str)} - {source.feature for source in sources}
    return {name for name, feature in network.inputs.items() if feature.name in starts}


def parameter_offsets(network: Network) -> dict[str, int]:
    """Where each parameter starts in the vector of all of them."""
    sizes = (prod(parameter.shape) for parameter in network.parameters.values())
    return dict(zip(network.parameters, accumulate(sizes, initial=0), strict=False))


def _grid(layer: Layer, size: Size) -> Grid:
    rows, columns = (Int(1) if layer.scale is None else ceil_div(side, layer.scale) for side in size)
    return Grid(layer.name, layer.scale, rows, columns)


class _Lowering:
    def __init__(self, network: Network, size: Size) -> None:
        self.network = network
        self.offsets = parameter_offsets(network)
        grids = {layer.name: _grid(layer, size) for layer in network.layers}
        self.tensors = {f.name: Tensor(f.name, grids[f.layer], f.count, f.border) for f in network.features.values()}
        self.updates: list[Update] = []

    def program(self) -> Program:
        network, optional = self.network, optional_inputs(self.network)
        inputs: dict[str, Expr] = {}
        for number, (name, feature) in enumerate(network.inputs.items()):
            array = self.array("input", name, number, feature, name in optional)
            inputs[feature.name] = _given_or(array, ZERO) if array.optional else array
        states = {f.name: self.array("state", f.name, n, f, True) for n, f in enumerate(carried(network))}
        for feature in [*network.inputs.values(), *(network.features[name] for name in network.order)]:
            tensor = self.tensors[feature.name]
            start: Expr
            if feature.input is not None:
                start = inputs[feature.name]
            elif isinstance(feature.initial, str):
                start = load(self.tensors[feature.initial])
            else:
                start = self.coefficient(feature.initial)
            if feature.name in states:
                start = _given_or(states[feature.name], start)
            self.updates.append(Update(tensor.grid, tensor.channels, {tensor: start}, T.equals(0), is_start=True))
            value = inputs[feature.name] if feature.input is not None else self.activity(feature)
            self.store(tensor, value, order=feature.update if any(r.fresh for _, r in reads(value)) else None)

        for number, (name, source) in enumerate(network.outputs.items()):
            tensor = self.tensors[source.feature]
            output = Array("output", name, number, tensor.grid, source.stop - source.start)
            self.store(output, select_channels(tensor, source.start, source.stop), T >= FIRST_OUTPUT)
        for name, state in states.items():
            self.store(replace(state, role="next_state"), load(self.tensors[name]), RETURN_STATE & T.equals(STEPS))
        return Program(tuple(self.updates), sum(prod(p.shape) for p in network.parameters.values()))

    def array(self, role: str, name: str, number: int, feature: Feature, optional: bool) -> Array:
        return Array(role, name, number, self.tensors[feature.name].grid, feature.count, optional)

    def store(self, place: Tensor | Array, value: Expr, active: Int = T >= 1, order: str | None = None) -> None:
        self.updates.append(Update(place.grid, place.channels, {place: value}, active, order=order))

    def temporary(self, name: str, grid: Grid, value: Expr, channels: int, border: Border = 0.0) -> Window:
        tensor = Tensor(name, grid, channels, border)
        self.store(tensor, value)
        return load(tensor)

    def activity(self, feature: Feature) -> Expr:
        grid, count = self.tensors[feature.name].grid, feature.count
        potentials: dict[Expr, Expr] = {}
        for projection in feature.projections:
            value = self.potential(feature, projection)
            if feature.update != "parallel" and not any(source.fresh for source in projection.sources):
                value = self.temporary(f"{feature.name}.{projection.name}", grid, value, count)  # all cells at once
            potentials[Var(projection.name)] = value
        summed = substitute(feature.combine, potentials) + self.coefficient(feature.bias)
        if not any(isinstance(node, Call) and node.op in ACROSS_CHANNELS for node in walk(feature.transfer)):
            return substitute(feature.transfer, {X: summed})

        def compete(node: Expr) -> Expr:
            if not isinstance(node, Call) or node.op not in ACROSS_CHANNELS:
                return node
            if count == 1:
                return node.args[0]
            name = f"{feature.name} {node.op} {len(self.updates)}"
            rivals = self.temporary(f"{name} rivals", grid, node.args[0], count).source
            assert rivals is not None
            value: Expr = Window(rivals, Weights(np.ones((1, 1, 1, count, 1, 1)), learned=False))
            if node.op == "channel_max":
                value = _largest([select_channels(rivals, k, k + 1) for k in range(count)])
            return Window(self.temporary(name, grid, value, 1).source, ones(count))

        stored = summed if count == 1 else self.temporary(f"{feature.name} sum", grid, summed, count)
        return rewrite(substitute(feature.transfer, {X: stored}), compete)

    def potential(self, feature: Feature, projection: Projection) -> Expr:
        summed = total(self.windows(feature, projection)) + self.coefficient(projection.bias, projection)
        return self.coefficient(projection.gain) * substitute(projection.transfer, {X: summed})

    def weights(self, value: Value) -> Weights:
        if value.parameter is None:
            assert value.fixed is not None
            return Weights(value.fixed, learned=False)
        own = np.arange(prod(value.shape)).reshape(value.shape) if value.positions is None else value.positions
        positions = np.where(own < 0, -1, own + self.offsets[value.parameter.name])
        return Weights(positions, learned=True, name=value.parameter.name)

    def coefficient(self, value: Value, projection: Projection | None = None) -> Expr:
        """A bias, gain or initial activity."""
        weights = self.weights(value)
        shape = (1, 1, *value.shape)[-3:]
        ratios = projection.ratio if projection and shape[:2] != (1, 1) else (1, 1)
        weights = replace(weights, array=weights.array.reshape(*shape, 1, 1, 1))
        return Window(None, weights, (Axis(ratio=ratios[0]), Axis(ratio=ratios[1])))

    def windows(self, feature: Feature, projection: Projection) -> Iterator[Expr]:
        """One term for each source."""
        weights, joined = self.weights(projection.weights), 0
        axes = _axis(projection, 0), _axis(projection, 1)
        for number, source in enumerate(projection.sources):
            tensor, count = self.tensors[source.feature], source.stop - source.start
            if projection.channelwise:
                span = joined, joined + count
                window = Window(tensor, weights, axes, int(source.delayed), source.start - joined, span)
            else:
                part = replace(weights, array=weights.array[:, :, :, joined : joined + count])
                window = Window(tensor, part, axes, int(source.delayed), source.start)
            joined += count
            name, grid = f"{feature.name}.{projection.name}.{number}", self.tensors[feature.name].grid
            window = replace(window, fresh=source.fresh)
            if projection.pool:
                yield self.pool(name, window, grid)
            elif projection.uniform is not None:
                mean = ONE / Count(tensor.grid.rows * tensor.grid.columns)
                yield substitute(projection.uniform, {Var("mean"): mean}) * self.gather(name, window)
            elif tensor.grid.scale is None and grid.scale is not None and weights.array.shape[:2] == (1, 1):
                lateral = replace(window, axes=(replace(axes[0], ratio=1), replace(axes[1], ratio=1)))
                yield self.spread(name, lateral, window, grid)
            else:
                yield window

    def pool(self, name: str, window: Window, grid: Grid) -> Expr:
        """The maximum of single taps. Taking each row's first keeps a tie's gradient on the first in scan order."""
        source, (down, across) = window.source, window.axes
        assert source is not None
        if source.grid.scale is None:  # every cell of the layer has the same source cell
            down, across = (replace(axis, ratio=1) for axis in window.axes)
            window = replace(window, axes=(down, across))
            if grid.scale is not None:
                return self.spread(name, self.pool(name, window, source.grid), window, grid)

        def taps(axis: Axis) -> list[Axis]:
            return [replace(axis, offset=axis.offset + tap, taps=1) for tap in range(axis.taps)]

        single = replace(window, weights=ones(window.channels))
        if down.taps * across.taps <= _MOST_POOLED or window.fresh:
            return _largest([replace(single, axes=(v, u)) for v in taps(down) for u in taps(across)])
        rows = _largest([replace(single, axes=(SAME, u)) for u in taps(across)])
        narrow = replace(source.grid, columns=grid.columns)
        line = self.temporary(f"{name}.rows", narrow, rows, window.channels, source.border)
        return _largest([replace(line, axes=(v, SAME), span=window.span) for v in taps(down)])

    # A global layer that works at any size is reached one axis at a time. One running sum over all the cells
    # of a photograph would stop growing in float32, and so would the adjoint of spreading in one go.

    def gather(self, name: str, window: Window) -> Window:
        assert window.source is not None
        column = replace(window.source.grid, columns=Int(1))
        rows = self.temporary(f"{name}.rows", column, replace(window, axes=(SAME, TOTAL)), window.channels)
        return replace(rows, axes=(TOTAL, SAME))

    def spread(self, name: str, value: Expr, window: Window, grid: Grid) -> Window:
        """`value`, computed once on the global layer that `window` reads, at every cell of `grid`."""
        assert window.source is not None
        cell = self.temporary(f"{name}.cell", window.source.grid, value, window.channels)
        column = replace(grid, columns=Int(1))
        rows = self.temporary(f"{name}.rows", column, replace(cell, axes=(SPREAD, SAME)), window.channels)
        return replace(rows, axes=(SAME, SPREAD))


def _given_or(array: Array, otherwise: Expr) -> Expr:
    return when(array.is_given, array) + when(~array.is_given, otherwise)


def _axis(projection: Projection, dimension: int) -> Axis:
    ratio = projection.ratio[dimension]
    return Axis(
        stride=ratio if projection.direction == "forward" else 1,
        ratio=ratio if projection.direction == "backward" else 1,
        offset=projection.offset[dimension],
        taps=projection.window[dimension],
    )


def _largest(values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return call("max", _largest(values[:half]), _largest(values[half:])) if half else values[0]
