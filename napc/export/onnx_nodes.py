"""The operations of a graph as ONNX nodes. Those on weights alone are done here, in NumPy."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from napc.export.graph import Op, Pass
from napc.spec.algebra import PRIMITIVES, Call, Const, Expr, walk
from napc.spec.network import Border, Pair

OPSET = 19  # the first whose Pad can wrap
Array = NDArray[Any]
Tensor = Any  # the name of an ONNX value, or a constant: a number, a list or an array

_ELEMENTWISE = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "neg", "pow", "floor", "abs", "max", "min")},
    **{"exp": "Exp", "ln": "Log", "root": "Sqrt", "tanh": "Tanh", "logistic": "Sigmoid", "log1pexp": "Softplus"},
}
_COMPARISONS = {"if_less": "Less", "if_equal": "Equal"}
_END = np.iinfo(np.int64).max


class OnnxNodes:
    """Collects nodes over [N, C, H, W] images, each distinct one once. No name that it makes is an identifier."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.size: Tensor = None  # [height, width] in pixels, where the call brings it
        self._names: dict[Hashable, str] = {}

    def node(self, kind: str, *inputs: Tensor, **attributes: Any) -> str:
        names = [self.name(tensor) for tensor in inputs]
        if (key := (kind, *names, repr(attributes))) not in self._names:
            self._names[key] = f"{kind}/{len(self._names)}"
            self.nodes.append(helper.make_node(kind, names, [self._names[key]], **attributes))
        return self._names[key]

    def name(self, tensor: Tensor) -> str:
        if isinstance(tensor, str):
            return tensor
        array = np.asarray(tensor)
        array = array.astype({"f": np.float32, "i": np.int64, "b": np.bool_}[array.dtype.kind])
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._names:
            self._names[key] = f"constant/{len(self._names)}"
            self.constants.append(numpy_helper.from_array(array, self._names[key]))
        return self._names[key]

    def evaluate(self, roots: Iterable[Expr], known: Mapping[Expr, Tensor]) -> dict[Expr, Tensor]:
        """The `known` values, with those of every node that they suffice for."""
        values = dict(known)
        for node in walk(*roots):
            if node in values or not all(operand in values for operand in node.operands):
                continue
            operands = [values[operand] for operand in node.operands]
            match node:
                case Const(number):
                    values[node] = number
                case Call(name):
                    values[node] = self.primitive(name, *operands)
                case Op(name, _, settings):
                    values[node] = getattr(self, name)(*operands, *settings)
        return values

    def primitive(self, name: str, *operands: Tensor) -> Tensor:
        if not any(isinstance(operand, str) for operand in operands):
            return PRIMITIVES[name](*operands)
        if name in _COMPARISONS:
            return self.node("Where", self.node(_COMPARISONS[name], *operands[:2]), *operands[2:])
        return self.node(_ELEMENTWISE[name], *operands)

    def at_least(self, x: Tensor, floor: float) -> Tensor:
        return self.primitive("max", x, floor) if floor else self.node("Relu", x)

    def at_most(self, x: Tensor, ceiling: float) -> Tensor:
        return self.primitive("min", x, ceiling)

    def softplus(self, x: Tensor, beta: float) -> Tensor:
        return self.primitive("div", self.primitive("log1pexp", self.primitive("mul", x, beta)), beta)

    # Weights

    def reshape(self, weights: Array, shape: tuple[int, ...]) -> Array:
        return weights.reshape(shape)

    def tie(self, parameter: Array, positions: Array) -> Array:
        return np.append(parameter, 0).take(positions)  # -1 finds the zero

    def cut(self, weights: Array, axis: int, start: int, stop: int) -> Array:
        return weights.take(range(start, stop), axis)

    def join(self, *parts_then_axis: Any) -> Array:
        return np.concatenate(parts_then_axis[:-1], parts_then_axis[-1])

    def merge_phases(self, weights: Array) -> Array:
        return np.moveaxis(weights, 2, 0).reshape(-1, *weights.shape[3:])

    def image(self, weights: Array) -> Array:
        return weights

    kernel, matrix = image, merge_phases

    # Activities

    def channels(self, x: Tensor, start: int, stop: int) -> str:
        return self.node("Slice", x, [start], [stop], [1])

    def channel_max(self, x: Tensor) -> str:
        return self.node("Expand", self.node("ReduceMax", x, [1]), self.node("Shape", x))

    def channel_sum(self, x: Tensor) -> str:
        return self.node("Expand", self.node("ReduceSum", x, [1]), self.node("Shape", x))

    def stack_channels(self, *parts: Tensor) -> str:
        return self.node("Concat", *parts, axis=1)

    def convolve(self, x: Tensor, kernel: Array, stride: Pair, zeros: Pair, groups: int) -> str:
        return self.node("Conv", x, kernel, strides=stride, pads=zeros * 2, group=groups)

    def stencil(self, x: Tensor, kernel: Array, passes: tuple[Pass, ...], stride: Pair) -> str:
        return self.convolve(x, kernel, stride, (0, 0), len(kernel))

    def dense(self, x: Tensor, kernel: Array) -> str:
        product = self.node("MatMul", self.node("Flatten", x), kernel.reshape(len(kernel), -1).T)
        return self.node("Unsqueeze", product, [2, 3])

    def pool(self, x: Tensor, window: Pair) -> str:
        return self.node("AveragePool", x, kernel_shape=window, strides=window)

    def pool_max(self, x: Tensor, window: Pair, stride: Pair) -> str:
        return self.node("MaxPool", x, kernel_shape=window, strides=stride)

    def repeat(self, x: Tensor, ratio: Pair) -> str:
        blocks = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.node("Resize", x, "", [1.0, 1.0, *ratio], **blocks)

    def shuffle(self, x: Tensor, ratio: Pair) -> str:
        if ratio[0] == ratio[1]:
            return self.node("DepthToSpace", x, blocksize=ratio[0], mode="CRD")
        return self.node("Reshape", x, [0, -1, *ratio])  # only a global source has two ratios

    def frame(self, x: Tensor, margins: tuple[Pair, ...], border: Border) -> Tensor:
        before, after = np.maximum(margins, 0).T.tolist()
        if border == "symmetric" and max(before + after) == 1:
            border = "edge"
        if border in ("reflect", "symmetric", "fade"):  # Pad has only the first, and only for narrow margins
            for axis in (3, 2):
                x = self._copy_border(x, axis, before[axis - 2], after[axis - 2], border)
        elif any(before + after):
            pads = [0, 0, *before, 0, 0, *after]
            x = self.node("Pad", x, pads, mode=border) if isinstance(border, str) else self.node("Pad", x, pads, border)
        if np.min(margins) < 0:
            starts, ends = [max(-first, 0) for first, _ in margins], [min(last, 0) or _END for _, last in margins]
            x = self.node("Slice", x, starts, ends, [2, 3])
        return x

    def _copy_border(self, x: Tensor, axis: int, before: int, after: int, border: Border) -> Tensor:
        """Gathers the two strips alone, as ONNX Runtime gathers a cell at a time but joins whole rows."""

        def strip(distances: Array, is_after: bool) -> list[str]:
            if not len(distances):
                return []
            if border == "fade":
                factors = 0.5 ** distances.reshape(-1, *[1] * (3 - axis))
                return [self.node("Mul", self.node("Gather", x, [-int(is_after)], axis=axis), factors)]
            # A mirror lies on the end cell, or for `symmetric` half a cell beyond it.
            extent, gap = self.node("Shape", x, start=axis, end=axis + 1), int(border == "symmetric")
            period = self.node("Max", self.node("Mul", self.node("Add", extent, gap - 1), 2), 1)
            phase = self.node("Mod", distances - gap, period)
            cells = self.node("Min", phase, self.node("Sub", self.node("Sub", period, gap), phase))
            return [self.node("Gather", x, self.node("Sub", -1, cells) if is_after else cells, axis=axis)]

        parts = [*strip(np.arange(before, 0, -1), False), x, *strip(np.arange(1, after + 1), True)]
        return self.node("Concat", *parts, axis=axis) if parts[1:] else x

    # What depends on the size of the call

    def cells(self, scale: int) -> str:
        """[rows, columns] of a layer."""
        return self.node("Div", self.node("Add", self.size, scale - 1), scale)

    def spread(self, x: Tensor, scale: int) -> str:
        return self.node("Expand", x, self.cells(scale))

    def crop(self, x: Tensor, scale: int) -> str:
        return self.node("Slice", x, [0, 0], self.cells(scale), [2, 3])

    def mean(self, x: Tensor) -> str:
        return self.node("GlobalAveragePool", x)

    def share(self, x: Tensor) -> str:
        """One over the number of cells."""
        count = self.node("ReduceProd", self.node("Shape", x, start=2))
        return self.node("Reciprocal", self.node("Cast", count, to=TensorProto.FLOAT))
