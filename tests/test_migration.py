"""A spec's `migrate` section, by which the weights of an earlier spec load."""

import numpy as np
import pytest
import yaml

import napc
import napc_runtime
from commands import succeed
from napc_runtime.parameters import write_weights

MIGRATE = {"a.old.in.weights": ["a.*.in.weights"], "a.old.bias": ["a.first.bias"], "a.unused.bias": []}
EARLIER = {"a.old.in.weights": np.full((1, 1, 1, 1), 3, np.float32)} | {
    name: np.array([2], np.float32) for name in ("a.old.bias", "a.unused.bias")
}
IMAGE = {"image": np.full((2, 2), 5, np.float32)}


def spec(migrate=MIGRATE):
    features = [
        {"name": "image", "input": True},
        {"name": "first", "bias": "learn", "projections": {"in": {"from": "image"}}},
        {"name": "second", "bias": {"learn": 7}, "projections": {"in": {"from": "first"}, "skip": {"from": "image"}}},
    ]
    layers = [{"name": "a", "features": features}]
    whole = {"napc": 1, "size": {"height": 2, "width": 2}, "steps": 1, "layers": layers, "outputs": {"y": "a.second"}}
    return whole | {"migrate": migrate}


def test_earlier_parameters_are_copied_and_the_rest_are_zero():
    net = napc.compile(spec(), "reference", EARLIER)
    assert (net.run(IMAGE)["y"] == 3 * (3 * 5 + 2)).all()
    own = napc.compile(spec(), "reference").parameters
    net.parameters.load(own)
    assert (net.parameters.vector == own.vector).all()


def test_bundles_and_exports_take_an_earlier_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.yaml").write_text(yaml.safe_dump(spec()))
    write_weights(tmp_path / "old.safetensors", EARLIER, {})
    succeed("compile", "net.yaml", "--weights", "old.safetensors", "-o", "bundle")
    assert napc_runtime.load("bundle").parameters["a.second.in.weights"].item() == 3
    succeed("export", "net.yaml", "--weights", "old.safetensors", "-o", "net.onnx")
    succeed("export", "net.yaml", "--weights", "old.safetensors", "-o", "c")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (EARLIER | {"a.other.bias": [1]}, "have the unknown a.old.in.weights"),
        ({"a.old.bias": [1]}, "they lack a.first"),
        (EARLIER | {"a.old.bias": [1, 2]}, r"has shape \[1\], but got \[2\]"),
    ],
)
def test_only_the_whole_earlier_network_migrates(weights, message):
    with pytest.raises(napc_runtime.BundleError, match=message):
        napc.compile(spec(), "reference", weights)


@pytest.mark.parametrize(
    ("migrate", "message"),
    [
        ({"x": ["a.frist.bias"]}, 'no parameter is "a.frist.bias"; did you mean "a.first.bias"'),
        ({"x": ["*.bias"], "y": ["a.first.bias"]}, '"a.first.bias" already takes the values of "x"'),
        ({"x": "a.first.bias"}, "must be a list of parameters"),
    ],
)
def test_a_faulty_section_is_refused(migrate, message):
    with pytest.raises(napc.SpecError, match=message):
        napc.compile(spec(migrate), "reference")
