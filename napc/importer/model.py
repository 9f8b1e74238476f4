"""An ONNX file, made ready for reading: checked, with a shape for each input, and its parameters told from buffers."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, inliner, numpy_helper

from napc.importer.terms import Array, Constant, Shape
from napc.spec import limits
from napc.spec.network import Pair
from napc_runtime import ArgumentError

USUAL_SIZE = (64, 64)  # where the model leaves it open
_MAX_INPUT_VALUES = 2**27  # of an input, which the check has to draw
_COARSER_SIDE = re.compile(r"(?:_over_|//)([1-9]\d*)\)?$")  # napc's height_over_2, and PyTorch's (h//2)
_OLDEST_OPSET = 7  # the first that broadcasts as NumPy does


def load_model(source: ModelProto | str | PathLike[str]) -> ModelProto:
    place = "the model" if isinstance(source, ModelProto) else source
    try:
        model = source if isinstance(source, ModelProto) else onnx.load(source, format="protobuf")
        onnx.checker.check_model(model)
    except OSError as error:
        raise ArgumentError(f"cannot read {error.filename or place}: {error.strerror or error}") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ArgumentError(f"{place} is no valid ONNX model: {str(error).splitlines()[0]}") from None
    except Exception:  # protobuf's parser
        raise ArgumentError(f"{place} is no ONNX model; write one with torch.onnx.export") from None
    if 0 < opset_of(model) < _OLDEST_OPSET:
        raise ArgumentError(f"{place} has opset {opset_of(model)}; export it with opset {_OLDEST_OPSET} or newer")
    return inliner.inline_local_functions(model) if model.functions else model


def session_of(model: ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def opset_of(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def inputs_of(model: ModelProto) -> list[ValueInfoProto]:
    initializers = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in initializers]


def input_shapes(model: ModelProto, size: Pair, sizes: Mapping[str, Pair]) -> dict[str, Shape]:
    """`sizes` fills in the open heights and widths of some inputs, and `size` those of the others."""
    shapes = {}
    for value in inputs_of(model):
        kind, name = value.type.tensor_type, value.name
        if kind.elem_type not in (TensorProto.FLOAT, TensorProto.BOOL):
            held = TensorProto.DataType.Name(kind.elem_type).lower()
            raise ArgumentError(f'input "{name}" holds {held}; export the model for float32')
        dimensions = kind.shape.dim
        if len(dimensions) not in (2, 4) or dimensions[1].dim_value < 1:
            written = [d.dim_value or d.dim_param or "?" for d in dimensions]
            wanted = "[batch, channels, rows, columns] or [batch, channels], with a fixed number of channels"
            raise ArgumentError(f'input "{name}" has the shape {written}; napc takes {wanted}')
        shape = [max(dimensions[0].dim_value, 0), dimensions[1].dim_value]
        for dimension, length in zip(dimensions[2:], sizes.get(name, size), strict=False):
            if dimension.dim_value > 0:
                length = dimension.dim_value
            elif name not in sizes and (coarser := _COARSER_SIDE.search(dimension.dim_param)):
                length = -(-length // int(coarser[1]))
            shape.append(length)
        values = math.prod(filter(None, shape))
        if max(shape[2:], default=0) > limits.SIZE or shape[1] > limits.COUNT or values > _MAX_INPUT_VALUES:
            bounds = f"{limits.COUNT:,} channels, {limits.SIZE:,} cells a side and {_MAX_INPUT_VALUES:,} values"
            raise ArgumentError(f'input "{name}" has the shape {shape}, beyond the limits of {bounds}')
        shapes[name] = shape
    if not shapes:
        raise ArgumentError("the model has no input")
    batches = {shape[0] for shape in shapes.values()} - {0}
    if len(batches) > 1:
        raise ArgumentError(f"the inputs' first dimensions are {sorted(batches)}, and napc takes that for the batch")
    batch = batches.pop() if batches else 2  # two, so that a node that mixes examples shows
    return {name: (batch, *shape[1:]) for name, shape in shapes.items()}


def has_open_size(model: ModelProto) -> bool:
    return any(d.dim_value < 1 for value in inputs_of(model) for d in value.type.tensor_type.shape.dim[2:])


def initializers_of(graph: GraphProto) -> dict[str, Constant]:
    # PyTorch's newer exporter says what each was in the module.
    signature = "".join(entry.value for entry in graph.metadata_props if entry.key.endswith("graph_signature"))
    roles = {name: role for role, name in re.findall(r"(PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", signature)}
    constants = {}
    for tensor in graph.initializer:
        array, name = numpy_helper.to_array(tensor), tensor.name
        learned = roles[name] == "PARAMETER" if name in roles else _looks_learned(name, array)
        constants[name] = Constant(array, learned, name)
    return constants


def _looks_learned(name: str, array: Array) -> bool:
    if array.dtype.kind != "f" or re.search(r"(mean|std|var)$", name):
        return False
    if re.search(r"(weights?|bias)$", name):
        return True
    is_designed_filter = array.ndim == 4 and array.shape[2:] != (1, 1) and array.any()
    if is_designed_filter and ((len(array) > 1 and (array == array[0]).all()) or not np.any(array * 256 % 1)):
        return False
    return array.ndim > 0


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def live_nodes(graph: GraphProto) -> tuple[list[NodeProto], set[str]]:
    """The nodes that the outputs depend on, and the values that are read."""
    needed, nodes = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed.update(filter(None, node.input), *(live_nodes(inner)[1] for inner in subgraphs(node)))
    return nodes[::-1], needed
