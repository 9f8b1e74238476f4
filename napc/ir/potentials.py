"""From a projection to its potential (equation 4.1)."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from napc.ir.builder import Builder, maximum_of
from napc.ir.program import total
from napc.ir.reductions import inverse_area, layer_maximum, one_row, spread, sum_columns
from napc.ir.sources import Axes, Channels, channelwise_windows, dense_windows, grouped_sum
from napc.ir.window import SAME, TOTAL, Axis, Grid, Tensor, Window, along, ones, select_channels
from napc.spec.algebra import Expr, Var, X, substitute
from napc.spec.network import Border, Feature, Network, Projection, Source

_MAX_POOLED = 4  # taps of a maximum that are taken in one update
# An adjoint has a weight for each cell of a block of ratio by ratio. Above this ratio, a block is crossed in stages.
_MAX_RATIO = 32
_MAX_STAGE_RATIO = 16


def borders(network: Network) -> dict[str, Border]:
    """The border that each feature is stored with. A projection that reads it with another needs a copy."""
    wanted: dict[str, list[Border]] = defaultdict(list)
    chosen = {name: feature.border for name, feature in network.features.items()}
    for projection in (p for feature in network.features.values() for p in feature.projections):
        for source in projection.sources:
            border = _border_read(projection, network.features[source.feature])
            if border is not None:
                wanted[source.feature].append(border)
                if source.fresh:  # a copy would not have the new cells
                    chosen[source.feature] = border
    for name, borders_read in wanted.items():
        if chosen[name] not in borders_read:
            chosen[name] = borders_read[0]
    return chosen


def _border_read(projection: Projection, source: Feature) -> Border | None:
    """None if the projection reads nothing outside."""
    if projection.uniform is not None:
        return -math.inf if projection.pool else None
    if (projection.window, projection.offset) == ((1, 1), (0, 0)):
        return None
    return projection.border_of(source)


@dataclass
class Potentials:
    builder: Builder
    network: Network
    tensors: Mapping[str, Tensor]  # by layer.feature
    in_passes: bool  # whole layers will be gone over as in totals.py
    copies: dict[tuple[Source, Border], Tensor] = field(default_factory=dict)

    def of(self, feature: Feature, projection: Projection) -> Expr:
        summed = self._summed(feature, projection) + self.builder.coefficient(projection.bias, projection.ratio)
        potential = summed if projection.transfer == X else substitute(projection.transfer, {X: summed})
        return self.builder.coefficient(projection.gain) * potential

    def _channels(self, projection: Projection, source: Source) -> Channels:
        tensor, lag = self.tensors[source.feature], int(source.delayed)
        border = _border_read(projection, self.network.features[source.feature])
        if border is None or border == tensor.border:
            return Channels(tensor, source.start, source.stop, lag, source.fresh)
        if (source, border) not in self.copies:
            name = f"{tensor.name} copy {len(self.copies) + 1}"
            value = select_channels(tensor, source.start, source.stop, lag)
            self.copies[source, border] = self.builder.temporary(name, tensor.grid, value, source.count, border)
        return Channels(self.copies[source, border], 0, source.count)

    def _summed(self, feature: Feature, p: Projection) -> Expr:
        """The window's sum or maximum, on the feature's grid."""
        builder, name, count = self.builder, f"{feature.name}.{p.name}", feature.count
        sources = [self._channels(p, source) for source in p.sources]
        grid, source_grid = self.tensors[feature.name].grid, sources[0].tensor.grid

        def windows(on: Grid, axes: Axes) -> Expr:
            weights = ones(count) if p.pool else builder.weights(p.weights)
            if p.groups > 1:
                return grouped_sum(builder, name, sources, weights, axes, on, p.groups)
            if not p.channelwise:
                return total(dense_windows(builder, name, sources, weights, axes))
            parts = channelwise_windows(builder, name, sources, weights, axes)
            return total(self._pool(f"{name}.{n}", part, on) if p.pool else part for n, part in enumerate(parts))

        if p.uniform is not None and p.pool:
            parts = channelwise_windows(builder, name, sources, ones(count), (SAME, SAME))
            if self.in_passes and source_grid.scale:
                return total(replace(part, axes=(TOTAL, TOTAL), maximum=True) for part in parts)
            return layer_maximum(builder, name, parts)
        if p.uniform is not None:
            sums = sum_columns(builder, name, source_grid, windows(one_row(source_grid), (TOTAL, SAME)), count)
            return substitute(p.uniform, {Var("mean"): inverse_area(source_grid)}) * sums

        down, across = (Axis(offset=p.offset[a], taps=p.window[a], dilation=p.dilation[a]) for a in (0, 1))
        is_staged = grid.scale is not None and p.ratio[0] > _MAX_RATIO
        if p.direction == "backward":
            if p.weights.shape[:2] == (1, 1) and source_grid.scale is None:
                return spread(builder, name, windows(source_grid, (down, across)), grid, count)
            if p.weights.shape[:2] == (1, 1) and is_staged:
                value = windows(source_grid, (down, across))
                return self._resample(name, value, source_grid, grid, count, _stages(p.ratio[0]))
            return windows(grid, (replace(down, ratio=p.ratio[0]), replace(across, ratio=p.ratio[1])))
        if not is_staged:
            return windows(grid, (replace(down, stride=p.ratio[0]), replace(across, stride=p.ratio[1])))
        # The window is computed at a stride that is about its size, and then most of those cells are left out.
        stride, stages = 1, _stages(p.ratio[0])
        while stages and stride < max(down.span, across.span):
            stride *= stages.pop()
        assert source_grid.scale is not None
        finer = builder.grid(grid.layer, source_grid.scale * stride)
        value = windows(finer, (replace(down, stride=stride), replace(across, stride=stride)))
        return self._resample(name, value, finer, grid, count, stages)

    def _resample(self, name: str, value: Expr, grid: Grid, target: Grid, channels: int, stages: list[int]) -> Expr:
        """`value` on `grid`, with its cells repeated or left out to fit `target`, one axis at a time."""
        for factor in stages:
            assert grid.scale is not None and target.scale is not None
            enlarges = target.scale < grid.scale
            axis = Axis(ratio=factor) if enlarges else Axis(stride=factor)
            following = self.builder.grid(target.layer, grid.scale // factor if enlarges else grid.scale * factor)
            title = f"{name} at scale {grid.scale}"
            value = along(self.builder.temporary(title, grid, value, channels), SAME, axis)
            rows = self.builder.temporary(f"{title}.rows", replace(grid, columns=following.columns), value, channels)
            value, grid = along(rows, axis, SAME), following
        return value

    def _pool(self, name: str, window: Window, grid: Grid) -> Expr:
        """The maximum of single taps. Taking each row's first keeps a tie's gradient on the first in scan order."""
        source, (down, across) = window.source, window.axes
        assert source is not None

        def taps(axis: Axis) -> list[Axis]:
            return [axis.single_tap(tap) for tap in range(axis.taps)]

        if down.taps * across.taps <= _MAX_POOLED or window.fresh:
            return maximum_of([replace(window, axes=(v, u)) for v in taps(down) for u in taps(across)])
        rows = maximum_of([replace(window, axes=(SAME, u)) for u in taps(across)])
        narrow = replace(source.grid, columns=grid.columns)
        line = self.builder.temporary(f"{name}.rows", narrow, rows, window.channels, source.border)
        return maximum_of([replace(along(line, v, SAME), span=window.span) for v in taps(down)])


def _stages(ratio: int) -> list[int]:
    """Factors of `ratio`, each as large as a stage allows, or else prime."""
    stages = []
    while ratio > 1:
        factors = (*range(_MAX_STAGE_RATIO, 1, -1), *range(_MAX_STAGE_RATIO + 1, math.isqrt(ratio) + 1), ratio)
        stages.append(next(factor for factor in factors if ratio % factor == 0))
        ratio //= stages[-1]
    return stages
