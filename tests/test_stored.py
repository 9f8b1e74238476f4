"""Files that a release has stored still open, whole. Those in tests/stored are never written again: a new version
of a format gets new files beside them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import napc
import napc_runtime

STORED = Path(__file__).with_name("stored")
EXPECTED = dict(np.load(STORED / "expected.npz"))
INPUTS, TARGETS = {"image": EXPECTED["image"]}, {"state": 1 - EXPECTED["image"]}


@pytest.mark.parametrize("layout", ["layout.yaml", "layout2.yaml"])
def test_a_spec_with_its_weights_and_layout(layout):
    net = napc.compile(STORED / "spec.yaml", weights=STORED / "run.safetensors", layout=STORED / layout)
    assert net.run(INPUTS)["state"] == pytest.approx(EXPECTED["state"], abs=1e-5)


@pytest.mark.parametrize("archive", ["bundle.tar.xz", "bundle2.tar.xz"])
@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
def test_a_bundle(archive, backend, tmp_path):
    shutil.unpack_archive(STORED / archive, tmp_path)
    net = napc_runtime.load(tmp_path / "bundle", backend)
    stream = net.stream()
    for outputs in (net.run(INPUTS), [stream.step(INPUTS) for _ in range(net.steps)][-1]):
        assert outputs["state"] == pytest.approx(EXPECTED["state"], abs=1e-5)
    assert net.loss_and_grad(INPUTS, TARGETS)[0] == pytest.approx(EXPECTED["loss"], rel=1e-5)


def test_a_bundle_of_format_1_carries_a_state_through_streams_alone(tmp_path):
    shutil.unpack_archive(STORED / "bundle.tar.xz", tmp_path)
    net = napc_runtime.load(tmp_path / "bundle", "cpu")
    assert {plan["entry"] for plan in net.bundle.manifest["plans"]} == {"run", "gradient"}
    assert {plan["kind"] for plan in net.bundle.manifest["plans"]} >= {"columns", "tiled"}
    first, second = net.stream(), net.stream()
    first.step(INPUTS)
    second.state = first.state
    outputs = [second.step(INPUTS) for _ in range(net.steps - 1)][-1]
    assert outputs["state"] == pytest.approx(EXPECTED["state"], abs=1e-5)
    for options in ({"state": first.state}, {"return_state": True}):
        with pytest.raises(napc.ArgumentError, match=r"has format 1, .* compile the spec again"):
            net.run(INPUTS, **options)
        with pytest.raises(napc.ArgumentError, match=r"has format 1, .* compile the spec again"):
            net.loss_and_grad(INPUTS, TARGETS, **options)


def test_a_checkpoint(tmp_path):
    shutil.copy(STORED / "run.checkpoint.safetensors", tmp_path)
    run = {"out": tmp_path / "run.safetensors", "resume": True, "progress": False}
    result = napc.train(STORED / "spec.yaml", INPUTS, TARGETS, updates=10, **run)
    assert result.net.run(INPUTS)["state"] == pytest.approx(EXPECTED["resumed"], abs=1e-5)
