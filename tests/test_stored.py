"""Files that a release has stored still open, whole. Those in tests/stored are never written again: a new version
of a format gets new files beside them."""

import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import napc
import napc_runtime
from commands import succeed
from napc_runtime import toolchain

STORED = Path(__file__).with_name("stored")
EXPECTED = dict(np.load(STORED / "expected.npz"))
INPUTS, TARGETS = {"image": EXPECTED["image"]}, {"state": 1 - EXPECTED["image"]}
EXPECTED2 = dict(np.load(STORED / "expected2.npz"))  # for the files of 0.2.0; outputs are the NumPy reference's
SEED = {"seed": EXPECTED2["seed"]}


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


def test_a_spec_with_the_keys_of_0_2_0_and_a_layout_that_napc_wrote():
    files = {"weights": STORED / "automaton.safetensors", "layout": STORED / "automaton.layout.yaml"}
    net = napc.compile(STORED / "automaton.yaml", "cpu", threads=1, **files)
    assert net.run(SEED, seed=7)["picture"] == pytest.approx(EXPECTED2["picture"], abs=1e-5)


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
def test_a_bundle_with_random_features_a_state_and_a_migration(backend, tmp_path):
    shutil.unpack_archive(STORED / "automaton.tar.xz", tmp_path)
    net = napc_runtime.load(tmp_path / "bundle", backend)
    stream = net.stream(seed=7)
    _, stream.state = net.run(SEED, 1, seed=7, return_state=True)
    for outputs in (net.run(SEED, seed=7), [stream.step(SEED) for _ in range(net.steps - 1)][-1]):
        assert outputs["picture"] == pytest.approx(EXPECTED2["picture"], abs=1e-5)
    loss, _ = net.loss_and_grad(SEED, {"picture": SEED["seed"]}, step_weights="last", seed=7)
    assert loss == pytest.approx(EXPECTED2["loss"], rel=1e-5)
    net.parameters.load({"grid.old.bias": np.ones(4, np.float32)})
    assert net.parameters["grid.change.bias"].tolist() == [1, 1, 1, 1]


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="prebuilt for linux-sse2")
def test_a_prebuilt_bundle_builds_nothing(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "prebuilt.tar.xz", tmp_path)
    monkeypatch.delattr(toolchain, "build")
    net = napc_runtime.load(tmp_path / "bundle", "cpu")
    assert net.run({"image": EXPECTED2["image"]})["glow"] == pytest.approx(EXPECTED2["glow"], abs=1e-5)


def resumed(name, tmp_path, spec, inputs, targets, **settings):
    shutil.copy(STORED / f"{name}.checkpoint.safetensors", tmp_path)
    run = {"out": tmp_path / f"{name}.safetensors", "resume": True, "progress": False}
    return napc.train(STORED / spec, inputs, targets, **run, **settings).net


def test_a_checkpoint(tmp_path):
    net = resumed("run", tmp_path, "spec.yaml", INPUTS, TARGETS, updates=10)
    assert net.run(INPUTS)["state"] == pytest.approx(EXPECTED["resumed"], abs=1e-5)


def test_a_checkpoint_with_a_pool(tmp_path):
    net = resumed("automaton", tmp_path, "automaton.yaml", None, EXPECTED2["target"], updates=7)
    assert net.parameters.vector == pytest.approx(EXPECTED2["pool_resumed"], abs=1e-5)


def test_a_checkpoint_within_a_clip(tmp_path):
    clip = EXPECTED2["clip"]
    net = resumed("clips", tmp_path, "spec.yaml", {"image": clip}, {"state": 1 - clip}, steps=3, updates=5)
    assert net.parameters.vector == pytest.approx(EXPECTED2["clips_resumed"], abs=1e-5)


def test_weights_from_clips_make_a_run_stream(tmp_path):
    frames = np.uint8(255 * EXPECTED2["clip"][0, :, 0])
    first, *others = map(Image.fromarray, frames)
    first.save(tmp_path / "in.png", save_all=True, append_images=others)
    weights = STORED / "clips.safetensors"
    succeed("run", STORED / "spec.yaml", tmp_path / "in.png", "--weights", weights, "-o", tmp_path / "out.npy")
    whole = napc.compile(STORED / "spec.yaml", weights=weights).run({"image": frames[None, :, None] / 255})
    assert np.load(tmp_path / "out-9.npy") == pytest.approx(whole["state"][0], abs=1e-5)
