"""One step of a network as ONNX nodes: equations 4.1 and 4.2, feature by feature. Optimising is left to the runtime."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import groupby

import numpy as np
from onnx import TensorProto

from napc.export.onnx_nodes import Array, Margins, OnnxNodes, Tensor
from napc.reference import array_of
from napc.spec.algebra import Const, Expr, Var, X, walk
from napc.spec.network import Border, Feature, Network, Projection, Source, Value, layer_shape
from napc.spec.stencils import bilinear
from napc_runtime import ArgumentError


class Step:
    """`now` and `before` hold the features' activities. `size` is a pair if it is fixed, else a tensor of two."""

    def __init__(
        self, network: Network, weights: Mapping[str, Array], onnx: OnnxNodes, batch: Tensor, size: Tensor
    ) -> None:
        self.network, self.weights, self.onnx, self.batch, self.size = network, weights, onnx, batch, size
        self.now: dict[str, Tensor] = {}
        self.before: dict[str, Tensor] = {}

    def cells(self, feature: Feature) -> Tensor:
        """Its rows and columns: a pair, where they are known."""
        if feature.scale is None or isinstance(self.size, tuple):
            return layer_shape(self.size, feature.scale)
        if feature.scale == 1:  # ONNX Runtime warns when it removes a division by 1 that a loop reads
            return self.size
        return self.onnx.node("Div", self.onnx.node("Add", self.size, feature.scale - 1), feature.scale)

    def shape(self, feature: Feature) -> str:
        return self.onnx.node("Concat", self.batch, [feature.count], self.cells(feature), axis=0)

    def filled(self, x: Tensor, feature: Feature) -> str:
        return self.onnx.node("Expand", x, self.shape(feature))

    def channels(self, x: Tensor, source: Source) -> Tensor:
        if source.count == self.network.features[source.feature].count:
            return x
        return self.onnx.node("Slice", x, [source.start], [source.stop], [1])

    def per_channel(self, value: Value) -> Tensor:
        number = _number(value)
        return self._each_channel(value) if number is None else number

    def _each_channel(self, value: Value) -> Tensor:
        return self._tensor(value, array_of(value, self.weights).reshape(1, -1, 1, 1))

    def update(self, feature: Feature) -> None:
        if feature.update != "parallel":
            raise ArgumentError(
                f"{feature.name} has `update: {feature.update}`, in which each cell waits for the one before, and "
                "whole-array operations cannot express that; use `update: parallel`, or napc's own kernels"
            )
        onnx = self.onnx
        onnx.scope = f"/{feature.name.partition('.')[2]}"
        # Never a single number, since a transfer may reduce one over the channels.
        own = {name: self._each_channel(value) for name, value in feature.parameters.items()}
        used = [p for p in feature.projections if Var(p.name) in walk(feature.combine)]
        total = onnx.evaluate(feature.combine, own | {p.name: self._potential(feature, p) for p in used})
        if _number(feature.bias) != 0:
            total = onnx.node("Add", total, self.per_channel(feature.bias))
        if not any(_reads_x(p.transfer) for p in used):
            total = self.filled(total, feature)
        if feature.normalize:
            total = onnx.normalize(total, feature.count, feature.normalize)
        activity = onnx.evaluate(feature.transfer, own | {"x": total})
        if not _reads_x(feature.transfer):
            activity = self.filled(activity, feature)
        if feature.where:
            is_active = onnx.node("Cast", self._read(feature.where), to=TensorProto.BOOL)
            activity = onnx.node("Where", is_active, activity, 0.0)
        self.now[feature.name] = activity

    def _read(self, *sources: Source) -> Tensor:
        """Their channels, joined."""
        return self.onnx.join([self.channels((self.before if s.delayed else self.now)[s.feature], s) for s in sources])

    def _tensor(self, value: Value, array: Array) -> Tensor:
        return self.onnx.parameter(value.parameter.name, array) if value.parameter else array

    def _potential(self, feature: Feature, p: Projection) -> Tensor:
        potential = self.onnx.evaluate(p.transfer, {"x": self._sum(feature, p)})
        return potential if _number(p.gain) == 1 else self.onnx.node("Mul", potential, self.per_channel(p.gain))

    def _sum(self, feature: Feature, p: Projection) -> Tensor:
        """The window's sum or maximum, with the bias."""
        if _is_bilinear(p):
            x = self._read(*p.sources)
            return self._cropped(self.onnx.node("Resize", x, "", [1.0, 1.0, *p.ratio], mode="linear"), feature)
        onnx, weights, bias = self.onnx, array_of(p.weights, self.weights), array_of(p.bias, self.weights)
        phases = np.broadcast_shapes(weights.shape[:2], bias.shape[:2])
        # Each channel's phases lie side by side, as DepthToSpace takes them.
        kernel = np.moveaxis(np.broadcast_to(weights, (*phases, *weights.shape[2:])), 2, 0)
        kernel = kernel.reshape(-1, *weights.shape[3:])
        offsets = np.moveaxis(np.broadcast_to(bias, (*phases, feature.count)), 2, 0).ravel()
        biases = [] if _number(p.bias) == 0 else [self._tensor(p.bias, offsets)]
        groups = feature.count if p.channelwise else p.groups
        margins = self._margins(feature, p)
        is_copy = _number(p.weights) == 1 and p.channelwise and phases == (1, 1) and not biases

        if p.uniform is not None or p.pool:
            if p.uniform is not None:
                x = self._whole_layer(p, p.uniform)
            else:
                window = {"kernel_shape": p.window, "strides": p.stride, "dilations": p.dilation}
                x = onnx.maximum("MaxPool", self._padded(p, margins), **window)
            if not is_copy:
                x = onnx.node("Conv", x, kernel[..., :1, :1], *biases, group=groups)
        elif is_copy and p.window == p.stride == (1, 1):
            x = self._padded(p, margins)
        else:
            x = self._convolved(p, margins, kernel, biases, groups)
        return self._enlarged(feature, p, x, phases) if p.direction == "backward" else x

    def _convolved(self, p: Projection, margins: Margins, kernel: Array, biases: list[Tensor], groups: int) -> Tensor:
        """Sources with different borders each have a convolution of their own, unless there are groups."""
        conv = partial(self.onnx.node, "Conv", strides=p.stride, dilations=p.dilation, group=groups)
        runs = self._by_border(p)
        if groups > 1 and len(runs) > 1:
            return conv(self._padded(p, margins), self._tensor(p.weights, kernel), *biases)
        total, start = None, 0
        for border, sources in runs:
            stop = start + sum(source.count for source in sources)
            x, pads = self._read(*sources), [0] * 4
            if border == 0 and np.min(margins) >= 0:
                pads = np.transpose(margins).ravel().tolist()
            else:
                x = self.onnx.pad(x, margins, border)
            x = conv(x, self._tensor(p.weights, kernel[:, start:stop]), *biases, pads=pads)
            total = x if total is None else self.onnx.node("Add", total, x)
            start, biases = stop, []
        return total

    def _by_border(self, p: Projection) -> list[tuple[Border, list[Source]]]:
        runs = groupby(p.sources, lambda source: p.border_of(self.network.features[source.feature]))
        return [(border, list(sources)) for border, sources in runs]

    def _padded(self, p: Projection, margins: Margins) -> Tensor:
        parts = [(self._read(*sources), border) for border, sources in self._by_border(p)]
        return self.onnx.join([self.onnx.pad(x, margins, border) for x, border in parts])

    def _margins(self, feature: Feature, p: Projection) -> Margins:
        source = self.network.features[p.sources[0].feature]
        ends = [p.offset[a] + p.dilation[a] * (p.window[a] - 1) for a in (0, 1)]  # if the last window starts at the end
        if p.direction == "forward" and isinstance(self.size, tuple):
            positions, cells = self.cells(feature), self.cells(source)
            ends = [ends[a] + (positions[a] - 1) * p.stride[a] - (cells[a] - 1) for a in (0, 1)]
        return (-p.offset[0], ends[0]), (-p.offset[1], ends[1])

    def _whole_layer(self, p: Projection, weight: Expr) -> str:
        """The weight is an expression in `mean`."""
        onnx, x = self.onnx, self._read(*p.sources)
        if p.pool:
            return onnx.reduce("ReduceMax", x, [2, 3])
        if isinstance(weight, Const):
            return onnx.node("Mul", onnx.reduce("ReduceSum", x, [2, 3]), weight.value)
        mean = onnx.node("GlobalAveragePool", x)
        if isinstance(weight, Var):
            return mean
        cells = onnx.node("Cast", onnx.node("ReduceProd", onnx.node("Shape", x, start=2)), to=TensorProto.FLOAT)
        each = onnx.evaluate(weight, {"mean": onnx.node("Reciprocal", cells)})
        return onnx.node("Mul", mean, onnx.node("Mul", each, cells))

    def _enlarged(self, feature: Feature, p: Projection, x: Tensor, phases: tuple[int, ...]) -> str:
        """Takes a backward projection's sums from the source's cells to the target's."""
        onnx = self.onnx
        if self.network.features[p.sources[0].feature].scale is None:
            return self.filled(onnx.node("Reshape", x, [0, feature.count, *phases]), feature)
        if phases == (1, 1):
            x = onnx.node(
                "Resize", x, "", [1.0, 1.0, *p.ratio], coordinate_transformation_mode="asymmetric", nearest_mode="floor"
            )
        else:
            x = onnx.node("DepthToSpace", x, blocksize=p.ratio[0], mode="CRD")
        return self._cropped(x, feature)

    def _cropped(self, x: Tensor, feature: Feature) -> str:
        return self.onnx.node("Slice", x, [0, 0], self.cells(feature), [2, 3])


def _is_bilinear(p: Projection) -> bool:
    if p.weights.fixed is None or p.weights.shape[:2] != p.ratio or p.ratio[0] != p.ratio[1] or _number(p.bias) != 0:
        return False
    window = p.channelwise and (p.window, p.offset, p.dilation, p.border) == ((3, 3), (-1, -1), (1, 1), "edge")
    return window and bool((p.weights.fixed == bilinear(p.ratio[0])).all())


def _number(value: Value) -> float | None:
    """The one fixed number that it holds, if it does."""
    if value.fixed is None or (value.fixed != value.fixed.flat[0]).any():
        return None
    return float(value.fixed.flat[0])


def _reads_x(expr: Expr) -> bool:
    return X in walk(expr)
