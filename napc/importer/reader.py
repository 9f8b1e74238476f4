"""Walks an ONNX graph, and turns each node into terms. The onnx package infers the shapes and folds the constants."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, defs, helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from napc.importer import elementwise, movement, normalizations, resize, windows
from napc.importer.images import image_of, scale_of, spread, whole_layer
from napc.importer.model import initializers_of, inputs_of, live_nodes, opset_of, subgraphs
from napc.importer.node import Node, module_of
from napc.importer.tensors import Tensor, nchw, per_channel, reshape
from napc.importer.terms import Constant, Graph, Placeholder, PlaceholderKind, Shape, State, Term, Unsupported, fixed
from napc_runtime import ArgumentError

OPERATORS = elementwise.OPERATORS | movement.OPERATORS | normalizations.OPERATORS | resize.OPERATORS | windows.OPERATORS
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_BUILT_IN = (*_RANDOM, "CastLike", "Identity", "If", "Loop", "Shape", "Size")
_MAX_SHAPE_DATA = 64  # elements of a constant that may decide a shape
_UNKNOWN = object()  # a value behind a refused node
# For operators whose names do not show which PyTorch call wrote them, or that have a simple replacement.
_ALTERNATIVES = {
    **dict.fromkeys(["ArgMax", "ArgMin", "TopK"], "return the scores, and pick among them outside the model"),
    "Einsum": "write a sum over channels as a 1x1 convolution",
    "ScatterND": "in place of assigning to a slice, join the parts with torch.cat",
}


class Refusal(ArgumentError):
    """The model holds nodes that the spec language cannot express. `reasons` has a line for each."""

    def __init__(self, reasons: list[str]) -> None:
        super().__init__("\n  ".join(["napc cannot express this model:", *reasons]))
        self.reasons = reasons


def read_graph(model: ModelProto, shapes: Mapping[str, Shape], state: Mapping[str, str], steps: int | None) -> Graph:
    """`state` maps inputs to the outputs that replace them after each step."""
    reader = _Reader(model, shapes)
    inputs = {}
    for value in inputs_of(model):
        name, element = value.name, value.type.tensor_type.elem_type
        try:
            tensor = reader.placeholder(name, "input", shapes[name], element == TensorProto.BOOL)
        except Unsupported as error:
            raise Refusal([f'input "{name}": {error}']) from None
        inputs[name] = _placeholder_of(tensor)
        reader.values[name] = reader.placeholder(name, "previous", shapes[name]) if name in state else tensor
        reader.types[name] = helper.make_tensor_type_proto(element, shapes[name])
    reader.read(model.graph)

    outputs = {}
    for value in model.graph.output:
        try:
            if (result := reader.values[value.name]) is not _UNKNOWN:
                outputs[value.name] = _stored(result)
        except Unsupported as error:
            reader.reasons.append(f'output "{value.name}": {error}')
    if reader.reasons:
        raise Refusal(reader.reasons)
    if reader.steps and (state or steps):
        raise ArgumentError("the model has a Loop, which sets its states and steps; give neither")
    for before, after in state.items():
        first, new = inputs[before], outputs[after]
        if (first.count, first.scale) != (new.count, new.scale):
            both = f"{list(shapes[before])} and {list(reader.values[after].shape)}"
            raise ArgumentError(f'"{before}" and "{after}" cannot be one state, as their shapes are {both}')
        reader.states.append(State(_placeholder_of(reader.values[before]), new, first))
    return Graph(reader.size, reader.steps or steps or 1, inputs, reader.random, outputs, reader.states)


def _placeholder_of(tensor: Tensor) -> Placeholder:
    assert isinstance(tensor.image.term, Placeholder)
    return tensor.image.term


def _stored(value: Any) -> Term:
    """The term of an output or a state. It may lack those of the four dimensions that are 1 long."""
    if not isinstance(value, Tensor):
        raise Unsupported("it is no array that depends on an input")
    layer = nchw(value.image, value.batch)
    is_squeezed = [d for d in value.dimensions if d] == [d for d in layer.dimensions if d]
    return whole_layer(value.image if is_squeezed and len(value.shape) != 4 else value.as_image)


class _Reader:
    def __init__(self, model: ModelProto, shapes: Mapping[str, Shape]) -> None:
        self.model, self.opset = model, opset_of(model)
        self.batch = next(iter(shapes.values()))[0]
        self.size = max(((s[2], s[3]) for s in shapes.values() if len(s) == 4), key=math.prod, default=(1, 1))
        self.values: dict[str, Any] = {"": None}
        self.types: dict[str, TypeProto] = {}
        self.random: dict[str, Placeholder] = {}
        self.states: list[State] = []
        self.steps = 0  # of its Loop
        self.reasons: list[str] = []

    def placeholder(self, name: str, kind: PlaceholderKind, shape: Shape, boolean: bool = False) -> Tensor:
        if len(shape) not in (2, 4) or shape[0] != self.batch:
            raise Unsupported(f"its shape {list(shape)} is not [batch, channels, rows, columns]")
        scale = scale_of(self.size, (shape[2], shape[3])) if len(shape) == 4 else None
        term = Placeholder(shape[1], scale, name, kind, boolean=boolean)
        return reshape(nchw(image_of(term, self.size), self.batch), shape)

    def read(self, graph: GraphProto) -> None:
        for name, constant in initializers_of(graph).items():
            self._define(name, constant)
        nodes, needed = live_nodes(graph)
        for proto in nodes:
            try:
                results = self._results(proto)
                if extra := needed.intersection(proto.output[len(results) :]):
                    raise Unsupported(f'its further output "{min(extra)}" is used')
            except Unsupported as error:
                self.reasons.append(f"{_title(proto)}: {error}")
                results = [self._stand_in(name) for name in proto.output]
            for name, value in zip(proto.output, results, strict=False):
                if name:
                    self._define(name, value)

    def _define(self, name: str, value: Any) -> None:
        self.values[name] = value
        if isinstance(value, Constant):
            element: int = helper.np_dtype_to_tensor_dtype(value.array.dtype)
            self.types[name] = helper.make_tensor_type_proto(element, value.array.shape)
        elif isinstance(value, Tensor):
            element = self.types.get(name, TypeProto()).tensor_type.elem_type or TensorProto.FLOAT
            self.types[name] = helper.make_tensor_type_proto(element, value.shape)
        elif isinstance(value, list):
            self.types[name] = helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None))

    def _stand_in(self, name: str) -> Any:
        """For a refused node's result, so that the nodes after it are judged too."""
        with suppress(Unsupported):
            return self.placeholder(name, "input", self._shape(name) or ())
        return _UNKNOWN

    def _shape(self, name: str) -> Shape | None:
        kind = self.types.get(name, TypeProto()).tensor_type
        if kind.HasField("shape") and all(d.HasField("dim_value") for d in kind.shape.dim):
            return tuple(d.dim_value for d in kind.shape.dim)
        return None

    def _results(self, proto: NodeProto) -> list[Any]:
        kind, inputs = proto.op_type, [self.values[name] for name in proto.input]
        if proto.domain not in ("", "ai.onnx"):
            raise Unsupported(f'it is a custom operator, of "{proto.domain}"')
        schema = defs.get_schema(kind, self.opset)
        if any(value is _UNKNOWN for value in inputs):
            return self._behind_refusal(proto, schema)
        if kind in ("If", "Loop"):
            node = Node(proto, schema, inputs, [])
            return self._if(node) if kind == "If" else self._loop(node)
        if kind not in (*_RANDOM, "Bernoulli", "Identity", "Multinomial") and not any(map(_depends_on_input, inputs)):
            return self._folded(proto, inputs)
        self._infer(proto, schema)
        node = Node(proto, schema, inputs, [self._shape(name) for name in proto.output])
        if kind in _BUILT_IN:
            return [self._built_in(node)]
        if kind not in OPERATORS:
            raise _no_such_operator(proto)
        if any(shape is not None and 0 in shape for shape in node.inferred):
            raise Unsupported("its result is empty")
        result = OPERATORS[kind](node)
        if isinstance(result, Tensor) and node.inferred[0] not in (None, result.shape):
            raise Unsupported(f"its result is {list(node.shape)}, and napc's would be {list(result.shape)}")
        return result if isinstance(result, list) and kind == "Split" else [result]

    def _behind_refusal(self, proto: NodeProto, schema: defs.OpSchema) -> list[Any]:
        """Only its operator can be judged, and not even that if it may be computing a shape."""
        if all(self._shape(name) is not None for name in proto.input if name) and not subgraphs(proto):
            self._infer(proto, schema)
            if proto.op_type == "Shape":
                node = Node(proto, schema, [], [])
                return [Constant(np.array(self._shape(proto.input[0]), np.int64)[node.get("start") : node.get("end")])]
            if proto.op_type not in OPERATORS and proto.op_type not in _BUILT_IN:
                raise _no_such_operator(proto)
        return [self._stand_in(name) for name in proto.output]

    def _infer(self, proto: NodeProto, schema: defs.OpSchema) -> None:
        names = [name for name in proto.input if name]
        data = {
            name: numpy_helper.from_array(value.array)
            for name in names
            if isinstance(value := self.values[name], Constant) and value.array.size <= _MAX_SHAPE_DATA
        }
        types = {name: self.types[name] for name in names}
        try:
            self.types |= shape_inference.infer_node_outputs(schema, proto, types, data, None, self.model.opset_import)
        except shape_inference.InferenceError as error:
            raise Unsupported(f"its inputs do not fit it at this size ({error})") from None

    def _folded(self, proto: NodeProto, inputs: list[Any]) -> list[Any]:
        feed = {
            name: [item.array for item in value] if isinstance(value, list) else value.array
            for name, value in zip(proto.input, inputs, strict=True)
            if name
        }
        sources = [item for value in inputs for item in (value if isinstance(value, list) else [value]) if item]
        if proto.op_type == "CastLike":
            sources = sources[:1]
        like = next((source for source in sources if source.learned), fixed(0))

        def constant(result: Any) -> Constant:
            array = np.asarray(result)
            return like.with_array(array) if array.dtype.kind == "f" else Constant(array)

        try:
            results = ReferenceEvaluator(proto, opsets={"": self.opset}).run(None, feed)
        except Exception as error:  # whatever NumPy raises
            raise Unsupported(f"it cannot be computed from its constant inputs ({error})") from None
        return [[*map(constant, result)] if isinstance(result, list) else constant(result) for result in results]

    def _built_in(self, node: Node) -> Any:
        first = node.inputs[0] if node.inputs else None
        if node.kind in _RANDOM:
            return self._random(node)
        if node.kind == "Shape":
            return Constant(np.array(node.x.shape[node.get("start") : node.get("end")], np.int64))
        if node.kind == "Size":
            return Constant(np.array(math.prod(node.x.shape), np.int64))
        if node.kind == "Identity":
            # The older exporter stores equal parameters once, and gives the others their names in this way.
            is_alias = isinstance(first, Constant) and first.learned
            return replace(node.inputs[0], origin=node.proto.output[0]) if is_alias else first
        element = self.types[node.proto.input[1]].tensor_type.elem_type
        if isinstance(first, Constant):
            return first.with_array(first.array.astype(helper.tensor_dtype_to_np_dtype(element)))
        return elementwise.cast(node.x, element)

    def _random(self, node: Node) -> Tensor:
        kind: Literal["uniform", "normal"] = "uniform" if "Uniform" in node.kind else "normal"
        drawn = self.placeholder(node.label("dice" if kind == "uniform" else "noise"), kind, node.shape)
        self.random[node.proto.output[0]] = _placeholder_of(drawn)
        shift = node.get("low" if kind == "uniform" else "mean")
        width = node.get("high") - shift if kind == "uniform" else node.get("scale")
        scaled = elementwise.apply("a * b", [drawn, fixed(width)], "noise")
        return elementwise.apply("a + b", [scaled, fixed(shift)], "noise")

    def _if(self, node: Node) -> list[Any]:
        branch = node.get("then_branch" if np.all(node.get("cond")) else "else_branch")
        self.read(branch)
        return [self.values[value.name] for value in branch.output]

    def _loop(self, node: Node) -> list[Any]:
        """Its passes are the steps. What stands before or after it is computed in each step, to the same effect."""
        body, steps, starts = node.get("body"), node.get("M"), node.inputs[2:]
        if self.steps or not steps or not np.all(node.get("cond", True)) or len(body.output) > len(starts) + 1:
            raise Unsupported("napc takes one Loop, with a fixed number of passes, whose results are its last values")
        self.steps = int(np.ravel(steps)[0])
        counter, condition, *carried = (value.name for value in body.input)
        if counter in live_nodes(body)[1]:
            raise Unsupported("it reads the number of its pass; import one step, and name its states")
        self._define(condition, Constant(np.array(True)))
        for name, start in zip(carried, starts, strict=True):
            shape = start.shape if _depends_on_input(start) else start.array.shape
            self._define(name, self.placeholder(name, "previous", shape))
        self.read(body)
        next_condition, *results = (self.values[value.name] for value in body.output)
        if any(value is _UNKNOWN for value in results):
            return [_UNKNOWN] * len(results)
        if not (isinstance(next_condition, Constant) and next_condition.array.all()):
            raise Unsupported("it may stop early")
        for name, start, result in zip(carried, starts, results, strict=True):
            before, new = self.values[name], _stored(result)
            if before.image.extent == result.image.extent == (1, 1):
                new = spread(image_of(new, self.size), None, (1, 1)).term
            if (new.count, new.scale) != (before.image.term.count, before.image.term.scale):
                raise Unsupported(f'its value "{name}" changes its shape or its scale')
            initial = per_channel(start, before.dimensions) if isinstance(start, Constant) else _stored(start)
            if not (isinstance(initial, Constant) or (isinstance(initial, Placeholder) and initial.kind == "input")):
                raise Unsupported(f'its value "{name}" starts from neither a constant nor an input')
            self.states.append(State(_placeholder_of(before), new, initial))
        return results


def _title(proto: NodeProto) -> str:
    """The older exporter names a node after its module. The newer one only numbers it."""
    title, module = f'{proto.op_type} "{proto.name or proto.output[0]}"', module_of(proto)
    return f"{title} in {module}" if module and not proto.name.startswith("/") else title


def _no_such_operator(proto: NodeProto) -> Unsupported:
    cause = "napc has no such operator"
    return Unsupported(f"{cause}; {_ALTERNATIVES[proto.op_type]}" if proto.op_type in _ALTERNATIVES else cause)


def _depends_on_input(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list) and any(map(_depends_on_input, value)))
