"""One step of a network as whole-array operations, the way an expert would write it in any framework.

Equal operations are equal nodes, so a source is padded once however many projections read it. Each node has a
stage, which says how seldom it can be computed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.bench.expressions import Leaf, Op, Stage, guarded, idiom, op, stage, with_safe_branches
from napc.bench.workload import before_first_step
from napc.spec.algebra import ONE, ZERO, Call, Const, Expr, Var, X, call, rewrite, substitute
from napc.spec.network import Border, Feature, Network, Pair, Projection, Source, Value
from napc_runtime import ArgumentError

Pass = tuple[tuple[tuple[float, ...], ...], Pair]  # a fixed window, and its stride
Read = tuple[Projection, Source]
_DENSE = (1, 1)  # a dilation


@dataclass(frozen=True)
class Link:
    """The part of a projection that reads one source."""

    projection: Projection
    source: Source
    weights: Expr


class Graph:
    """`updates` takes the carried features from one step to the next, starting from `initial`.

    Random features are inputs. With `gradient`, it also has what keeps NaNs out of a framework's gradients.
    """

    def __init__(self, network: Network, size: Pair, sequences: Collection[str], gradient: bool) -> None:
        self.network, self._gradient = network, gradient
        self.shapes = {name: layer.shape(size) for layer in network.layers for name in layer.features}
        self.fixed: dict[str, NDArray[Any]] = {}
        self._previous: dict[str, None] = {}
        self._current: dict[str, Expr] = {
            feature.name: Leaf(name, Stage.STEP if name in sequences else Stage.CALL)
            for name, feature in (network.inputs | network.random_inputs).items()
        }
        for name in network.order:
            self._current[name] = self._activity(network.features[name])
        carried = self._previous | dict.fromkeys(source.feature for source in network.outputs.values())
        self.updates = {name: self._current[name] for name in carried}
        self.initial = {name: self._initial(network.features[name]) for name in carried}

    def _initial(self, feature: Feature) -> Expr:
        start = feature.name if feature.input else feature.initial
        if isinstance(start, str):
            source = self.network.features[start]
            return Leaf(before_first_step(source) if source.random else str(source.input), Stage.CALL)
        return op("image", op("reshape", self._array(start), (1, -1, 1, 1)))

    def _activity(self, feature: Feature) -> Expr:
        if feature.update != "parallel":
            raise ArgumentError(
                f"{feature.name} has `update: {feature.update}`, in which each cell waits for the one before, and "
                "whole-array operations cannot express that; use `update: parallel`, or napc's own kernels"
            )
        projections: dict[Expr, Projection] = {Var(p.name): p for p in feature.projections}
        potentials = {name: self._potential(feature, p) for name, p in projections.items()}
        own: dict[Expr, Expr] = {Var(name): self._per_channel(value) for name, value in feature.parameters.items()}
        mask = self._read(feature.where) if feature.where else None
        linear, others = [], [self._per_channel(feature.bias)]
        # A normalisation reads the cells outside the mask too.
        for term in _summands(self._safe(feature.combine, None if feature.normalize else mask)):
            p = projections.get(term)
            if p and p.transfer == X and _uniform_number(p.gain) == ONE:
                linear.append(p)
            else:
                others.append(substitute(term, potentials | own))
        total = self._filled(feature, self._sum(feature, linear, others))
        if how := feature.normalize:
            total = op(
                "normalize_cells" if how.over == "cells" else "normalize_channels", total, how.groups, how.epsilon
            )
        activity = self._filled(feature, substitute(self._safe(feature.transfer, mask), {X: total, **own}))
        return rewrite(call("if_equal", mask, 0, 0, activity) if mask else activity, idiom)

    def _safe(self, expr: Expr, mask: Expr | None = None) -> Expr:
        if not self._gradient:
            return expr
        expr = with_safe_branches(expr)
        return guarded(expr, lambda x: call("if_equal", mask, 0, 1, x)) if mask else expr

    def _filled(self, feature: Feature, activity: Expr) -> Expr:
        """Only a `combine` or a transfer that ignores every projection leaves an activity without its axes."""
        if stage(activity) > Stage.PARAMETERS:
            return activity
        return activity + ZERO * self._sum(feature, feature.projections[:1], [])

    def _potential(self, feature: Feature, p: Projection) -> Expr:
        return self._per_channel(p.gain) * substitute(self._safe(p.transfer), {X: self._sum(feature, [p], [])})

    def _sum(self, feature: Feature, projections: Sequence[Projection], others: list[Expr]) -> Expr:
        """Projections of like geometry share one convolution; the terms that change least are added first."""
        terms = others + [self._projection_bias(feature, p) for p in projections]
        alike: dict[tuple[object, ...], list[Link]] = defaultdict(list)
        for p in projections:
            if p.channelwise or p.groups > 1 or self._is_stencil(p) or p.uniform is not None:
                terms.append(self._unmixed(feature, p))
                continue
            for link in self._links(p):
                geometry = (p.direction, p.ratio, p.window, p.offset, p.dilation, p.weights.shape[:2])
                alike[*geometry, stage(self._read(link.source))].append(link)
        terms += [self._mixed(feature, links) for links in alike.values()]
        return reduce(add, sorted(terms, key=stage))

    def _links(self, p: Projection) -> Iterator[Link]:
        weights, start = self._array(p.weights), 0
        for source in p.sources:
            stop = start + source.stop - source.start
            yield Link(p, source, op("cut", weights, 3, start, stop) if len(p.sources) > 1 else weights)
            start = stop

    def _mixed(self, feature: Feature, links: Sequence[Link]) -> Expr:
        weights = Op("join", tuple(link.weights for link in links), (3,)) if len(links) > 1 else links[0].weights
        return self._convolved(feature, [(link.projection, link.source) for link in links], weights)

    @staticmethod
    def _is_stencil(p: Projection) -> bool:
        """Whether every channel applies one fixed window to its own source channel."""
        weights = p.weights.fixed
        if weights is None or weights.shape[3] > 1 or p.groups > 1:
            return False
        return bool((weights == weights[0, 0, 0, 0]).all())

    def _unmixed(self, feature: Feature, p: Projection) -> Expr:
        """A projection that needs no general convolution, or none that it could share."""
        if p.uniform is not None:
            return self._whole_layer(p, p.uniform)
        reads, is_shared = [(p, source) for source in p.sources], feature.count > 1 and not p.channelwise
        if not self._is_stencil(p) or (is_shared and p.window != (1, 1)):
            return self._convolved(feature, reads, self._array(p.weights))
        assert p.weights.fixed is not None
        taps = p.weights.fixed[0, 0, 0, 0]
        x = self._windows(reads, self._margins(feature, p))
        if p.pool:
            x = op("pool_max", x, p.window, _stride(p), p.dilation)
        elif p.window == _stride(p) == _span(p) and (taps == taps[0, 0]).all():
            x = (x if p.window == (1, 1) else op("pool", x, p.window)) * float(taps.sum())
        else:
            each = p.weights.fixed[:1, :1, : 1 if is_shared else feature.count]
            kernel = op("kernel", op("merge_phases", self._constant(each)))
            x = Op("stencil", (x, kernel), (_passes(taps, _stride(p)), _stride(p), p.dilation))
        x = self._enlarged(feature, p, x, (1, 1))
        return op("expand", x, feature.count) if is_shared else x

    def _whole_layer(self, p: Projection, weight: Expr) -> Expr:
        cells, x = self.shapes[p.sources[0].feature], _joined([self._read(source) for source in p.sources])
        if p.pool:
            return op("pool_max", x, cells, cells, _DENSE)
        share = ONE / prod(cells)
        x = op("pool", x, cells) * (substitute(weight, {Var("mean"): share}) / share)
        return x if p.channelwise else _convolution(x, self._array(p.weights), (1, 1), (0, 0), _DENSE, p.groups)

    def _convolved(self, feature: Feature, reads: Sequence[Read], weights: Expr) -> Expr:
        """The projections of `reads` have one geometry."""
        p = reads[0][0]
        margins, zeros = self._margins(feature, p), (0, 0)
        groups = feature.count if p.channelwise else p.groups
        one_cell = self._reach(feature, p) == (1, 1) and not p.channelwise and groups == 1 and p.dilation == _DENSE
        plain = all(self._border(read) == 0.0 for read in reads)
        if plain and not one_cell and all(before == after >= 0 for before, after in margins):
            margins, zeros = ((0, 0), (0, 0)), (margins[0][0], margins[1][0])
        x = self._windows(reads, margins)
        is_rounded = self.network.precision == "bfloat16" and all(q.weights.parameter for q, _ in reads)
        if is_rounded:
            x, weights = op("to_bfloat16", x), op("to_bfloat16", weights)
        if one_cell:
            x = Op("dense", (x, op("matrix", weights)))
        else:
            x = _convolution(x, weights, _stride(p), zeros, p.dilation, groups)
        if is_rounded:
            x = op("to_float32", x)
        return self._enlarged(feature, p, x, (p.weights.shape[0], p.weights.shape[1]))

    def _reach(self, feature: Feature, p: Projection) -> Pair:
        """The number of window positions: a backward projection has one for each source cell."""
        return self.shapes[p.sources[0].feature if p.direction == "backward" else feature.name]

    def _margins(self, feature: Feature, p: Projection) -> tuple[Pair, ...]:
        """For each axis, how far the windows pass the source's two ends; negative where they stop short."""
        axes = zip(self._reach(feature, p), _stride(p), p.offset, _span(p), strict=True)
        ends = [(cells - 1) * stride + offset + span for cells, stride, offset, span in axes]
        extents = self.shapes[p.sources[0].feature]
        return tuple((-p.offset[axis], ends[axis] - extents[axis]) for axis in (0, 1))

    def _windows(self, reads: Sequence[Read], margins: tuple[Pair, ...]) -> Expr:
        def padded(x: Expr, border: Border) -> Expr:
            return op("with_border", x, margins, border) if np.any(margins) else x

        parts, borders = [self._read(source) for _, source in reads], list(map(self._border, reads))
        if len(set(borders)) == 1:
            return padded(_joined(parts), borders[0])
        return _joined(list(map(padded, parts, borders)))

    def _enlarged(self, feature: Feature, p: Projection, x: Expr, phases: Pair) -> Expr:
        """Takes a backward projection's sums from the source's cells to the target's."""
        if p.direction != "backward":
            return x
        shape, reach = self.shapes[feature.name], self._reach(feature, p)
        ratio = shape if self.network.features[p.sources[0].feature].scale is None else p.ratio
        x = op("repeat", x, ratio) if phases == (1, 1) else op("shuffle", x, ratio)
        margins = tuple((0, shape[axis] - reach[axis] * ratio[axis]) for axis in (0, 1))
        return op("with_border", x, margins, 0.0) if np.any(margins) else x

    def _projection_bias(self, feature: Feature, p: Projection) -> Expr:
        if p.bias.shape[:2] == (1, 1) or _uniform_number(p.bias):
            return self._per_channel(p.bias)
        per_phase = op("merge_phases", op("reshape", self._array(p.bias), (*p.bias.shape, 1, 1, 1)))
        cell = op("image", op("reshape", per_phase, (1, -1, 1, 1)))
        cells = op("repeat", cell, self._reach(feature, p))
        return self._enlarged(feature, p, cells, (p.bias.shape[0], p.bias.shape[1]))

    def _border(self, read: Read) -> Border:
        p, source = read
        return self.network.features[source.feature].border if p.border is None else p.border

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


