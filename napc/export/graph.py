"""One step of a network as whole-array operations, the way an expert would write it in any framework.

Equal operations are equal nodes, so a source is padded once however many projections read it. Each node has a
stage, which says how seldom it can be computed. The ONNX model and the benchmarks' peers are built from it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from math import prod
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.spec.algebra import ONE, ZERO, Call, Const, Expr, Var, X, call, rewrite, substitute, walk
from napc.spec.network import Border, Feature, Network, Pair, Projection, Source, Value
from napc_runtime import ArgumentError

Pass = tuple[tuple[tuple[float, ...], ...], Pair]  # a fixed window, and its stride


class Stage(IntEnum):
    PARAMETERS = 0  # changes only when they do
    CALL = 1
    STEP = 2


@dataclass(frozen=True)
class Leaf(Expr):
    """An array handed in: a parameter, a fixed value, an input, or a feature's activity a step ago."""

    name: str
    stage: Stage


@dataclass(frozen=True)
class Op(Expr):
    """A method of a library, such as `bench.Library` or `OnnxNodes`, applied to `args` and then `settings`."""

    name: str
    args: tuple[Expr, ...]
    settings: tuple[Any, ...] = ()

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args

    def with_operands(self, *operands: Expr) -> Expr:
        return Op(self.name, operands, self.settings)


def op(name: str, x: Expr, *settings: Any) -> Expr:
    return Op(name, (x,), settings)


def stage(expr: Expr) -> Stage:
    return max((node.stage for node in walk(expr) if isinstance(node, Leaf)), default=Stage.PARAMETERS)


@dataclass(frozen=True)
class Link:
    """The part of a projection that reads one source."""

    projection: Projection
    source: Source
    weights: Expr


