"""A network with its weights as an ONNX model: what no step changes, then one `Loop` over the steps."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from napc_runtime import ArgumentError, BackendError

try:
    from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper
except ImportError as error:
    raise BackendError(f'an ONNX model needs the package onnx ({error}); install napc with the extra "onnx"') from None

from napc.export.graph import Graph, Leaf, Stage
from napc.export.onnx_nodes import OPSET, OnnxNodes, Tensor
from napc.spec.algebra import Expr
from napc.spec.network import Network, Pair, Source
from napc_runtime.arguments import MOST_STEPS, unknown, whole_number
from napc_runtime.files import write_file
from napc_runtime.parameters import Parameters


def export_onnx(
    network: Network, parameters: Mapping[str, Any], path: str | PathLike[str], steps: int | None = None, **options: Any
) -> None:
    """Writes `onnx_model(network, parameters, steps, **options)`, whole or not at all."""
    write_file(Path(path), onnx_model(network, parameters, steps, **options).SerializeToString())


def onnx_model(
    network: Network,
    parameters: Mapping[str, Any],
    steps: int | None = None,
    *,
    size: Pair | None = None,
    sequences: Collection[str] = (),
    every_step: bool = False,
) -> ModelProto:
    """The model takes any batch and, unless `size` or the spec fixes it, any image size.

    The inputs named in `sequences` are [N, T, C, H, W], and T is then the number of steps. With `every_step` the
    outputs are so too.
    """
    for name in sequences:
        if name not in network.inputs:
            raise ArgumentError(f"sequences: {unknown('input', name, network.inputs)}")
    for name in network.outputs:
        if name in network.inputs:
            raise ArgumentError(f'"{name}" is both an input and an output, and ONNX has one set of names; rename one')
    if network.tied and size not in (None, network.size):
        raise ArgumentError(f"the network's global layer ties it to {network.size[0]} by {network.size[1]} pixels")
    if steps is not None or not sequences:
        steps = whole_number("steps", network.steps if steps is None else steps, MOST_STEPS)
    if network.tied or not any(feature.scale for feature in network.inputs.values()):
        size = size or network.size
    weights = Parameters([{"name": p.name, "shape": p.shape} for p in network.parameters.values()])
    weights.load(parameters)

    graph = _Builder(network, size, sequences, steps, every_step).build(weights)
    model: ModelProto = helper.make_model_gen_version(
        graph, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="napc", producer_version=version("napc")
    )
    return model


class _Builder:
    def __init__(
        self, network: Network, size: Pair | None, sequences: Collection[str], steps: int | None, every_step: bool
    ) -> None:
        self.network, self.size, self.sequences, self.steps = network, size, sequences, steps
        self.graph, self.onnx = Graph(network, size, sequences), OnnxNodes()
        self.kept = list(network.outputs.values()) if every_step else []  # of every step

    def build(self, weights: Parameters) -> GraphProto:
        network, graph, onnx = self.network, self.graph, self.onnx
        first = {name: self._frame(name, 0) for name in network.inputs}
        onnx.size = None if self.size else self._image_size(first)
        given: dict[Expr, Tensor] = {Leaf(name, Stage.CALL): x for name, x in first.items()}
        given |= {Leaf(name, Stage.PARAMETERS): x for name, x in {**weights, **graph.fixed}.items()}
        constant = onnx.evaluate([*graph.updates.values(), *graph.initial.values()], given)

        batch = onnx.node("Shape", next(iter(first.values())), end=1) if first else [1]
        initial = [
            onnx.node("Expand", constant[start], onnx.node("Concat", batch, [1], self._cells(name), axis=0))
            for name, start in graph.initial.items()
        ]
        steps = self.steps or onnx.node("Gather", onnx.node("Shape", min(self.sequences)), 1)
        last = {name: f"{name}/last" for name in graph.updates}
        histories = [f"history/{n}" for n in range(len(self.kept))]
        body = self._step(constant)
        onnx.nodes.append(
            helper.make_node("Loop", [onnx.name(steps), "", *initial], [*last.values(), *histories], body=body)
        )

        results = [onnx.node("Transpose", history, perm=(1, 0, 2, 3, 4)) for history in histories]
        results = results or [onnx.channels(last[s.feature], s.start, s.stop) for s in network.outputs.values()]
        for name, result in zip(network.outputs, results, strict=True):
            onnx.nodes.append(helper.make_node("Identity", [result], [name]))
        inputs = [
            self._declared(name, self._whole(f.name), name in self.sequences) for name, f in network.inputs.items()
        ]
        outputs = [self._declared(name, source, bool(self.kept)) for name, source in network.outputs.items()]
        return helper.make_graph(onnx.nodes, network.name, inputs, outputs, onnx.constants)

    def _step(self, constant: Mapping[Expr, Tensor]) -> GraphProto:
        """The loop's body: from the carried features to their next activities and to the outputs that are kept."""
        graph, onnx = self.graph, self.onnx
        outside, onnx.nodes = onnx.nodes, []
        before = {name: f"{name}/before" for name in graph.updates}
        changing = before | {name: self._frame(name, "loop/step") for name in self.sequences}
        values = onnx.evaluate(
            graph.updates.values(), {**constant, **{Leaf(n, Stage.STEP): x for n, x in changing.items()}}
        )
        after = {name: values[update] for name, update in graph.updates.items()}

        results = [(after[name], self._whole(name)) for name in after]
        results += [(onnx.channels(after[s.feature], s.start, s.stop), s) for s in self.kept]
        own, outputs = {node.output[0] for node in onnx.nodes}, []
        for n, (result, source) in enumerate(results):
            if result not in own:  # each output has to come from a node of its own in the body
                onnx.nodes.append(helper.make_node("Identity", [result], [result := f"loop/result{n}"]))
            own.discard(result)
            outputs.append(self._declared(result, source))
        going = [
            helper.make_tensor_value_info(x, TensorProto.BOOL, [])
            for x in ("loop/on", onnx.node("Identity", "loop/on"))
        ]
        inputs = [self._declared(x, self._whole(name)) for name, x in before.items()]
        step = helper.make_tensor_value_info("loop/step", TensorProto.INT64, [])
        body, onnx.nodes = onnx.nodes, outside
        return helper.make_graph(body, "step", [step, going[0], *inputs], [going[1], *outputs])

    def _frame(self, name: str, step: Tensor) -> str:
        return self.onnx.node("Gather", name, step, axis=1) if name in self.sequences else name

    def _image_size(self, first: Mapping[str, str]) -> str:
        """The finest input's shape times its scale."""
        scale, name = min((feature.scale, name) for name, feature in self.network.inputs.items() if feature.scale)
        return self.onnx.node("Mul", self.onnx.node("Shape", first[name], start=2), scale)

    def _cells(self, feature: str) -> Tensor:
        scale = self.network.features[feature].scale
        return self.onnx.cells(scale) if scale and not self.size else self.graph.shapes[feature]

    def _whole(self, feature: str) -> Source:
        return Source(feature, 0, self.network.features[feature].count)

    def _declared(self, name: str, source: Source, is_sequence: bool = False) -> ValueInfoProto:
        scale = self.network.features[source.feature].scale
        named = [side + f"_over_{scale}" * (scale != 1) for side in ("height", "width")]
        cells = self.graph.shapes.get(source.feature) or named
        shape = ["batch", *[self.steps or "steps"] * is_sequence, source.stop - source.start, *cells]
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