def _span(p: Projection) -> Pair:
    return p.dilation[0] * (p.window[0] - 1) + 1, p.dilation[1] * (p.window[1] - 1) + 1


def _convolution(x: Expr, weights: Expr, stride: Pair, zeros: Pair, dilation: Pair, groups: int) -> Expr:
    return Op("convolve", (x, op("kernel", op("merge_phases", weights))), (stride, zeros, dilation, groups))


def _passes(taps: NDArray[np.float64], stride: Pair) -> tuple[Pass, ...]:
    """A window as a column and then a row where it is their product, else as it is."""
    factors = [(taps, stride)]
    if min(taps.shape) > 1 and np.linalg.matrix_rank(taps) == 1:
        v, u = np.unravel_index(np.abs(taps).argmax(), taps.shape)
        factors = [(taps[:, [u]], (stride[0], 1)), (taps[[v]] / taps[v, u], (1, stride[1]))]
    return tuple((tuple(map(tuple, factor.tolist())), step) for factor, step in factors)


def _joined(parts: Sequence[Expr]) -> Expr:
    return Op("stack_channels", tuple(parts)) if len(parts) > 1 else parts[0]


def _uniform_number(value: Value) -> Const | None:
    if value.fixed is None or (value.fixed != value.fixed.flat[0]).any():
        return None
    return Const(float(value.fixed.flat[0]))


def _summands(expr: Expr) -> list[Expr]:
    if isinstance(expr, Call) and expr.op == "add":
        return [term for operand in expr.args for term in _summands(operand)]
    return [expr]
