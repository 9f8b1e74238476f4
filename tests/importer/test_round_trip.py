"""A shipped spec, exported to ONNX and imported again, computes the same with as many parameters."""

from pathlib import Path

import numpy as np
import pytest

from cases import relative_error
from napc import reference
from napc.spec import find_spec, load_network
from random_specs import random_case

pytest.importorskip("onnx", reason="onnx is not installed")
pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")

from napc.export.onnx import onnx_model
from napc.importer import import_onnx

SHIPPED = sorted(path.stem for path in Path(find_spec("contrast_norm")).parent.glob("*.yaml"))
SEQUENTIAL = ["update_modes"]  # ONNX cannot express them


@pytest.mark.parametrize("name", [name for name in SHIPPED if name not in SEQUENTIAL])
def test_a_shipped_spec_survives(name):
    network, steps = load_network(name), 3
    size = None if network.tied else (21, 26)
    inputs, _, parameters = random_case(network, 0, 1, size=size)
    for key, feature in network.random_inputs.items():
        inputs[key] = np.random.default_rng(0).random((1, feature.count, *size))
    imported = import_onnx(onnx_model(network, parameters, steps), check=False)
    renamed = dict(zip(network.random_inputs, imported.network.random_inputs, strict=True))

    expected = reference.run(network, inputs, parameters, steps)
    given = {renamed.get(key, key): x for key, x in inputs.items()}
    found = reference.run(imported.network, given, imported.weights, imported.network.steps)
    for output in network.outputs:
        assert relative_error(found[output][:, -1], expected[output][:, -1]) < 1e-5
    assert imported.network.tied == network.tied
    assert sum(x.size for x in imported.weights.values()) == sum(x.size for x in parameters.values())
