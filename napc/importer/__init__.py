"""Turns an ONNX model into a spec and its weights.

model -> terms       reader.py, and the operators: elementwise, movement, normalizations, resize and windows
      -> narrowed    masks.py
      -> features    features.py
      -> spec        writer.py, and text.py for its YAML
      -> checked     check.py, against ONNX Runtime
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from napc_runtime import ArgumentError, BackendError

try:
    import onnxruntime  # noqa: F401
    from onnx import ModelProto
except ImportError as error:
    raise BackendError(f"importing needs onnx and onnxruntime ({error}); pip install 'napc[onnx]'") from None

from napc.importer.check import CannotRun, Mismatch, Original, largest_difference
from napc.importer.masks import narrow_masks
from napc.importer.model import USUAL_SIZE, has_open_size, input_shapes, inputs_of, load_model
from napc.importer.reader import Refusal, read_graph
from napc.importer.terms import Array
from napc.importer.text import spec_text
from napc.importer.values import identifier
from napc.importer.writer import SIZE_LOCK, with_one_size, write_spec
from napc.spec import Network, SpecError, load_network
from napc.spec.network import Pair
from napc_runtime.arguments import MAX_STEPS, unknown, whole_number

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
        comment = f"# {self.other_sizes}\n" if self.other_sizes else ""
        return comment + spec_text(self.spec)

    @property
    def other_sizes(self) -> str | None:
        """A sentence on the sizes at which it equals the model, unless that is all that it takes."""
        if self.network.layers[-1].name == SIZE_LOCK:
            return f"The model computes with its own size, so the layer {SIZE_LOCK} allows no other."
        if self.network.tied or self.network.finest_input is None:
            return None
        multiple = _common_scale(self.network) // self.network.finest_input[1]
        if multiple == 1:
            return None
        sides = f"the input's sides are multiples of {multiple}"
        return f"At other sizes it equals the model if {sides}. Layers round up, where the model may round down."


def _common_scale(network: Network) -> int:
    """The smallest side, in pixels, that all layers divide."""
    return math.lcm(*(layer.scale for layer in network.layers if layer.scale))


def _check_names(kind: str, names: list[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise ArgumentError(unknown(kind, name, known))


def import_onnx(
    model: ModelProto | str | PathLike[str],
    *,
    state: Mapping[str, str] | None = None,
    steps: int | None = None,
    size: Pair | None = None,
    sizes: Mapping[str, Pair] | None = None,
    keep: Collection[str] = (),
    name: str = "network",
    check: bool = True,
    original: Original | None = None,
) -> Imported:
    """With `state`, the model is one step, and each of these inputs then reads that output of the step before.

    Where the model leaves height and width open, `size` gives the usual ones, and `sizes` those of single inputs.
    `keep` names the outputs that the spec is to have, if not all.
    `original` computes what the model was exported from, at any size, to see whether the spec follows it there.
    Raises `Refusal` with every node that the spec language cannot express.
    """
    model, state = load_model(model), state or {}
    inputs, outputs = [value.name for value in inputs_of(model)], [value.name for value in model.graph.output]
    _check_names("input", [*state, *(sizes or ())], inputs)
    _check_names("output", [*state.values(), *keep], outputs)
    if steps is not None:
        steps = whole_number("steps", steps, MAX_STEPS)
        if steps > 1 and not state:
            raise ArgumentError("without a state, each step would compute the same; name one, or leave the steps out")
    if (size or sizes) and not has_open_size(model):
        raise ArgumentError("the model has a size of its own; leave the size out, and change `size` in the spec")
    shapes = input_shapes(model, size or USUAL_SIZE, sizes or {})
    written = write_spec(narrow_masks(read_graph(model, shapes, state, steps)), identifier(name, "network"))
    try:
        spec, network = written.spec, load_network(written.spec)
    except SpecError as error:  # a limit of the language
        raise Refusal(list(error.messages)) from None

    difference = largest_difference(model, shapes, state, network, written) if check else None
    if network.random_inputs:
        original = None  # it would draw other numbers
    scales = {each: scale for each in inputs if (scale := network.inputs[written.names[each]].scale)}
    if check and scales and not network.tied and (original or has_open_size(model)):
        larger = dict(shapes)  # by one cell of the coarsest layer
        for each, scale in scales.items():
            larger[each] = (*shapes[each][:2], *(side + _common_scale(network) // scale for side in shapes[each][2:]))
        try:
            largest_difference(model, larger, state, network, written, original)
        except CannotRun:
            pass  # it has one size after all
        except Mismatch:
            spec = with_one_size(spec, network.inputs[written.names[min(scales)]].name)
            network = load_network(spec)
    if keep:
        kept = (written.outputs[each] for each in keep)
        spec = {**spec, "outputs": {each: spec["outputs"][each] for each in kept}}
        network = load_network(spec)
    if written.copied:
        listed = ", ".join(written.copied)
        warnings.warn(f"each use of {listed} is a parameter of its own, so training will move them apart", stacklevel=2)
    return Imported(spec, written.weights, network, difference)
