"""A network with its weights as an ONNX model: what no step changes, then one `Loop` over the steps."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from napc_runtime import ArgumentError, BackendError

try:
    from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, load
except ImportError as error:
    raise BackendError(f"an ONNX model needs the package onnx ({error}); pip install 'napc[onnx]'") from None

from napc.export.onnx_nodes import OPSET, OnnxNodes, Tensor
from napc.export.onnx_step import Step
from napc.spec.network import Feature, Network, Pair, Source
from napc_runtime.arguments import MAX_STEPS, unknown, whole_number
from napc_runtime.files import check_replaceable, write_file
from napc_runtime.parameters import Parameters

_COUNTER = "loop/step"


def export_onnx(
    network: Network,
    parameters: Mapping[str, Any],
    path: str | PathLike[str],
    steps: int | None = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Writes `onnx_model(network, parameters, steps, **options)`. Another program's file takes `overwrite`."""
    check_replaceable(Path(path), written_by_napc, overwrite)
    write_file(Path(path), onnx_model(network, parameters, steps, **options).SerializeToString())


def written_by_napc(path: Path) -> bool:
    return bool(load(path, format="protobuf", load_external_data=False).producer_name == "napc")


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
    outputs are so too. A random feature is drawn by ONNX's operators, unless it is named there and so becomes an input.
    """
    known = network.inputs | network.random_inputs
    for name in sequences:
        if name not in known:
            raise ArgumentError(f"sequences: {unknown('input', name, known)}")
    inputs = {name: feature for name, feature in known.items() if name in sequences or not feature.random}
    for name in network.outputs:
        if name in inputs:
            raise ArgumentError(f'"{name}" is both an input and an output, and ONNX has one set of names; rename one')
    if network.tied and size not in (None, network.size):
        raise ArgumentError(f"the network's global layer ties it to {network.size[0]} by {network.size[1]} pixels")
    if steps is not None or not sequences:
        steps = whole_number("steps", network.steps if steps is None else steps, MAX_STEPS)
    if network.tied or network.finest_input is None:
        size = size or network.size
    weights = Parameters([{"name": p.name, "shape": p.shape} for p in network.parameters.values()], network.migrate)
    weights.load(parameters)

    graph = _Builder(network, weights, inputs, size, sequences, steps).build(every_step)
    model: ModelProto = helper.make_model_gen_version(
        graph, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="napc", producer_version=version("napc")
    )
    return model


class _Builder:
    def __init__(
        self,
        network: Network,
        weights: Parameters,
        inputs: Mapping[str, Feature],
        size: Pair | None,
        sequences: Collection[str],
        steps: int | None,
    ) -> None:
        self.network, self.inputs, self.sequences, self.steps = network, inputs, sequences, steps
        onnx = self.onnx = OnnxNodes()
        finest, scale = network.finest_input or (next(iter(inputs)), 1)
        pixels: Tensor = (size[0], size[1]) if size else onnx.node("Shape", finest, start=-2)
        if not size and scale > 1:
            pixels = onnx.node("Mul", pixels, scale)
        self.step = Step(network, weights, onnx, onnx.node("Shape", finest, end=1), pixels)
        self.length: Tensor = [steps] if steps else onnx.node("Shape", min(sequences), start=1, end=2)
        self.given = {name: name if name == finest and len(inputs) == 1 else self._checked(name) for name in inputs}

    def _checked(self, name: str) -> str:
        """The input, behind a node that fails unless its shape fits the others'. ONNX would broadcast or crop it."""
        onnx, feature = self.onnx, self.inputs[name]
        onnx.scope = f"/{name} must fit the other inputs"
        parts = [self.step.batch, self.length] if name in self.sequences else [self.step.batch]
        shape = onnx.node("Concat", *parts, [feature.count], self.step.cells(feature), axis=0)
        invalid_unless_equal = onnx.node("Where", onnx.node("Equal", onnx.node("Shape", name), shape), shape, -2)
        checked = onnx.node("Reshape", name, invalid_unless_equal)
        onnx.scope = ""
        return checked

    def build(self, every_step: bool) -> GraphProto:
        network, onnx, step = self.network, self.onnx, self.step
        features, outputs = network.features, network.outputs
        clamped = [feature for feature in features.values() if feature.input]
        time_invariant = {
            f.name: self.given[f.input] for f in clamped if f.input in self.given and f.input not in self.sequences
        }
        sources = (source for feature in features.values() for source in feature.sources)
        delayed = [source.feature for source in sources if source.delayed and source.feature not in time_invariant]
        loops = bool(delayed or self.sequences or every_step)
        carried = list(dict.fromkeys([*delayed, *(source.feature for source in outputs.values())])) if loops else []

        step.before = {name: f"{name}/before" for name in carried}
        onnx.in_loop = {_COUNTER, *step.before.values()}
        starts = [self._initial(features[name]) for name in carried]
        previous = [self._declared(step.before[name], features[name]) for name in carried]
        step.before |= time_invariant
        step.now = {feature.name: self._frame(feature, _COUNTER if loops else 0) for feature in clamped}
        for name in network.order:
            step.update(features[name])
        onnx.scope = ""

        last = step.now
        if loops:
            last = {name: f"{name}/last" for name in carried}
            histories = {f"{name}/history": source for name, source in outputs.items() if every_step}
            body = self._body(previous, [Source(name, 0, features[name].count) for name in carried], histories)
            passes = onnx.name(self.steps or onnx.node("Squeeze", self.length))
            onnx.outside.append(
                helper.make_node("Loop", [passes, "", *starts], [*last.values(), *histories], body=body)
            )
        for name, source in outputs.items():
            if every_step:
                result = onnx.node("Transpose", f"{name}/history", perm=(1, 0, 2, 3, 4))
            else:
                result = step.channels(last[source.feature], source)
            onnx.outside.append(helper.make_node("Identity", [result], [name]))
        return helper.make_graph(
            onnx.outside,
            network.name,
            [
                self._declared(name, feature, is_sequence=name in self.sequences)
                for name, feature in self.inputs.items()
            ],
            [self._declared(name, features[s.feature], s.count, every_step) for name, s in outputs.items()],
            onnx.initializers,
        )

    def _body(self, previous: list[ValueInfoProto], carried: list[Source], kept: Mapping[str, Source]) -> GraphProto:
        onnx, results = self.onnx, []
        for source in (*carried, *kept.values()):  # each has to come from a node of its own in the body
            result = onnx.node("Identity", self.step.channels(self.step.now[source.feature], source), in_loop=True)
            results.append(self._declared(result, self.network.features[source.feature], source.count))
        condition, next_condition = (
            helper.make_tensor_value_info(name, TensorProto.BOOL, [])
            for name in ("loop/on", onnx.node("Identity", "loop/on", in_loop=True))
        )
        counter = helper.make_tensor_value_info(_COUNTER, TensorProto.INT64, [])
        return helper.make_graph(onnx.inside, "step", [counter, condition, *previous], [next_condition, *results])

    def _frame(self, feature: Feature, number: Tensor) -> str:
        """An input or a random feature at one step."""
        onnx, name = self.onnx, str(feature.input)
        if name in self.given:
            return onnx.node("Gather", self.given[name], number, axis=1) if name in self.sequences else self.given[name]
        onnx.scope = f"/{name}"
        kind = "RandomUniformLike" if feature.random == "uniform" else "RandomNormalLike"
        return onnx.node(kind, onnx.node("ConstantOfShape", self.step.shape(feature)), in_loop=number == _COUNTER)

    def _initial(self, feature: Feature) -> str:
        start = feature.name if feature.input else feature.initial
        if isinstance(start, str):
            return self._frame(self.network.features[start], 0)
        return self.step.filled(self.step.per_channel(start), feature)

    def _declared(self, name: str, feature: Feature, count: int = 0, is_sequence: bool = False) -> ValueInfoProto:
        shape: list[str | int] = ["batch", self.steps or "steps"] if is_sequence else ["batch"]
        if feature.scale is None or isinstance(self.step.size, tuple):
            cells = self.step.cells(feature)
        else:
            cells = [side if feature.scale == 1 else f"{side}_over_{feature.scale}" for side in ("height", "width")]
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [*shape, count or feature.count, *cells])
