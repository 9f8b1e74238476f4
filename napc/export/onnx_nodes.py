"""Collects the nodes of an ONNX model, and spells out the operations that take several."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from napc.spec.algebra import Expr, evaluate
from napc.spec.network import Border, Normalize, Pair
from napc.spec.primitives import ACROSS_CHANNELS, PRIMITIVES

OPSET = 19  # the first whose Pad can wrap
Array = NDArray[Any]
Tensor = Any  # the name of an ONNX value, or a constant: a number, a list or an array
Margins = tuple[Pair, ...]  # for rows and columns, how far to pass the two ends; negative to stop short

_COMPARISONS = {"if_less": "Less", "if_equal": "Equal"}
_END = np.iinfo(np.int64).max


class OnnxNodes:
    """A node stands inside the loop if one of its inputs does. No name that this makes is an identifier."""

    def __init__(self) -> None:
        self.outside: list[NodeProto] = []
        self.inside: list[NodeProto] = []
        self.in_loop: set[str] = set()  # the values there
        self.initializers: list[TensorProto] = []
        self.scope = ""  # the feature that new nodes are named after
        self._stored: dict[Hashable, str] = {}

    def node(self, kind: str, *inputs: Tensor, in_loop: bool = False, **attributes: Any) -> str:
        names = [self.name(tensor) for tensor in inputs]
        output = f"{self.scope}/{kind}_{len(self.outside) + len(self.inside)}"
        if in_loop or self.in_loop.intersection(names):
            self.in_loop.add(output)
        nodes = self.inside if output in self.in_loop else self.outside
        nodes.append(helper.make_node(kind, names, [output], output, **attributes))
        return output

    def name(self, tensor: Tensor) -> str:
        if isinstance(tensor, str):
            return tensor
        array = np.asarray(tensor)
        array = array.astype({"f": np.float32, "i": np.int64, "b": np.bool_}[array.dtype.kind])
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._stored:
            self._stored[key] = self.node("Constant", value=numpy_helper.from_array(array))
        return self._stored[key]

    def parameter(self, name: str, array: Array) -> str:
        """An initializer. Another arrangement of the same parameter is numbered."""
        if (key := (name, array.shape, array.tobytes())) not in self._stored:
            is_taken = any(tensor.name == name for tensor in self.initializers)
            self._stored[key] = f"{len(self.initializers)}.{name}" if is_taken else name
            self.initializers.append(numpy_helper.from_array(array.astype(np.float32), self._stored[key]))
        return self._stored[key]

    def evaluate(self, root: Expr, variables: Mapping[str, Tensor]) -> Tensor:
        return evaluate(root, variables, {op: partial(self.primitive, op) for op in PRIMITIVES})

    def primitive(self, op: str, *operands: Tensor) -> str:
        if op in _COMPARISONS:
            return self.node("Where", self.node(_COMPARISONS[op], *operands[:2]), *operands[2:])
        kind = str(PRIMITIVES[op].onnx)
        if op in ACROSS_CHANNELS:
            return self.node("Expand", self.reduce(kind, operands[0], [1]), self.node("Shape", operands[0]))
        if op == "max" and isinstance(operands[0], float) and operands[0] == 0:
            return self.node("Relu", operands[1])
        return self.node(kind, *operands)

    def reduce(self, kind: str, x: Tensor, axes: list[int]) -> str:
        return self.maximum(kind, x, axes) if kind == "ReduceMax" else self.node(kind, x, axes)

    def maximum(self, kind: str, x: Tensor, *inputs: Tensor, **attributes: Any) -> str:
        """MaxPool or ReduceMax. ONNX Runtime's may drop a NaN, which this puts back."""
        is_nan = self.node("Cast", self.node("IsNaN", x), to=TensorProto.FLOAT)
        has_nan = self.node("Cast", self.node(kind, is_nan, *inputs, **attributes), to=TensorProto.BOOL)
        return self.node("Where", has_nan, np.nan, self.node(kind, x, *inputs, **attributes))

    def join(self, parts: list[Tensor], axis: int = 1) -> Tensor:
        return self.node("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    def normalize(self, x: Tensor, count: int, how: Normalize) -> str:
        if how.over == "cells":
            groups, ones = self.node("Reshape", x, [0, how.groups, -1]), np.ones(how.groups)
            result = self.node("InstanceNormalization", groups, ones, np.zeros(how.groups), epsilon=how.epsilon)
        else:
            width, swap = count // how.groups, (0, 1, 3, 2)
            groups = self.node("Transpose", self.node("Reshape", x, [0, how.groups, width, -1]), perm=swap)
            result = self.node("LayerNormalization", groups, np.ones(width), epsilon=how.epsilon)
            result = self.node("Transpose", result, perm=swap)
        return self.node("Reshape", result, self.node("Shape", x))

    def pad(self, x: Tensor, margins: Margins, border: Border) -> Tensor:
        before, after = np.maximum(margins, 0).T.tolist()
        if any(before) or any(after):
            x = self._grown(x, before, after, border)
        if np.min(margins) < 0:
            starts, ends = [max(-first, 0) for first, _ in margins], [min(last, 0) or _END for _, last in margins]
            x = self.node("Slice", x, starts, ends, [2, 3])
        return x

    def _grown(self, x: Tensor, before: list[int], after: list[int], border: Border) -> Tensor:
        pads = [0, 0, *before, 0, 0, *after]
        if border in ("reflect", "symmetric"):  # Pad has only the first, and only for narrow margins
            for axis in (3, 2):
                x = self._mirrored(x, axis, before[axis - 2], after[axis - 2], border == "symmetric")
        elif border == "fade":
            inner, x = x, self.node("Pad", x, pads, mode="edge")
            for axis in (3, 2):
                x = self.node("Mul", x, self._fading(inner, axis, before[axis - 2], after[axis - 2]))
        elif isinstance(border, str):
            x = self.node("Pad", x, pads, mode=border)
        else:
            x = self.node("Pad", x, pads, border)
        return x

    def _fading(self, x: Tensor, axis: int, before: int, after: int) -> str:
        one = numpy_helper.from_array(np.ones(1, np.float32))
        ones = self.node("ConstantOfShape", self.node("Shape", x, start=axis, end=axis + 1), value=one)
        factors = self.node("Concat", 0.5 ** np.arange(before, 0, -1), ones, 0.5 ** np.arange(1, after + 1), axis=0)
        return factors if axis == 3 else self.node("Unsqueeze", factors, [1])

    def _mirrored(self, x: Tensor, axis: int, before: int, after: int, repeats_end: bool) -> Tensor:
        """Gathers the two strips alone, as ONNX Runtime gathers a cell at a time but joins whole rows."""
        # The mirror lies on the end cell, or half a cell beyond it.
        extent, gap = self.node("Shape", x, start=axis, end=axis + 1), int(repeats_end)
        period = self.node("Max", self.node("Mul", self.node("Add", extent, gap - 1), 2), 1)

        def depths(distances: Array) -> str:
            phase = self.node("Mod", distances - gap, period)
            return self.node("Min", phase, self.node("Sub", self.node("Sub", period, gap), phase))

        parts = [x]
        if before:
            parts.insert(0, self.node("Gather", x, depths(np.arange(before, 0, -1)), axis=axis))
        if after:
            parts.append(self.node("Gather", x, self.node("Sub", -1, depths(np.arange(1, after + 1))), axis=axis))
        return self.join(parts, axis)
