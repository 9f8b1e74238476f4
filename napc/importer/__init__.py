"""Turns an ONNX model into a spec and its weights.

model -> terms       reader.py, with the operators of elementwise.py, movement.py, resize.py and windows.py
      -> features    features.py
      -> spec        writer.py, and text.py for its YAML
      -> checked     check.py, against ONNX Runtime
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from typing import Any

from napc_runtime import ArgumentError, BackendError

try:
    import onnxruntime  # noqa: F401
    from onnx import ModelProto
except ImportError as error:
    raise BackendError(f'importing needs onnx and onnxruntime ({error}); install napc with the extra "onnx"') from None

from napc.importer.check import RuntimeRefusal, largest_difference
from napc.importer.model import USUAL_SIZE, has_open_size, input_shapes, inputs_of, load_model
from napc.importer.reader import Refusal, read_graph
from napc.importer.terms import Array
from napc.importer.text import spec_text
from napc.importer.values import identifier
from napc.importer.writer import write_spec
from napc.spec import Network, SpecError, load_network
from napc.spec.network import Pair
from napc_runtime.arguments import MOST_STEPS, unknown, whole_number

__all__ = ["Imported", "Refusal", "import_onnx"]


@dataclass(frozen=True)
class Imported:
    """`napc.compile(imported.spec, weights=imported.weights)` gives the network."""

    spec: dict[str, Any]
    weights: dict[str, Array]
    network: Network
    difference: float | None  # the largest from ONNX Runtime, if that was checked

    @property
    def text(self) -> str:
        """The spec as YAML."""
        return spec_text(self.spec)


def import_onnx(
    model: ModelProto | str | PathLike[str],
    *,
    state: Mapping[str, str] | None = None,
    steps: int | None = None,
    size: Pair | None = None,
    sizes: Mapping[str, Pair] | None = None,
    name: str = "network",
    check: bool = True,
) -> Imported:
    """With `state`, the model is one step, and each of these inputs then reads that output of the step before.

    Where the model leaves height and width open, `size` gives the usual ones, and `sizes` those of single inputs.
    Raises `Refusal` with every node that the spec language cannot express.
    """
    model, state = load_model(model), state or {}
    inputs, outputs = [value.name for value in inputs_of(model)], [value.name for value in model.graph.output]
    for kind, names, known in (("input", [*state, *(sizes or ())], inputs), ("output", state.values(), outputs)):
        for each in names:
            if each not in known:
                raise ArgumentError(unknown(kind, each, known))
    if steps is not None:
        steps = whole_number("steps", steps, MOST_STEPS)
        if steps > 1 and not state:
            raise ArgumentError("without a state, each step would compute the same; name one, or leave the steps out")
    wanted: dict[str | None, Pair] = {None: size or USUAL_SIZE, **(sizes or {})}
    shapes = input_shapes(model, wanted)
    written = write_spec(read_graph(model, shapes, state, steps), identifier(name, "network"))
    try:
        network = load_network(written.spec)
    except SpecError as error:  # a limit of the language
        raise Refusal(list(error.messages)) from None

    difference = largest_difference(model, shapes, state, network, written) if check else None
    if difference is not None and has_open_size(model) and not network.tied:
        # Larger by a cell of the coarsest layer, in case the model computes with its own size.
        cell = math.lcm(*(layer.scale for layer in network.layers if layer.scale))
        scales = {each: network.inputs[written.names[each]].scale for each in inputs}
        larger: dict[str | None, Pair] = {
            each: (shapes[each][2] + cell // scale, shapes[each][3] + cell // scale)
            for each, scale in scales.items()
            if scale
        }
        with suppress(RuntimeRefusal):  # the model has one size after all
            other = largest_difference(model, input_shapes(model, larger), state, network, written)
            difference = max(difference, other)
    if written.copied:
        listed = ", ".join(written.copied)
        warnings.warn(f"each use of {listed} is a parameter of its own, so training will move them apart", stacklevel=2)
    return Imported(written.spec, written.weights, network, difference)
