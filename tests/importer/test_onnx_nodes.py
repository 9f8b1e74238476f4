"""The node tests of the onnx package: each is computed as the standard says, or refused."""

import importlib
import math
import pkgutil
import warnings
from functools import cache

import numpy as np
import pytest

import napc
from napc import reference

onnx = pytest.importorskip("onnx", reason="onnx is not installed")
pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")

from onnx import helper, numpy_helper  # noqa: E402
from onnx.backend.test.case import node as package  # noqa: E402

from napc.importer import import_onnx  # noqa: E402
from napc.importer.reader import OPERATORS  # noqa: E402

# None of the package's cases for these lies within napc's scope. The tests of PyTorch's models cover them.
ONLY_REFUSED = "Cast Equal Flatten GatherND LayerNormalization Pad SequenceAt SplitToSequence Tile"


@cache
def cases():
    """Importing a module makes its cases. All of them would take ten seconds."""
    wanted = {kind.lower() for kind in OPERATORS} | {"batchnorm", "instancenorm", "greaterequal", "lessequal"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(package.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{package.__name__}.{module.name}")
    return [case for case in package._NodeTestCases if "_expanded" not in case.name]


def as_image(shape):
    return tuple(shape) if len(shape) in (2, 4) else (*[1] * (4 - len(shape)), *shape)


def as_network(case):
    """The case with its weights as constants, and between reshapes where its arrays are no images."""
    graph, (arrays, results) = case.model.graph, case.data_sets[0]
    nodes, constants, inputs, outputs = list(graph.node), [], {}, {}
    for value, array in zip(graph.input, arrays, strict=True):
        has_weights = graph.node[0].op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
        if inputs and (has_weights or np.shape(array) != arrays[0].shape or array.dtype not in ("f4", "?")):
            constants.append(numpy_helper.from_array(np.asarray(array), value.name))
            continue
        inputs[f"in_{value.name}"] = array.reshape(as_image(array.shape))
        constants.append(numpy_helper.from_array(np.array(array.shape, np.int64), f"{value.name}/shape"))
        nodes.insert(0, helper.make_node("Reshape", [f"in_{value.name}", f"{value.name}/shape"], [value.name]))
    for value, array in zip(graph.output, results, strict=True):
        outputs[f"out_{value.name}"] = array.reshape(as_image(array.shape))
        constants.append(numpy_helper.from_array(np.array(as_image(array.shape), np.int64), f"{value.name}/shape"))
        nodes.append(helper.make_node("Reshape", [value.name, f"{value.name}/shape"], [f"out_{value.name}"]))
    declared = [
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in group.items()]
        for group in (inputs, outputs)
    ]
    opset = helper.make_opsetid("", max(case.model.opset_import[0].version, 7))
    model = helper.make_model(helper.make_graph(nodes, "case", *declared, constants), opset_imports=[opset])
    return model, inputs, outputs


@pytest.mark.parametrize("kind", sorted(OPERATORS))
def test_an_operator_is_read_rightly_or_refused(kind):
    accepted = 0
    for case in cases():
        arrays = [array for group in case.data_sets[0] for array in group]
        if case.model.graph.node[0].op_type != kind or not all(isinstance(a, np.ndarray | np.generic) for a in arrays):
            continue
        model, inputs, outputs = as_network(case)
        try:
            imported = import_onnx(model, check=False)
        except napc.ArgumentError:
            continue
        accepted += 1
        images = {name: x.reshape(*x.shape[:2], *(x.shape[2:] or (1, 1))) for name, x in inputs.items()}
        found = reference.run(imported.network, images, imported.weights, 1)
        for name, expected in outputs.items():
            assert found[name].size == math.prod(expected.shape), case.name
            np.testing.assert_allclose(found[name].reshape(expected.shape), expected, 1e-3, 1e-5, err_msg=case.name)
    assert (accepted == 0) == (kind in ONLY_REFUSED.split())
