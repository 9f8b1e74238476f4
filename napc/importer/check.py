"""Compares an imported network with ONNX Runtime, on random inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, helper, numpy_helper

from napc import driver, reference
from napc.importer.model import Shape, all_nodes, inputs_of
from napc.importer.terms import Array
from napc.importer.writer import Written
from napc.spec import Network
from napc_runtime import ArgumentError

TOLERANCE = 1e-3  # of a value, or of its output's mean magnitude
_STRAYS = 1e-3  # the share of values that may differ by more: rounding can tip a comparison, or meet a pole
_REFERENCE_PRODUCTS = 3e9  # beyond which building the kernels is quicker than NumPy


class RuntimeRefusal(ArgumentError):
    """ONNX Runtime cannot run the model."""


def session_of(model: ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def largest_difference(
    model: ModelProto, shapes: Mapping[str, Shape], state: Mapping[str, str], network: Network, written: Written
) -> float:
    """Raises if it is more than rounding explains. With a state, the second step is compared."""
    names, rng = written.names, np.random.default_rng(0)
    finest = max((name for name in shapes), key=lambda name: math.prod(shapes[name][2:]))
    scale = network.inputs[names[finest]].scale
    size = (shapes[finest][2] * scale, shapes[finest][3] * scale) if scale else network.size
    layers = {layer.name: layer.shape(size) for layer in network.layers}
    drawn = {
        value: (shapes[finest][0], feature.count, *layers[feature.layer])
        for value, name in names.items()
        if (feature := network.random_inputs.get(name))
    }
    steps = 2 if state else network.steps
    booleans = {value.name for value in inputs_of(model) if value.type.tensor_type.elem_type == TensorProto.BOOL}
    outputs = [value.name for value in model.graph.output]

    largest = 0.0
    for draw in (rng.random, rng.standard_normal):
        feed: dict[str, Array] = {name: draw(shape).astype(np.float32) for name, shape in shapes.items()}
        feed |= {name: feed[name] > 0.5 for name in booleans}
        noise = {name: rng.random(shape, np.float32) for name, shape in drawn.items()}
        given = {names[name]: x.reshape(*x.shape[:2], *(x.shape[2:] or (1, 1))) for name, x in (feed | noise).items()}
        try:
            session = session_of(_without_chance(model, noise))
            for _ in range(steps if state else 1):
                expected = dict(zip(outputs, session.run(outputs, feed), strict=True))
                feed |= {before: expected[after].reshape(shapes[before]) for before, after in state.items()}
        except Exception as error:  # its exceptions have no common class
            raise RuntimeRefusal(f"ONNX Runtime cannot run the model, so napc cannot check it: {error}") from None
        found = _run(network, written.weights, {name: x.astype(np.float32) for name, x in given.items()}, steps, size)
        largest = max(largest, *(_difference(name, expected[name], found[names[name]], size) for name in outputs))
    return largest


def _without_chance(model: ModelProto, noise: Mapping[str, Array]) -> ModelProto:
    """The model with these numbers in place of those that it draws."""
    if not noise:
        return model
    fixed = ModelProto()
    fixed.CopyFrom(model)
    for node in all_nodes(fixed.graph):
        if (name := node.output[0]) in noise:
            attributes = {attribute.name: attribute.f for attribute in node.attribute}
            shift = attributes.get("low", attributes.get("mean", 0))
            spread = attributes.get("high", 1) - shift if "Uniform" in node.op_type else attributes.get("scale", 1)
            values = noise[name] * np.float32(spread) + np.float32(shift)
            node.CopyFrom(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values)))
    return fixed


def _run(network: Network, weights: Mapping[str, Array], inputs: Mapping[str, Array], steps: int, size: Any) -> Any:
    cells = {name: math.prod(layer.shape(size)) for layer in network.layers for name in layer.features}
    products = sum(cells[f.name] * math.prod(p.weights.shape) for f in network.features.values() for p in f.projections)
    if products * steps * len(next(iter(inputs.values()))) > _REFERENCE_PRODUCTS:
        return driver.compile(network, weights=weights, backend="cpu").run(inputs, steps)
    return {name: history[:, -1] for name, history in reference.run(network, inputs, weights, steps).items()}


def _difference(name: str, expected: Array, found: Array, size: Any) -> float:
    place = f'at {size[1]}x{size[0]}, output "{name}"'
    if [n for n in expected.shape if n > 1] != [n for n in found.shape if n > 1]:
        raise ArgumentError(f"{place} is {list(expected.shape)} in ONNX Runtime and {list(found.shape)} in napc")
    defined = np.isfinite(expected)  # napc's sqrt and log are finite everywhere
    wanted = expected[defined].astype(np.float64)
    if not wanted.size:
        return 0.0
    errors = np.nan_to_num(np.abs(found.reshape(expected.shape)[defined] - wanted), nan=np.inf)
    if np.mean(errors > TOLERANCE * np.maximum(np.abs(wanted), np.abs(wanted).mean()) + 1e-6) > _STRAYS:
        raise ArgumentError(
            f"{place} differs from ONNX Runtime's by up to {errors.max():.2g}, so napc has not imported the model; "
            "it may compute with its own size, or amplify rounding"
        )
    return float(errors.max())