class Graph:
    """`updates` takes the carried features from one step to the next, starting from `initial`.

    Without a `size`, it holds for all sizes. `shapes` then has the global features alone, and the operations
    `spread`, `crop`, `mean` and `share` find the others' when they run.
    """

    def __init__(self, network: Network, size: Pair | None, sequences: Collection[str]) -> None:
        self.network = network
        known = [layer for layer in network.layers if size or layer.scale is None]
        self.shapes = {name: layer.shape(size or network.size) for layer in known for name in layer.features}
        self.fixed: dict[str, NDArray[Any]] = {}
        self._previous: dict[str, None] = {}
        self._current: dict[str, Expr] = {
            feature.name: Leaf(name, Stage.STEP if name in sequences else Stage.CALL)
            for name, feature in network.inputs.items()
        }
        for name in network.order:
            self._current[name] = self._activity(network.features[name])
        carried = self._previous | dict.fromkeys(source.feature for source in network.outputs.values())
        self.updates = {name: self._current[name] for name in carried}
        self.initial = {name: self._initial(network.features[name]) for name in carried}

    def _initial(self, feature: Feature) -> Expr:
        start = feature.name if feature.input else feature.initial
        if isinstance(start, str):
            return Leaf(str(self.network.features[start].input), Stage.CALL)
        return op("image", op("reshape", self._array(start), (1, -1, 1, 1)))

    def _activity(self, feature: Feature) -> Expr:
        if feature.update != "parallel":
            raise ArgumentError(
                f"{feature.name} has `update: {feature.update}`, in which each cell waits for the one before, and "
                "whole-array operations cannot express that; use `update: parallel`, or napc's own kernels"
            )
        projections: dict[Expr, Projection] = {Var(p.name): p for p in feature.projections}
        potentials = {name: self._potential(feature, p) for name, p in projections.items()}
        linear, others = [], [self._per_channel(feature.bias)]
        for term in _summands(feature.combine):
            p = projections.get(term)
            if p and p.transfer == X and _uniform_number(p.gain) == ONE:
                linear.append(p)
            else:
                others.append(substitute(term, potentials))
        total = self._filled(feature, self._sum(feature, linear, others))
        activity = self._filled(feature, substitute(feature.transfer, {X: total}))
        return rewrite(activity, _idiom)

    def _filled(self, feature: Feature, activity: Expr) -> Expr:
        """Only a `combine` or a transfer that ignores every projection leaves an activity without its axes."""
        if stage(activity) > Stage.PARAMETERS:
            return activity
        return activity + ZERO * self._sum(feature, feature.projections[:1], [])

    def _potential(self, feature: Feature, p: Projection) -> Expr:
        return self._per_channel(p.gain) * substitute(p.transfer, {X: self._sum(feature, [p], [])})

    def _sum(self, feature: Feature, projections: Sequence[Projection], others: list[Expr]) -> Expr:
        """Projections of like geometry share one convolution; the terms that change least are added first."""
        terms = others + [self._projection_bias(feature, p) for p in projections]
        alike: dict[tuple[object, ...], list[Link]] = defaultdict(list)
        for p in projections:
            if p.channelwise or self._is_stencil(p) or p.uniform is not None:
                terms.append(self._unmixed(feature, p))
                continue
            for link in self._links(p):
                geometry = (p.direction, p.ratio, p.window, p.offset, p.weights.shape[:2])
                alike[*geometry, stage(self._read(link.source))].append(link)
        terms += [self._mixed(feature, links) for links in alike.values()]
        return reduce(add, sorted(terms, key=stage))

    def _links(self, p: Projection) -> Iterator[Link]:
        weights, start = self._array(p.weights), 0
        for source in p.sources:
            stop = start + source.stop - source.start
            yield Link(p, source, op("cut", weights, 3, start, stop) if p.sources[1:] else weights)
            start = stop

    def _mixed(self, feature: Feature, links: Sequence[Link]) -> Expr:
        weights = Op("join", tuple(link.weights for link in links), (3,)) if links[1:] else links[0].weights
        return self._convolved(feature, links[0].projection, [link.source for link in links], weights)

    @staticmethod
    def _is_stencil(p: Projection) -> bool:
        """Whether every channel applies one fixed window to its own source channel."""
        weights = p.weights.fixed
        return weights is not None and weights.shape[3] == 1 and bool((weights == weights[0, 0, 0, 0]).all())

    def _unmixed(self, feature: Feature, p: Projection) -> Expr:
        """A projection that needs no general convolution, or none that it could share."""
        if p.uniform is not None:
            cells, x = self.shapes.get(p.sources[0].feature), _joined([self._read(source) for source in p.sources])
            mean, share = (op("pool", x, cells), ONE / prod(cells)) if cells else (op("mean", x), op("share", x))
            x = mean * (substitute(p.uniform, {Var("mean"): share}) / share)
            return x if p.channelwise else Op("dense", (x, op("matrix", self._array(p.weights))))
        if not self._is_stencil(p) or (feature.count > 1 and not p.channelwise):
            return self._convolved(feature, p, p.sources, self._array(p.weights))
        assert p.weights.fixed is not None
        taps = p.weights.fixed[0, 0, 0, 0]
        x = self._windows(p, p.sources, self._margins(feature, p))
        if p.pool:
            x = op("pool_max", x, p.window, _stride(p))
        elif p.window == _stride(p) and (taps == taps[0, 0]).all():
            x = (x if p.window == (1, 1) else op("pool", x, p.window)) * float(taps.sum())
        else:
            kernel = op("kernel", op("merge_phases", self._constant(p.weights.fixed[:1, :1])))
            x = Op("stencil", (x, kernel), (_passes(taps, _stride(p)), _stride(p)))
        return self._enlarged(feature, p, x, (1, 1))

    def _convolved(self, feature: Feature, p: Projection, sources: Sequence[Source], weights: Expr) -> Expr:
        phases = (p.weights.shape[0], p.weights.shape[1])
        margins, zeros = self._margins(feature, p), (0, 0)
        one_cell = self._reach(feature, p) == (1, 1) and not p.channelwise
        plain = all(self._border(source) == 0.0 for source in sources)
        if plain and not one_cell and all(before == after >= 0 for before, after in margins):
            margins, zeros = ((0, 0), (0, 0)), (margins[0][0], margins[1][0])
        x = self._windows(p, sources, margins)
        if one_cell:
            x = Op("dense", (x, op("matrix", weights)))
        else:
            groups = feature.count if p.channelwise else 1
            x = Op("convolve", (x, op("kernel", op("merge_phases", weights))), (_stride(p), zeros, groups))
        return self._enlarged(feature, p, x, phases)

    def _reach(self, feature: Feature, p: Projection) -> Pair | None:
        """The number of window positions: a backward projection has one for each source cell."""
        return self.shapes.get(p.sources[0].feature if p.direction == "backward" else feature.name)

    def _margins(self, feature: Feature, p: Projection) -> tuple[Pair, ...]:
        """For each axis, how far the windows pass the source's two ends; negative where they stop short."""
        if (reach := self._reach(feature, p)) is None:  # the last window may start at the last cell
            return tuple((-offset, offset + window - 1) for offset, window in zip(p.offset, p.window, strict=True))
        axes = zip(reach, _stride(p), p.offset, p.window, strict=True)
        ends = [(cells - 1) * stride + offset + window for cells, stride, offset, window in axes]
        extents = self.shapes[p.sources[0].feature]
        return tuple((-p.offset[axis], ends[axis] - extents[axis]) for axis in (0, 1))

    def _windows(self, p: Projection, sources: Sequence[Source], margins: tuple[Pair, ...]) -> Expr:
        def framed(x: Expr, border: Border) -> Expr:
            return op("frame", x, margins, border) if np.any(margins) else x

        borders = {self._border(source) for source in sources}
        if len(borders) == 1:
            return framed(_joined([self._read(source) for source in sources]), *borders)
        return _joined([framed(self._read(source), self._border(source)) for source in sources])

    def _enlarged(self, feature: Feature, p: Projection, x: Expr, phases: Pair) -> Expr:
        """Takes a backward projection's sums from the source's cells to the target's."""
        if p.direction != "backward":
            return x
        shape, reach = self.shapes.get(feature.name), self._reach(feature, p)
        ratio = shape if self._scale(p) is None else p.ratio
        if ratio is None:
            return op("spread", x, feature.scale)
        x = op("repeat", x, ratio) if phases == (1, 1) else op("shuffle", x, ratio)
        if shape is None or reach is None:
            return op("crop", x, feature.scale)
        margins = tuple((0, shape[axis] - reach[axis] * ratio[axis]) for axis in (0, 1))
        return op("frame", x, margins, 0.0) if np.any(margins) else x

    def _projection_bias(self, feature: Feature, p: Projection) -> Expr:
        if p.bias.shape[:2] == (1, 1) or _uniform_number(p.bias):
            return self._per_channel(p.bias)
        per_phase = op("merge_phases", op("reshape", self._array(p.bias), (*p.bias.shape, 1, 1, 1)))
        cell = op("image", op("reshape", per_phase, (1, -1, 1, 1)))
        reach = self._reach(feature, p)
        cells = op("repeat", cell, reach) if reach else op("spread", cell, self._scale(p))
        return self._enlarged(feature, p, cells, (p.bias.shape[0], p.bias.shape[1]))

    def _scale(self, p: Projection) -> int | None:
        return self.network.features[p.sources[0].feature].scale

    def _border(self, source: Source) -> Border:
        return self.network.features[source.feature].border

    def _read(self, source: Source) -> Expr:
        feature = self.network.features[source.feature]
        if source.delayed and not (feature.input and stage(self._current[feature.name]) < Stage.STEP):
            self._previous[feature.name] = None
            x: Expr = Leaf(feature.name, Stage.STEP)
        else:
            x = self._current[feature.name]
        return x if source.stop - source.start == feature.count else op("channels", x, source.start, source.stop)

    def _per_channel(self, value: Value) -> Expr:
        return _uniform_number(value) or op("image", op("reshape", self._array(value), (1, -1, 1, 1)))

    def _array(self, value: Value) -> Expr:
        if value.parameter is None:
            assert value.fixed is not None
            return self._constant(value.fixed)
        parameter = Leaf(value.parameter.name, Stage.PARAMETERS)
        if value.positions is None:
            return op("reshape", parameter, value.shape)
        return Op("tie", (parameter, self._constant(value.positions)))

    def _constant(self, values: NDArray[Any]) -> Expr:
        name = f"fixed {len(self.fixed)}"
        self.fixed[name] = values
        return Leaf(name, Stage.PARAMETERS)


