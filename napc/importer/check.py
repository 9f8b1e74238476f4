"""Compares an imported network with the model, on random inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from napc import driver, reference
from napc.importer.model import all_nodes, inputs_of, session_of
from napc.importer.terms import Array, Shape
from napc.importer.writer import WrittenSpec
from napc.spec.network import Network, Pair
from napc_runtime import ArgumentError

Original = Callable[[dict[str, Array]], list[Array]]  # the model's outputs, from its inputs

_TOLERANCE = 1e-3  # of a value, or of its output's mean magnitude
_MAX_OUTLIERS = 1e-3  # the share of values that may differ by more: rounding can tip a comparison, or meet a pole
_LOOP_PASSES = 8  # at most, since a recurrence may amplify rounding
_REFERENCE_PRODUCTS = 1e9  # beyond which NumPy takes longer than building the kernels


class CannotRun(ArgumentError):
    """The model fails on the inputs."""


class Mismatch(ArgumentError):
    """The network computes something else than the model."""


def largest_difference(
    model: ModelProto,
    shapes: Mapping[str, Shape],
    state: Mapping[str, str],
    network: Network,
    written: WrittenSpec,
    original: Original | None = None,
) -> float:
    """From ONNX Runtime, or from `original`. Raises if rounding does not explain it. With a state, two steps run."""
    names, rng = written.names, np.random.default_rng(0)
    images = {names[name]: (*shape, 1, 1)[:4] for name, shape in shapes.items()}
    size = reference.image_size(network, {name: np.broadcast_to(0, shape) for name, shape in images.items()})
    batch, layers = next(iter(shapes.values()))[0], {layer.name: layer.shape(size) for layer in network.layers}
    noise = {
        value: rng.random((batch, feature.count, *layers[feature.layer]), np.float32)
        for value, name in names.items()
        if (feature := network.random_inputs.get(name))
    }
    steps = 2 if state else min(network.steps, _LOOP_PASSES)
    booleans = [value.name for value in inputs_of(model) if value.type.tensor_type.elem_type == TensorProto.BOOL]
    outputs = [value.name for value in model.graph.output]

    largest = 0.0
    for draw in (rng.random, rng.standard_normal):
        feed: dict[str, Array] = {name: draw(shape).astype(np.float32) for name, shape in shapes.items()}
        feed |= {name: feed[name] > 0.5 for name in booleans}
        given = {names[name]: x.reshape(images[names[name]]).astype(np.float32) for name, x in feed.items()}
        given |= {names[value]: x for value, x in noise.items()}
        try:
            original = original or _in_onnx_runtime(model, noise, steps)
            for _ in range(steps if state else 1):
                expected = dict(zip(outputs, original(feed), strict=True))
                feed |= {before: expected[after].reshape(shapes[before]) for before, after in state.items()}
        except Exception as error:  # ONNX Runtime's have no common class
            raise CannotRun(f"ONNX Runtime cannot run the model, so napc cannot check it: {error}") from None
        found = _run(network, written.weights, given, steps, size)
        largest = max(largest, *(_difference(name, expected[name], found[written.outputs[name]]) for name in outputs))
    return largest


def _in_onnx_runtime(model: ModelProto, noise: Mapping[str, Array], passes: int) -> Original:
    """The model with these numbers in place of those that it draws, and so many passes of its Loop."""
    copy = ModelProto()
    copy.CopyFrom(model)
    for node in all_nodes(copy.graph):
        if node.op_type == "Loop":
            node.input[0] = f"{node.output[0]}/passes"
            copy.graph.initializer.append(numpy_helper.from_array(np.array(passes, np.int64), node.input[0]))
        elif (name := node.output[0]) in noise:
            attributes = {attribute.name: attribute.f for attribute in node.attribute}
            shift = attributes.get("low", attributes.get("mean", 0))
            width = attributes.get("high", 1) - shift if "Uniform" in node.op_type else attributes.get("scale", 1)
            values = noise[name] * np.float32(width) + np.float32(shift)
            node.CopyFrom(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values)))
    session = session_of(copy)
    return lambda feed: list(session.run(None, feed))


def _run(network: Network, weights: Mapping[str, Array], inputs: Mapping[str, Array], steps: int, size: Pair) -> Any:
    cells = {name: math.prod(layer.shape(size)) for layer in network.layers for name in layer.features}
    products = sum(cells[f.name] * math.prod(p.weights.shape) for f in network.features.values() for p in f.projections)
    if products * steps * len(next(iter(inputs.values()))) > _REFERENCE_PRODUCTS:
        return driver.compile(network, weights=weights, backend="cpu").run(inputs, steps)
    return {name: history[:, -1] for name, history in reference.run(network, inputs, weights, steps).items()}


def _difference(name: str, expected: Array, found: Array) -> float:
    if [n for n in expected.shape if n > 1] != [n for n in found.shape if n > 1]:
        raise Mismatch(f'output "{name}" is {list(expected.shape)} in ONNX Runtime and {list(found.shape)} in napc')
    defined = np.isfinite(expected)  # napc's sqrt and log are finite everywhere
    wanted = expected[defined].astype(np.float64)
    if not wanted.size:
        return 0.0
    errors = np.nan_to_num(np.abs(found.reshape(expected.shape)[defined] - wanted), nan=np.inf)
    if np.mean(errors > _TOLERANCE * np.maximum(np.abs(wanted), np.abs(wanted).mean()) + 1e-6) > _MAX_OUTLIERS:
        raise Mismatch(
            f'output "{name}" differs from ONNX Runtime\'s by up to {errors.max():.2g}, so the model is not imported; '
            "either it amplifies rounding, or napc has misread it"
        )
    return float(errors.max())
