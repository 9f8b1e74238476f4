"""The conformance cases with NEON's four lanes: C exports, built for aarch64 and run under QEMU."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import napc
from arm import arm_program, needs_arm
from cases import NAMES, load_case, relative_error
from napc.export import c
from napc.spec import load_network
from napc_runtime.arguments import sizes_of

pytestmark = needs_arm


@pytest.mark.parametrize(("name", "plan"), [*((name, "columns") for name in NAMES), ("ratios", "examples")])
def test_conformance(name, plan, tmp_path, monkeypatch):
    monkeypatch.setattr(c, "ALL_LANES", [4])  # the others would take time to generate, and not be built
    case, has_gradient = load_case(name), load_case(name).loss is not None
    network = load_network(case.spec)
    without = ["step"] if has_gradient else ["step", "gradient"]
    options = {"name": "case", "layout": {"cpu": {"plan": plan}}, "without": without}
    sources = c.export_c(network, tmp_path, weights=case.parameters, **options)
    main = Path(shutil.copy(Path(__file__).with_name("conform.c"), tmp_path))
    program = arm_program([main, *sources], "-DWITH_GRADIENT" if has_gradient else "-UWITH_GRADIENT")

    net = napc.compile(network, "reference")
    for role, names, arrays in (("input", net.inputs, case.inputs), ("target", net.outputs, case.targets)):
        for number, key in enumerate(names):
            if key in arrays:
                arrays[key].astype(np.float32).tofile(tmp_path / f"{role}{number}")
    sizes = sizes_of(net.bundle.manifest, {key: array.shape for key, array in case.inputs.items()}, None)
    subprocess.run([*program, *map(str, sizes)], cwd=tmp_path, check=True, timeout=300)

    for number, key in enumerate(net.outputs):
        expected = case.outputs[key]
        assert relative_error(np.fromfile(tmp_path / f"output{number}", np.float32), expected.ravel()) < 1e-4, key
    if has_gradient:
        vector = np.fromfile(tmp_path / "gradient0", np.float32)
        assert vector[-1] == pytest.approx(case.loss, rel=1e-4)
        for key, gradient in net.parameters.split(vector[:-1]).items():
            assert relative_error(gradient, case.gradients[key]) < 1e-4, key