def _stride(p: Projection) -> Pair:
    return p.ratio if p.direction == "forward" else (1, 1)


def _passes(taps: NDArray[np.float64], stride: Pair) -> tuple[Pass, ...]:
    """A window as a column and then a row where it is their product, else as it is."""
    factors = [(taps, stride)]
    if min(taps.shape) > 1 and np.linalg.matrix_rank(taps) == 1:
        v, u = np.unravel_index(np.abs(taps).argmax(), taps.shape)
        factors = [(taps[:, [u]], (stride[0], 1)), (taps[[v]] / taps[v, u], (1, stride[1]))]
    return tuple((tuple(map(tuple, factor.tolist())), step) for factor, step in factors)


def _joined(parts: Sequence[Expr]) -> Expr:
    return Op("stack_channels", tuple(parts)) if parts[1:] else parts[0]


def _uniform_number(value: Value) -> Const | None:
    if value.fixed is None or (value.fixed != value.fixed.flat[0]).any():
        return None
    return Const(float(value.fixed.flat[0]))


def _summands(expr: Expr) -> list[Expr]:
    if isinstance(expr, Call) and expr.op == "add":
        return [term for operand in expr.args for term in _summands(operand)]
    return [expr]


def _idiom(node: Expr) -> Expr:
    """Writes what the expression language has expanded as the one operation that a person would call."""
    match node:
        case Call("add", (a, Call("neg", (b,)))) | Call("add", (Call("neg", (b,)), a)):
            return a - b
        case Call("exp", (Call("sub", (Call("ln", (a,)), Call("ln", (b,)))),)):
            return call("div", a, b)
        case Call("channel_max" | "channel_sum" as name, (x,)):
            return op(name, x)
        case Call("max", (Const(floor), x)):
            return op("at_least", x, floor)
        case Call("min", (Const(ceiling), x)):
            return op("at_most", x, ceiling)
        case Call("div", (Call("log1pexp", (Call("mul", (Const(beta), x)),)), Const(divisor))) if beta == divisor:
            return op("softplus", x, beta)
    return node
